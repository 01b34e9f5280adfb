"""Answers a second from a 30 fps camera, against llama-server, and the age of their frames."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import count, islice

import numpy as np

import llamavision as lv
from benchmarks.support.harness import row, seconds, table
from benchmarks.support.rivals import LLAMA_SERVER, chat, llama_server, question
from tests.pictures import COFFEE, SMOLVLM

MODEL = SMOLVLM
PROMPT = "Describe the picture in detail."
FPS, N_TOKENS, N_FRAMES = 30, 8, 10


class Camera:
    """640x480, panning over a photo. Each frame holds its own number, so that none comes twice."""

    def __init__(self) -> None:
        self._scene = lv.read_image(COFFEE).repeat(2, 0).repeat(2, 1)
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


def answers(run):
    camera, ages = Camera(), []

    def watched() -> float:
        with model.watch(camera, PROMPT, live=True, reuse=False, max_tokens=N_TOKENS) as watching:
            started = time.perf_counter()
            for seen in islice(watching, N_FRAMES):
                ages.append(camera.age(seen.frame))
                assert seen.reply.usage.completion_tokens == N_TOKENS
            return (time.perf_counter() - started) / N_FRAMES

    def alone() -> float:
        return seconds(lambda: model.generate(PROMPT, camera.take(0), detail="low", max_tokens=N_TOKENS))

    def served() -> float:
        """The server's time leaves out the capture and the making of its JPEG."""
        messages = question(PROMPT, camera.take(0), "JPEG")
        started = time.perf_counter()
        assert chat(url, messages, max_tokens=N_TOKENS)["usage"]["completion_tokens"] == N_TOKENS
        return time.perf_counter() - started

    with ExitStack() as stack:
        model = stack.enter_context(lv.load(run.model, device="cpu"))
        contestants = {"watch": watched, "generate": alone}
        if LLAMA_SERVER:
            url = stack.enter_context(llama_server(model.files, "--image-max-tokens", "64"))
            contestants["llama-server"] = served
        times = run.interleave(contestants, rounds=5)

    table("Contestant", "Seconds an answer", "Against watch")
    for name, sample in times.items():
        row(name, f"{sample:.3f}", f"{sample.median / times['watch'].median:.2f}")
    ages = ages[-N_FRAMES * len(times["watch"].values) :]  # without the warm-up
    age = np.percentile(ages, 95) / times["generate"].median
    print(f"\nAt the 95th percentile of {len(ages)}, an answer's frame is {age:.2f} inferences old.")
    run.expect(age <= 2, "an answer's frame is at most 2 inferences old")
    if LLAMA_SERVER:
        run.expect(times["llama-server"].median >= 4 * times["watch"].median, "4 times llama-server's rate")


PARTS = [answers]
