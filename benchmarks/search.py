"""The embedder's speed and accuracy, a large index's speed and memory, and how well the cut-off works.

With PEER_PYTHON, OpenVINO takes part in `pictures`, and transformers in `accuracy`.
`accuracy` and `cutoff` need --photos, a clone of github.com/EliSchwartz/imagenet-sample-images.
"""

import io
import json
import time
from contextlib import ExitStack
from functools import partial
from itertools import count
from operator import truediv
from pathlib import Path

import numpy as np
from PIL import Image

import llamavision as lv
from benchmarks.support.harness import in_new_process, row, seconds, seconds_and_mib, table
from benchmarks.support.rivals import PEER_PYTHON, peer
from tests.media.videos import with_noise
from tests.pictures import CAT, COFFEE, ROCKET, SIGLIP_2
from tests.tiny.siglip import write_siglip

MODEL = SIGLIP_2
QUERY = "a dog on grass"


def add_arguments(parser):
    parser.add_argument("--photos", type=Path, help="a folder of photos, named like n01514859_hen.JPEG")
    parser.add_argument("--queries", type=Path, default=Path(__file__).with_name("support") / "queries.json")
    parser.add_argument("--jpegs", type=Path, help="a folder of 12-megapixel JPEGs (default: generated ones)")


def source(run):
    if not run.quick:
        return run.model
    return lv.convert(write_siglip(run.scratch / "siglip"), run.scratch, overwrite=True, progress=False).model


def load(run, **settings):
    return lv.load_embedder(source(run), progress=False, **settings)


def write_jpegs(run):
    """The example photos, enlarged and given enough grain to take as many bytes as a phone's."""
    (folder := run.scratch / "jpegs").mkdir()
    for seed, path in enumerate([CAT, COFFEE, ROCKET]):
        large = np.asarray(Image.open(path).convert("RGB").resize(run.size((4032, 3024), quick=(403, 302))))
        Image.fromarray(with_noise(large, seed, 7)).save(file := io.BytesIO(), "JPEG", quality=90)
        for copy in range(16):  # an index embeds equal files only once
            (folder / f"{seed}-{copy}.jpg").write_bytes(file.getvalue() + bytes(copy))
    time.sleep(run.size(2, quick=0))  # a file that is newer than this is read twice
    return folder


def pictures(run):
    folder, names = run.jpegs or write_jpegs(run), count()
    files = sorted(folder.iterdir())
    default, exact = load(run), load(run, precision="16-bit")
    squares = [default._siglip.fit(CAT)] * 32

    def embed(embedder):
        return 1000 * seconds(lambda: embedder.embed_images(squares)) / len(squares)

    def add():
        with lv.Index(run.scratch / f"{next(names)}.db", default) as index:
            return 1000 * seconds(lambda: index.add(folder, progress=False)) / len(files)

    megabytes = np.mean([file.stat().st_size for file in files]) / 1e6
    indexing = f"llamavision, indexing JPEGs of {megabytes:.1f} MB"
    contestants = {
        "llamavision": partial(embed, default),
        "llamavision, 16-bit": partial(embed, exact),
        indexing: add,
    }
    with ExitStack() as stack:
        if PEER_PYTHON:
            openvino = stack.enter_context(peer("openvino-siglip", run.model))
            contestants["OpenVINO"] = lambda: 1000 * truediv(*openvino(4))
        samples = run.interleave(contestants, rounds=9)
    table("Contestant", "ms for a picture", "Speed against llamavision's")
    speeds = {name: samples["llamavision"].median / sample.median for name, sample in samples.items()}
    for name, sample in samples.items():
        row(name, f"{sample:.1f}", f"{speeds[name]:.2f}")
    run.expect(speeds.get("OpenVINO", 0) <= 1 / 1.2, "pictures embed 1.2 times as fast as in OpenVINO")
    run.expect(speeds[indexing] >= 0.6, "large JPEGs are indexed at 60% of that rate")


def first_query(model, path):
    """The text tower is loaded first, so that only the index is measured."""
    embedder = lv.load_embedder(model)
    embedder.embed_texts(QUERY)
    return seconds_and_mib(partial(lv.Index(path, embedder).search, QUERY))


def query(run):
    embedder, n_pictures, path = load(run), run.size(100_000, quick=1000), run.scratch / "large.db"
    real, random = embedder.embed_images([CAT, COFFEE, ROCKET]), np.random.default_rng(0)
    index = lv.Index(path, embedder)
    for start in range(0, n_pictures, 1000):
        vectors = real[random.integers(3, size=1000)] + random.normal(0, 0.02, (1000, embedder.width))
        batch = {
            "path": [f"/photos/{start + n}.jpg" for n in range(1000)],
            "embedder": [embedder.fingerprint] * 1000,
        }
        batch |= {"embedding": vectors / np.linalg.norm(vectors, axis=1, keepdims=True)}
        index.add_vectors(batch | dict.fromkeys(["sha256", "error"], ("",) * 1000))
    work = {
        "Embedding the text": partial(embedder.embed_texts, QUERY),
        "A query with no hit": partial(index.search, QUERY),
        "A query that a third of the pictures fit": partial(index.search, "a cat"),
    }
    samples = run.interleave(
        {name: lambda one=one: 1000 * seconds(one) for name, one in work.items()}, rounds=15
    )
    table(f"With {n_pictures:,} pictures", "ms", "Against embedding the text")
    for name, sample in samples.items():
        ratio = sample.median / samples["Embedding the text"].median
        row(name, f"{sample:.1f}", f"{ratio:.2f}")
        run.expect(ratio <= 2, "a query takes at most twice as long as embedding its text")

    took, grown = in_new_process(first_query, source(run), path)
    as_floats = n_pictures * embedder.width * 4 / 2**20
    table("First query, seconds", "Memory that it adds, MiB", "The vectors as float32, MiB", "The file, MiB")
    row(f"{took:.2f}", f"{grown:.0f}", f"{as_floats:.0f}", f"{path.stat().st_size / 2**20:.0f}")
    run.expect(grown <= as_floats, "memory grows by no more than the vectors")


def list_photos(run):
    """Each photo with its class. If the queries' file names some photos, only those are taken."""
    if run.quick:
        return {CAT: "cat", COFFEE: "coffee", ROCKET: "rocket"}
    if not run.photos:
        raise SystemExit("This part needs --photos.")
    wanted = tuple(json.loads(run.queries.read_text("utf-8")).get("photos", [""]))
    paths = sorted(path for path in run.photos.iterdir() if path.name.startswith(wanted))
    return {path: path.stem.partition("_")[2].replace("_", " ") for path in paths}


def accuracy(run):
    photos = list_photos(run)
    texts = [f"this is a photo of {name.lower()}." for name in photos.values()]
    results = {}
    if PEER_PYTHON:
        with peer("transformers-siglip", run.model) as transformers:
            # Its two ways to resize round differently. llamavision resizes with Pillow, as the first does.
            for name, backend in (
                ("transformers", "pil"),
                ("transformers, resizing with torchvision", "torchvision"),
            ):
                results[name] = list(map(np.array, transformers([list(map(str, photos)), texts, backend])[1]))
    for precision in "16-bit", "auto":
        with load(run, precision=precision) as embedder:
            results[precision] = embedder.embed_images(list(photos)), embedder.embed_texts(texts)

    def top_1(name):
        images, labels = results[name]
        return 100 * np.mean((images @ labels.T).argmax(1) == np.arange(len(photos)))

    reference = next(iter(results))
    table(
        f"On {len(photos)} photos", "Top-1, %", f"Mean cosine to {reference}", "Worst picture", "Worst text"
    )
    for name, vectors in results.items():
        images, labels = (
            (ours * theirs).sum(1) for ours, theirs in zip(vectors, results[reference], strict=True)
        )
        row(
            name, f"{top_1(name):.1f}", *(f"{one:.5f}" for one in (images.mean(), images.min(), labels.min()))
        )
        run.expect(abs(top_1(name) - top_1(reference)) <= 1, "top-1 is within one point of transformers'")
        run.expect(name != "16-bit" or min(*images, *labels) >= 0.999, "16 bits have a cosine of 0.999")


def cutoff(run):
    photos = list_photos(run)
    with lv.Index(run.scratch / "photos.db", load(run)) as index:
        index.add(photos, progress=False)
        table("Queries", "Present things with a hit", "Absent things with none")
        for name, queries in json.loads(run.queries.read_text("utf-8"))["queries"].items():
            right = [
                [bool(index.search(one)) == (kind == "present") for one in queries[kind]]
                for kind in ("present", "absent")
            ]
            row(name, *(f"{sum(one)} of {len(one)}" for one in right))
            run.expect(min(map(np.mean, right)) >= 0.9, f"nine in ten queries are right ({name})")


PARTS = [pictures, query, accuracy, cutoff]
