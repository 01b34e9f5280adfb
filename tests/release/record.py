"""Records what a release stores, for later versions to be tested against.

Run it once for each release, with that release installed, from this checkout:

    python -I tests/release/record.py COMMIT

It writes stored.zip into the folder named COMMIT. Never record a release again.
"""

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
FIELDS = '{"type": "object", "properties": {"wet": {"type": "boolean"}, "sky": {"enum": ["blue", "grey"]}}}'
# Each batch output's folder, question and flags. `photos` has pictures alone. `mixed` also has documents, a
# name that is not ASCII, and a picture that fails.
BATCHES = {
    "default": "photos What?",
    "sampled": "photos What? --detail low --max-tokens 3 --temperature 0.5 --top-k 4 --top-p 0.9 --min-p 0.1 "
    "--repeat-penalty 1.1 --seed 7 --stop a --stop b --regex [0-9]+ --system Count. --timeout 100",
    "schema": "photos What? --detail 4 --schema schema.json",
    "grammar": "photos What? --grammar digit.gbnf",
    "scored": "photos What? --option yes --option no",
    "pages": "mixed What? --detail low --max-tokens 3",
    "scored-pages": "mixed What? --detail low --option yes --option no",
    "extracted": "mixed --detail low --extract fields.json --context-size 2048",
}
# Each parse output's document and flags. Runs on long.pdf are killed, and broken.pdf has a page that fails.
PARSES = {
    "whole.json": "mixed/report.pdf",
    "whole.jsonl": "mixed/report.pdf --dpi 72",
    "killed.md": "long.pdf",
    "killed.json": "long.pdf --dpi 72 --detail low --max-tokens 50 --temperature 0.1 --seed 7 --system Read.",
    "failed.json": "broken.pdf",
}
LONG_PAGES = 24


def batch_arguments(name):
    model = f"-m {REPO} --chat-template chatml --context-size 256 --threads 1 -q"
    return f"batch -o {name}.jsonl {model} {BATCHES[name]}".split()


def parse_arguments(name):
    return f"parse {PARSES[name]} -o {name} -m reader/model.gguf --threads 1 -q".split()


def picture(seed):
    return np.random.default_rng(seed).integers(0, 256, (24, 40, 3), dtype=np.uint8)


def command(arguments):
    return [sys.executable, "-I", "-m", "llamavision", *arguments]


def record_batches():
    from tests.documents.samples import noisy_tiff, numbered

    Path("schema.json").write_text(SCHEMA)
    Path("fields.json").write_text(FIELDS)
    Path("digit.gbnf").write_text("root ::= [0-9]\n")
    for seed, path in enumerate(map(Path, ["photos/a.png", "photos/b.png", "mixed/more/crème.png"])):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture(seed)).save(path)
    Path("mixed/report.pdf").write_bytes(numbered(3))
    Path("mixed/scan.tif").write_bytes(noisy_tiff(2))
    Path("mixed/empty.png").touch()
    for name in BATCHES:
        subprocess.run(command(batch_arguments(name)), check=True)


def record_parses():
    from tests.documents.samples import SCRIPT, numbered, with_broken_page
    from tests.engine.tools import wait_until
    from tests.scripted import write_scripted

    write_scripted(Path("reader"), SCRIPT, doctags=True)
    Path("long.pdf").write_bytes(numbered(LONG_PAGES))
    Path("broken.pdf").write_bytes(with_broken_page(3, 2))
    for name in PARSES:
        with subprocess.Popen(command(parse_arguments(name))) as run:
            if name.startswith("killed"):
                wait_until(lambda out=Path(name): out.exists() and out.read_text().count("They flow.") > 3)
                run.kill()
        assert (run.returncode == 0) == name.startswith("whole")


def record_encoding():
    with lv.load(REPO, chat_template="chatml", threads=1) as model:
        encoded = model.encode_image(picture(0))
        encoded.save("encoded.safetensors")
        prompt = model.prepare("What?", encoded)
        with model.sequence() as sequence:
            logits = model.decode_batch({sequence: prompt})[0]
        np.savez("expected.npz", embeddings=encoded.embeddings, tokens=prompt.tokens, logits=logits)


def record_index():
    """The index has a picture, a video, a document and a bad file. Its embedder is converted beside it."""
    from tests.documents.samples import numbered
    from tests.media.videos import write_video
    from tests.pictures import patches
    from tests.tiny.siglip import write_siglip

    (folder := Path("album")).mkdir()
    Image.fromarray(patches(0)).save(folder / "photo.png")
    write_video(folder / "clip.mp4", map(patches, [1, 1, 2]), fps=1)
    (folder / "report.pdf").write_bytes(numbered(3))
    (folder / "empty.png").touch()
    with tempfile.TemporaryDirectory() as scratch:
        files = lv.convert(write_siglip(Path(scratch, "siglip")), ".", progress=False)
    with lv.load_embedder(files, threads=1) as embedder, lv.Index("index.sqlite", embedder) as index:
        index.add(folder, progress=False)


def record(target):
    # After importing llamavision, so that the installed release is used and not this checkout.
    sys.path.append(str(Path(__file__).resolve().parents[2]))
    from tests.store.hub import Hub
    from tests.store.samples import contents, write_smolvlm_checkpoint

    with tempfile.TemporaryDirectory() as scratch, Hub() as hub:
        hub.publish(REPO, contents(write_smolvlm_checkpoint(Path(scratch, "checkpoint"))))
        (stored := Path(scratch, "stored")).mkdir()
        os.chdir(stored)
        os.environ.update(
            HF_ENDPOINT=hub.url, HF_HUB_CACHE=f"{scratch}/hub", LLAMAVISION_CACHE="cache", no_proxy="*"
        )
        record_batches()
        record_parses()
        record_encoding()
        record_index()
        shutil.make_archive(target / "stored", "zip", stored)
        hub.shutdown()


if __name__ == "__main__":
    folder = Path(__file__).resolve().with_name(sys.argv[1])
    folder.mkdir()
    record(folder)
