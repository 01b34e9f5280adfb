"""Has a model read one page: turns it level, reads it, checks the result, and reads again what went wrong."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import mean
from typing import Any

from llamavision._engine.job import Result, Steps
from llamavision._engine.job_context import JobContext
from llamavision._families.family import PageTask
from llamavision._generation.loops import without_repeats
from llamavision._generation.options import GenerationParams
from llamavision._generation.reply import Reply
from llamavision._media.documents.document import KeptPage, Page
from llamavision._media.images import Pixels
from llamavision._tasks.ask import Ask, is_cut, why_cut
from llamavision._tasks.boxes import Block
from llamavision._tasks.parse.checking import check, check_text
from llamavision._tasks.parse.doctags import read_doctags
from llamavision._tasks.parse.evidence import Evidence
from llamavision._tasks.parse.framing import Frame, FramedPage, turned_back
from llamavision._tasks.parse.ink import MIN_SIDE
from llamavision._tasks.parse.layout import Part
from llamavision._tasks.parse.markdown import to_markdown, unfenced
from llamavision._tasks.parse.parsed_page import ParsedPage
from llamavision._tasks.parse.rereading import View, close_ups, combined, without_margin
from llamavision._tasks.parse.verdict import Verdict
from llamavision._tasks.parse.watchdog import Watchdog
from llamavision._tasks.task import Pipeline

# To choose between turns, the model writes this many tokens about a sample of the page.
_SAMPLE_TOKENS = 32
# The turn that the ink suggests is taken unless the model is surer of another by more than this.
_INK_VOTE = 0.1


def read_page(
    pipeline: Pipeline, context: JobContext, params: GenerationParams, task: PageTask, page: Page
) -> Steps[ParsedPage]:
    """Call this while preparing the job, as it draws the page."""
    return _Reading(pipeline, context, params, task, page).begin()


@dataclass(frozen=True)
class _Reading:
    _pipeline: Pipeline
    _context: JobContext
    _params: GenerationParams
    _task: PageTask
    _page: Page

    def begin(self) -> Steps[ParsedPage]:
        # The checks and the model's first reading share one drawing, which is not kept after that.
        page = KeptPage(self._page)
        evidence = Evidence.of(page, self._draw(page))
        if evidence.is_blank:
            empty = ParsedPage(page.number, "", (), page.size, None, None, evidence.warnings)
            return self._context.finish(empty)
        if len(turns := evidence.possible_turns()) > 1:
            return self._turn_and_read(evidence, turns)
        return self._start(page, evidence, turns[0])

    def _draw(self, page: Page) -> Pixels:
        frame, encoder = Frame.of(page, self._task, 0), self._pipeline.builder.encoder
        size = frame.page_size_for(encoder.input_size(frame.size, self._params.prompt.detail))
        scale = MIN_SIDE / max(page.size)
        return page._render(max(size, (round(page.size[0] * scale), round(page.size[1] * scale))))

    def _turn_and_read(self, evidence: Evidence, turns: Sequence[int]) -> Steps[ParsedPage]:
        """The ink leaves the turn in doubt, so the model takes the one in which it is surest of a sample."""
        sample, sureness = evidence.sample(), {}
        params = replace(self._params, max_tokens=_SAMPLE_TOKENS, logprobs=0)
        params = replace(params, prompt=replace(params.prompt, detail="low"))
        for turn in turns:
            frame = Frame.of(self._page, self._task, turn, sample.turned(turn, *evidence.size))
            reply = yield from self._then(self._ask, self._page, View(frame, self._task.prompt), params)
            sureness[turn] = _sureness(reply)
        best = max(turns, key=lambda turn: sureness[turn] + _INK_VOTE * (turn == turns[0]))
        return (yield from self._then(self._start, KeptPage(self._page), evidence, best))

    def _start(self, page: KeptPage, evidence: Evidence, turns: int) -> Steps[ParsedPage]:
        evidence = evidence.turned(turns, self._draw(page)) if turns else evidence
        frame = Frame.of(page, self._task, turns)
        if self._task.format == "markdown":
            steps = self._ask(page, View(frame, self._task.prompt), self._params)
            return self._context.then(steps, partial(self._from_markdown, evidence))
        return self._mend(self._read(page, View(frame, self._task.prompt), evidence), frame, evidence)

    def _mend(
        self, first: Steps[tuple[Reply, list[Part]]], frame: Frame, evidence: Evidence
    ) -> Steps[ParsedPage]:
        """Reads again what the checks find wrong, and keeps each new reading that is better."""
        reply, parts = yield from first
        verdict = yield from self._context.call(partial(check, parts, evidence))
        # A caller's own limit on tokens is no failure of the model's.
        is_limited = len(reply.tokens) == self._params.max_tokens
        for find_views in () if is_limited else (without_margin, close_ups):
            views = find_views(self._task, frame, evidence, verdict) if verdict.needs_another_reading else []
            if not views:
                break
            readings = []
            for view in views:
                _, parts = yield from self._then(
                    self._read, self._page, view, evidence, verdict.has_print_as_picture
                )
                readings.append([part for part in parts if not view.is_given_up(part)])
            other = yield from self._context.call(partial(check, combined(verdict.sound, readings), evidence))
            verdict = verdict.or_better(other)
        return (yield from self._context.call(partial(self._to_page, evidence, reply, verdict)))

    def _read(
        self, page: Page, view: View, evidence: Evidence, bans_pictures: bool = False
    ) -> Steps[tuple[Reply, list[Part]]]:
        watchdog = Watchdog(evidence)

        def parts_of(answer: str) -> list[Part]:
            parts = read_doctags(answer)
            return [replace(one, box=one.box and view.frame.on_level_page(one.box)) for one in parts]

        def with_parts(reply: Reply) -> tuple[Reply, list[Part]]:
            return reply, watchdog.without_loop(parts_of(reply.text)) if is_cut(reply) else parts_of(
                reply.text
            )

        params = replace(self._params, is_astray=lambda answer: watchdog.is_astray(parts_of(answer)))
        if bans_pictures and len(tokens := self._pipeline.vocab.tokenize("<picture>", special=True)) == 1:
            params = replace(params, logit_bias={**(params.logit_bias or {}), tokens[0]: -math.inf})
        return self._context.then(self._ask(page, view, params), with_parts)

    def _ask(self, page: Page, view: View, params: GenerationParams) -> Steps[Reply]:
        request = (ask := Ask(params)).read(self._pipeline, view.prompt, FramedPage(page, view.frame))
        return ask.plan(self._pipeline, request, self._context)

    def _then(self, plan: Callable[..., Steps[Result]], *arguments: Any) -> Steps[Result]:
        """Plans more steps off the scheduler's thread, and runs them."""
        return (yield from (yield from self._context.call(partial(plan, *arguments))))

    def _to_page(self, evidence: Evidence, reply: Reply, verdict: Verdict) -> ParsedPage:
        blocks = tuple(
            Block(one.label, *turned_back(one.box, evidence.turns, evidence.size), one.all_text, one.source)
            for one in verdict.parts
            if one.box
        )
        # An answer that was cut short has lost nothing if the rest of the page was read in another way.
        error = why_cut(reply, self._params.max_tokens) if verdict.is_short else None
        warnings = (*evidence.warnings, *verdict.warnings())
        markdown, page = to_markdown(verdict.parts), self._page
        return ParsedPage(
            page.number, markdown, blocks, page.size, reply, error, warnings, 90 * evidence.turns, page
        )

    def _from_markdown(self, evidence: Evidence, reply: Reply) -> ParsedPage:
        markdown = unfenced(
            without_repeats(reply.text) if reply.finish_reason == "repetition" else reply.text
        )
        error, page = why_cut(reply, self._params.max_tokens), self._page
        warnings = (*evidence.warnings, *(() if error else check_text(markdown, evidence).warnings()))
        return ParsedPage(page.number, markdown, (), page.size, reply, error, warnings, 90 * evidence.turns)


def _sureness(reply: Reply) -> float:
    """The mean log-probability of the answer's words. Markup and repeats are sure whatever the picture shows."""
    words = {one.token: one.logprob for one in reversed(reply.logprobs or ()) if one.text.strip().isalnum()}
    return mean([*words.values(), -2, -2])
