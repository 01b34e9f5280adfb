"""Pictures with a schema and its true values: some drawn here, and some public photos.

The photos are the samples of scikit-image, scikit-learn and matplotlib, which hold their credits. The values
for them are model-labelled.
"""

import random
from collections.abc import Iterator
from datetime import date, timedelta
from typing import Any, NamedTuple

from PIL import Image, ImageDraw, ImageFont


class Case(NamedTuple):
    image: Image.Image
    schema: dict[str, Any]
    truth: dict[str, Any]


def case(image: Image.Image, **fields: tuple[dict[str, Any], Any]) -> Case:
    """Each field is its schema and its true value."""
    schema = {"properties": {name: field[0] for name, field in fields.items()}, "required": list(fields)}
    schema |= {"type": "object", "additionalProperties": False}
    return Case(image.convert("RGB"), schema, {name: field[1] for name, field in fields.items()})


def boolean(description: str) -> dict[str, Any]:
    return {"type": "boolean", "description": description}


def one_of(description: str, options: list[str]) -> dict[str, Any]:
    return {"type": "string", "enum": options, "description": description}


def count(description: str) -> dict[str, Any]:
    return {"type": "integer", "minimum": 0, "maximum": 99, "description": description}


def text(description: str, **keywords: Any) -> dict[str, Any]:
    return {"type": "string", "maxLength": 30, "description": description, **keywords}


COLOURS = ["red", "green", "blue", "yellow", "purple", "orange", "black"]
CORNERS = {"triangle": 3, "square": 4, "circle": 90}
WORDS = ["STOP", "River", "Lemon", "Tickets", "North", "Garden", "EXIT", "Piano", "Market", "OPEN"]
SHOPS = ["Corner Bakery", "Green Grocer", "Harbour Books", "City Hardware", "Maple Cafe", "Sunny Florist"]
SUBJECTS = ["person", "animal", "vehicle", "drink", "plant", "building", "text", "money", "sky"]


def shapes(draw: random.Random) -> Case:
    image, colour = Image.new("RGB", (480, 360), "white"), draw.choice(COLOURS)
    shape, number = draw.choice(list(CORNERS)), draw.randint(1, 4)
    for cell in draw.sample(range(6), number):
        centre = 80 + cell % 3 * 160, 90 + cell // 3 * 180
        ImageDraw.Draw(image).regular_polygon((centre, 62), CORNERS[shape], fill=colour)
    return case(
        image,
        shape=(one_of("What shape is shown?", list(CORNERS)), shape),
        shape_colour=(one_of("The colour of the shapes", COLOURS), colour),
        shape_count=(count("How many shapes are there?"), number),
        has_circle=(boolean("Is there a circle?"), shape == "circle"),
    )


def sign(draw: random.Random) -> Case:
    word, colour, is_dark = draw.choice(WORDS), draw.choice(COLOURS[:-1]), draw.random() < 0.5
    image, font = Image.new("RGB", (480, 300), "black" if is_dark else "silver"), ImageFont.load_default(84)
    ImageDraw.Draw(image).text((240, 150), word, colour, font, anchor="mm", stroke_width=2)
    return case(
        image,
        word=(text("The word on the sign"), word),
        text_colour=(one_of("What colour is the text?", COLOURS), colour),
        has_black_background=(boolean("Whether the background is black"), is_dark),
    )


def receipt(draw: random.Random) -> Case:
    shop, day = draw.choice(SHOPS), date(2023, 1, 1) + timedelta(draw.randrange(900))
    total, payment = draw.randint(300, 19999) / 100, draw.choice(["cash", "card", "voucher"])
    order, table = draw.randint(1000, 9999), draw.choice([None, draw.randint(1, 40)])
    lines = [f"Date: {day}", f"Order number: {order}", *([f"Table: {table}"] if table else [])]
    lines += [f"Total: ${total:.2f}", f"Paid by {payment}"]
    pen = ImageDraw.Draw(image := Image.new("RGB", (420, 420), "white"))
    pen.text((210, 50), shop, "black", ImageFont.load_default(40), anchor="mm")
    pen.multiline_text((40, 110), "\n".join(lines), "black", ImageFont.load_default(28), spacing=22)
    return case(
        image,
        shop_name=(text("The name of the shop"), shop),
        date=({"type": "string", "format": "date", "description": "The date of the receipt"}, str(day)),
        order_number=({"type": "integer", "description": "What is the order number?"}, order),
        table_number=({"type": ["integer", "null"], "description": "The table number"}, table),
        total=({"type": "number", "description": "What is the total?"}, total),
        payment_method=(one_of("How was it paid?", ["cash", "card", "voucher"]), payment),
    )


def drawings(seed: int, each: int) -> Iterator[Case]:
    draw = random.Random(seed)
    return (kind(draw) for kind in (shapes, sign, receipt) for _ in range(each))


def photos() -> Iterator[Case]:
    from matplotlib.cbook import get_sample_data
    from skimage import data
    from sklearn.datasets import load_sample_image

    def colour(thing: str, value: str) -> dict[str, Any]:
        return {f"{thing}_colour": (one_of(f"The colour of the {thing}", [*COLOURS, "white"]), value)}

    def shows(thing: str, value: bool) -> dict[str, Any]:
        return {f"has_{thing}": (boolean(f"Is there a {thing} in the picture?"), value)}

    hopper = Image.open(get_sample_data("grace_hopper.jpg"))
    listed = [
        (data.astronaut(), "person", colour("suit", "orange") | shows("flag", True) | shows("dog", False)),
        (hopper, "person", colour("shirt", "white") | shows("hat", True) | shows("beard", False)),
        (data.camera(), "person", colour("coat", "black") | shows("tripod", True) | shows("flag", False)),
        (data.chelsea(), "animal", shows("cat", True) | shows("dog", False)),
        (255 * data.horse().astype("uint8"), "animal", colour("horse", "black") | shows("saddle", False)),
        (data.coffee(), "drink", colour("saucer", "red") | shows("spoon", True) | shows("fork", False)),
        (data.stereo_motorcycle()[0], "vehicle", colour("motorcycle", "red") | shows("bench", True)),
        (data.rocket(), "vehicle", colour("rocket", "white") | shows("tower", True) | shows("boat", False)),
        (data.coins(), "money", shows("coin", True) | shows("banknote", False)),
        (data.page(), "text", shows("heading", True) | shows("chart", False)),
        (data.hubble_deep_field(), "sky", colour("background", "black") | shows("galaxy", True)),
        (data.grass(), "plant", shows("flower", False)),
        (load_sample_image("flower.jpg"), "plant", colour("flower", "orange") | shows("bee", False)),
        (load_sample_image("china.jpg"), "building", shows("lake", True) | shows("car", False)),
    ]
    for pixels, subject, own in listed:
        image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
        yield case(
            image,
            has_person=(boolean("Is there a person?"), subject == "person"),
            has_animal=(boolean("Whether an animal is visible"), subject == "animal"),
            is_black_and_white=(boolean("The picture is in black and white"), image.mode == "L"),
            main_subject=(one_of("What is the main subject?", SUBJECTS), subject),
            people_count=(count("How many people are there?"), int(subject == "person")),
            **own,
        )
