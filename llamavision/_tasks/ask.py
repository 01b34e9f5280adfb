"""Has the model write an answer."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from typing_extensions import Self

from llamavision._constraints.call_grammar import Preamble
from llamavision._constraints.schemas.sets import has_sets
from llamavision._constraints.source import CallSource, Constraint, Either
from llamavision._constraints.tools import chosen_tools
from llamavision._engine.job import Steps
from llamavision._engine.job_context import JobContext
from llamavision._generation.drafts import Drafter, list_sources
from llamavision._generation.generation import Generation
from llamavision._generation.options import GenerationParams
from llamavision._generation.reply import Reply
from llamavision._prompt.prompt import Prompt
from llamavision._tasks.task import BatchTask, Pipeline, Request
from llamavision.errors import Error, PromptError

# The finish reasons of an answer that the model had not finished.
CUT_REASONS = ("length", "repetition")


def is_cut(reply: Reply) -> bool:
    return reply.finish_reason in CUT_REASONS


def why_cut(reply: Reply, max_tokens: int | None, spell: Callable[[str], str] = str) -> str | None:
    """Says why the answer was cut short, if it was. `spell` gives a setting's name as the user types it."""
    if not is_cut(reply):
        return None
    if reply.finish_reason == "repetition":
        return "The model began to repeat itself, and was stopped."
    if (n_tokens := len(reply.tokens)) == max_tokens:
        return f"It reached the limit of {n_tokens:,} tokens. Raise {spell('max_tokens')}."
    return f"The context ran out after {n_tokens:,} tokens of answer. Raise {spell('context_size')}."


@dataclass(frozen=True)
class Ask(BatchTask[Reply]):
    # A Stream passes its own Generation, so that it can read the answer while it is being written.
    generation: Generation | None = None

    result_name = "reply"

    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> Self:
        return cls(GenerationParams.parse(settings))

    def plan(self, pipeline: Pipeline, request: Request, context: JobContext) -> Steps[Reply]:
        params, vocab, compiler = self.params, pipeline.vocab, pipeline.constraints
        compile_form = partial(compiler.compile, params.schema, params.regex, params.grammar)
        form, parse = compile_form()
        prompt = self.build(pipeline, request)
        calls = self._allowed_calls(pipeline, prompt)

        def with_calls(form: Constraint | None) -> Constraint | None:
            if not calls:
                return form
            calling = compiler.compile_source(calls)
            return Either(calling, form) if form and calls.preamble == "json" else calling

        constraint = with_calls(form)
        pipeline.check_fit(prompt, 1)
        content, stop_words = context.preprocess(prompt._content), pipeline.builder.stop_words
        drafter = Drafter(list_sources(vocab, prompt, params, constraint) if pipeline.speculate else [])
        generation = self.generation or Generation(params, vocab)
        return generation.begin(
            context,
            content,
            prompt,
            constraint,
            lambda: with_calls(compile_form()[0]),
            parse,
            calls,
            stop_words,
            drafter,
        )

    @property
    def may_repeat_items(self) -> bool:
        """Whether its JSON Schema has a set, whose repeats are dropped only from the parsed answer."""
        return has_sets(self.params.schema)

    def with_params(self, **changes: Any) -> Self:
        return replace(self, params=replace(self.params, **changes))

    def following(self, result: Reply) -> Self:
        """The last frame's answer is a good draft of the next one's."""
        return self.with_params(previous_answer=result.tokens)

    def copy_of(self, result: Reply) -> Reply:
        return result

    def problem(self, result: Reply) -> Exception | None:
        try:
            _ = result.parsed
        except Error as error:
            return error
        return None

    def to_json(self, result: Reply) -> dict[str, Any]:
        fields = {"text": result.text.strip(), "finish_reason": result.finish_reason}
        fields |= {"reasoning": result.reasoning} if result.reasoning else {}
        parsed = {} if self.problem(result) or result.parsed is None else {"parsed": result.parsed}
        return fields | parsed | {"usage": asdict(result.usage), "timings": asdict(result.timings)}

    def to_row(self, result: Reply) -> dict[str, Any]:
        cells = asdict(result.usage) | {
            "answer": result.text.strip(),
            "reasoning": result.reasoning,
            "tool_calls": json.dumps(list(map(asdict, result.tool_calls))),
            "finish_reason": result.finish_reason,
        }
        return {name: cells[name] for name in self.blank_row()}

    def blank_row(self) -> dict[str, Any]:
        asked = {"reasoning": ""} if self.params.prompt.thinking else {}
        asked |= {} if self.params.prompt.tools is None else {"tool_calls": "[]"}
        return {"answer": "", **asked, "finish_reason": "", "prompt_tokens": 0, "completion_tokens": 0}

    def _allowed_calls(self, pipeline: Pipeline, prompt: Prompt) -> CallSource | None:
        """The tools are taken from the prompt, because `Model.prepare` may have been given them."""
        params = self.params
        if not (tools := chosen_tools(prompt._options.tools or (), params.tool_choice)):
            return None
        if params.regex is not None or params.grammar is not None:
            raise PromptError("Tools go with a schema, but not with a regex or a grammar.")
        preamble: Preamble = "text" if params.schema is None else "json"
        return CallSource(
            {tool.name: tool.schema for tool in tools},
            pipeline.builder.tool_template.format,
            preamble if params.tool_choice == "auto" else "nothing",
            parallel=params.parallel_tool_calls and params.tool_choice in ("auto", "required"),
        )
