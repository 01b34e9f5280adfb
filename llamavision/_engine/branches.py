"""Runs many continuations of one prompt in one job. The prompt is computed once, and they share batches."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

from llamavision._core import Floats
from llamavision._engine.content import Content, count_tokens
from llamavision._engine.job import DecodeRequest, Result, Steps
from llamavision._engine.job_context import JobContext
from llamavision._engine.kv_cache import Slot, common_length, keys_of
from llamavision._engine.logits import check_logits, log_softmax

Tokens: TypeAlias = tuple[int, ...]
# Yields the start of an answer, and is sent the log-probabilities of the token that would follow it.
Answering: TypeAlias = Generator[Tokens, Floats, Result]

# The context that branches may reserve at once. More would keep other requests waiting.
_MAX_RESERVED_TOKENS = 2048
_MAX_RESERVED_BRANCHES = 64
# The most rows of logits in one pass. Each row is as long as the vocabulary.
_MAX_ROWS = 128


def no_draft(start: Tokens) -> Tokens:
    return ()


@dataclass(eq=False, slots=True)
class Branch:
    """One continuation of the shared prompt: the rest of its own prompt, and then an answer."""

    answering: Answering[None]
    max_answer_tokens: int
    rest_of_prompt: Content = ()
    # Guesses what `answering` will add to a start. Each token that it gets right saves a pass.
    guess: Callable[[Tokens], Tokens] = no_draft
    # Another branch's answer may make this one needless.
    is_needed: Callable[[], bool] = lambda: True

    start: Tokens = field(init=False)  # the answer so far, after which the next logits are wanted
    is_finished: bool = False
    computed: Tokens = ()  # the tokens of the answer that the branch's slot holds

    def __post_init__(self) -> None:
        self.start = next(self.answering)

    @property
    def is_open(self) -> bool:
        """A branch that has used up its tokens is left unfinished. It can be run again with more."""
        return not self.is_finished and len(self.start) <= self.max_answer_tokens and self.is_needed()

    @property
    def capacity(self) -> int:
        return count_tokens(self.rest_of_prompt) + self.max_answer_tokens

    @property
    def draft(self) -> Tokens:
        return self.guess(self.start)[: min(self.max_answer_tokens - len(self.start), _MAX_ROWS - 1)]

    def send(self, logprobs: Floats) -> None:
        try:
            self.start = self.answering.send(logprobs)
        except StopIteration:
            self.is_finished = True

    def advance(self, logits: Floats) -> None:
        """`logits` has one row for the token after `start`, and one more for each token of the draft."""
        check_logits(logits)
        self.computed, n_known = (*self.start, *self.draft), len(self.start)
        for offset, row in enumerate(logits):
            if not self.is_finished and self.start == self.computed[: n_known + offset]:
                self.send(log_softmax(row))


class Round:
    """Branches that run together. Make this off the scheduler's thread, as many branches would hold it up."""

    def __init__(self, shared: Content, branches: Sequence[Branch]) -> None:
        self.shared = shared
        self.waiting = deque(branches)
        self.ends_prompt = not all(one.rest_of_prompt for one in branches)
        # The tokens that it needs beyond `shared`, and those that it could use.
        self.least = max(one.capacity for one in branches)
        total = sum(one.capacity for one in branches[:_MAX_RESERVED_BRANCHES])
        self.most = max(self.least, min(total, _MAX_RESERVED_TOKENS))


def run_branches(context: JobContext, shared: Content, branches: Sequence[Branch]) -> Steps[None]:
    """Call this while preparing the job."""
    return run_rounds(context, Round(shared, branches))


def run_rounds(
    context: JobContext, first: Round, next_round: Callable[[], Round | None] | None = None
) -> Steps[None]:
    """`next_round` runs on the job's own thread after each round. The shared prompt is kept meanwhile."""
    kv_cache, trunk = context.kv_cache, None
    current: Round | None = first

    def release_trunk() -> None:
        nonlocal trunk
        if trunk:
            kv_cache.release(trunk)
        trunk = None

    try:
        while current:
            shared, least, most = current.shared, current.least, current.most
            if trunk:
                kv_cache.rewind(trunk, common_length(trunk.keys, keys_of(shared)))
                kv_cache.reserve_more(trunk, count_tokens(shared) + most - trunk.reserved)
                # To wait for room while holding the trunk could deadlock with a job that does the same.
                if trunk.reserved < count_tokens(shared) + least:
                    release_trunk()
            trunk = trunk or (yield from context.admit(shared, max_new_tokens=most, min_new_tokens=least))
            yield from _run_round(context, trunk, current)
            current = (yield from context.call(next_round, release_trunk)) if next_round else None
    finally:
        release_trunk()


def _run_round(context: JobContext, trunk: Slot, current: Round) -> Steps[None]:
    shared, waiting = current.shared, current.waiting
    # A single branch saves a pass by running in the trunk's slot, provided that the slot can be rewound.
    may_fork = len(waiting) > 1 or current.ends_prompt or context.kv_cache.is_recurrent
    forks = _Forks(context, trunk, shared, may_fork)
    try:
        if current.ends_prompt:
            yield from context.decode(DecodeRequest(trunk, shared, logits := context.new_logits()))
            yield from context.call(partial(_begin_each, waiting, logits))
        while True:
            waiting.extendleft(forks.rewind())
            if waiting and may_fork:
                yield from context.decode(DecodeRequest(trunk, shared))
            while waiting and (not waiting[0].is_open or forks.open(waiting[0])):
                waiting.popleft()
            if not forks.running:
                return
            rows = {one: context.new_logits(1 + len(one.draft)) for one in forks.running}
            yield from context.decode(*(forks.request(one, rows[one]) for one in rows))
            yield from context.call(partial(_advance_each, rows))
    finally:
        forks.close()


def _begin_each(branches: Sequence[Branch], logits: Floats) -> None:
    """Gives the shared prompt's last logits to each branch that adds nothing to that prompt."""
    check_logits(logits)
    logprobs = log_softmax(logits[0])
    for branch in branches:
        if not (branch.rest_of_prompt or branch.start):
            branch.send(logprobs)


def _advance_each(logits: dict[Branch, Floats]) -> None:
    for branch, rows in logits.items():
        branch.advance(rows)


class _Forks:
    """Gives branches their slots, out of the capacity that the trunk has reserved."""

    def __init__(self, context: JobContext, trunk: Slot, shared: Content, may_fork: bool) -> None:
        self.running: dict[Branch, Slot] = {}
        self._kv_cache = context.kv_cache
        self._trunk = trunk
        self._shared = shared
        self._n_shared_tokens = count_tokens(shared)
        self._may_fork = may_fork

    def open(self, branch: Branch) -> bool:
        """Gives the branch a slot, or returns False. With none to spare, branches take turns in the trunk."""
        trunk, n_tokens = self._trunk, self._n_shared_tokens + branch.capacity
        n_rows = sum(1 + len(one.draft) for one in [*self.running, branch])
        if trunk in self.running.values() or n_rows > _MAX_ROWS:
            return False
        # Half of the slots are left for other requests.
        has_slot = self._may_fork and len(self.running) < self._kv_cache.available_slots
        if has_slot and n_tokens <= trunk.reserved:
            self.running[branch] = fork = self._kv_cache.open(trunk, len(self._shared))
            fork.reserved = n_tokens
            trunk.reserved -= branch.capacity
        elif not self.running:
            self.running[branch] = trunk
        return branch in self.running

    def request(self, branch: Branch, logits: Floats) -> DecodeRequest:
        content = [*self._shared, *branch.rest_of_prompt, *branch.start, *branch.draft]
        return DecodeRequest(self.running[branch], content, logits)

    def rewind(self) -> list[Branch]:
        """Cuts each slot to where its answer now differs. Returns the branches that must fork again."""
        lost = []
        for branch, slot in list(self.running.items()):
            if not branch.is_open:
                self._release(branch)
                continue
            # The last token is always computed, for its logits.
            n_kept = min(common_length(branch.computed, branch.start), len(branch.start) - 1)
            self._kv_cache.rewind(slot, len(self._shared) + len(branch.rest_of_prompt) + n_kept)
            if not slot.n_computed:
                self._release(branch)
                branch.guess = no_draft  # otherwise each wrong draft might lose the slot again
                lost.append(branch)
        return lost

    def close(self) -> None:
        for branch in list(self.running):
            self._release(branch)

    def _release(self, branch: Branch) -> None:
        if (slot := self.running.pop(branch)) is self._trunk:
            self._kv_cache.rewind(slot, len(self._shared))
        else:
            self._kv_cache.release(slot, keep=False)
            self._trunk.reserved += branch.capacity
