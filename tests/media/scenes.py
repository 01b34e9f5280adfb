"""What a fixed camera sees: a still scene with writing on it, through a sensor that is not perfect."""

import io
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tests.media.cameras import encoded
from tests.media.videos import with_noise


def written(scene, text, corner, size, colour="white", font=None, **style):
    """`font` is a file's path. The default is Pillow's own."""
    picture = Image.fromarray(scene)
    face = ImageFont.truetype(font, size) if font else ImageFont.load_default(size)
    ImageDraw.Draw(picture).text(corner, text, colour, face, **style)
    return np.asarray(picture)


def resized(photo, size):
    with Image.open(photo) as picture:
        return np.asarray(picture.convert("RGB").resize(size))


def exposed(scene, seed, gain=1.0, noise=3.0):
    return with_noise(scene * np.float32(gain), seed, noise)


def compressed(frame, quality):
    return np.asarray(Image.open(io.BytesIO(encoded(frame, quality=quality))))


def time_of_day(second):
    minutes, seconds = divmod(int(second), 60)
    return f"2025-03-04 {21 + minutes // 60:02}:{minutes % 60:02}:{seconds:02}"


def still_scene(scene, times, *, noise=3.0, corner=(10, 8), size=20, clock=time_of_day, **style):
    """The exposure swings by 15% either way every three minutes. The clock is drawn after the sensor."""
    for seed, time in enumerate(times):
        frame = exposed(scene, seed, 1 + 0.15 * np.sin(time / 180 * 2 * np.pi), noise)
        yield written(frame, clock(time), corner, size, **style)


@dataclass(frozen=True)
class Display:
    """A number on a panel, somewhere in a photo."""

    scene: np.ndarray
    number: str
    corner: tuple[int, int]
    size: int
    ink: tuple[int, ...]
    font: str | None
    noise: float
    quality: int

    @classmethod
    def random(cls, rng, photos, fonts=(None,), smallest=0.015):
        """Its print is from `smallest` to 8% of the frame's height, and from faint to black on white."""
        width, height = [(640, 360), (1280, 720), (1920, 1080)][rng.integers(3)]
        scene = resized(photos[rng.integers(len(photos))], (width, height)).copy()
        size = round(height * np.exp(rng.uniform(np.log(smallest), np.log(0.08))))
        left, top = (int(rng.integers(size, end)) for end in (width - 7 * size, height - 2 * size))
        panel = rng.integers(20, 236) + rng.integers(-20, 21, 3)
        contrast = np.exp(rng.uniform(np.log(30), np.log(255))) * (1 if panel.mean() < 128 else -1)
        scene[top - size // 2 : top + 2 * size, left - size // 2 : left + 6 * size] = panel
        ink = tuple(np.clip(panel + contrast, 0, 255).astype(int).tolist())
        font, noise, quality = fonts[rng.integers(len(fonts))], rng.uniform(0, 6), int(rng.integers(70, 96))
        return cls(scene, str(rng.integers(10, 100)), (left, top), size, ink, font, noise, quality)

    def with_one_digit_changed(self, rng):
        place, digits = rng.integers(2), list(self.number)
        digits[place] = rng.choice([one for one in "0123456789"[1 - place :] if one != digits[place]])
        return replace(self, number="".join(digits))

    def frame(self, seed, gain=1.0):
        scene = written(self.scene, f"Temp {self.number}", self.corner, self.size, self.ink, self.font)
        return compressed(exposed(scene, seed, gain, self.noise), self.quality)
