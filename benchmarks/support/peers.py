"""Runs one other library in a process of its own, as each brings its own ggml or thread pool.

Usage: peers.py NAME REPO MODEL MMPROJ THREADS. Each line of input is a JSON request, which is usually a list
of messages. Each line of output has the seconds that it took, and a result such as the prompt's length.
"""

import base64
import io
import json
import os
import sys
import time
from functools import partial

MAX_TOKENS = 16


def llama_cpp_python(repo, model, mmproj, threads):
    from llama_cpp import Llama
    from llama_cpp.llama_chat_format import MTMDChatHandler

    handler = MTMDChatHandler(mmproj, verbose=False)
    options = {"n_ctx": 8192, "n_threads": threads, "n_threads_batch": threads, "flash_attn": True}
    llama = Llama(model, chat_handler=handler, verbose=False, **options)
    complete = partial(llama.create_chat_completion, max_tokens=MAX_TOKENS, temperature=0)
    return lambda messages: complete(messages)["usage"]["prompt_tokens"]


def xllamacpp(repo, model, mmproj, threads):
    import xllamacpp

    params = xllamacpp.CommonParams()
    params.model.path, params.mmproj.path, params.n_ctx = model, mmproj, 8192
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = threads
    params.flash_attn_type = xllamacpp.llama_flash_attn_type.LLAMA_FLASH_ATTN_TYPE_ENABLED
    complete = xllamacpp.Server(params).handle_chat_completions
    options = {"max_tokens": MAX_TOKENS, "temperature": 0}
    return lambda messages: complete({"messages": messages, **options})["usage"]["prompt_tokens"]


def transformers(repo, model, mmproj, threads, split=True):
    import torch
    from PIL import Image
    from transformers import AutoModelForImageTextToText, AutoProcessor

    torch.set_num_threads(threads)
    processor = AutoProcessor.from_pretrained(repo, do_image_splitting=split)
    # Without AVX-512, bfloat16 is far slower.
    dtype = torch.bfloat16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else torch.float32
    network = AutoModelForImageTextToText.from_pretrained(repo, dtype=dtype, attn_implementation="sdpa")

    def answer(messages):
        picture, text = messages[0]["content"]
        image = Image.open(io.BytesIO(base64.b64decode(picture["image_url"]["url"].partition(",")[2])))
        turn = [{"role": "user", "content": [{"type": "image"}, text]}]
        prompt = processor.apply_chat_template(turn, add_generation_prompt=True)
        inputs = processor(text=prompt, images=[image], return_tensors="pt").to(dtype)
        with torch.inference_mode():
            network.generate(**inputs, max_new_tokens=MAX_TOKENS, do_sample=False)
        return inputs["input_ids"].shape[1]

    return answer


def transformers_siglip(repo, model, mmproj, threads):
    """Embeds a list of paths and a list of texts. The request also names the library that resizes."""
    import torch
    from PIL import Image
    from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

    network, tokenizer = AutoModel.from_pretrained(repo), AutoTokenizer.from_pretrained(repo)

    def embed(request):
        paths, texts, backend = request
        processor = AutoImageProcessor.from_pretrained(repo, backend=backend)
        pixels = processor([Image.open(path).convert("RGB") for path in paths], return_tensors="pt")
        tokens = tokenizer(texts, padding="max_length", max_length=64, return_tensors="pt")
        with torch.inference_mode():
            output = network(tokens["input_ids"], pixels["pixel_values"])
        return output.image_embeds.tolist(), output.text_embeds.tolist()

    return embed


def compile_with_openvino(network, pixels, threads):
    import openvino
    import torch

    with torch.no_grad():
        graph = openvino.convert_model(network.eval(), example_input=pixels, input=[pixels.shape])
    # When it is limited to AVX2 it would still choose BF16, for which it then has no kernels.
    limit = {"INFERENCE_PRECISION_HINT": "f32"} if os.environ.get("ONEDNN_MAX_CPU_ISA") == "AVX2" else {}
    compiled = openvino.compile_model(graph, "CPU", {"INFERENCE_NUM_THREADS": threads} | limit)
    return partial(compiled, pixels.numpy())


def openvino_siglip(repo, model, mmproj, threads):
    """Embeds as many batches of eight pictures as the request says."""
    import torch
    from transformers import AutoModel

    class Tower(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.vision = AutoModel.from_pretrained(repo, attn_implementation="sdpa").vision_model

        def forward(self, pixels):
            return self.vision(pixels).pooler_output

    side = (tower := Tower()).vision.config.image_size
    embed = compile_with_openvino(tower, torch.rand(8, 3, side, side), threads)
    return lambda n_batches: sum(len(embed()[0]) for _ in range(n_batches))


def openvino_tile(repo, model, mmproj, threads):
    """Encodes one tile of SmolVLM, whatever the messages are."""
    import torch
    from transformers import AutoModel

    class Tile(torch.nn.Module):
        def __init__(self):
            super().__init__()
            network = AutoModel.from_pretrained(repo, dtype=torch.float32, attn_implementation="sdpa")
            self.vision, self.connector = network.vision_model, network.connector

        def forward(self, pixels):
            embeddings = self.vision.embeddings
            patches = embeddings.patch_embedding(pixels).flatten(2).transpose(1, 2)
            hidden = self.vision.encoder(patches + embeddings.position_embedding.weight)[0]
            return self.connector(self.vision.post_layernorm(hidden))

    encode = compile_with_openvino(Tile(), torch.rand(1, 3, 512, 512), threads)
    return lambda messages: encode()[0].shape[1]


PEERS = {
    "llama-cpp-python": llama_cpp_python,
    "xllamacpp": xllamacpp,
    "transformers": transformers,
    "transformers-unsplit": partial(transformers, split=False),
    "transformers-siglip": transformers_siglip,
    "openvino-tile": openvino_tile,
    "openvino-siglip": openvino_siglip,
}


def main():
    name, repo, model, mmproj, threads = sys.argv[1:]
    # The peers print; only the results may reach the pipe.
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    answer = PEERS[name](repo, model, mmproj, int(threads))
    print("ready", file=results, flush=True)
    for line in sys.stdin:
        started = time.perf_counter()
        result = answer(json.loads(line))
        print(json.dumps([time.perf_counter() - started, result]), file=results, flush=True)


if __name__ == "__main__":
    main()
