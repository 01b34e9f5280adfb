"""Records what a release stores and serves, for later versions to be tested against.

Run it once for each release, with that release installed, from this checkout:

    python -I tests/release/record.py COMMIT

It writes into the folder named COMMIT. Also copy that commit's surface.txt there. Never record one again.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import llamavision as lv

REPO = "tiny/smolvlm"
SCHEMA = '{"type": "integer", "minimum": 0, "maximum": 9}'
# The flags of each batch output. Together they give every flag that the settings hash covered at first.
BATCHES = {
    "default": "",
    "sampled": "--detail low --max-tokens 3 --temperature 0.5 --top-k 4 --top-p 0.9 --min-p 0.1 "
    "--repeat-penalty 1.1 --seed 7 --stop a --stop b --regex [0-9]+ --system Count. --timeout 100",
    "schema": "--detail 4 --schema schema.json",
    "grammar": "--grammar digit.gbnf",
    "scored": "--option yes --option no",
}


def batch_arguments(name):
    model = f"-m {REPO} --chat-template chatml --context-size 256 --threads 1 -q"
    return f"batch photos What? -o {name}.jsonl {model} {BATCHES[name]}".split()


def picture(seed):
    return np.random.default_rng(seed).integers(0, 256, (24, 40, 3), dtype=np.uint8)


def routes(model):
    from llamavision.server import create_app

    return sorted(f"{method} {route.path}" for route in create_app(model).routes for method in route.methods)


def record(target):
    # After importing llamavision, so that the installed release is used and not this checkout.
    sys.path.append(str(Path(__file__).parents[2]))
    from tests.store.hub import Hub
    from tests.store.samples import contents, write_smolvlm_checkpoint

    with tempfile.TemporaryDirectory() as scratch, Hub() as hub:
        hub.publish(REPO, contents(write_smolvlm_checkpoint(Path(scratch, "checkpoint"))))
        stored = Path(scratch, "stored")
        (stored / "photos").mkdir(parents=True)
        os.chdir(stored)
        os.environ.update(
            HF_ENDPOINT=hub.url, HF_HUB_CACHE=f"{scratch}/hub", LLAMAVISION_CACHE="cache", no_proxy="*"
        )

        Path("schema.json").write_text(SCHEMA)
        Path("digit.gbnf").write_text("root ::= [0-9]\n")
        for seed, name in enumerate(["a.png", "b.png"]):
            Image.fromarray(picture(seed)).save(f"photos/{name}")
        for name in BATCHES:
            subprocess.run([sys.executable, "-I", "-m", "llamavision", *batch_arguments(name)], check=True)

        with lv.load(REPO, chat_template="chatml", threads=1) as model:
            encoded = model.encode_image(picture(0))
            encoded.save("encoded.safetensors")
            prompt = model.prepare("What?", encoded)
            with model.sequence() as sequence:
                logits = model.decode_batch({sequence: prompt})[0]
            np.savez("expected.npz", embeddings=encoded.embeddings, tokens=prompt.tokens, logits=logits)
            (target / "routes.json").write_text(json.dumps(routes(model), indent=0) + "\n")
        shutil.make_archive(target / "stored", "zip", stored)
        hub.shutdown()


if __name__ == "__main__":
    folder = Path(__file__).resolve().with_name(sys.argv[1])
    folder.mkdir()
    record(folder)
