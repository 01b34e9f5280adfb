"""Asks a model rounds of questions about some pictures. Each question is a branch of one prompt."""

from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import TypeAlias

from llamavision._engine.branches import Answering, Branch, Round, no_draft, run_rounds
from llamavision._engine.content import Content
from llamavision._engine.job import Result, Steps
from llamavision._engine.job_context import JobContext
from llamavision._engine.kv_cache import common_length, keys_of
from llamavision._generation import scoring
from llamavision._generation.options import GenerationParams
from llamavision._generation.scoring import EmptyReasoning, Variants
from llamavision._prompt.messages import Message
from llamavision._prompt.prompt import Prompt
from llamavision._tasks.extract.questions import Answer, Found, Inquiry, Question
from llamavision._tasks.extract.writing import Writer
from llamavision._tasks.task import Pipeline

# Gives the ways to spell each option in tokens.
OptionTokenizer: TypeAlias = Callable[[tuple[str, ...]], Variants]

# A branch reserves context for this many tokens of answer at first, so that many fit in one batch. One that
# needs more goes on afterwards, with this many times as much.
_FIRST_RESERVATION, _GROWTH = 48, 4

OVER_MAX_TOKENS = "was cut short by max_tokens"


class Interview:
    """Make this while preparing the job, as it reads the pictures."""

    def __init__(
        self,
        pipeline: Pipeline,
        context: JobContext,
        messages: Sequence[Message],
        params: GenerationParams,
        tokenize_options: OptionTokenizer,
    ) -> None:
        self._pipeline, self._context, self._params = pipeline, context, params
        self._tokenize_options = tokenize_options

        def preprocess(prompt: Prompt) -> Content:
            pipeline.check_fit(prompt, 1)
            return context.preprocess(prompt._content)

        self._ask = pipeline.builder.questioner(
            messages, params.prompt, pipeline.engine.context_size, preprocess
        )
        # Every round forks at the same place, since recurrent memory cannot go back to an earlier one.
        first, second = (self._ask(text, "")._content for text in "?A")
        self._shared = first[: common_length(keys_of(first), keys_of(second))]

    def run(self, inquiry: Inquiry[Found], finish: Callable[[Found], Result]) -> Steps[Result]:
        """The inquiry and `finish` run off the scheduler's thread, since checking a value may be slow."""
        found: list[Found] = []

        def each_round() -> Iterator[Round]:
            try:
                questions = next(inquiry)
                while True:
                    questions = inquiry.send((yield from self._rounds(questions)))
            except StopIteration as end:
                found.append(end.value)

        rounds = each_round()
        steps = run_rounds(self._context, next(rounds), partial(next, rounds, None))
        return self._context.then(steps, lambda _: finish(found[0]))

    def _rounds(self, questions: Sequence[Question]) -> Generator[Round, None, list[Answer]]:
        """Yields a round for the questions, and more for the answers that need more room."""
        prompts = {one: self._ask(one.text, one.opening) for one in dict.fromkeys(questions)}
        keys = keys_of(self._shared)
        shared = self._shared[: min(common_length(keys, keys_of(one._content)) for one in prompts.values())]
        answers: dict[Question, Answer] = {}
        limits = dict(self._branch(*pair, len(shared), answers) for pair in prompts.items())
        while unfinished := [branch for branch in limits if not branch.is_finished]:
            yield Round(shared, unfinished)
            for branch in unfinished:
                branch.max_answer_tokens = min(_GROWTH * branch.max_answer_tokens, limits[branch])
        return [answers[question] for question in questions]

    def _branch(
        self, question: Question, prompt: Prompt, n_shared: int, answers: dict[Question, Answer]
    ) -> tuple[Branch, int]:
        """Returns the question's branch, and the most tokens that its answer may have."""
        pipeline, guess = self._pipeline, no_draft
        reasoning = EmptyReasoning.for_prompt(pipeline.vocab, prompt)
        if question.options:
            variants = self._tokenize_options(question.options)
            n_tokens, answering = scoring.longest_variant(variants), _choose(variants)
        else:
            room = pipeline.engine.context_size - prompt.n_tokens - len(reasoning.block)
            n_tokens, why_cut = self._limit(question, max(1, room))
            writer = Writer(pipeline, question, n_tokens, why_cut)
            # On a recurrent model, a wrong guess would cost the branch its whole question.
            may_guess = pipeline.speculate and not pipeline.engine.is_recurrent
            answering, guess = writer.write(), writer.guess if may_guess else no_draft
        n_tokens += len(reasoning.block)
        pipeline.check_fit(prompt, n_tokens)

        def answer() -> Answering[None]:
            answers[question] = yield from (reasoning.before(answering) if reasoning.start else answering)

        branch = Branch(answer(), min(n_tokens, _FIRST_RESERVATION), prompt._content[n_shared:], guess)
        return branch, n_tokens

    def _limit(self, question: Question, room: int) -> tuple[int, str]:
        """The most tokens for a written answer, and what to say of one that has not ended by then."""
        limits = {
            question.max_tokens: "goes on for too long to be a value of the field's type",
            room: "was cut short by the end of the context",
            self._params.max_tokens: OVER_MAX_TOKENS,
        }
        return min((limit, why) for limit, why in limits.items() if limit)


def _choose(variants: Variants) -> Answering[Answer]:
    logprobs = yield from scoring.score_likeliest(variants)
    return Answer(*next(iter(scoring.option_probabilities(variants, logprobs).items())))
