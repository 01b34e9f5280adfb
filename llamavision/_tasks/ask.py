"""Has the model write an answer."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from typing_extensions import Self

from llamavision._constraints.call_grammar import Preamble
from llamavision._constraints.source import CallSource, Either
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


@dataclass(frozen=True)
class Ask(BatchTask[Reply]):
    # A Stream passes its own Generation, so that it can read the answer while it is being written.
    generation: Generation | None = None

    result_name = "reply"

    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> Self:
        return cls(GenerationParams.parse(settings))

    def plan(self, pipeline: Pipeline, request: Request, context: JobContext) -> Steps[Reply]:
        params, vocab = self.params, pipeline.vocab
        constraint, parse = pipeline.constraints.compile(params.schema, params.regex, params.grammar)
        prompt = self.build(pipeline, request)
        if calls := self._allowed_calls(pipeline, prompt):
            calling = pipeline.constraints.compile_source(calls)
            constraint = Either(calling, constraint) if constraint and calls.preamble == "json" else calling
        pipeline.check_fit(prompt, 1)
        content, stop_words = context.preprocess(prompt._content), pipeline.builder.stop_words
        drafter = Drafter(list_sources(vocab, prompt, params, constraint) if pipeline.speculate else [])
        generation = self.generation or Generation(params, vocab)
        return generation.begin(context, content, prompt, constraint, parse, calls, stop_words, drafter)

    def following(self, result: Reply) -> Self:
        """The last frame's answer is a good draft of the next one's."""
        return replace(self, params=replace(self.params, previous_answer=result.tokens))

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
