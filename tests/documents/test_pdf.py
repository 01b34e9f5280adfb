"""A PDF's pages, with no model."""

import asyncio
import base64
import io
import math
import os
import pickle
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import numpy as np
import psutil
import pypdfium2
import pytest
from pypdf import generic
from reportlab.lib.pdfencrypt import StandardEncryption

import llamavision as lv
from llamavision._cancellation import working_for
from llamavision._media.documents import pdfium_helpers
from tests.documents.samples import (
    drawn,
    edited,
    endless,
    helpers,
    note_drawings,
    numbered,
    report,
    rotated,
    scanned,
    with_broken_page,
    write_undrawable,
)
from tests.engine.tools import has_ended, paused, run_python, wait_until
from tests.systems import NO_SUCH_FILE, ON_WINDOWS, crash, needs_fork, windows_lacks

PDF = numbered(5)


def texts(document):
    return [page.text for page in document]


def ink(page):
    """The box around all that is not white."""
    rows, columns = np.nonzero(lv.read_image(page).min(2) < 200)
    return columns.min(), rows.min(), columns.max(), rows.max()


def test_every_way_of_giving_a_file(tmp_path):
    (path := tmp_path / "no suffix é").write_bytes(PDF)
    url = "data:application/pdf;base64," + base64.b64encode(PDF).decode()
    with path.open("rb") as file:
        sources = [path, str(path), PDF, bytearray(PDF), io.BytesIO(PDF), file, url]
        documents = list(map(lv.Document, sources))
    for document in [*documents, pickle.loads(pickle.dumps(documents[0]))]:
        assert texts(document) == [f"Page {number}" for number in range(1, 6)]


def test_it_is_a_sequence():
    document = lv.Document(PDF)
    assert (len(document), document[0].number, document[-1].number) == (5, 1, 5)
    assert (document.format, document.index(document[3])) == ("PDF", 3)
    assert texts(document[1:3]) == ["Page 2", "Page 3"]
    with pytest.raises(lv.ImageError, match="no index 5") as caught:
        document[5]
    assert isinstance(caught.value, IndexError)


@pytest.mark.parametrize(
    ("pages", "numbers"),
    [
        (2, [2]),
        ([4, 1, 4], [4, 1]),
        (range(2, 4), [2, 3]),
        (np.array([5]), [5]),
        ("1-2,5", [1, 2, 5]),
        (" 1 \u2013 2 ,\xa04- ,", [1, 2, 4, 5]),
        ("-2", [1, 2]),
    ],
)
def test_choosing_pages(pages, numbers):
    document = lv.Document(PDF, pages=pages)
    assert [page.number for page in document] == numbers
    assert texts(document) == [f"Page {number}" for number in numbers]


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"pages": 6}, "no page 6 in the document data, whose pages run from 1 to 5"),
        ({"pages": [0]}, "no page 0"),
        ({"pages": "7-"}, "no page 7"),
        ({"pages": range(1, 10**15)}, "no page 6"),
        ({"pages": iter(lambda: 1, 0)}, "more than"),
        ({"pages": "3-1"}, "backwards"),
        ({"pages": "1 2"}, "written like"),
        ({"pages": "\ufeff1-3"}, r"in ASCII, not '\\ufeff1-3'"),
        ({"pages": "1,2\u22123"}, r"in ASCII, not '2\\u22123'"),
        ({"pages": []}, "no page"),
        ({"pages": 1.5}, "pages is a number"),
        ({"pages": True}, "pages is a number"),
        ({"dpi": 0}, "dpi"),
        ({"dpi": math.nan}, "dpi"),
        ({"password": b"secret"}, "password"),
        ({"password": "\udc80"}, "password"),
    ],
)
def test_bad_arguments(options, why):
    with pytest.raises(lv.ImageError, match=why):
        lv.Document(PDF, **options)


def no_pages():
    pypdfium2.PdfDocument.new().save(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("source", "why"),
    [
        (b"", "It is empty"),
        (b"PK\3\4 a Word file", "Save it as a PDF"),
        (b"<!DOCTYPE html>", "web page"),
        (b"%PDF-1.7\nnothing more", "damaged or cut short"),
        (PDF[: len(PDF) // 2], "cut short"),
        (PDF[:-30], "cut short"),
        (no_pages(), "no pages"),
        ("missing.pdf", NO_SUCH_FILE),
        (np.zeros((4, 4)), "not ndarray"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(source, why):
    with pytest.raises(lv.ImageError, match=why):
        lv.Document(source)


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf\r\n" + PDF,
        PDF + bytes(5000),
        PDF + b"<p>footer</p>" * 999,
        PDF.removesuffix(b"%%EOF\n"),
    ],
    ids=["a prefix", "padding", "a web page after it", "no end mark"],
)
def test_flaws_that_viewers_forgive(saved):
    assert texts(lv.Document(saved)) == texts(lv.Document(PDF))


def test_a_broken_page_leaves_the_others_readable():
    document = lv.Document(with_broken_page(3, 2))
    with pytest.raises(lv.ImageError, match=r"page 2 of .*damaged"):
        lv.read_image(document[1])
    assert texts(document[::2]) == ["Page 1", "Page 3"]


def test_passwords():
    locked = numbered(2, encrypt="sesame")
    with pytest.raises(lv.ImageError, match="encrypted, and it needs a password"):
        lv.Document(locked)
    with pytest.raises(lv.ImageError, match="the password is wrong"):
        lv.Document(locked, password="other")
    assert texts(lv.Document(locked, password="sesame")) == ["Page 1", "Page 2"]
    only_owner = numbered(1, encrypt=StandardEncryption("", "owner", canCopy=0))
    assert texts(lv.Document(only_owner, password="not needed")) == ["Page 1"]


@pytest.mark.parametrize(("dpi", "size"), [(None, (1191, 1684)), (72, (595, 842)), (300, (2480, 3508))])
def test_resolution(dpi, size):
    page = lv.Document(PDF, dpi=dpi)[0]
    assert page.size == size == lv.read_image(page).shape[1::-1]


@pytest.mark.parametrize("size", [(14_400, 14_400), (1e7, 1e7), (1e6, 3)])
def test_a_poster_is_bounded(size):
    for dpi, limit in [(None, 4_000_000), (2400, 36_000_000)]:
        page = lv.Document(numbered(1, size=size), dpi=dpi)[0]
        assert math.prod(page.size) <= limit
        assert max(page.size) <= 16_384
    assert lv.read_image(lv.Document(numbered(1, size=size))).size <= 3 * 4_000_000
    with pytest.raises(lv.ImageError, match="over the limit of 100 pixels"):
        lv.read_image(page, max_pixels=100)


def test_colours_on_white_paper():
    def paint(canvas):
        canvas.setFillColorRGB(1, 0, 0)
        canvas.rect(0, 0, 100, 100, fill=1)

    pixels = lv.read_image(lv.Document(drawn(paint)))
    assert (pixels[-50, 50].tolist(), pixels[50, 50].tolist()) == ([255, 0, 0], [255, 255, 255])


@pytest.mark.parametrize(("degrees", "corner"), [(90, (1, 0)), (180, (1, 1)), (270, (0, 1))])
def test_a_page_is_rotated_as_viewers_show_it(degrees, corner):
    page = lv.Document(rotated(numbered(1), degrees))[0]
    assert page.size == ((1191, 1684) if degrees == 180 else (1684, 1191))
    assert (round(ink(page)[0] / page.size[0]), round(ink(page)[1] / page.size[1])) == corner
    assert page.text == "Page 1"


def test_form_fields_are_drawn():
    def form(value):
        field = {"x": 50, "y": 700, "width": 400, "borderWidth": 0, "fillColor": None}
        return drawn(lambda canvas: canvas.acroForm.textfield(value, name="who", **field))

    # The second has no stored appearance, as when a script has filled it in.
    filled = form("Filled in")
    for pdf in (filled, filled.replace(b"/AP", b"/XX")):
        dark = lv.read_image(lv.Document(pdf)).max(2) < 100
        assert dark[210:290, 100:300].sum() > (lv.read_image(lv.Document(form(""))).max(2) < 100).sum() + 100


def test_the_text_layer_has_plain_line_breaks_and_hyphens():
    def paint(canvas):
        for index, line in enumerate(["A caf\xe9 with hyphen-", "ation, and more", "lines"]):
            canvas.drawString(50, 700 - 14 * index, line)

    assert texts(lv.Document(drawn(paint))) == ["A caf\xe9 with hyphen-\nation, and more\nlines"]
    assert texts(lv.Document(scanned(report()))) == [""]


def test_a_file_that_changes_is_refused(tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(PDF)
    document = lv.Document(path)
    path.write_bytes(numbered(6))
    with pytest.raises(lv.ImageError, match="has changed"):
        lv.read_image(document[0])
    path.unlink()
    with pytest.raises(lv.ImageError, match=NO_SUCH_FILE):
        lv.read_image(document[0])


def test_read_image_takes_one_page():
    with pytest.raises(lv.ImageError, match=r"PDF: open it with lv\.Document"):
        lv.read_image(PDF)
    with pytest.raises(lv.ImageError, match="has 5 pages"):
        lv.read_image(lv.Document(PDF))


def test_many_threads_read_many_documents():
    pages = [page for word in "abc" for page in lv.Document(drawn(*(word * n for n in range(1, 41))), dpi=20)]
    expected = [lv.read_image(page).tobytes() for page in pages]
    with ThreadPoolExecutor(8) as pool:
        assert [pixels.tobytes() for pixels in pool.map(lv.read_image, pages)] == expected


def test_a_page_that_never_ends_is_given_up(monkeypatch):
    document = lv.Document(endless())
    with monkeypatch.context() as patch:
        patch.setattr(pdfium_helpers, "MAX_SECONDS", 1)
        with pytest.raises(lv.ImageError, match="took over 1 seconds"):
            lv.read_image(document)
    assert lv.Document(PDF)[0].text == "Page 1"


def test_a_deadline_ends_the_drawing(tiny):
    with pytest.raises(lv.DeadlineError):
        tiny.generate("What?", lv.Document(endless()), timeout=1)
    wait_until(lambda: not helpers(), seconds=30)


def test_streams_that_wait_for_the_model_do_not_hold_the_helpers(load_tiny):
    model, document = load_tiny(context_size=512), lv.Document(numbered(8), dpi=200)

    async def main():
        with paused(model):
            waiting = [model.stream("What?", page, max_tokens=2) for page in document]
            await asyncio.sleep(1)  # for them to take the helpers; a slow machine still passes
            assert lv.Document(PDF)[0].text == "Page 1"
            assert model.stats.pending == len(waiting)
            for stream in waiting:
                stream.close()

    asyncio.run(main())


@pytest.mark.parametrize("number", [1, 2], ids=["a good page", "a broken page"])
def test_requests_that_wait_for_a_turn_do_not_hold_the_helpers(number):
    document = lv.Document(with_broken_page(3, 2))
    waiting, turn = threading.Semaphore(0), threading.Event()

    @contextmanager
    def step_aside():
        yield
        waiting.release()
        turn.wait()

    def read():
        with working_for(SimpleNamespace(done=False, poll_timeout=lambda: 0.25), step_aside):
            return document[number - 1].text

    with ThreadPoolExecutor(4) as pool:
        try:
            for _ in range(4):  # more than there are helpers
                pool.submit(read)
                assert waiting.acquire(timeout=120)
            assert lv.Document(PDF)[0].text == "Page 1"
        finally:
            turn.set()


def test_a_crash_in_pdfium_is_an_error(monkeypatch):
    drawings = note_drawings(monkeypatch)
    with ThreadPoolExecutor() as pool:
        drawing = pool.submit(lv.read_image, lv.Document(endless()))
        crash(drawings.get(timeout=60))
        with pytest.raises(lv.ImageError, match="crashed"):
            drawing.result()


def test_a_helper_that_takes_too_much_memory_is_ended_from_outside(monkeypatch):
    """That is how Windows limits it."""
    document = lv.Document(PDF, dpi=500)
    with monkeypatch.context() as patch:
        limit = max(helper.memory_info().vms for helper in helpers()) + (20 << 20)
        patch.setattr(pdfium_helpers._Helper, "max_memory", limit)
        assert document[0].text == "Page 1"
        with pytest.raises(lv.ImageError, match="out of memory"):
            lv.read_image(document[0])
    assert document[1].text == "Page 2"


def hang_up(pid):
    os.kill(pid, signal.SIGHUP)


def kill(pid):
    psutil.Process(pid).kill()


@pytest.mark.parametrize("end", [kill, pytest.param(hang_up, marks=windows_lacks("SIGHUP")), crash])
def test_a_helper_that_is_killed_while_idle_fails_no_page(end):
    document = lv.Document(PDF)
    for helper in helpers():
        with suppress(psutil.NoSuchProcess, OSError):  # it may have left by itself
            end(helper.pid)
        wait_until(lambda: has_ended(helper.pid))  # noqa: B023
    assert document[1].text == "Page 2"


@pytest.mark.parametrize("kills", [2, 3])
def test_a_helper_that_is_killed_at_work_is_replaced_twice(monkeypatch, kills):
    document, killed, wait = lv.Document(PDF), [], pdfium_helpers._Helper.wait
    ask = pdfium_helpers._Helper.ask

    def ask_while_stopped(helper, *arguments):
        if len(killed) < kills:
            if ON_WINDOWS and not helper.pid:  # there, a kill before the greeting looks like a failed start
                helper.pid = helper.channel.recv()
            psutil.Process(helper.pid or helper.process.pid).suspend()
            killed.append(helper)
        return ask(helper, *arguments)

    def kill_and_wait(helper, ready):
        if helper in killed:
            helper.process.kill()
        wait(helper, ready)

    monkeypatch.setattr(pdfium_helpers._Helper, "ask", ask_while_stopped)
    monkeypatch.setattr(pdfium_helpers._Helper, "wait", kill_and_wait)
    if kills == 3:
        with pytest.raises(lv.ImageError, match="was killed on every attempt"):
            lv.read_image(document[1])
    assert document[1].text == "Page 2"
    assert len(killed) == kills


def test_a_helper_that_cannot_start_is_not_blamed_on_the_file(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONHOME", str(tmp_path))
    pdfium_helpers._forget_helpers()
    with pytest.raises(lv.BusyError, match=r"could not start.*status 1"):
        lv.Document(PDF)


@needs_fork
def test_a_busy_helper_ends_when_its_program_is_killed_and_a_fork_lives_on():
    source = """
        import os, pytest, threading, time
        import llamavision as lv
        from tests.documents.samples import endless, note_drawings
        drawings = note_drawings(pytest.MonkeyPatch())
        threading.Thread(target=lv.read_image, args=[lv.Document(endless())]).start()
        helper = drawings.get()
        if not (fork := os.fork()):
            os.closerange(1, 3)
            time.sleep(300)
            os._exit(0)
        print(helper, fork, flush=True)
        os.kill(os.getpid(), 9)
    """
    helper, fork = map(int, run_python(source).stdout.split())
    try:
        wait_until(lambda: has_ended(helper), seconds=30)
    finally:
        psutil.Process(fork).kill()


def test_an_idle_helper_leaves_and_another_starts():
    document = lv.Document(PDF)
    assert helpers()
    wait_until(lambda: not helpers(), seconds=30)
    assert document[2].text == "Page 3"


def test_a_program_with_no_python_reads_in_its_own_process(monkeypatch, caplog):
    expected = lv.read_image(lv.Document(PDF, pages=2))
    monkeypatch.setattr(sys, "executable", "/opt/app")
    monkeypatch.setattr(sys, "exec_prefix", "/opt/no-python")
    pdfium_helpers._forget_helpers()
    assert np.array_equal(lv.read_image(lv.Document(PDF, pages=2)), expected)
    assert caplog.text.count("no limit on time or memory, because this program has no Python") == 1


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    with pytest.raises(lv.ImageError, match=r"pip install .\.\[documents\]"):
        lv.Document(PDF)


def test_a_pages_own_unit_sets_its_size():
    pdf = edited(
        drawn("a", "b", size=(60, 50)),
        lambda pdf: pdf.pages[1].update({generic.NameObject("/UserUnit"): generic.NumberObject(10)}),
    )
    assert [page.size for page in lv.Document(pdf, dpi=144)] == [(120, 100), (1200, 1000)]


@pytest.mark.parametrize(
    ("entries", "kind"),
    [
        ({"/Collection": generic.DictionaryObject()}, "a PDF portfolio"),
        (
            {
                "/NeedsRendering": generic.BooleanObject(True),
                "/AcroForm": generic.DictionaryObject({generic.NameObject("/XFA"): generic.ArrayObject()}),
            },
            "a dynamic XFA form",
        ),
    ],
)
def test_a_page_that_stands_in_for_the_contents_is_refused_by_name(entries, kind):
    pdf = edited(
        drawn("Use another viewer."),
        lambda pdf: pdf.root_object.update({generic.NameObject(key): entries[key] for key in entries}),
    )
    with pytest.raises(lv.ImageError, match=f"it is {kind}"):
        lv.Document(pdf)


def test_a_static_xfa_form_has_real_pages():
    form = {
        generic.NameObject("/AcroForm"): generic.DictionaryObject(
            {generic.NameObject("/XFA"): generic.ArrayObject()}
        )
    }
    assert texts(lv.Document(edited(drawn("Name"), lambda pdf: pdf.root_object.update(form)))) == ["Name"]


def test_a_font_that_cannot_be_drawn_is_named():
    with pytest.warns(UserWarning, match="The font 'HYSMyeongJo-Medium' is neither in"):
        assert lv.read_image(lv.Document(drawn(write_undrawable))[0]).min() == 255
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        lv.read_image(lv.Document(drawn(lambda canvas: [canvas.drawString(9, y, " ") for y in (9, 99)]))[0])
