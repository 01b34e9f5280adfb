"""Answers many questions in one job. Their common start is computed once, and they share every batch."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from llamavision._core import Floats
from llamavision._engine.content import Content, count_tokens
from llamavision._engine.job import DecodeRequest, Steps
from llamavision._engine.job_context import JobContext
from llamavision._engine.kv_cache import KVCache, Slot, common_length
from llamavision._engine.logits import check_logits, log_softmax
from llamavision._generation.option_scoring import Tokens
from llamavision._tasks.extract.answering import Answering
from llamavision._tasks.extract.form import FieldAnswer, Question

# The context that the questions may reserve at once. More would keep other requests waiting.
_MAX_RESERVED_TOKENS = 2048


@dataclass(eq=False)
class Branch:
    """One question, from where its prompt leaves the others'."""

    question: Question
    rest_of_prompt: Content
    max_answer_tokens: int
    answering: Answering
    start: Tokens  # of the answer, after which the next logits are wanted
    # Guesses at the answer's first token and at any later one. A right guess saves a pass.
    drafts: tuple[Tokens, Tokens] = (), ()
    slot: Slot | None = None
    computed: Tokens = ()  # what the slot holds of the answer

    @property
    def capacity(self) -> int:
        return count_tokens(self.rest_of_prompt) + self.max_answer_tokens

    @property
    def draft(self) -> Tokens:
        return self.drafts[bool(self.start)][: self.max_answer_tokens - len(self.start)]

    def advance(self, logits: Floats) -> FieldAnswer | None:
        """Takes a row for `start`, and one for the draft. Returns the answer once it is finished."""
        check_logits(logits)
        self.computed, n_known = (*self.start, *self.draft), len(self.start)
        try:
            for offset, row in enumerate(logits):
                if self.start == self.computed[: n_known + offset]:
                    self.start = self.answering.send(log_softmax(row))
        except StopIteration as end:
            answer: FieldAnswer = end.value
            return answer
        return None


def answer_all(
    context: JobContext, shared: Content, branches: Sequence[Branch]
) -> Steps[dict[Question, FieldAnswer]]:
    answers: dict[Question, FieldAnswer] = {}
    least, total = max(one.capacity for one in branches), sum(one.capacity for one in branches)
    trunk = yield from context.admit(
        shared, max_new_tokens=max(least, min(total, _MAX_RESERVED_TOKENS)), min_new_tokens=least
    )
    # A single question saves a pass by not forking, if its slot can go back.
    may_fork = len(branches) > 1 or context.kv_cache.is_recurrent
    forks, waiting = _Forks(context.kv_cache, trunk, shared, may_fork), deque(branches)

    def is_open(branch: Branch) -> bool:
        is_moot = any(one in answers and not answers[one].value for one in branch.question.conditions)
        return not is_moot and branch.question not in answers

    try:
        while True:
            for branch in [one for one in forks.running if not is_open(one)]:
                forks.release(branch)
            waiting = deque(filter(is_open, [*forks.rewind(), *waiting]))
            if not waiting and not forks.running:
                return answers
            if waiting and may_fork:
                yield from context.decode(DecodeRequest(trunk, shared))
            while waiting and forks.open(waiting[0]):
                waiting.popleft()
            logits = {one: context.new_logits(1 + len(one.draft)) for one in forks.running}
            yield from context.decode(*(forks.request(one, rows) for one, rows in logits.items()))
            answers |= yield from context.call(partial(_advance_each, logits))
    finally:
        forks.close()


def _advance_each(logits: dict[Branch, Floats]) -> dict[Question, FieldAnswer]:
    return {one.question: answer for one, rows in logits.items() if (answer := one.advance(rows))}


class _Forks:
    """Gives branches their slots, out of the capacity that the trunk has reserved."""

    def __init__(self, kv_cache: KVCache, trunk: Slot, shared: Content, may_fork: bool) -> None:
        self.running: list[Branch] = []
        self._kv_cache = kv_cache
        self._trunk = trunk
        self._shared = shared
        self._n_shared_tokens = count_tokens(shared)
        self._may_fork = may_fork

    def open(self, branch: Branch) -> bool:
        """Whether there was room. With no slot to spare, the branches take turns in the trunk's."""
        trunk, n_tokens = self._trunk, self._n_shared_tokens + branch.capacity
        if any(one.slot is trunk for one in self.running):
            return False
        # Half of the slots are left for other requests.
        if (
            self._may_fork
            and len(self.running) < self._kv_cache.available_slots
            and n_tokens <= trunk.reserved
        ):
            branch.slot = self._kv_cache.open(trunk, len(self._shared))
            branch.slot.reserved = n_tokens
            trunk.reserved -= branch.capacity
        elif self.running:
            return False
        else:
            branch.slot = trunk
        self.running.append(branch)
        return True

    def request(self, branch: Branch, logits: Floats) -> DecodeRequest:
        assert branch.slot
        content = [*self._shared, *branch.rest_of_prompt, *branch.start, *branch.draft]
        return DecodeRequest(branch.slot, content, logits)

    def rewind(self) -> list[Branch]:
        """Cuts each slot to where its answer now differs. Returns the branches that must fork again."""
        lost = []
        for branch in list(self.running):
            assert branch.slot
            # The last token is always computed, for its logits.
            n_kept = min(common_length(branch.computed, branch.start), len(branch.start) - 1)
            self._kv_cache.rewind(branch.slot, len(self._shared) + len(branch.rest_of_prompt) + n_kept)
            if not branch.slot.n_computed:
                self.release(branch)
                branch.drafts = (), ()  # or each wrong one might cost as much again
                lost.append(branch)
        return lost

    def release(self, branch: Branch) -> None:
        self.running.remove(branch)
        if branch.slot is self._trunk:
            self._kv_cache.rewind(self._trunk, len(self._shared))
        elif branch.slot:
            self._kv_cache.release(branch.slot, keep=False)
            self._trunk.reserved += branch.capacity
        branch.slot = None

    def close(self) -> None:
        for branch in list(self.running):
            self.release(branch)
        self._kv_cache.release(self._trunk)
