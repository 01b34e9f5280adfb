"""What every task has in common, and the parts of a loaded model that tasks work with."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeAlias

from typing_extensions import Self

from llamavision._constraints.compiler import ConstraintCompiler
from llamavision._core import MappedFile, Vocab
from llamavision._engine.engine import Engine
from llamavision._engine.job import Result, Steps
from llamavision._engine.job_context import JobContext
from llamavision._generation.options import GenerationParams, Options
from llamavision._media.documents.document import Document
from llamavision._media.images import only_page
from llamavision._prompt.builder import PromptBuilder
from llamavision._prompt.messages import Message, Picture
from llamavision._prompt.parsing import Images, list_images, parse_messages
from llamavision._prompt.prompt import Prompt
from llamavision.errors import ContextOverflowError, PromptError

# What a task is run on: messages whose pictures are still unread, or a function that gives the whole prompt.
Request: TypeAlias = Sequence[Message] | Callable[[], Prompt]

# The most messages in a prompt. If the context has more tokens than this, its size is the limit instead.
_MAX_MESSAGES = 10_000


class Pipeline:
    """A loaded model's parts. They stay open while a Model, Stream, Conversation or Sequence holds this."""

    def __init__(
        self,
        engine: Engine,
        builder: PromptBuilder,
        vocab: Vocab,
        file: MappedFile,
        makers_sampling: Options,
        *,
        speculate: bool,
    ) -> None:
        self.engine = engine
        self.builder = builder
        self.vocab = vocab
        self.makers_sampling = makers_sampling
        self.speculate = speculate
        self.constraints = ConstraintCompiler(vocab, file, looks_ahead=speculate)
        # Also runs when the pipeline is dropped, and at exit.
        self.close = weakref.finalize(self, _close, engine, self.constraints)

    def check_fit(self, prompt: Prompt, answer_tokens: int) -> None:
        size = self.engine.context_size
        if prompt.n_tokens + answer_tokens > size:
            raise ContextOverflowError(
                f"The prompt has {prompt.n_tokens:,} tokens ({prompt.image_tokens:,} from images), which "
                f"leaves no room to answer in a context of {size:,}. {_overflow_advice(prompt)}",
                prompt.n_tokens,
                size,
            )


@dataclass(frozen=True)
class Task(ABC, Generic[Result]):
    """What to do with a request. Making one checks its options, and needs no model."""

    params: GenerationParams

    # Whether the caller gives a prompt, or only pictures.
    takes_prompt: ClassVar[bool] = True
    # Whether it counts towards `max_pending`.
    is_counted = True

    def read(self, pipeline: Pipeline, prompt: object, images: Images) -> Request:
        """Checks the shape of what the caller gave. It is quick, and opens no picture."""
        if isinstance(prompt, Prompt):
            if list_images(images):
                raise PromptError("A Prompt already holds its images. Give them to prepare.")
            pipeline.builder.content(prompt)
            prompt._check_options(self.params.prompt)
            return lambda: prompt
        _check_message_count(prompt, pipeline.engine.context_size)
        return parse_messages(prompt, images, self.params.prompt)

    def build(self, pipeline: Pipeline, request: Request) -> Prompt:
        if callable(request):
            return request()
        return pipeline.builder.build(request, self.params.prompt, pipeline.engine.context_size)

    @abstractmethod
    def plan(self, pipeline: Pipeline, request: Request, context: JobContext) -> Steps[Result]:
        """Does all the slow work that needs no model, and returns the steps for the scheduler."""


@dataclass(frozen=True)
class States(Generic[Result]):
    """States that exclude each other, such as the values of one field."""

    names: Sequence[str]
    chance: Callable[[Result, str], float]  # that the named state holds, given a result


class BatchTask(Task[Result]):
    """A task that `generate_each`, `watch`, Ray and the commands can run on many requests."""

    # The field of an Observation that holds the result.
    result_name: ClassVar[str]

    def for_model(self, pipeline: Pipeline) -> Self:
        """Checks the task against the model, and does once the work that each request would repeat."""
        return self

    def following(self, result: Result) -> Self:
        """The task for the next frame of a video."""
        return self

    def copy_of(self, result: Result) -> Result:
        """A copy that the caller may change, since `watch` gives the original again for later frames."""
        return deepcopy(result)

    def problem(self, result: Result) -> Exception | None:
        """The error that makes the result unusable, such as a reply that cannot be parsed, or None."""
        return None

    def chances(self, result: Result) -> Iterator[tuple[tuple[str, ...], float]]:
        """Yields the words of each finding, and the model's confidence in it, for printing."""
        return iter(())

    def states(self) -> Sequence[States[Result]]:
        """What a watch's events can report."""
        return ()

    @abstractmethod
    def to_json(self, result: Result) -> dict[str, Any]: ...

    @abstractmethod
    def to_row(self, result: Result) -> dict[str, Any]:
        """The result as a row of a table. Each cell is a string, an integer, or a list of floats."""

    @abstractmethod
    def blank_row(self) -> dict[str, Any]:
        """The row of a request that failed, with cells of the same types."""


@dataclass(frozen=True)
class Compute(Task[Result]):
    """A task that only runs `steps`. It takes no options and no request."""

    steps: Callable[[JobContext], Steps[Result]]
    params: GenerationParams = field(default=GenerationParams.parse({}), kw_only=True)
    is_counted: bool = field(default=False, kw_only=True)

    def plan(self, pipeline: Pipeline, request: Request, context: JobContext) -> Steps[Result]:
        return self.steps(context)


def one_picture(image: Any) -> Request:
    """The request of a task that takes no prompt from its caller."""
    return [Message("user", (Picture(only_page(image) if isinstance(image, Document) else image, "auto"),))]


def picture_in(request: Request) -> Any:
    """The picture in a request that `one_picture` made."""
    assert not callable(request)
    return request[0].pictures[0].image


def _overflow_advice(prompt: Prompt) -> str:
    """A lower detail is never advised for pages. A model that cannot read their print invents its answer."""
    if len(prompt._pages) > 1 and 2 * prompt.image_tokens > prompt.n_tokens:
        return (
            "Pass only the pages that fit the question, which Document.search finds, or raise context_size."
        )
    return f"Shorten it,{'' if prompt._pages else ' lower detail,'} or raise context_size."


def _check_message_count(prompt: object, context_size: int) -> None:
    if not isinstance(prompt, list | tuple) or len(prompt) <= max(_MAX_MESSAGES, context_size):
        return
    if isinstance(prompt[0], Mapping) and "role" in prompt[0]:
        raise ContextOverflowError(
            f"The prompt has {len(prompt):,} messages, more than a context of {context_size:,} tokens holds. "
            "Drop the oldest, or raise context_size.",
            len(prompt),
            context_size,
        )


def _close(engine: Engine, constraints: ConstraintCompiler) -> None:
    engine.close()
    constraints.close()
