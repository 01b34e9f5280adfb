"""Random submits, cancels, forks and evictions in a small context, checked against fresh computations."""

import random
import threading
import time
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import llamavision as lv
from tests.cases import seeds
from tests.devices import ON_CPU
from tests.engine.tools import MEMORY_KINDS, TOLERANCE, assert_fresh, assert_idle, fresh_logits
from tests.pictures import noise

CONTEXT = 1024
WORDS = ["What", " is", " in", " the", " picture", "?", " a" * 40, " no" * 90]


class Walk:
    def __init__(self, model, reference, seed):
        self.model, self.reference, self.random = model, reference, random.Random(seed)
        self.pictures = [noise(index, 40 + 20 * index, 64) for index in range(4)]
        self.encoded = [reference.encode_image(picture, detail="low") for picture in self.pictures]
        self.asked = [[]]
        self.streams = []
        self.sequences = {}
        self.n_checked = 0

    def step(self):
        requests = [self.submit, self.submit, self.submit, self.cancel, self.collect, self.choose]
        sequences = [self.open, self.fork, self.extend, self.extend, self.truncate, self.close]
        # The walk's own open sequences may leave no room.
        with suppress(lv.ContextOverflowError):
            self.random.choice(requests + sequences)()

    def messages(self):
        """Part of an earlier prompt, and something new."""
        parts = self.random.choice(self.asked)[: self.random.randrange(5)]
        parts += self.random.choices([*WORDS, *self.pictures], k=self.random.randrange(1, 3))
        self.asked.append(parts)
        return [{"role": "user", "content": parts}]

    def submit(self):
        messages, max_tokens = self.messages(), self.random.choice([1, 5, 30, 150])
        timeout = self.random.choice([None, None, self.random.random() / 50])
        stream = self.model.stream(messages, detail="low", max_tokens=max_tokens, logprobs=3, timeout=timeout)
        self.streams.append((messages, stream))

    def cancel(self):
        if self.streams:
            self.random.choice(self.streams)[1].close()

    def collect(self):
        if self.streams:
            messages, stream = self.streams.pop(self.random.randrange(len(self.streams)))
            with suppress(lv.DeadlineError):
                assert_fresh(self.reference, self.reference.prepare(messages, detail="low"), stream.reply)
                self.n_checked += 1

    def choose(self):
        messages, options = self.messages(), ["yes", "no", "a cat", "a cart"]
        scores = self.model.choose(messages, options=options, detail="low")
        expected = self.reference.choose(messages, options=options, detail="low")
        assert scores == pytest.approx(expected, abs=TOLERANCE)

    def some_sequences(self, most=1):
        return self.random.sample(list(self.sequences), min(most, len(self.sequences)))

    def open(self):
        if len(self.sequences) < 5:
            self.sequences[self.model.sequence()] = []

    def fork(self):
        for sequence in self.some_sequences(len(self.sequences) < 5):
            self.sequences[sequence.fork()] = list(self.sequences[sequence])

    def extend(self):
        def items():
            tokens = self.random.choices(range(40, 120), k=self.random.choice([1, 1, 8, 140]))
            return self.random.choices(self.encoded, k=self.random.random() < 0.2) + tokens

        batch = {sequence: items() for sequence in self.some_sequences(self.random.randrange(1, 4))}
        for sequence, logits in zip(batch, self.model.decode_batch(batch), strict=True):
            self.sequences[sequence].append((sequence.n_tokens, batch[sequence]))
            whole = [item for _, added in self.sequences[sequence] for item in added]
            np.testing.assert_allclose(logits, fresh_logits(self.reference, *whole)[-1], atol=TOLERANCE)
            self.n_checked += 1

    def truncate(self):
        for sequence in self.some_sequences():
            history = self.sequences[sequence]
            del history[self.random.randrange(len(history) + 1) :]
            sequence.truncate(history[-1][0] if history else 0)

    def close(self):
        for sequence in self.some_sequences():
            del self.sequences[sequence]
            sequence.close()

    def run(self, n_steps):
        for _ in range(n_steps):
            self.step()
        while self.sequences:
            self.close()
        while self.streams:
            with suppress(lv.ContextOverflowError):
                self.collect()
        assert self.n_checked > n_steps / 10
        assert_idle(self.model)


@contextmanager
def interrupting(model):
    """Stops computations at random points, as cancels do, but far more often."""
    finished = threading.Event()

    def interrupt():
        while not finished.is_set():
            model._engine._scheduler._abort_flag.requested = True
            # Some passes must get through, and a software GPU's are slow.
            time.sleep(random.expovariate(1 / (0.02 if ON_CPU else 1)))

    thread = threading.Thread(target=interrupt)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


@pytest.fixture
def walk(load_tiny, family, seed):
    model = load_tiny(family, context_size=CONTEXT, cache_bytes=2 << 10 if seed % 2 else 1 << 20)
    return Walk(model, load_tiny(family, reuse_prefix=False), seed)


@pytest.mark.parametrize("seed", seeds(quick=1, slow=1))
@pytest.mark.parametrize("family", MEMORY_KINDS)
def test_random_use_matches_fresh_computation(walk):
    walk.run(120)


@pytest.mark.parametrize("seed", seeds(quick=1, slow=1, first=9))
@pytest.mark.parametrize("family", ["smolvlm-fast", "hybrid", "mllama"])
def test_stopped_computations_leave_no_wrong_state(walk):
    with interrupting(walk.model):
        walk.run(120)
