"""PDFs and TIFFs for tests, and what a scripted document model writes."""

import io
import queue
import random
import shutil
import subprocess

import numpy as np
import pypdf
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageOps, TiffImagePlugin
from reportlab.lib.pagesizes import A4, A5
from reportlab.lib.styles import getSampleStyleSheet
from reportlab.pdfbase.cidfonts import UnicodeCIDFont
from reportlab.pdfbase.pdfmetrics import registerFont
from reportlab.pdfbase.ttfonts import TTFont
from reportlab.pdfgen.canvas import Canvas
from reportlab.platypus import Paragraph, SimpleDocTemplate, Table

import llamavision as lv
from llamavision._media.documents import pdfium_helpers
from tests.engine.tools import descendants
from tests.pictures import noise
from tests.scripted import END

HEADING = "<section_header_level_1><loc_50><loc_25><loc_250><loc_50>Rivers</section_header_level_1>"
SCRIPT = ["<doctag>", HEADING, "<text>", "<loc_50><loc_100><loc_450><loc_150>", "They flow.", "</text>"]
SCRIPT += ["</doctag>", END]
MARKDOWN = "## Rivers\n\nThey flow."
PICTURE_SCRIPT = ["<doctag>", "<picture><loc_100><loc_100><loc_400><loc_250>", "</picture></doctag>", END]

TITLE = "Orchard report"
PROSE = (
    "The harvest began in the second week of September and lasted nineteen days. Dry weather kept the fruit "
    "firm, and the pickers filled more crates than in any of the last five years."
)
CELLS = [
    ["Variety", "Trees", "Crates", "Price"],
    ["Braeburn", "120", "864", "21.50"],
    ["Conference", "85", "510", "18.75"],
    ["Victoria", "40", "196", "32.00"],
]
ITEMS = ["Prune the north field in February.", "Replace the pump before summer."]


def drawn(*painters, size=A4, **options):
    """A PDF with a page for each painter, which is given the canvas. A string is written at the top left."""
    canvas = Canvas(file := io.BytesIO(), size, invariant=True, **options)
    for paint in painters:
        paint(canvas) if callable(paint) else canvas.drawString(20, size[1] - 40, paint)
        canvas.showPage()
    canvas.save()
    return file.getvalue()


def numbered(n_pages, **options):
    return drawn(*(f"Page {number}" for number in range(1, n_pages + 1)), **options)


def write_rivers(canvas):
    """What SCRIPT says, in the boxes that it gives."""
    width, height = canvas._pagesize
    canvas.drawString(0.1 * width, 0.96 * height, "Rivers")
    canvas.drawString(0.1 * width, 0.77 * height, "They flow.")


def rivers(n_pages, **options):
    return drawn(*[write_rivers] * n_pages, **options)


def with_picture(path):
    """The picture fills the box of PICTURE_SCRIPT."""
    return drawn(lambda canvas: canvas.drawImage(str(path), 101, 421, 393, 278))


def report(*, whole=True):
    """One page. examples/report.pdf is the whole one."""
    # Embedded, so that the page looks the same whatever fonts a machine has.
    for font in ("Vera", "VeraBd"):
        registerFont(TTFont(font, f"{font}.ttf"))
    styles = getSampleStyleSheet()
    body = styles["BodyText"].clone("body", fontName="Vera", fontSize=9)
    title, heading = (styles[name].clone(name, fontName="VeraBd") for name in ("Heading1", "Heading2"))
    formula = body.clone("formula", fontName="Times-Roman", fontSize=12, alignment=1, leading=26)
    cells = [("GRID", (0, 0), (-1, -1), 0.5, "black"), ("FONT", (0, 0), (-1, -1), "Vera", 9)]
    story = [
        Paragraph(TITLE, title),
        Paragraph(PROSE, body),
        Paragraph("Yield", heading),
        Table(CELLS, colWidths=80, style=[*cells, ("FONT", (0, 0), (-1, 0), "VeraBd", 9)]),
        Paragraph("Next year", heading),
        *(Paragraph(item, body, bulletText="\u2022") for item in ITEMS),
        Paragraph("We expect this yield:", body),
        Paragraph("<i>y</i> = <i>c</i> / <i>n</i> + <i>r</i><super>2</super>", formula),
    ]
    margins = {f"{side}Margin": 36 for side in ("left", "right", "top", "bottom")}
    template = SimpleDocTemplate(file := io.BytesIO(), pagesize=A5, invariant=True, **margins)
    template.build(story if whole else story[:2])
    return file.getvalue()


def edited(pdf, change):
    change(writer := pypdf.PdfWriter(clone_from=io.BytesIO(pdf)))
    writer.write(file := io.BytesIO())
    return file.getvalue()


UNDRAWABLE = "\ud56d\uad6c \uacf5\uc9c0"  # Korean


def write_undrawable(canvas):
    """The test is skipped where an installed font stands in for the missing one."""
    if shutil.which("fc-list") is None:
        pytest.skip("this system lacks fontconfig, to tell whether it has a Korean font")
    if subprocess.check_output(["fc-list", ":lang=ko"]):
        pytest.skip("this machine has a Korean font")
    registerFont(UnicodeCIDFont("HYSMyeongJo-Medium"))
    canvas.setFont("HYSMyeongJo-Medium", 14)
    canvas.drawString(60, 500, UNDRAWABLE)


def rotated(pdf, degrees):
    """With /Rotate set, so that a viewer shows its text turned."""
    assert pdf.count(b"/Rotate 0 /Trans <<") == 1
    return pdf.replace(b"/Rotate 0 /Trans <<", b"/Rotate %d/Trans<<".ljust(18) % degrees)


def scanned(pdf):
    return as_pdf(scan_of(lv.Document(pdf, dpi=150)[0]), dpi=150)


def scan_of(page):
    """Grey, grainy and a little askew."""
    image = Image.fromarray(lv.read_image(page)).convert("L")
    return grainy(np.asarray(image.rotate(0.6, Image.Resampling.BICUBIC, fillcolor=255)) * 0.93)


def grainy(shades):
    return Image.fromarray(
        (shades + np.random.default_rng(0).normal(0, 4, shades.shape)).clip(0, 255).astype("u1")
    )


def as_pdf(*images, dpi):
    """Each page is a JPEG, with no text layer."""
    images[0].save(file := io.BytesIO(), "PDF", resolution=dpi, save_all=True, append_images=images[1:])
    return file.getvalue()


def back_of(page, seed):
    """A scan of a sheet's blank side. The front shows through, and the seed adds dust, holes or shadows."""
    front = Image.fromarray(lv.read_image(page)).convert("L")
    (width, height), draw = front.size, random.Random(seed)
    through = 255 - np.asarray(ImageOps.mirror(front).filter(ImageFilter.GaussianBlur(1.2)))
    lighting = np.linspace(draw.randint(200, 245), 245, width)
    image = Image.fromarray((lighting - through * draw.uniform(0.04, 0.16)).astype("u1"))
    pen = ImageDraw.Draw(image)
    for _ in range(seed % 3 * 20):
        pen.circle(
            (draw.uniform(0, width), draw.uniform(0, height)), draw.uniform(0.5, 2.5), draw.randint(0, 120)
        )
    for share in (0.35, 0.65) if seed % 2 else ():
        pen.circle((0.05 * width, share * height), 0.013 * width, 20)
    if seed % 4 > 1:
        pen.polygon([(0, 0), (width, 0), (width, 0.004 * height), (0, 0.015 * height)], 30)
    if seed % 5 == 4:
        pen.line([(0, height / 3), (width, height / 3 + 5)], 150, 2)  # a fold
    return grainy(np.asarray(image))


def with_broken_page(n_pages, broken, pages=numbered):
    """The page tree leads to something that is no page."""
    pdf = pages(n_pages)
    kids = pdf.partition(b"/Kids [ ")[2].partition(b" ]")[0]
    references = kids.split(b" R")
    references[broken - 1] = b" 0 0".rjust(len(references[broken - 1]))
    return pdf.replace(kids, b" R".join(references))


def endless():
    """A small file of forms within forms, which would take years to draw."""

    def paint(canvas):
        for depth in range(12):
            canvas.beginForm(str(depth))
            for _ in range(30):
                canvas.doForm(str(depth - 1)) if depth else canvas.line(0, 0, 500, 500)
            canvas.endForm()
        canvas.doForm("11")

    return drawn(paint)


def tiff(*pages):
    """Each page is a PIL image, or that and its options for `save`."""
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        for page in pages:
            image, options = page if isinstance(page, tuple) else (page, {})
            image.save(writer, "TIFF", **options)
            writer.newFrame()
    return file.getvalue()


def noisy_tiff(n_pages):
    return tiff(*(Image.fromarray(noise(seed)) for seed in range(n_pages)))


def note_drawings(monkeypatch):
    """Returns a queue that gets a helper's id once it has been asked to draw a page."""
    drawings, helper_class = queue.SimpleQueue(), pdfium_helpers._Helper
    ask, wait = helper_class.ask, helper_class.wait

    def ask_and_note(helper, file, key, request, max_seconds):
        helper.is_to_draw = request[0] == "render"
        return ask(helper, file, key, request, max_seconds)

    def note_and_wait(helper, ready):
        if helper.pid and vars(helper).pop("is_to_draw", False):
            drawings.put(helper.pid)
        wait(helper, ready)

    monkeypatch.setattr(helper_class, "ask", ask_and_note)
    monkeypatch.setattr(helper_class, "wait", note_and_wait)
    return drawings


def helpers():
    """The processes that run pdfium for this one."""
    return descendants("pdfium_reader")
