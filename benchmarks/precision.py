"""What our kernels and the 8-bit cache cost in accuracy: embeddings against F32, and 100 known answers."""

import random
from functools import partial
from itertools import islice

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import llamavision as lv
from benchmarks.support.against_stock import load_stock_q8
from benchmarks.support.harness import row, table
from tests.pictures import CAT, COFFEE, ROCKET, SMOLVLM

MODEL = SMOLVLM
ENCODERS = {
    "Stock, F16": partial(lv.load, accelerate=False),
    "16-bit": partial(lv.load, precision="16-bit"),
    "int8": partial(lv.load, precision="int8"),
    "Stock, Q8_0": load_stock_q8,
}
COLOURS = ["red", "green", "blue", "yellow", "purple", "orange", "black", "pink"]
WORDS = [
    "STOP",
    "river",
    "Lemon",
    "ticket",
    "North",
    "garden",
    "EXIT",
    "piano",
    "Silver",
    "market",
    "OPEN",
    "cloud",
]
NUMBERS = ["zero", "one", "two", "three", "four", "five"]
CORNERS = {"triangle": 3, "square": 4, "circle": 90}


def add_arguments(parser):
    parser.add_argument(
        "--pictures", nargs="+", default=[CAT, COFFEE, ROCKET], help="pictures or PDFs, for the embeddings"
    )


def embeddings(run):
    pages = [page for picture in run.pictures for page in lv.Document(picture)]

    def unit_rows(model):
        with model:
            rows = np.concatenate([model.encode_image(page, detail=320).embeddings for page in pages])
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    exact = unit_rows(lv.load(f"{run.model}:F32"))
    table("Encoder", "Mean cosine to F32", "Worst", f"Tokens under 0.997, of {len(exact)}")
    for name, load in ENCODERS.items():
        cosines = (unit_rows(load(run.model)) * exact).sum(1)
        row(name, f"{cosines.mean():.5f}", f"{cosines.min():.5f}", (cosines < 0.997).sum())


def draw_questions():
    """A picture, a question and the right answers. Each picture is asked about twice."""
    draw = random.Random(0)
    for index in range(50):
        image = Image.new("RGB", (480, 360), "white")
        pen, colour = ImageDraw.Draw(image), draw.choice(COLOURS)
        if index % 3 == 0:
            shape, circle = draw.choice(list(CORNERS)), (draw.randint(150, 330), draw.randint(130, 230), 110)
            pen.regular_polygon(circle, CORNERS[shape], fill=colour)
            yield image, "What shape is this?", [shape]
        elif index % 3 == 1:
            word = draw.choice([*WORDS, str(draw.randint(100, 99999))])
            pen.text((240, 180), word, colour, ImageFont.load_default(draw.randint(24, 90)), anchor="mm")
            yield image, "What is written here?", [word.lower()]
        else:
            count = draw.randint(1, 5)
            for cell in draw.sample(range(12), count):
                pen.circle((60 + cell % 4 * 120, 60 + cell // 4 * 120), 40, colour)
            yield image, "How many circles are there?", [str(count), NUMBERS[count]]
        yield image, "Apart from the white background, what colour is used?", [colour]


def compare_answers(run, heading, loaders):
    """Prints how many questions each model gets right, and returns the most that any loses to the first."""
    cases = list(islice(draw_questions(), run.size(100, quick=6)))

    def is_right(model, image, text, answers):
        reply = model.generate(text, [image], max_tokens=24)
        return any(answer in reply.text.lower() for answer in answers)

    table(heading, f"Right, of {len(cases)}", "Lost against the first", "Gained")
    first, most_lost = None, 0
    for name, load in loaders.items():
        with load(run.model) as model:
            right = np.array([is_right(model, *case) for case in cases])
        first = right if first is None else first
        row(name, right.sum(), lost := (first & ~right).sum(), (right & ~first).sum())
        most_lost = max(most_lost, lost)
    return most_lost


def questions(run):
    compare_answers(run, "Encoder", ENCODERS)


def kv_cache(run):
    caches = {kind: partial(lv.load, kv_cache_type=kind, device="cpu") for kind in ("f16", "q8_0")}
    run.expect(compare_answers(run, "KV cache", caches) <= 2, "the 8-bit cache loses at most two questions")


PARTS = [embeddings, questions, kv_cache]
