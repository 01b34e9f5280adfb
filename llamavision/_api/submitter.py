"""Starts many requests with the same options, for `watch` and batches."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from llamavision._api.pipeline import LazyPrompt, Pipeline
from llamavision._engine.job import Job
from llamavision._engine.preparer import Preparer
from llamavision._generation.options import GenerationParams
from llamavision._generation.reply import Reply
from llamavision.errors import PromptError

Answer: TypeAlias = Reply | dict[str, float]

# The options that mean something when answers are scored and not written.
_SCORING_OPTIONS = {"detail", "system", "thinking", "template_variables", "timeout"}


class Submitter:
    """Asks for a Reply or, given `options`, for their scores."""

    def __init__(self, pipeline: Pipeline, options: Iterable[str] | None, given: Mapping[str, Any]) -> None:
        self.pipeline = pipeline
        self.params = GenerationParams.parse(given)
        self._options = list(options) if isinstance(options, Iterator) else options
        if options is not None:
            unused = sorted({name for name in given if given[name] is not None} - _SCORING_OPTIONS)
            if unused := unused + (["thinking"] if self.params.prompt.thinking else []):
                raise PromptError(f"Options are scored, not written, so {unused[0]} cannot go with them.")
            self.params = GenerationParams.parse({**given, "thinking": False})
        self._group = object()
        pipeline.engine.check_usable()

    def start(self, build: LazyPrompt, preparer: Preparer | None = None) -> Job[Any]:
        if self._options is None:
            return self.pipeline.generate(build, self.params, preparer, self._group).job
        return self.pipeline.choose(build, self._options, self.params.timeout, preparer, self._group)
