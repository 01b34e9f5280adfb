"""One answer, from its prompt to its last token."""

import threading
import time
from collections.abc import Callable, Sequence

from llamavision._core import Floats, Vocab
from llamavision._engine.job import DecodeRequest, Job, Steps
from llamavision._engine.job_context import JobContext
from llamavision._generation.constraints import Constraint
from llamavision._generation.detokenizer import Detokenizer
from llamavision._generation.options import GenerationParams
from llamavision._generation.reply import FinishReason, Reply, Timings, TokenLogprob, Usage
from llamavision._generation.sampler import Sampler, token_logprob
from llamavision._generation.schemas import ReplyParser
from llamavision._prompt.content import Content, count_tokens, tiles_of


class Generation:
    """The scheduler appends to `pieces` and never waits for a reader. Any thread may read them or cancel."""

    def __init__(self, job: Job[Reply], params: GenerationParams, vocab: Vocab) -> None:
        self.job = job
        self.params = params
        self.pieces: list[str] = []
        self.logprobs: list[TokenLogprob] = []
        self.listeners: list[Callable[[], object]] = []

        self._vocab = vocab
        self._lock = threading.RLock()  # a finalizer may cancel on a thread that holds it
        self._tokens: list[int] = []
        self._detokenizer = Detokenizer(())
        # A placeholder until `begin`, so that `parsed` raises on a reply that is cancelled before then.
        self._parse: ReplyParser | None = None if params.schema is None else ReplyParser()
        self._prompt_tokens = self._image_tokens = self._cached_tokens = 0
        self._preprocess = self._prefill = self._first_token = 0.0
        job.on_done(self._notify)

    def begin(
        self,
        context: JobContext,
        content: Content,
        constraint: Constraint | None,
        parse: ReplyParser | None,
        stop_words: Sequence[str],
    ) -> Steps[Reply]:
        """Builds the sampler, which raises for bad options, and returns the steps for the scheduler."""
        window = min(self.params.max_tokens, context.kv_cache.size)
        sampler = Sampler(self._vocab, self.params, constraint, window)
        # The chat format's own stop words would cut a constrained reply short.
        self._detokenizer = Detokenizer([*self.params.stop, *(() if constraint else stop_words)])
        self._parse = parse
        self._prompt_tokens, self._image_tokens = count_tokens(content), count_tokens(tiles_of(content))
        self._preprocess = self._elapsed()
        return self._steps(context, content, sampler)

    def cancel(self) -> None:
        self._finish("cancelled")

    def _steps(self, context: JobContext, prompt: Content, sampler: Sampler) -> Steps[Reply]:
        slot = yield from context.admit(prompt, max_new_tokens=self.params.max_tokens, min_new_tokens=1)
        try:
            self._cached_tokens = slot.n_tokens()
            max_tokens = slot.reserved - self._prompt_tokens
            content, logits = list(prompt), context.new_logits()
            request = DecodeRequest(slot, content, logits)
            yield from context.decode(request)
            self.job.embeddings.clear()
            self._prefill, self._first_token = self.job.decode_seconds, self._elapsed()
            while (token := sampler.sample(logits[0])) not in self._vocab.end_tokens:
                self._add(token, logits[0])
                if self._detokenizer.stopped or len(self._tokens) >= max_tokens:
                    break
                content.append(token)
                yield from context.decode(request)
        finally:
            context.kv_cache.release(slot)
        ended = token in self._vocab.end_tokens
        return self._finish("stop" if ended or self._detokenizer.stopped else "length", complete=ended)

    def _add(self, token: int, logits: Floats) -> None:
        n_top = self.params.logprobs
        logprob = None if n_top is None else token_logprob(self._vocab, logits, token, n_top)
        piece = b"" if token in self._vocab.control_tokens else self._vocab.piece(token)
        with self._lock:
            if self.job.done:
                return
            self._tokens.append(token)
            self.logprobs += [logprob] if logprob else []
            self.pieces += filter(None, [self._detokenizer.push(piece)])
        self._notify()

    def _finish(self, reason: FinishReason, *, complete: bool = False) -> Reply:
        with self._lock:
            if not self.job.done:
                self.pieces += filter(None, [self._detokenizer.push(b"", final=True)])
            total = self._elapsed()
            first = self._first_token or total
            usage = Usage(self._prompt_tokens, self._image_tokens, self._cached_tokens, len(self._tokens))
            timings = Timings(
                self._preprocess, self.job.encode_seconds, self._prefill, total - first, first, total
            )
            logprobs = None if self.params.logprobs is None else tuple(self.logprobs)
            text, tokens = "".join(self.pieces), tuple(self._tokens)
            reply = Reply(text, tokens, reason, usage, timings, logprobs, self._parse, complete)
            self.job.succeed(reply)
        return reply

    def _elapsed(self) -> float:
        return time.perf_counter() - self.job.started

    def _notify(self) -> None:
        for listener in list(self.listeners):
            listener()
