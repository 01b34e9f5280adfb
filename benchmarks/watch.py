"""Answers a second on a 30 fps source, against llama-server at its cheapest; and how old the frames are.

LLAMA_SERVER=/path/to/llama-server python benchmarks/watch.py
"""

import argparse
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import count, islice
from pathlib import Path

import numpy as np
from harness import SMOLVLM, chat, data_url, interleave, llama_server, question, seconds

import llamavision as lv

PROMPT = "Describe the picture in detail."
FPS = 30


class Camera:
    """640x480, panning over a photo. Each frame holds its own number, so that none comes twice."""

    def __init__(self) -> None:
        photo = lv.read_image(Path(__file__).parents[1] / "examples/photos/coffee.png")
        self._scene = photo.repeat(2, 0).repeat(2, 1)
        self._numbers = count()
        self._taken: dict[int, float] = {}

    def take(self, when: float) -> np.ndarray:
        number = next(self._numbers)
        frame = self._scene[100:580, number * 7 % 560 :][:, :640].copy()
        frame[0, :4, 0] = list(number.to_bytes(4, "big"))
        self._taken[number] = when
        return frame

    def age(self, frame: np.ndarray) -> float:
        return time.perf_counter() - self._taken[int.from_bytes(frame[0, :4, 0].tobytes(), "big")]

    def __iter__(self) -> Iterator[np.ndarray]:
        """A frame is as old as its place on the clock, however late it is fetched: a backlog would show."""
        for due in count(time.perf_counter(), 1 / FPS):
            time.sleep(max(0, due - time.perf_counter()))
            yield self.take(due)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLVLM)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=8, help="in each answer")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    camera, ages, tokens = Camera(), [], arguments.tokens

    def watched() -> float:
        with closing(model.watch(camera, PROMPT, reuse=False, max_tokens=tokens)) as watching:
            started = time.perf_counter()
            for seen in islice(watching, 10):
                ages.append(camera.age(seen.frame))
                assert seen.reply.usage.completion_tokens == tokens
            return (time.perf_counter() - started) / 10

    def alone() -> float:
        return seconds(lambda: model.generate(PROMPT, camera.take(0), detail="low", max_tokens=tokens))

    def served() -> float:
        """The server is spared the capture, and the making of its JPEG."""
        messages = question(PROMPT, data_url(camera.take(0), "JPEG"))
        started = time.perf_counter()
        assert chat(url, messages, max_tokens=tokens)["usage"]["completion_tokens"] == tokens
        return time.perf_counter() - started

    with (
        lv.load(arguments.model, threads=arguments.threads, device="cpu") as model,
        llama_server(model.files, arguments.threads, "--image-max-tokens", "64") as url,
    ):
        times = interleave({"watch": watched, "generate": alone, "llama-server": served}, arguments.rounds)

    for name, sample in times.items():
        print(f"{name:13} {sample:.3f} s an answer, {1 / sample.median:.2f} a second")
    speed = times["llama-server"].median / times["watch"].median
    age = np.percentile(ages[10:], 95) / times["generate"].median
    print(f"Rate: {speed:.1f} times llama-server's (target: 4 or more)")
    print(f"95th-percentile age of {len(ages) - 10} frames: {age:.2f} inferences (target: 2 or less)")
    sys.exit(speed < 4 or bool(age > 2))


if __name__ == "__main__":
    main()
