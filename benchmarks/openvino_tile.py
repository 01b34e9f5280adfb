"""One tile of SmolVLM's encoder in OpenVINO, in a process of its own. It needs torch and transformers."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager


@contextmanager
def openvino_tiles(repo):
    """Gives a contestant, which runs in PEER_PYTHON or in this Python."""
    from llamavision import _core

    command = [os.environ.get("PEER_PYTHON", sys.executable), __file__, repo, str(_core.default_threads())]
    limit = {} if "AVX512" in _core.cpu_features() else {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, env=os.environ | limit, **pipes) as process:

        def measure():
            print(file=process.stdin, flush=True)
            return float(process.stdout.readline())

        measure()  # it is compiled by now, and no longer disturbs the others
        yield {"OpenVINO": measure}


def main():
    import openvino
    import torch
    from transformers import AutoModel

    repo, threads = sys.argv[1:]

    class Tile(torch.nn.Module):
        def __init__(self):
            super().__init__()
            model = AutoModel.from_pretrained(repo, dtype=torch.float32, attn_implementation="sdpa")
            self.vision, self.connector = model.vision_model, model.connector

        def forward(self, pixels):
            embeddings = self.vision.embeddings
            patches = embeddings.patch_embedding(pixels).flatten(2).transpose(1, 2)
            hidden = self.vision.encoder(patches + embeddings.position_embedding.weight)[0]
            return self.connector(self.vision.post_layernorm(hidden))

    pixels = torch.rand(1, 3, 512, 512)
    with torch.no_grad():
        graph = openvino.convert_model(Tile().eval(), example_input=pixels, input=[pixels.shape])
    compiled = openvino.compile_model(graph, "CPU", {"INFERENCE_NUM_THREADS": threads})
    for _ in sys.stdin:
        started = time.perf_counter()
        compiled(pixels.numpy())
        print(time.perf_counter() - started, flush=True)


if __name__ == "__main__":
    main()
