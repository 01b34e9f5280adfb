"""Videos made on the spot, whose frames say which they are."""

from fractions import Fraction

import av
import numpy as np

from tests.pictures import noise


def numbered(number, size=(96, 64)):
    """Eight stripes, which spell the number in binary and survive any codec."""
    width, height = size
    bits = np.unpackbits(np.array([number], np.uint8))
    return np.tile(np.repeat(bits * 255, width // 8)[None, :, None], (height, 1, 3))


def number_of(frame):
    stripes = frame[len(frame) // 2, frame.shape[1] // 16 :: frame.shape[1] // 8, 1]
    return int(np.packbits(stripes > 128)[0])


def with_noise(scene, seed, sigma=8):
    grain = np.random.default_rng(seed).standard_normal(scene.shape, np.float32) * sigma
    return np.clip(scene + grain, 0, 255).astype(np.uint8)


def write_video(path, frames, *, fps=10, codec="libx264", times=None, prepare=None, options=None):
    """`times` are whole milliseconds, for a rate that varies. `prepare` may alter the stream."""
    frames = [np.asarray(frame) for frame in frames]
    with path.open("wb") as file, av.open(file, "w") as container:
        stream = container.add_stream(codec, fps, options or {"g": "12"})
        context = stream.codec_context
        context.height, context.width = frames[0].shape[:2]
        context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if times:
            context.time_base = Fraction(1, 1000)
        if prepare:
            prepare(stream)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts = times[index] if times else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def counting_video(path, count, **options):
    return write_video(path, map(numbered, range(count)), **options)


def distinct(count):
    return [noise(seed) for seed in range(count)]
