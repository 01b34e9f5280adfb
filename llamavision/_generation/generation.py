"""One answer, from its prompt to its last token."""

import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from llamavision._constraints.schemas import ReplyParser
from llamavision._constraints.source import CallSource, Constraint
from llamavision._core import Floats, Vocab
from llamavision._engine.content import Content, count_tokens, tiles_of
from llamavision._engine.job import NO_DRAFT, DecodeRequest, Draft, Job, Steps
from llamavision._engine.job_context import JobContext
from llamavision._engine.kv_cache import Slot
from llamavision._generation.drafts import MAX_DRAFT_TOKENS, Drafter
from llamavision._generation.loops import CHECK_EVERY, LoopDetector
from llamavision._generation.options import GenerationParams
from llamavision._generation.output_parser import CallParser, OutputParser
from llamavision._generation.reasoning import ReasoningParser, ReasoningSampler
from llamavision._generation.reply import (
    FinishReason,
    ReasoningEvent,
    Reply,
    StreamEvent,
    TextEvent,
    Timings,
    TokenLogprob,
    ToolCallEvent,
    Usage,
)
from llamavision._generation.sampler import Sampler, token_logprob
from llamavision._prompt.messages import Message
from llamavision._prompt.prompt import Prompt
from llamavision.errors import ContextOverflowError

# An answer reserves context this many tokens at a time, so that a large `max_tokens` keeps no one waiting.
_RESERVED_TOKENS = 512


class Generation:
    """The scheduler appends to `events` and never waits for a reader. Any thread may read them or cancel."""

    def __init__(self, params: GenerationParams, vocab: Vocab) -> None:
        self.params = params
        self.events: list[StreamEvent] = []
        self.logprobs: list[TokenLogprob] = []

        self._job: Job[Any] = Job()  # a placeholder until `begin`
        self._reply: Reply | None = None
        self._vocab = vocab
        self._lock = threading.RLock()  # a finalizer may cancel on a thread that holds it
        self._tokens: list[int] = []
        self._max_tokens = 0  # set once the prompt's length is known
        self._ended = False  # by the model's own choice
        self._loops: LoopDetector | None = None
        self._is_looping = False
        self._drafter = Drafter([])
        self._n_drafted = self._n_accepted = 0
        self._output = OutputParser(vocab, None, None, (), skip_special_tokens=False, continues=False)
        self._constraint: Constraint | None = None
        # A placeholder until `begin`, so that `parsed` raises on a reply that is cancelled before then.
        self._parse: ReplyParser | None = None if params.schema is None else ReplyParser()
        self._prompt_tokens = self._image_tokens = self._cached_tokens = 0
        self._preprocess = self._prefill = self._first_token = 0.0

    def begin(
        self,
        context: JobContext,
        content: Content,
        prompt: Prompt,
        constraint: Constraint | None,
        compile_again: Callable[[], Constraint | None],
        parse: ReplyParser | None,
        calls: CallSource | None,
        stop_words: Sequence[str],
        drafter: Drafter,
    ) -> Steps[Reply]:
        """Builds the sampler, which raises for bad options, and returns the steps for the scheduler."""
        self._job, reasoning = context.job, prompt._reasoning
        sampler = Sampler(self._vocab, self.params, constraint, has_tools=bool(calls))
        is_free_text = calls.preamble == "text" if calls else not constraint
        parser = None
        # Unless reasoning is wanted, a constraint holds from the first token.
        if reasoning and (reasoning.is_wanted or is_free_text):
            parser = ReasoningParser(self._vocab, reasoning, constrained=bool(constraint))
        # The chat format's own stop words would cut a constrained reply short.
        stop = [*self.params.stop, *(stop_words if is_free_text else ())]
        call_parser = CallParser(self._vocab, calls) if calls else None
        self._output = OutputParser(
            self._vocab, parser, call_parser, stop, self.params.skip_special_tokens, prompt._continues
        )
        self._constraint, self._parse, self._drafter = constraint, parse, drafter
        if self.params.stops_loops:
            self._loops = LoopDetector(self._vocab, partial(sampler.counts_repeats, compile_again))
        self._prompt_tokens, self._image_tokens = count_tokens(content), count_tokens(tiles_of(content))
        self._preprocess = self._elapsed()
        sample = ReasoningSampler(self._vocab, sampler, parser).sample if parser else sampler.sample
        return self._steps(context, content, sample, is_constrained=bool(constraint))

    def cancel(self, job: Job[Reply]) -> None:
        """Ends the job with the answer so far."""
        if not job.done:
            job.succeed(self._finish("cancelled"))

    def answer(self) -> Message:
        """The finished answer as it goes back into a prompt, with its special tokens still tokens."""
        return self._output.answer()

    def _steps(
        self, context: JobContext, prompt: Content, sample: Callable[[Floats], int], *, is_constrained: bool
    ) -> Steps[Reply]:
        content, kv_cache, logits = list(prompt), context.kv_cache, context.new_logits()
        room = kv_cache.size - self._prompt_tokens
        self._max_tokens = min(self.params.max_tokens or room, room)
        slot: Slot | None = None
        # A job keeps its embeddings if the cache may not, in case it must give up its slot and start again.
        is_cached = all(tile.cacheable for tile in tiles_of(prompt))

        def release_slot() -> None:
            nonlocal slot
            if slot:
                kv_cache.release(slot)
            slot = None

        try:
            while not self._is_finished:
                wanted = min(_RESERVED_TOKENS, self._max_tokens - len(self._tokens))
                is_full = slot and slot.room_after(self._prompt_tokens + len(self._tokens)) <= 0
                # To wait while holding the slot could deadlock with another answer that does the same.
                if slot and is_full and not kv_cache.reserve_more(slot, wanted):
                    release_slot()
                if not (slot := slot or (yield from self._admit(context, content, wanted))):
                    break
                if not self._first_token:
                    self._cached_tokens = slot.n_tokens()
                draft = self._draft(slot)
                if len(logits) <= len(draft.tokens):
                    logits = context.new_logits(1 + MAX_DRAFT_TOKENS)
                request = DecodeRequest(slot, content, logits[:1], draft, logits[1:])
                yield from context.decode(request)
                if is_cached:
                    self._job.embeddings.clear()
                if not self._first_token:
                    self._prefill, self._first_token = self._job.decode_seconds, self._elapsed()
                take = partial(self._take_tokens, sample, logits, draft.tokens[: request.n_drafted])
                n_accepted = (yield from context.call(take, release_slot)) if is_constrained else take()
                if slot and not kv_cache.discard(slot, request.n_drafted - n_accepted):
                    # Drafting stops, as each further wrong draft might cost the whole prompt again.
                    self._drafter = Drafter([])
                content += self._tokens[len(content) - len(prompt) :]
        finally:
            release_slot()
            # The caller may keep the stream, which must not keep these alive.
            self._constraint, self._loops, self._drafter = None, None, Drafter([])
        if self._ended or self._output.stopped:
            return self._finish("stop", complete=self._ended)
        return self._finish("repetition" if self._is_looping else "length")

    def _draft(self, slot: Slot) -> Draft:
        """A draft that fits in the slot's reservation, and so also within `max_tokens`."""
        room = slot.room_after(self._prompt_tokens + len(self._tokens) + 1)
        return self._drafter.draft(room) if self._tokens else NO_DRAFT

    def _take_tokens(self, sample: Callable[[Floats], int], logits: Floats, draft: Sequence[int]) -> int:
        """Samples a token from each row, as if there were no draft, until a token differs from the draft.

        Returns how many of the draft's tokens were right.
        """
        self._n_drafted += len(draft)
        n_right = 0
        while (token := sample(logits[n_right])) not in self._vocab.end_tokens:
            self._add(token, logits[n_right])
            if self._is_finished or n_right == len(draft) or token != draft[n_right]:
                return n_right
            n_right, self._n_accepted = n_right + 1, self._n_accepted + 1
        self._ended = True
        return n_right

    @property
    def _is_finished(self) -> bool:
        is_cut = self._is_looping or len(self._tokens) >= self._max_tokens
        return self._job.done or self._ended or self._output.stopped or is_cut

    def _admit(self, context: JobContext, content: Content, n_new_tokens: int) -> Steps[Slot | None]:
        """Waits for a slot. Returns None if the answer has begun and open sequences leave it no room."""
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
            if self._reply or self._job.done:
                return
            self._tokens.append(token)
            self.logprobs += [logprob] if logprob else []
            self.events += self._output.push(token, self._constraint.call_text if self._constraint else b"")
        self._drafter.follow(token)
        self._job.notify()
        if loops := self._loops:
            self._is_looping = loops.is_looping(self._tokens, self._max_tokens - len(self._tokens))
        if self.params.is_astray and not len(self._tokens) % CHECK_EVERY:
            self._is_looping |= self.params.is_astray(self._joined(TextEvent))

    def _finish(self, reason: FinishReason, *, complete: bool = False) -> Reply:
        """Builds the reply. Later calls return the same reply, whatever their `reason`."""
        with self._lock:
            if self._reply:
                return self._reply
            if not self._job.done:
                self.events += self._output.finish()
            total = self._elapsed()
            first = self._first_token or total
            counts = self._prompt_tokens, self._image_tokens, self._cached_tokens, len(self._tokens)
            usage = Usage(*counts, self._n_drafted, self._n_accepted, self._output.n_reasoning_tokens)
            timings = Timings(
                self._preprocess, self._job.encode_seconds, self._prefill, total - first, first, total
            )
            logprobs = None if self.params.logprobs is None else tuple(self.logprobs)
            text, reasoning = self._joined(TextEvent), self._joined(ReasoningEvent)
            tokens = tuple(self._tokens)
            calls = tuple(event.call for event in self.events if isinstance(event, ToolCallEvent))
            reason = "tool_calls" if calls and complete else reason
            self._reply = Reply(
                text, tokens, reason, usage, timings, logprobs, reasoning, calls, self._parse, complete
            )
            return self._reply

    def _joined(self, kind: type[TextEvent | ReasoningEvent]) -> str:
        return "".join(event.text for event in self.events if isinstance(event, kind))

    def _elapsed(self) -> float:
        return time.perf_counter() - self._job.started
