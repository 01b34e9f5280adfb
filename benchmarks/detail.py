"""How well a picture of 513 to 1,024 px is read on fewer tiles than detail="high" takes.

    python -m benchmarks.detail photos|forms|prose [-m MODEL]

It needs scikit-image, for its sample photos. The questions about those are model-labelled.
"""

import argparse
import random
import re
import textwrap
from collections import defaultdict
from pydoc_data.topics import topics
from statistics import mean

from PIL import Image, ImageDraw, ImageFont, ImageOps

import llamavision as lv
from tests.documents.similarity import word_similarity

# A size, and the grid of tiles that is nearest to its shape and keeps its pixels.
SHAPES = {"tall": ((715, 1011), (2, 3)), "wide": ((960, 600), (3, 2)), "4:3": ((800, 600), (3, 2))}

PHOTOS = {
    "rocket": {
        "What is in this picture?": "rocket|launch",
        "What is the tall white object?": "rocket|spacecraft",
        "What kind of place is this?": "launch|space",
        "What colour is the sky?": "blue",
        "What time of day is it?": "night|dusk|evening|twilight",
        "What stands on each side of the white object?": "tower|pole|mast",
    },
    "coffee": {
        "What drink is this?": "coffee|espresso",
        "What colour is the saucer?": "red|brown",
        "What lies on the saucer, beside the cup?": "spoon",
        "What is the table made of?": "wood",
        "What colour is the inside of the cup?": "white|cream",
        "What shape is the saucer?": "round|circ",
    },
    "chelsea": {
        "What animal is this?": "cat",
        "What colour are its eyes?": "green|yellow",
        "What colour is its nose?": "pink|red|orange|brown",
        "What pattern does its fur have?": "tabby|strip",
        "Are its eyes open or closed?": "open",
        "Which part of the animal is shown?": "face|head",
    },
    "astronaut": {
        "What is this person's job?": "astronaut",
        "What colour is the suit?": "orange",
        "What is the model behind the person?": "shuttle|rocket|spacecraft",
        "What is the round black object?": "helmet",
        "What is the person's expression?": "smil|happy",
        "Is the hair long or short?": "short",
    },
    "camera": {
        "What is the man using?": "camera",
        "What does the camera stand on?": "tripod",
        "What is the man wearing?": "coat|jacket",
        "What covers the ground?": "grass",
        "What is in the background?": "building|city|tower",
        "What is on his hands?": "glove",
    },
    "stereo_motorcycle": {
        "What vehicle is this?": "motorcycle|motorbike",
        "What colour is it?": "red",
        "What is on the shelves?": "box",
        "What kind of room is this?": "garage|workshop|storage",
        "What colour is its seat?": "black",
        "What is the floor made of?": "concrete|cement",
    },
}
FIELDS = ["order", "invoice", "customer", "phone", "account", "room", "ticket", "parcel"]
PROSE = " ".join(re.findall(r"\b[A-Za-z]+\b[,.]?", topics["objects"] + topics["execmodel"]))


def answers(model, image, detail, questions):
    replies = (model.generate(text, image, detail=detail, max_tokens=20).text for text in questions)
    return [bool(re.search(*pair, re.I)) for pair in zip(questions.values(), replies, strict=True)]


def page(size, paragraphs, points):
    image, font = Image.new("L", (2 * size[0], 2 * size[1]), "white"), ImageFont.load_default(2 * points)
    text = "\n\n".join(textwrap.fill(one, int(1.7 * size[0] / points)) for one in paragraphs)
    ImageDraw.Draw(image).multiline_text((100, 100), text, "black", font, spacing=points // 2)
    return image.resize(size, Image.Resampling.LANCZOS).convert("RGB")


def excerpt(draw, n_words):
    start = draw.randrange(len(words := PROSE.split()) - n_words)
    return " ".join(words[start : start + n_words])


def photos(size, draw):
    from skimage import data

    for name, questions in PHOTOS.items():
        pixels = getattr(data, name)()
        photo = Image.fromarray(pixels[0] if isinstance(pixels, tuple) else pixels).convert("RGB")
        image = ImageOps.fit(photo, size, Image.Resampling.LANCZOS, centering=(0.5, 0.25))
        yield image, lambda *shown, questions=questions: answers(*shown, questions)


def forms(size, draw):
    for points in (11, 13, 15):
        numbers = {field: str(draw.randint(10_000, 999_999)) for field in FIELDS}
        lines = [f"{excerpt(draw, 18)}. The {field} number is {numbers[field]}." for field in FIELDS]
        questions = {f"What is the {field} number?": numbers[field] for field in FIELDS}
        yield page(size, lines, points), lambda *shown, questions=questions: answers(*shown, questions)


def prose(size, draw):
    for points in (11, 14):
        paragraphs = [excerpt(draw, 50) for _ in range(4)]

        def score(model, image, detail, text=" ".join(paragraphs)):  # noqa: B008
            reply = model.generate("Convert this page to docling.", image, detail=detail, max_tokens=500)
            return [word_similarity(re.sub("<[^>]*>", " ", reply.text), text)]

        yield page(size, paragraphs, points), score


def ways(image, grid):
    """Each way to show the picture: what is passed, and the detail."""
    side, (columns, rows) = max(image.size), grid
    return {
        "2 x 2, stretched": (image, 5 * 64),
        "2 x 2, padded": (ImageOps.pad(image, (side, side), color="white"), 5 * 64),
        "The nearest grid": (image.resize((512 * columns, 512 * rows)), (columns * rows + 1) * 64),
        '"high"': (image, "high"),
    }


def main():
    sets = {one.__name__: one for one in (photos, forms, prose)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=sets)
    parser.add_argument("-m", "--model")
    arguments = parser.parse_args()
    model, draw, marks = lv.load(arguments.model), random.Random(0), defaultdict(lambda: defaultdict(list))
    for shape, (size, grid) in SHAPES.items():
        for image, score in sets[arguments.set](size, draw):
            for way, shown in ways(image, grid).items():
                marks[way][shape] += score(model, *shown)
        print(shape, {way: round(100 * mean(marks[way][shape]), 1) for way in marks}, flush=True)
    for way, by_shape in marks.items():
        every = [mark for some in by_shape.values() for mark in some]
        print(f"{way}: {100 * mean(every):.1f} points of 100, from {len(every)} marks")


if __name__ == "__main__":
    main()
