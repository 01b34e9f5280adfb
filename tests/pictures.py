"""Pictures for tests, and the models that can read them."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
DOCLING = "ibm-granite/granite-docling-258M"
SIGLIP, SIGLIP_2 = "google/siglip-base-patch16-224", "google/siglip2-base-patch16-224"

PHOTOS = Path(__file__).parents[1] / "examples" / "photos"
CAT, COFFEE, ROCKET = PHOTOS / "cat.png", PHOTOS / "coffee.png", PHOTOS / "rocket.jpg"


def noise(seed, width=32, height=32):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)


def patches(seed, size=(96, 64)):
    """Four blocks of colour, which even a random embedder tells from another seed's."""
    return np.asarray(Image.fromarray(noise(seed, 2, 2)).resize(size, Image.Resampling.NEAREST))


def plain(colour, size=(256, 256)):
    return Image.new("RGB", size, colour)


def written(word, size=(384, 256)):
    image = plain("white", size)
    centre = size[0] / 2, size[1] / 2
    ImageDraw.Draw(image).text(centre, word, "black", ImageFont.load_default(72), anchor="mm")
    return image


def receipt(*lines):
    picture = Image.new("RGB", (440, 300), "white")
    ImageDraw.Draw(picture).text((30, 30), "\n".join(lines), "black", ImageFont.load_default(34), spacing=24)
    return np.asarray(picture)
