"""How well and how fast real pages are parsed, and whether memory grows with a document's length.

    python -m benchmarks.documents pages|embeddings FOLDER
    python -m benchmarks.documents memory

FOLDER holds the manuals below, from Debian 12's packages of these names, unzipped.
"""

import argparse
import html
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import mean

import psutil
from PIL import Image
from reportlab.lib.utils import ImageReader

import llamavision as lv
from benchmarks.accuracy import embeddings
from tests.documents.samples import SCRIPT, drawn
from tests.documents.similarity import word_similarity
from tests.pictures import noise
from tests.scripted import write_scripted

MANUALS = {
    "bashref.pdf": "bash-doc",
    "R-intro.pdf": "r-doc-pdf",
    "debian-reference.en.pdf": "debian-reference-en",
    "policy.pdf": "debian-policy",
    "gnuplot.pdf": "gnuplot-doc",
}


def real_pages(folder, numbers):
    """As one PDF, so that they share batches."""
    import pypdfium2

    joined = pypdfium2.PdfDocument.new()
    for name in MANUALS:
        joined.import_pages(pypdfium2.PdfDocument(folder / name), [number - 1 for number in numbers])
    with tempfile.TemporaryFile() as file:
        joined.save(file)
        return lv.Document(file)


def pages(folder, numbers):
    document, model, scores = real_pages(folder, numbers), lv.load("granite-docling"), []
    started = time.perf_counter()
    parsed = list(model.parse(document))
    seconds = time.perf_counter() - started
    print("| Page | Tokens | Blocks | Markdown |\n|---|---|---|---|")
    names = [f"{name} {number}" for name in MANUALS for number in numbers]
    for name, page, result in zip(names, document, parsed, strict=True):
        truth = page.text.replace("-\n", "")
        markdown = html.unescape(re.sub("<!--.*?-->", "", result.markdown))
        scores.append(
            [word_similarity(read, truth) for read in (" ".join(one.text for one in result.blocks), markdown)]
        )
        shown = " | ".join(f"{score:.3f}" for score in scores[-1])
        print(f"| {name} | {len(result.reply.tokens)} | {shown} | {result.error or ''}")
    print(f"| Mean | | {' | '.join(f'{mean(column):.3f}' for column in zip(*scores, strict=True))} |")
    print(f"{seconds / len(parsed):.1f} s a page")


def compare_embeddings(folder, numbers):
    document = real_pages(folder, numbers)
    exact = embeddings(lv.load("granite-docling:F32"), document)
    for name, options in {
        "stock": {"accelerate": False},
        "default": {},
        "int8": {"precision": "int8"},
    }.items():
        cosines = (embeddings(lv.load("granite-docling", **options), document) * exact).sum(1)
        low = f"{(cosines < 0.999).sum()} of {len(cosines)} under 0.999"
        print(f"{name}: mean {cosines.mean():.5f}, worst {cosines.min():.5f}, {low}")


def peak_memory(command):
    """Of the command and its helper processes together, in MB."""
    peak = 0
    with subprocess.Popen(command) as run:
        while run.poll() is None:
            with suppress(psutil.Error):
                process = psutil.Process(run.pid)
                peak = max(peak, sum(one.memory_full_info().pss for one in [process, *process.children()]))
            time.sleep(0.02)
    assert not run.returncode
    return peak / 1e6


def scan(seed):
    """A page with a picture of its own, of half a megabyte."""
    return lambda canvas: canvas.drawImage(
        ImageReader(Image.fromarray(noise(seed, 350, 400))), 0, 0, 595, 842
    )


def memory():
    with tempfile.TemporaryDirectory() as name:
        folder, peaks = Path(name), {}
        model = write_scripted(folder, SCRIPT, doctags=True).model
        for n_pages in (50, 500):
            (pdf := folder / "scan.pdf").write_bytes(drawn(*map(scan, range(n_pages))))
            words = ["parse", pdf, "-o", folder / "out.md", "-m", model, "-q"]
            peaks[n_pages] = peak_memory([sys.executable, "-m", "llamavision", *words])
            print(f"{n_pages} pages, {pdf.stat().st_size / 1e6:.0f} MB on disk: {peaks[n_pages]:.0f} MB")
    print(f"Ratio: {peaks[500] / peaks[50]:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["pages", "embeddings", "memory"])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--numbers", type=int, nargs="+", default=[40, 60], help="the pages of each manual")
    arguments = parser.parse_args()
    if arguments.what == "memory":
        memory()
    else:
        {"pages": pages, "embeddings": compare_embeddings}[arguments.what](
            arguments.folder, arguments.numbers
        )


if __name__ == "__main__":
    main()
