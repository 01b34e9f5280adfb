"""One answer, from its prompt to its last token."""

import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

from llamavision._core import Floats, Vocab
from llamavision._engine.job import DecodeRequest, Job, Steps
from llamavision._engine.job_context import JobContext
from llamavision._engine.kv_cache import Slot
from llamavision._generation.constraints.matchers import Constraint
from llamavision._generation.loops import is_looping
from llamavision._generation.options import GenerationParams
from llamavision._generation.output_parser import OutputParser
from llamavision._generation.reasoning_parser import ReasoningParser
from llamavision._generation.reasoning_sampler import ReasoningSampler
from llamavision._generation.reply import (
    FinishReason,
    ReasoningEvent,
    Reply,
    StreamEvent,
    TextEvent,
    Timings,
    TokenLogprob,
    Usage,
)
from llamavision._generation.sampler import Sampler, token_logprob
from llamavision._generation.schemas import ReplyParser
from llamavision._prompt.content import Content, count_tokens, tiles_of
from llamavision._prompt.messages import Part
from llamavision._prompt.reasoning_formats import PendingReasoning
from llamavision.errors import ContextOverflowError

# An answer reserves context this many tokens at a time, so that a large `max_tokens` keeps no one waiting.
_RESERVED_TOKENS = 512


class Generation:
    """The scheduler appends to `events` and never waits for a reader. Any thread may read them or cancel."""

    def __init__(self, job: Job[Reply], params: GenerationParams, vocab: Vocab) -> None:
        self.job = job
        self.params = params
        self.events: list[StreamEvent] = []
        self.logprobs: list[TokenLogprob] = []
        self.listeners: list[Callable[[], object]] = []

        self._vocab = vocab
        self._lock = threading.RLock()  # a finalizer may cancel on a thread that holds it
        self._tokens: list[int] = []
        self._output = OutputParser(vocab, None, (), skip_special_tokens=False)
        # A placeholder until `begin`, so that `parsed` raises on a reply that is cancelled before then.
        self._parse: ReplyParser | None = None if params.schema is None else ReplyParser()
        self._prompt_tokens = self._image_tokens = self._cached_tokens = 0
        self._preprocess = self._prefill = self._first_token = 0.0
        job.on_done(self._notify)

    def begin(
        self,
        context: JobContext,
        content: Content,
        reasoning: PendingReasoning | None,
        constraint: Constraint | None,
        parse: ReplyParser | None,
        stop_words: Sequence[str],
    ) -> Steps[Reply]:
        """Builds the sampler, which raises for bad options, and returns the steps for the scheduler."""
        sampler = Sampler(self._vocab, self.params, constraint)
        parser = None
        # Unless reasoning is wanted, a constraint holds from the first token.
        if reasoning and (reasoning.is_wanted or not constraint):
            parser = ReasoningParser(self._vocab, reasoning, constrained=bool(constraint))
        # The chat format's own stop words would cut a constrained reply short.
        stop = [*self.params.stop, *(() if constraint else stop_words)]
        self._output = OutputParser(self._vocab, parser, stop, self.params.skip_special_tokens)
        self._parse = parse
        self._prompt_tokens, self._image_tokens = count_tokens(content), count_tokens(tiles_of(content))
        self._preprocess = self._elapsed()
        sample = ReasoningSampler(self._vocab, sampler, parser).sample if parser else sampler.sample
        return self._steps(context, content, sample, is_constrained=bool(constraint))

    def cancel(self) -> None:
        self._finish("cancelled")

    def answer_parts(self) -> list[Part]:
        """The finished answer as it goes back into a prompt, with its special tokens still tokens."""
        return self._output.answer_parts()

    def _steps(
        self, context: JobContext, prompt: Content, sample: Callable[[Floats], int], *, is_constrained: bool
    ) -> Steps[Reply]:
        content, logits = list(prompt), context.new_logits()
        pick = partial(sample, logits[0])
        max_tokens = min(self.params.max_tokens, context.kv_cache.size - self._prompt_tokens)
        slot: Slot | None = None
        ended = False
        # Otherwise the job keeps its embeddings, in case it has to give up its slot and start again.
        is_cached = all(tile.cacheable for tile in tiles_of(prompt))

        def release_slot() -> None:
            nonlocal slot
            if slot:
                context.kv_cache.release(slot)
            slot = None

        try:
            while True:
                wanted = min(_RESERVED_TOKENS, max_tokens - len(self._tokens))
                is_full = slot and slot.reserved <= self._prompt_tokens + len(self._tokens)
                # To wait while holding the slot could deadlock with another answer that does the same.
                if slot and is_full and not context.kv_cache.reserve_more(slot, wanted):
                    release_slot()
                if not (slot := slot or (yield from self._admit(context, content, wanted))):
                    break
                if not self._first_token:
                    self._cached_tokens = slot.n_tokens()
                yield from context.decode(DecodeRequest(slot, content, logits))
                if is_cached:
                    self.job.embeddings.clear()
                if not self._first_token:
                    self._prefill, self._first_token = self.job.decode_seconds, self._elapsed()
                token = (yield from context.call(pick, make_room=release_slot)) if is_constrained else pick()
                if ended := token in self._vocab.end_tokens:
                    break
                self._add(token, logits[0])
                if self._output.stopped or len(self._tokens) >= max_tokens:
                    break
                if self.params.stops_loops and is_looping(self._tokens):
                    break
                content.append(token)
        finally:
            release_slot()
        return self._finish("stop" if ended or self._output.stopped else "length", complete=ended)

    def _admit(self, context: JobContext, content: Content, n_new_tokens: int) -> Steps[Slot | None]:
        """None if the caller's open sequences leave no room for an answer under way to go on."""
        try:
            return (yield from context.admit(content, max_new_tokens=n_new_tokens, min_new_tokens=1))
        except ContextOverflowError:
            if not self._tokens:
                raise
            return None

    def _add(self, token: int, logits: Floats) -> None:
        n_top = self.params.logprobs
        logprob = None if n_top is None else token_logprob(self._vocab, logits, token, n_top)
        with self._lock:
            if self.job.done:
                return
            self._tokens.append(token)
            self.logprobs += [logprob] if logprob else []
            self.events += self._output.push(token)
        self._notify()

    def _finish(self, reason: FinishReason, *, complete: bool = False) -> Reply:
        with self._lock:
            if not self.job.done:
                self.events += self._output.finish()
            total = self._elapsed()
            first = self._first_token or total
            usage = Usage(self._prompt_tokens, self._image_tokens, self._cached_tokens, len(self._tokens))
            timings = Timings(
                self._preprocess, self.job.encode_seconds, self._prefill, total - first, first, total
            )
            logprobs = None if self.params.logprobs is None else tuple(self.logprobs)
            text, reasoning = self._joined(TextEvent), self._joined(ReasoningEvent)
            tokens = tuple(self._tokens)
            reply = Reply(text, tokens, reason, usage, timings, logprobs, reasoning, self._parse, complete)
            self.job.succeed(reply)
        return reply

    def _joined(self, kind: type[StreamEvent]) -> str:
        return "".join(event.text for event in self.events if isinstance(event, kind))

    def _elapsed(self) -> float:
        return time.perf_counter() - self.job.started

    def _notify(self) -> None:
        for listener in list(self.listeners):
            listener()
