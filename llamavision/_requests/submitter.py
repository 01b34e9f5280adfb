"""Starts many requests with the same options, for `watch` and batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, TypeAlias

from llamavision._engine.job import Job
from llamavision._engine.preparer import Preparer
from llamavision._generation.options import GenerationParams
from llamavision._generation.reply import Reply
from llamavision._prompt.parsing import Images
from llamavision._requests.pipeline import Pipeline
from llamavision._tasks.extract.extractor import Extractor
from llamavision._tasks.extract.results import Extraction
from llamavision.errors import PromptError

Answer: TypeAlias = Reply | dict[str, float] | Extraction

# The options that mean something when answers are scored and not written.
_SCORING_OPTIONS = {"detail", "system", "thinking", "template_variables", "timeout"}
_MAX_FIELD_TOKENS = 256


class Submitter:
    """Asks for a Reply, for the scores of `options`, or for the fields of the schema `extract`."""

    def __init__(
        self,
        pipeline: Pipeline,
        given: Mapping[str, Any],
        *,
        options: Iterable[str] | None = None,
        extract: Any = None,
        grouped: bool = True,
    ) -> None:
        """If `grouped`, its requests do not use up each other's timeouts."""
        self.pipeline = pipeline
        self.params = GenerationParams.parse(given)
        self._options = list(options) if isinstance(options, Iterator) else options
        self._group = object() if grouped else None
        pipeline.engine.check_usable()
        if options is not None and extract is not None:
            raise PromptError("Give only one of options and extract.")
        if options is not None:
            refusal = "Options are scored, not written, so {} cannot go with them."
            self._keep_to(_SCORING_OPTIONS, given, refusal)
        if extract is not None:
            given = {**given, "max_tokens": _MAX_FIELD_TOKENS} if given.get("max_tokens") is None else given
            refusal = "extract asks its own questions, so {} cannot go with it."
            self._keep_to({*_SCORING_OPTIONS, "max_tokens"}, given, refusal)
        self._extractor = None if extract is None else Extractor(pipeline, extract, self.params)

    @property
    def takes_prompts(self) -> bool:
        return self._extractor is None

    def prepare(
        self, prompt: object, images: Images, preparer: Preparer | None = None
    ) -> Callable[[], Job[Any]]:
        """Checks a request, and copies what its caller might change. The result starts it."""
        pipeline, params = self.pipeline, self.params
        if self._extractor:
            build_each = self._extractor.lazy_prompts(images, preparer)
            return partial(self._extractor.start, build_each, preparer, self._group)
        build = pipeline.lazy_prompt(prompt, images, params.prompt, params.timeout, preparer)
        if self._options is None:
            return lambda: pipeline.generate(build, params, preparer, self._group).job
        return partial(pipeline.choose, build, self._options, params.timeout, preparer, self._group)

    def _keep_to(self, names: set[str], given: Mapping[str, Any], refusal: str) -> None:
        unused = sorted({name for name in given if given[name] is not None} - names)
        if unused := unused + (["thinking"] if self.params.prompt.thinking else []):
            raise PromptError(refusal.format(unused[0]))
        self.params = GenerationParams.parse({**given, "thinking": False})
