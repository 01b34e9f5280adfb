"""How well `parse` checks and mends the pages of any PDFs.

Give it a folder of PDFs. Each page's text layer is taken as the truth, so name with --skip the files whose
layer is missing, broken or from OCR.
"""

import io
import sys
import time
import warnings
from collections import defaultdict
from pathlib import Path
from statistics import mean

import pypdfium2

import llamavision as lv
from benchmarks.documents import PAGES_AT_ONCE, framed, load
from benchmarks.support.harness import row, table
from llamavision._tasks.parse.doctags import read_doctags
from llamavision._tasks.parse.markdown import to_markdown
from tests.documents.samples import as_pdf, back_of, numbered, scan_of
from tests.documents.similarity import lost_and_gained

SCAN_DPI = 200
# A page is good if it loses and gains at most the first share of its words, and bad from the second up.
GOOD, BAD = 0.05, 0.2


def add_arguments(parser):
    parser.add_argument("--pdfs", type=Path, help="the folder that holds them")
    parser.add_argument("--numbers", type=int, nargs="+", default=[2, 4, 6, 8], help="the pages of each file")
    parser.add_argument("--skip", nargs="+", default=[], metavar="NAME", help="how these files' names start")
    warnings.filterwarnings("ignore", "Page ")


def read_pages(run, dpi=None):
    """The pages by name. They are joined in one PDF, so that they can share batches."""
    if run.quick:
        return dict(enumerate(lv.Document(numbered(1), dpi=dpi and 50)))
    if not run.pdfs:
        sys.exit("Name a folder of PDFs with --pdfs.")
    joined, names = pypdfium2.PdfDocument.new(), []
    for path in sorted(run.pdfs.glob("*.pdf")):
        if not path.name.startswith(tuple(run.skip)):
            pdf = pypdfium2.PdfDocument(path)
            for number in (number for number in run.numbers if number <= len(pdf)):
                joined.import_pages(pdf, [number - 1])
                names.append(f"{path.stem[:20]} {number}")
    joined.save(file := io.BytesIO())
    return dict(zip(names, lv.Document(file, dpi=dpi), strict=True))


def spread(pages, count):
    """That many of the pages, at even steps."""
    names = list(pages)
    return {name: pages[name] for name in (names[at * len(names) // count] for at in range(count))}


def scans(pages, degrees=0):
    images = (scan_of(page).rotate(degrees, expand=True) for page in pages)
    return lv.Document(as_pdf(*images, dpi=SCAN_DPI))


def report(title, pages, results):
    """Prints each page's figures. Returns how far each is from its true words, from 0 up."""
    table(title, "Words lost", "Words gained", "Warnings")
    errors = []
    for (name, page), parsed in zip(pages.items(), results, strict=True):
        lost, gained = lost_and_gained(parsed.blocks, page.text)
        row(name, f"{lost:.1%}", f"{gained:.1%}", " ".join([parsed.error or "", *parsed.warnings]))
        errors.append(max(lost, gained))
    return errors


def score(parsed, page):
    """From 0 to 100. The words that are right, as a share of the mean of those printed and those read."""
    lost, gained = lost_and_gained(parsed.blocks, page.text)
    return 100 * (1 - lost) / (1 + (gained - lost) / 2)


def layer(run):
    """The pages as they are."""
    pages = read_pages(run)
    with load(run) as model:
        results = list(model.parse(list(pages.values())))
    errors = report("With the text layer", pages, results)
    print(f"\n{sum(error <= GOOD for error in errors)} of {len(pages)} pages are good.")
    run.expect(max(errors) <= GOOD, "no page loses or gains over 5% of its words")
    run.expect(not any(page.error for page in results), "no page is incomplete")


def no_layer(run):
    """Scans of the pages. Those that go wrong should say so, and the others should not."""
    pages = read_pages(run, SCAN_DPI)
    with load(run) as model:
        results = list(model.parse(scans(pages.values())))
    errors = report("Scanned", pages, results)
    warned = defaultdict(list)
    for error, page in zip(errors, results, strict=True):
        warned["Good" if error <= GOOD else "Bad" if error >= BAD else "Between"] += [
            bool(page.warnings or page.error)
        ]
    table("Pages", "Count", "With a warning")
    for kind in "Good", "Between", "Bad":
        row(kind, len(warned[kind]), sum(warned[kind]))
    run.expect(sum(warned["Bad"]) >= 0.8 * len(warned["Bad"]), "four in five bad pages get a warning")
    run.expect(sum(warned["Good"]) <= 0.1 * len(warned["Good"]), "at most one in ten good pages gets one")


def turns(run):
    """Ten of the scans at each quarter turn, and the blank backs of the same sheets."""
    pages, means = list(spread(read_pages(run, SCAN_DPI), 10).values()), []
    table("Turned by", "Mean score", "Each page's", "The turn that `parse` gave each")
    with load(run) as model:
        for degrees in 0, 90, 180, 270:
            results = list(model.parse(scans(pages, degrees)))
            scores = list(map(score, results, pages))
            means.append(mean(scores))
            row(degrees, f"{means[-1]:.1f}", list(map(round, scores)), [page.rotation for page in results])
        backs = list(model.parse(as_pdf(*map(back_of, pages, range(len(pages))), dpi=SCAN_DPI)))
    n_with_text = sum(bool(page.markdown or page.blocks) for page in backs)
    n_read = sum(bool(page.reply) for page in backs)
    print(f"\nOf {len(backs)} blank backs, {n_with_text} gave anything, and {n_read} ran the model.")
    run.expect(min(means) >= means[0] - 2, "each turn is within two points of upright")
    run.expect(not n_with_text, "no blank page gives text")


def take_turns(contestants, pages, rounds):
    """Each contestant reads a few pages at a time. Returns the seconds and the results of each."""
    totals, results = defaultdict(float), defaultdict(list)
    for turn, first in enumerate(list(range(0, len(pages), PAGES_AT_ONCE)) * rounds):
        for name in reversed(contestants) if turn % 2 else contestants:
            started = time.perf_counter()
            results[name] += contestants[name](pages[first : first + PAGES_AT_ONCE])
            totals[name] += time.perf_counter() - started
    return totals, results


def cost(run):
    """`parse` against the model's answer alone, on those of 12 pages that need no second reading."""
    with load(run, cache_bytes=0, reuse_prefix=False) as model:
        task = model._pipeline.builder.encoder.family.page_task

        def is_clean(page):
            """Whether it is read once, so that its reply accounts for all the tokens that were computed."""
            before = model.stats.tokens_decoded
            (parsed,) = model.parse(page)
            usage = parsed.reply.usage
            n_tokens = usage.prompt_tokens + usage.completion_tokens + usage.draft_tokens
            is_read_once = model.stats.tokens_decoded - before <= n_tokens
            return run.quick or (
                is_read_once and parsed.reply.finish_reason == "stop" and not parsed.warnings
            )

        def unchecked(group):
            requests = [(task.prompt, framed(page, task)) for page in group]
            replies = model.generate_each(requests, detail=task.detail, skip_special_tokens=False)
            return [to_markdown(read_doctags(reply.text)) for _, reply in replies]

        pages = list(filter(is_clean, spread(read_pages(run), 12).values()))
        contestants = {"Unchecked": unchecked, "parse": lambda group: list(model.parse(group))}
        totals, results = take_turns(contestants, pages, run.size(run.rounds or 2, quick=1))
    table(f"{len(pages)} clean pages", "Seconds a page", "Against unchecked")
    for name, total in totals.items():
        row(name, f"{total / len(results[name]):.2f}", f"{total / totals['Unchecked']:.3f}")
    run.expect(totals["parse"] <= 1.03 * totals["Unchecked"], "the checks cost at most 3%")


def precision(run):
    """The encoder's two precisions on the scans, where no text layer hides a misreading."""
    pages = list(read_pages(run, SCAN_DPI).values())
    with load(run, precision="16-bit") as exact, load(run, precision="int8") as quick:
        contestants = {"16-bit": exact.parse, "int8": quick.parse}
        totals, results = take_turns(contestants, scans(pages)[:], 1)
    table("Encoder", "Mean score", f"Good pages, of {len(pages)}", "Seconds a page", "Against 16-bit")
    for name, total in totals.items():
        n_good = sum(
            max(lost_and_gained(one.blocks, page.text)) <= GOOD
            for one, page in zip(results[name], pages, strict=True)
        )
        figures = mean(map(score, results[name], pages)), total / len(pages)
        row(name, f"{figures[0]:.1f}", n_good, f"{figures[1]:.1f}", f"{total / totals['16-bit']:.2f}")


PARTS = [layer, no_layer, turns, cost, precision]
