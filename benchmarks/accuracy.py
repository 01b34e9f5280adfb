"""What our kernels cost in accuracy: embeddings against stock F32, and 100 questions with known answers.

    python -m benchmarks.accuracy PICTURE...

The pictures are for the embeddings; the questions are drawn here.
"""

import argparse
import random
from functools import partial

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import llamavision as lv
from benchmarks.harness import SMOLVLM
from benchmarks.kernel_harness import load_stock_q8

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


def questions():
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


def marks(model):
    replies = (
        (model.generate(text, [image], max_tokens=24), answers) for image, text, answers in questions()
    )
    return np.array([any(answer in reply.text.lower() for answer in answers) for reply, answers in replies])


def embeddings(model, pictures):
    rows = np.concatenate([model.encode_image(picture, detail=320).embeddings for picture in pictures])
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", nargs="+")
    parser.add_argument("-m", "--model", default=SMOLVLM)
    arguments = parser.parse_args()
    contestants = {name: partial(lv.load, precision=name) for name in ("int8", "16-bit")}
    contestants["Stock Q8_0"] = load_stock_q8

    exact = embeddings(lv.load(f"{arguments.model}:F32"), arguments.pictures)
    stock = marks(lv.load(arguments.model, accelerate=False))
    print(
        f"{len(exact)} image tokens. Stock F16 gets {stock.sum()} of {len(stock)} questions right.",
        flush=True,
    )
    for name, load in contestants.items():
        with load(arguments.model) as model:
            cosines, right = (embeddings(model, arguments.pictures) * exact).sum(1), marks(model)
        print(
            f"{name}: cosine to F32 {cosines.mean():.5f}, and {cosines.min():.5f} at worst, "
            f"with {(cosines < 0.997).sum()} rows under 0.997. "
            f"{right.sum()} right: {(stock & ~right).sum()} lost and {(right & ~stock).sum()} gained.",
            flush=True,
        )


if __name__ == "__main__":
    main()
