"""The task that fills a schema's fields from pictures."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from typing_extensions import Self

from llamavision._constraints.schemas.tightening import tighten
from llamavision._constraints.source import Constraint, ConstraintSource
from llamavision._engine.job import Result, Steps
from llamavision._engine.job_context import JobContext
from llamavision._generation.options import GenerationParams
from llamavision._generation.scoring import tokenize_options
from llamavision._prompt.parsing import Images, parse_messages
from llamavision._tasks.extract.findings import Extraction, Finding
from llamavision._tasks.extract.form import Form
from llamavision._tasks.extract.interview import Interview
from llamavision._tasks.extract.printed.text import find_locale
from llamavision._tasks.extract.reading import Reader
from llamavision._tasks.extract.shapes import Shape
from llamavision._tasks.extract.states import list_states
from llamavision._tasks.extract.wording import Wording
from llamavision._tasks.task import BatchTask, Pipeline, Request, States
from llamavision.errors import ImageError, PromptError


@dataclass(frozen=True)
class Extract(BatchTask[Extraction]):
    schema: object
    locale: str | None
    locale_setting: str  # how the caller gives a locale, for messages
    questionnaire: "Questionnaire | None" = None  # from `for_model`

    takes_prompt = False
    result_name = "extraction"

    @classmethod
    def parse(
        cls, schema: object, settings: Mapping[str, Any], locale: object, locale_setting: str = "locale="
    ) -> Self:
        if schema is None:
            raise PromptError("extract needs a schema: a dataclass, a pydantic model or a JSON Schema.")
        params = GenerationParams.parse({**settings, "thinking": False})
        return cls(params, schema, check_locale(locale), locale_setting)

    def for_model(self, pipeline: Pipeline) -> Self:
        return replace(self, questionnaire=Questionnaire(pipeline, self))

    def read(self, pipeline: Pipeline, prompt: object, images: Images) -> Request:
        messages = parse_messages("", images, self.params.prompt)
        if not messages[-1].pictures:
            raise ImageError("extract needs an image to ask about.")
        return messages

    def plan(self, pipeline: Pipeline, request: Request, context: JobContext) -> Steps[Extraction]:
        questionnaire = self.questionnaire or Questionnaire(pipeline, self)
        finish = partial(Finding.to_extraction, parse=questionnaire.form.parse)
        return questionnaire.plan(request, context, finish)

    def chances(self, result: Extraction) -> Iterator[tuple[tuple[str, ...], float]]:
        """Yields each field's name, its value as JSON, and its confidence. Nested objects are flattened."""

        def walk(data: dict[str, Any], prefix: str) -> Iterator[tuple[tuple[str, ...], float]]:
            for key, value in data.items():
                name, confidence = prefix + key, result.confidence
                if isinstance(value, dict) and value and all(f"{name}.{one}" in confidence for one in value):
                    yield from walk(value, f"{name}.")
                else:
                    shown = "unread" if name in result.unread else json.dumps(value, ensure_ascii=False)
                    yield (name, shown), confidence[name]

        return walk(result.data, "")

    def states(self) -> Sequence[States[Extraction]]:
        return list_states(Form(self.schema).root)

    def to_json(self, result: Extraction) -> dict[str, Any]:
        fields = {"parsed": result.data, "confidence": result.confidence, "said": result.text}
        return fields | ({"unread": result.unread} if result.unread else {})

    def to_row(self, result: Extraction) -> dict[str, Any]:
        cells = {"confidence": result.confidence, "said": result.text, "unread": result.unread}
        return {"answer": str(result)} | {name: json.dumps(cell) for name, cell in cells.items()}

    def blank_row(self) -> dict[str, Any]:
        return dict.fromkeys(["answer", "confidence", "said", "unread"], "")


def check_locale(locale: object) -> str | None:
    if not isinstance(locale, str | None):
        raise PromptError(f"locale is a string such as 'en-GB', not {type(locale).__name__}.")
    return None if locale is None else str(find_locale(locale))


class Questionnaire:
    """A schema's fields, and what one model needs to ask about them, for any number of requests."""

    def __init__(self, pipeline: Pipeline, task: Extract) -> None:
        self.form = Form(task.schema)
        self._pipeline = pipeline
        self._task = task
        self._tokenize_options = cache(partial(tokenize_options, pipeline.vocab))
        self._is_checked = False

    def plan(
        self, request: Request, context: JobContext, finish: Callable[[Finding], Result]
    ) -> Steps[Result]:
        assert not callable(request)
        # A schema that cannot be enforced raises now, before the model runs.
        for shape in () if self._is_checked else self.form.constrained:
            self._constraint(shape)
        self._is_checked = True
        pipeline, task = self._pipeline, self._task
        wording = Wording(pipeline.builder.encoder.family.question_style)
        inquiry = self.form.root.find(wording, Reader(task.locale, task.locale_setting, self._is_allowed))
        return Interview(pipeline, context, request, task.params, self._tokenize_options).run(inquiry, finish)

    def _is_allowed(self, shape: Shape, value: Any) -> bool:
        vocab = self._pipeline.vocab
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        tokens = [*vocab.tokenize_continuation(text), min(vocab.end_tokens)]
        return all(map(self._constraint(shape).try_accept, tokens))

    def _constraint(self, shape: Shape) -> Constraint:
        schema = tighten(deepcopy(shape.standalone())) if self.form.parse.kind else shape.standalone()
        return self._pipeline.constraints.compile_source(ConstraintSource.from_schema(schema))
