"""The one path of a request: it builds the prompt, and starts a job in the engine."""

import asyncio
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TypeAlias

from llamavision._constraints.call_grammar import Preamble
from llamavision._constraints.compiler import ConstraintCompiler
from llamavision._constraints.constraint import Either
from llamavision._constraints.source import CallSource
from llamavision._constraints.tools import chosen_tools
from llamavision._core import Vocab
from llamavision._engine.content import Content, tiles_of
from llamavision._engine.engine import Engine
from llamavision._engine.job import Job, Steps
from llamavision._engine.job_context import JobContext
from llamavision._engine.preparer import Preparer
from llamavision._families.common.image_processor import Detail
from llamavision._generation import option_scoring
from llamavision._generation.drafts.drafter import Drafter, list_sources
from llamavision._generation.generation import Generation
from llamavision._generation.options import GenerationParams
from llamavision._generation.reply import Reply
from llamavision._media.documents.document import Document
from llamavision._media.images import ImageSource, is_image_source, only_page, snapshot
from llamavision._media.snapshots import is_changed_by_reading
from llamavision._media.video_clip import Clip
from llamavision._prompt.builder import PromptBuilder
from llamavision._prompt.encoded_image import EncodedImage
from llamavision._prompt.messages import ImageLike, Message
from llamavision._prompt.parsing import Images, list_images, parse_messages
from llamavision._prompt.prompt import Prompt
from llamavision._prompt.prompt_options import PromptOptions
from llamavision.errors import ContextOverflowError, ImageError, PromptError

LazyPrompt: TypeAlias = Callable[[], Prompt]

# The limit is the context's size, if that is more.
_MAX_MESSAGES = 10_000


class Pipeline:
    """The model stays open while anything holds this: a Model, Stream, Conversation or Sequence."""

    def __init__(
        self, engine: Engine, builder: PromptBuilder, vocab: Vocab, model: Path, *, speculate: bool
    ) -> None:
        self.engine = engine
        self.builder = builder
        self.vocab = vocab
        self.speculate = speculate
        self.constraints = ConstraintCompiler(vocab, model, looks_ahead=speculate)
        # Also runs when the pipeline is dropped, and at exit.
        self.close = weakref.finalize(self, _close, engine, self.constraints)

    def lazy_prompt(
        self,
        prompt: object,
        images: Images,
        options: PromptOptions,
        timeout: float | None = None,
        preparer: Preparer | None = None,
    ) -> LazyPrompt:
        """Checks the prompt's shape now, and returns a function that reads its images and tokenizes it.

        `timeout` and `preparer` are those that its request will have.
        """
        self.engine.check_usable()
        if isinstance(prompt, Prompt):
            if list_images(images):
                raise PromptError("A Prompt already holds its images. Give them to prepare.")
            self.builder.content(prompt)
            prompt._check_options(options)
            return lambda: prompt
        _check_message_count(prompt, self.engine.context_size)
        messages = [detach(one, timeout, preparer) for one in parse_messages(prompt, images, options)]
        return partial(self.builder.build, messages, options, self.engine.context_size)

    def generate(
        self, build: LazyPrompt, params: GenerationParams, preparer: Preparer | None, group: object = None
    ) -> Generation:
        generation = Generation(self.engine.accept(Job[Reply](params.timeout, group)), params, self.vocab)

        def plan(context: JobContext) -> Steps[Reply]:
            constraint, parse = self.constraints.compile(params.schema, params.regex, params.grammar)
            prompt = build()
            if calls := self._allowed_calls(prompt, params):
                calling = self.constraints.compile_source(calls)
                constraint = (
                    Either(calling, constraint) if constraint and calls.preamble == "json" else calling
                )
            content, stop_words = self._content(context, prompt, 1), self.builder.stop_words
            drafter = Drafter(list_sources(self.vocab, prompt, params, constraint) if self.speculate else [])
            return generation.begin(
                context, content, prompt._reasoning, constraint, parse, calls, stop_words, drafter
            )

        self.engine.start(generation.job, plan, preparer)
        return generation

    def choose(
        self,
        build: LazyPrompt,
        options: Iterable[str],
        timeout: float | None,
        preparer: Preparer | None,
        group: object = None,
    ) -> Job[dict[str, float]]:
        listed = option_scoring.list_options(options)

        def plan(context: JobContext) -> Steps[dict[str, float]]:
            variants = option_scoring.tokenize_options(self.vocab, listed)
            prompt = build()
            pending = prompt._reasoning
            reasoning = option_scoring.tokenize_reasoning(self.vocab, pending.format) if pending else None
            n_tokens = option_scoring.longest_variant(variants) + (len(reasoning.block) if reasoning else 0)
            return option_scoring.choose(
                context, self._content(context, prompt, n_tokens), variants, reasoning
            )

        return self.engine.start(self.engine.accept(Job(timeout, group)), plan, preparer)

    def encode(self, image: ImageLike, detail: Detail, timeout: float | None) -> EncodedImage:
        self.engine.check_usable()
        encoder = self.builder.encoder
        if isinstance(image, Clip):
            raise ImageError("A Clip is several images. Put it in a prompt, or encode each of its frames.")
        if isinstance(image, EncodedImage):
            encoder.tokenize_encoded(image)
            return image
        source = detach_image(only_page(image) if isinstance(image, Document) else image, timeout)

        def plan(context: JobContext) -> Steps[EncodedImage]:
            pixels, _, size = encoder.read(source, detail)
            tiles = tiles_of(context.preprocess(encoder.tokenize(pixels, size)))

            def steps() -> Steps[EncodedImage]:
                return encoder.to_encoded_image((yield from context.encode(tiles)), size)

            return steps()

        return self.engine.start(self.engine.accept(Job[EncodedImage](timeout)), plan).result()

    def stream_preparer(self) -> Preparer | None:
        """Where a stream builds its prompt: on other threads in an event loop, which it must not block."""
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return None
        return self.engine.preparer

    def check_fit(self, prompt: Prompt, answer_tokens: int) -> None:
        size = self.engine.context_size
        if prompt.n_tokens + answer_tokens > size:
            raise ContextOverflowError(
                f"The prompt has {prompt.n_tokens:,} tokens ({prompt.image_tokens:,} from images), which "
                f"leaves no room to answer in a context of {size:,}. "
                "Shorten it, lower detail, or raise context_size.",
                prompt.n_tokens,
                size,
            )

    def _allowed_calls(self, prompt: Prompt, params: GenerationParams) -> CallSource | None:
        """The tools are the prompt's, which may have been prepared with them."""
        if not (tools := chosen_tools(prompt._options.tools or (), params.tool_choice)):
            return None
        if params.regex is not None or params.grammar is not None:
            raise PromptError("Tools go with a schema, but not with a regex or a grammar.")
        preamble: Preamble = "text" if params.schema is None else "json"
        return CallSource(
            {tool.name: tool.schema for tool in tools},
            self.builder.tool_template.format,
            preamble if params.tool_choice == "auto" else "nothing",
            parallel=params.parallel_tool_calls and params.tool_choice in ("auto", "required"),
        )

    def _content(self, context: JobContext, prompt: Prompt, answer_tokens: int) -> Content:
        self.check_fit(prompt, answer_tokens)
        return context.preprocess(self.builder.content(prompt))


def detach(message: Message, timeout: float | None, preparer: Preparer | None) -> Message:
    """Copies the images that another thread may still be reading once the caller has them back."""
    if preparer:
        return message.snapshot()
    return message if timeout is None else message.snapshot(only=is_changed_by_reading)


def detach_image(image: ImageSource, timeout: float | None) -> ImageSource:
    is_at_risk = timeout is not None and is_image_source(image) and is_changed_by_reading(image)
    return snapshot(image) if is_at_risk else image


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
