"""One answer, from its prompt to its last token."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from llamavision._core import Vocab
from llamavision._engine.job import Feed, Job, Steps
from llamavision._engine.job_context import Work
from llamavision._generation.constraints import Constraint
from llamavision._generation.detokenizer import TextDecoder
from llamavision._generation.options import Settings
from llamavision._generation.reply import FinishReason, Reply, Timings, TokenLogprob, Usage
from llamavision._generation.sampler import Sampler, describe
from llamavision._generation.schemas import Schema
from llamavision._prompt.content import Content, count_rows, tiles_of


class Generation:
    """The scheduler adds to `pieces`, and any thread may read them or cancel. No one waits for a reader."""

    def __init__(self, job: Job[Reply], settings: Settings, vocab: Vocab) -> None:
        self.job = job
        self.settings = settings
        self.pieces: list[str] = []
        self.logprobs: list[TokenLogprob] = []
        self.listeners: list[Callable[[], object]] = []

        self._vocab = vocab
        self._lock = threading.RLock()  # a finalizer may cancel on a thread that holds it
        self._tokens: list[int] = []
        self._text = TextDecoder(())
        # Until `begin`, only so that a reply cancelled by then knows that it owes a value.
        self._parse: Callable[[str], Any] | None = None if settings.schema is None else Schema()
        self._prompt_tokens = self._image_tokens = self._cached_tokens = 0
        self._preprocess = self._prefill = self._first_token = 0.0
        job.on_done(self._notify)

    def begin(
        self,
        work: Work,
        content: Content,
        constraint: Constraint | None,
        parse: Callable[[str], Any] | None,
        stop_words: Sequence[str],
    ) -> Steps[Reply]:
        """Raises for bad settings, and gives the steps that the scheduler is to run."""
        sampler = Sampler(
            self._vocab, self.settings, constraint, min(self.settings.max_tokens, work.memory.size)
        )
        # The chat format's own stop words would cut a constrained reply short.
        self._text = TextDecoder([*self.settings.stop, *(() if constraint else stop_words)])
        self._parse = parse
        self._prompt_tokens, self._image_tokens = count_rows(content), count_rows(tiles_of(content))
        self._preprocess = self._elapsed()
        return self._steps(work, content, sampler)

    def cancel(self) -> None:
        self._finish("cancelled")

    def _steps(self, work: Work, prompt: Content, sampler: Sampler) -> Steps[Reply]:
        slot = yield from work.admit(prompt, wanted=self.settings.max_tokens, least=1)
        try:
            self._cached_tokens = slot.rows()
            max_tokens = slot.reserved - self._prompt_tokens
            content, logits = list(prompt), work.new_logits()
            feed = Feed(slot, content, logits)
            yield from work.feed(feed)
            self.job.embeddings.clear()
            self._prefill, self._first_token = self.job.decode_seconds, self._elapsed()
            while (token := sampler.sample(logits[0])) not in self._vocab.end_tokens:
                n_top = self.settings.logprobs
                self._add(token, None if n_top is None else describe(self._vocab, logits[0], token, n_top))
                if self._text.stopped or len(self._tokens) >= max_tokens:
                    break
                content.append(token)
                yield from work.feed(feed)
        finally:
            work.memory.release(slot)
        ended = token in self._vocab.end_tokens
        return self._finish("stop" if ended or self._text.stopped else "length", whole=ended)

    def _add(self, token: int, logprob: TokenLogprob | None) -> None:
        piece = b"" if token in self._vocab.control_tokens else self._vocab.piece(token)
        with self._lock:
            if self.job.done:
                return
            self._tokens.append(token)
            self.logprobs += [logprob] if logprob else []
            self.pieces += filter(None, [self._text.push(piece)])
        self._notify()

    def _finish(self, reason: FinishReason, *, whole: bool = False) -> Reply:
        with self._lock:
            if not self.job.done:
                self.pieces += filter(None, [self._text.push(b"", final=True)])
            total = self._elapsed()
            first_token = self._first_token or total
            reply = Reply(
                "".join(self.pieces),
                tuple(self._tokens),
                reason,
                Usage(self._prompt_tokens, self._image_tokens, self._cached_tokens, len(self._tokens)),
                Timings(
                    self._preprocess,
                    self.job.encode_seconds,
                    self._prefill,
                    total - first_token,
                    first_token,
                    total,
                ),
                None if self.settings.logprobs is None else tuple(self.logprobs),
                self._parse,
                whole,
            )
            self.job.succeed(reply)
        return reply

    def _elapsed(self) -> float:
        return time.perf_counter() - self.job.started

    def _notify(self) -> None:
        for listener in list(self.listeners):
            listener()
