"""Asks a schema's questions about some pictures, as branches of one prompt."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from typing_extensions import Self

from llamavision._engine.branches import Answering, Branch, no_draft, run_branches
from llamavision._engine.job import Steps
from llamavision._engine.job_context import JobContext
from llamavision._engine.kv_cache import common_length, keys_of
from llamavision._generation import scoring
from llamavision._generation.options import GenerationParams
from llamavision._generation.scoring import EmptyReasoning, Variants
from llamavision._prompt.messages import Text
from llamavision._prompt.parsing import Images, parse_messages
from llamavision._prompt.prompt import Prompt
from llamavision._tasks.extract.form import Extraction, FieldAnswer, Form, Question
from llamavision._tasks.extract.writing import Writer
from llamavision._tasks.task import BatchTask, Pipeline, Request
from llamavision.errors import ImageError, PromptError

_MAX_FIELD_TOKENS = 256


@dataclass(frozen=True)
class Extract(BatchTask[Extraction]):
    schema: object
    questionnaire: "_Questionnaire | None" = None  # from `for_model`

    takes_prompt = False
    result_name = "extraction"

    @classmethod
    def parse(cls, schema: object, settings: Mapping[str, Any]) -> Self:
        if schema is None:
            raise PromptError("extract needs a schema: a dataclass, a pydantic model or a JSON Schema.")
        return cls(GenerationParams.parse({**settings, "thinking": False}), schema)

    def for_model(self, pipeline: Pipeline) -> Self:
        return replace(self, questionnaire=_Questionnaire(pipeline, self))

    def read(self, pipeline: Pipeline, prompt: object, images: Images) -> Request:
        messages = parse_messages("", images, self.params.prompt)
        if not messages[-1].pictures:
            raise ImageError("extract needs an image to ask about.")
        return messages

    def plan(self, pipeline: Pipeline, request: Request, context: JobContext) -> Steps[Extraction]:
        return (self.questionnaire or _Questionnaire(pipeline, self)).plan(request, context)

    def chances(self, result: Extraction) -> Iterator[tuple[tuple[str, ...], float]]:
        """Yields each field's name, its value as JSON, and its confidence. Nested objects are flattened."""

        def walk(data: dict[str, Any], prefix: str) -> Iterator[tuple[tuple[str, ...], float]]:
            for key, value in data.items():
                name, confidence = prefix + key, result.confidence
                if isinstance(value, dict) and value and all(f"{name}.{one}" in confidence for one in value):
                    yield from walk(value, f"{name}.")
                else:
                    yield (name, json.dumps(value, ensure_ascii=False)), confidence[name]

        return walk(result.data, "")

    def to_json(self, result: Extraction) -> dict[str, Any]:
        return {"parsed": result.data, "confidence": result.confidence}

    def to_row(self, result: Extraction) -> dict[str, Any]:
        return {"answer": str(result), "confidence": json.dumps(result.confidence)}

    def blank_row(self) -> dict[str, Any]:
        return {"answer": "", "confidence": ""}


class _Questionnaire:
    """A schema's questions in one model's words and tokens, for any number of requests."""

    def __init__(self, pipeline: Pipeline, task: Extract) -> None:
        self._pipeline = pipeline
        self._params = task.params
        self._form = Form(task.schema, pipeline.builder.encoder.family.question_style)
        options = {tuple(one.options): None for one in self._form.questions if one.options}
        self._variants = {words: scoring.tokenize_options(pipeline.vocab, words) for words in options}

    def plan(self, request: Request, context: JobContext) -> Steps[Extraction]:
        assert not callable(request)
        (*system, shown), questions, pipeline = request, self._form.questions, self._pipeline
        each = [[*system, shown.with_parts([*shown.parts, Text(one.text)])] for one in questions]
        prompts = pipeline.builder.build_each(each, self._params.prompt, pipeline.engine.context_size)
        keys = [keys_of(prompt._content)[:-1] for prompt in prompts]
        n_shared = min(common_length(keys[0], other) for other in keys)
        answers: dict[Question, FieldAnswer] = {}
        branches = [self._branch(*pair, n_shared, answers) for pair in zip(questions, prompts, strict=True)]
        steps = run_branches(context, context.preprocess(prompts[0]._content[:n_shared]), branches)
        # The form is filled off the scheduler's thread, since a class's own validators may be slow.
        return context.then(steps, lambda _: self._form.fill(answers))

    def _branch(
        self, question: Question, prompt: Prompt, n_shared: int, answers: dict[Question, FieldAnswer]
    ) -> Branch:
        pipeline, guess = self._pipeline, no_draft
        reasoning = EmptyReasoning.for_prompt(pipeline.vocab, prompt)
        if question.options:
            variants = self._variants[tuple(question.options)]
            n_tokens, answering = scoring.longest_variant(variants), _choose(question.options, variants)
        else:
            room = pipeline.engine.context_size - prompt.n_tokens - len(reasoning.block)
            n_tokens = max(1, min(self._params.max_tokens or _MAX_FIELD_TOKENS, room))
            writer = Writer(pipeline, question, n_tokens)
            answering, guess = writer.write(), writer.guess if pipeline.speculate else no_draft
        n_tokens += len(reasoning.block)
        pipeline.check_fit(prompt, n_tokens)

        def answer() -> Answering[None]:
            answers[question] = yield from (reasoning.before(answering) if reasoning.start else answering)

        def is_needed() -> bool:
            return all(answers[one].value for one in question.conditions if one in answers)

        rest = pipeline.engine.preprocess(prompt._content[n_shared:], self._params.salt)
        return Branch(answer(), n_tokens, rest, guess, is_needed)


def _choose(options: Mapping[str, Any], variants: Variants) -> Answering[FieldAnswer]:
    logprobs = yield from scoring.score_likeliest(variants)
    option, probability = next(iter(scoring.option_probabilities(variants, logprobs).items()))
    return FieldAnswer(options[option], probability)
