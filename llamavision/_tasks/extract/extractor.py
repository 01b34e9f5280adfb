"""Starts the job that asks a schema's questions about some pictures."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from llamavision._engine.job import Job, Steps
from llamavision._engine.job_context import JobContext
from llamavision._engine.kv_cache import common_length, keys_of
from llamavision._engine.preparer import Preparer
from llamavision._generation.option_scoring import (
    Tokens,
    longest_variant,
    tokenize_options,
    tokenize_reasoning,
)
from llamavision._generation.options import GenerationParams
from llamavision._prompt.messages import Text
from llamavision._prompt.parsing import Images, parse_messages
from llamavision._prompt.prompt import Prompt
from llamavision._requests.pipeline import Pipeline, detach
from llamavision._tasks.extract.answering import after_reasoning, score
from llamavision._tasks.extract.form import Form, Question
from llamavision._tasks.extract.results import Extraction
from llamavision._tasks.extract.shared_prompt import Branch, answer_all
from llamavision._tasks.extract.writing import Writer
from llamavision.errors import ImageError

LazyPrompts: TypeAlias = Callable[[], list[Prompt]]


class Extractor:
    """Reads the schema once, for any number of requests."""

    def __init__(self, pipeline: Pipeline, schema: Any, params: GenerationParams) -> None:
        self._pipeline = pipeline
        self._params = params
        self._form = Form(schema, pipeline.builder.encoder.family.question_style)
        options = {tuple(one.options): None for one in self._form.questions if one.options}
        self._variants = {words: tokenize_options(pipeline.vocab, list(words)) for words in options}

    def lazy_prompts(self, images: Images, preparer: Preparer | None) -> LazyPrompts:
        """Like `Pipeline.lazy_prompt`, for a prompt with each question."""
        engine, params = self._pipeline.engine, self._params
        engine.check_usable()
        *system, shown = (
            detach(one, params.timeout, preparer) for one in parse_messages("", images, params.prompt)
        )
        if not shown.pictures:
            raise ImageError("extract needs an image to ask about.")
        conversations = [
            [*system, shown.with_parts([*shown.parts, Text(one.text)])] for one in self._form.questions
        ]
        return partial(self._pipeline.builder.build_each, conversations, params.prompt, engine.context_size)

    def start(self, build: LazyPrompts, preparer: Preparer | None, group: object) -> Job[Extraction]:
        job = self._pipeline.engine.accept(Job[Extraction](self._params.timeout, group))
        return self._pipeline.engine.start(job, partial(self._plan, build), preparer)

    def _plan(self, build: LazyPrompts, context: JobContext) -> Steps[Extraction]:
        prompts = build()
        keys = [keys_of(prompt._content)[:-1] for prompt in prompts]
        n_shared = min(common_length(keys[0], other) for other in keys)
        branches = [self._branch(*pair, n_shared) for pair in zip(self._form.questions, prompts, strict=True)]
        shared = context.preprocess(prompts[0]._content[:n_shared])

        def steps() -> Steps[Extraction]:
            answers = yield from answer_all(context, shared, branches)
            # Off the scheduler's thread, since a class's own validators may take any time.
            return (yield from context.call(partial(self._form.fill, answers)))

        return steps()

    def _branch(self, question: Question, prompt: Prompt, n_shared: int) -> Branch:
        pipeline, pending = self._pipeline, prompt._reasoning
        reasoning = tokenize_reasoning(pipeline.vocab, pending.format) if pending else None
        n_reasoning = len(reasoning.block) if reasoning else 0
        if question.options:
            variants = self._variants[tuple(question.options)]
            n_tokens, answering = longest_variant(variants), score(question.options, variants)
        else:
            room = pipeline.engine.context_size - prompt.n_tokens - n_reasoning
            n_tokens = max(1, min(self._params.max_tokens, room))
            answering = Writer(pipeline, question, n_tokens).write()
        pipeline.check_fit(prompt, n_reasoning + n_tokens)
        answering = after_reasoning(answering, reasoning) if reasoning else answering
        rest = pipeline.engine.preprocess(prompt._content[n_shared:])
        return Branch(
            question, rest, n_reasoning + n_tokens, answering, next(answering), self._drafts(question)
        )

    def _drafts(self, question: Question) -> tuple[Tokens, Tokens]:
        """Many models put a space before a number, and end an answer with a full stop."""
        if not (question.shape and self._pipeline.speculate):
            return (), ()
        space, stop = (tuple(self._pipeline.vocab.tokenize_continuation(text)[:1]) for text in " .")
        return space if question.shape.types & {"integer", "number"} else (), stop
