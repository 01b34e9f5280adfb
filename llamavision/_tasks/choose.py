"""Has the model judge answers that the caller gives: as options to choose among, or each as a whole."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from typing_extensions import Self

from llamavision._cancellation import check_cancelled
from llamavision._engine.job import Result, Steps
from llamavision._engine.job_context import JobContext
from llamavision._generation import scoring
from llamavision._generation.options import GenerationParams
from llamavision._generation.scoring import EmptyReasoning, Logprobs, Variants
from llamavision._prompt.builder import check_text_length
from llamavision._prompt.prompt import Prompt
from llamavision._tasks.task import BatchTask, Pipeline, Request, States, Task
from llamavision.errors import PromptError


@dataclass(frozen=True)
class Choose(BatchTask[dict[str, float]]):
    options: Sequence[str]

    result_name = "scores"

    @classmethod
    def parse(cls, options: Iterable[str], settings: Mapping[str, Any]) -> Self:
        listed = _list_strings(options)
        if not listed or not all(option.strip() for option in listed):
            raise PromptError("options is a list of one or more strings, none of them blank.")
        if len({option.strip() for option in listed}) < len(listed):
            raise PromptError("The options must all differ.")
        return cls(GenerationParams.parse({**settings, "thinking": False}), listed)

    def plan(self, pipeline: Pipeline, request: Request, context: JobContext) -> Steps[dict[str, float]]:
        check_text_length("An option", max(map(len, self.options)), pipeline.engine.context_size)
        variants = scoring.tokenize_options(pipeline.vocab, self.options)
        combine = partial(scoring.option_probabilities, variants)
        return _score(pipeline, self.build(pipeline, request), context, variants, combine)

    def chances(self, result: dict[str, float]) -> Iterator[tuple[tuple[str, ...], float]]:
        return (((option,), score) for option, score in result.items())

    def states(self) -> Sequence[States[dict[str, float]]]:
        return [States(self.options, dict.__getitem__)]

    def to_json(self, result: dict[str, float]) -> dict[str, Any]:
        return {"scores": result}

    def to_row(self, result: dict[str, float]) -> dict[str, Any]:
        return {"answer": next(iter(result)), "scores": [result[option] for option in self.options]}

    def blank_row(self) -> dict[str, Any]:
        return {"answer": "", "scores": [math.nan] * len(self.options)}


@dataclass(frozen=True)
class Score(Task[list[float]]):
    answers: Sequence[str]

    @classmethod
    def parse(cls, answers: Iterable[str], settings: Mapping[str, Any]) -> Self:
        if not (listed := _list_strings(answers)):
            raise PromptError("answers is a list of one or more strings.")
        return cls(GenerationParams.parse({**settings, "thinking": False}), listed)

    def plan(self, pipeline: Pipeline, request: Request, context: JobContext) -> Steps[list[float]]:
        """An answer's score adds up its forms with and without a leading space, however it was given."""
        check_text_length("An answer", max(map(len, self.answers)), pipeline.engine.context_size)
        vocab, prompt, variants = pipeline.vocab, self.build(pipeline, request), {}
        if not vocab.end_tokens:
            raise PromptError("This model has no end token, so it never ends an answer.")
        for answer in self.answers:
            check_cancelled()
            bare = answer.removeprefix(" ")
            stems = map(vocab.tokenize_continuation, [answer] if prompt._continues else [bare, f" {bare}"])
            variants[answer] = {(*stem, end) for stem in stems for end in vocab.end_tokens}

        def combine(logprobs: Logprobs) -> list[float]:
            forms = ([logprobs[variant] for variant in variants[answer]] for answer in self.answers)
            return [float(np.logaddexp.reduce(one)) for one in forms]

        return _score(pipeline, prompt, context, variants, combine)


def _list_strings(given: Any) -> tuple[str, ...]:
    """The strings in `given`, or an empty tuple unless it is an iterable of nothing but strings."""
    listed = tuple(given) if np.iterable(given) and not isinstance(given, str) else ()
    return listed if all(isinstance(one, str) for one in listed) else ()


def _score(
    pipeline: Pipeline,
    prompt: Prompt,
    context: JobContext,
    variants: Variants,
    combine: Callable[[Logprobs], Result],
) -> Steps[Result]:
    reasoning = EmptyReasoning.for_prompt(pipeline.vocab, prompt)
    pipeline.check_fit(prompt, len(reasoning.block) + scoring.longest_variant(variants))
    steps = scoring.score_all(context, context.preprocess(prompt._content), variants, reasoning)
    return context.then(steps, combine)
