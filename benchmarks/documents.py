"""How well and how fast `parse` reads pages of software manuals.

The pages come from five manuals. Unzip these files of Debian 12's packages into the folder for --manuals:
bashref.pdf (bash-doc), R-intro.pdf (r-doc-pdf), debian-reference.en.pdf (debian-reference-en),
policy.pdf (debian-policy) and gnuplot.pdf (gnuplot-doc).
"""

import html
import io
import re
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import mean, median
from tempfile import mkdtemp

import pypdfium2

import llamavision as lv
from benchmarks.support.harness import row, table
from benchmarks.support.rivals import LLAMA_SERVER, chat, llama_server, question
from llamavision._tasks.parse.doctags import read_doctags
from llamavision._tasks.parse.framing import Frame, FramedPage
from tests.documents.samples import SCRIPT, numbered
from tests.documents.similarity import word_similarity
from tests.scripted import write_scripted

MANUALS = ["bashref.pdf", "R-intro.pdf", "debian-reference.en.pdf", "policy.pdf", "gnuplot.pdf"]
PAGES_AT_ONCE = 4  # as `parse` takes in the default context


def add_arguments(parser):
    parser.add_argument("--manuals", type=Path, help="the folder that holds them")
    parser.add_argument("--numbers", type=int, nargs="+", default=[40, 60], help="the pages of each manual")


def load(run, **settings):
    if not run.quick:
        return lv.load("granite-docling", **settings)
    # Each has a folder of its own, since a loaded model's file must not be written again.
    return lv.load(write_scripted(Path(mkdtemp(dir=run.scratch)), SCRIPT, doctags=True), **settings)


def read_pages(run):
    """The pages by name. They are joined in one PDF, so that they can share batches."""
    if run.quick:
        return dict(enumerate(lv.Document(numbered(2))))
    if not run.manuals:
        sys.exit("Name the manuals' folder with --manuals. --help says what it must hold.")
    joined = pypdfium2.PdfDocument.new()
    for name in MANUALS:
        joined.import_pages(pypdfium2.PdfDocument(run.manuals / name), [number - 1 for number in run.numbers])
    joined.save(file := io.BytesIO())
    names = [f"{name} {number}" for name in MANUALS for number in run.numbers]
    return dict(zip(names, lv.Document(file), strict=True))


def score(text, page):
    return word_similarity(text, page.text.replace("-\n", ""))


def score_blocks(blocks, page):
    return score(" ".join(block.text for block in blocks), page)


def accuracy(run):
    """The similarity of each page's words, in order, to its text layer."""
    pages, scores = read_pages(run), []
    table("Page", "Tokens", "Blocks' text", "Markdown", "Error")
    with load(run) as model:
        for (name, page), parsed in zip(pages.items(), model.parse(list(pages.values())), strict=True):
            markdown = html.unescape(re.sub("<!--.*?-->", "", parsed.markdown))
            scores.append([score_blocks(parsed.blocks, page), score(markdown, page)])
            row(name, len(parsed.reply.tokens), *(f"{one:.3f}" for one in scores[-1]), parsed.error or "")
    for name, average in {"Mean": mean, "Median": median}.items():
        row(name, "", *(f"{average(column):.3f}" for column in zip(*scores, strict=True)), "")


def parse_with(model, group):
    return [page.reply.text for page in model.parse(group)]


def parse_with_server(url, requests, group):
    with ThreadPoolExecutor(PAGES_AT_ONCE) as pool:
        results = pool.map(partial(chat, url, max_tokens=2000, cache_prompt=False), map(requests.get, group))
    return [result["choices"][0]["message"]["content"] for result in results]


def framed(page, task):
    return FramedPage(page, Frame.of(page, task, page._pages.text_turns(page.number - 1)))


def server_request(model, page):
    """Holds the very picture that `parse` shows the model, so that both cut the same tiles."""
    encoder = model._pipeline.builder.encoder
    task = encoder.family.page_task
    return question(task.prompt, encoder.read(framed(page, task), task.detail).pixels)


def speed(run):
    """The contestants take turns, on four pages at a time."""
    pages, totals, doctags = list(read_pages(run).values()), defaultdict(float), defaultdict(list)
    with ExitStack() as stack:
        on, off = (stack.enter_context(load(run, speculate=one)) for one in (True, False))
        contestants = {"llamavision": partial(parse_with, on), "speculate=False": partial(parse_with, off)}
        if LLAMA_SERVER:
            flags = "--special", "--parallel", str(PAGES_AT_ONCE), "--kv-unified", "--cache-ram", "0"
            url = stack.enter_context(llama_server(on.files, *flags))
            requests = {page: server_request(on, page) for page in pages}
            contestants["llama-server"] = partial(parse_with_server, url, requests)
        for turn, first in enumerate(range(0, len(pages), PAGES_AT_ONCE)):
            for name in reversed(contestants) if turn % 2 else contestants:
                started = time.perf_counter()
                doctags[name] += contestants[name](pages[first : first + PAGES_AT_ONCE])
                totals[name] += time.perf_counter() - started

    table("Contestant", "Seconds a page", "Against llamavision", "The model's own text")
    for name, total in totals.items():
        texts = (" ".join(part.all_text for part in read_doctags(text)) for text in doctags[name])
        similarity = mean(map(score, texts, pages))
        row(name, f"{total / len(pages):.1f}", f"{total / totals['llamavision']:.2f}", f"{similarity:.3f}")


PARTS = [accuracy, speed]
