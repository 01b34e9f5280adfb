"""PDFs and TIFFs for tests, and what a scripted document model writes."""

import io

import numpy as np
from PIL import Image, TiffImagePlugin
from reportlab.lib.pagesizes import A4, A5
from reportlab.lib.styles import getSampleStyleSheet
from reportlab.pdfbase.pdfmetrics import registerFont
from reportlab.pdfbase.ttfonts import TTFont
from reportlab.pdfgen.canvas import Canvas
from reportlab.platypus import Paragraph, SimpleDocTemplate, Table

import llamavision as lv
from tests.engine.tools import descendants
from tests.pictures import noise
from tests.scripted import END

HEADING = "<section_header_level_1><loc_50><loc_25><loc_250><loc_50>Rivers</section_header_level_1>"
SCRIPT = ["<doctag>", HEADING, "<text>", "<loc_50><loc_100><loc_450><loc_150>", "They flow.", "</text>"]
SCRIPT += ["</doctag>", END]
MARKDOWN = "## Rivers\n\nThey flow."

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


def rotated(pdf, degrees):
    """With /Rotate set, so that a viewer shows its text turned."""
    assert pdf.count(b"/Rotate 0 /Trans <<") == 1
    return pdf.replace(b"/Rotate 0 /Trans <<", b"/Rotate %d/Trans<<".ljust(18) % degrees)


def scanned(pdf):
    """Grey, grainy and a little askew, with no text layer."""
    page = Image.fromarray(lv.read_image(lv.Document(pdf, dpi=150))).convert("L")
    page = page.rotate(0.6, Image.Resampling.BICUBIC, fillcolor=255)
    grainy = np.asarray(page) * 0.93 + np.random.default_rng(0).normal(0, 4, page.size[::-1])
    Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "PDF", resolution=150)
    return file.getvalue()


def with_broken_page(n_pages, broken):
    """The page tree leads to something that is no page."""
    pdf = numbered(n_pages)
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


def helpers():
    """The processes that run pdfium for this one."""
    return descendants("pdfium_reader")
