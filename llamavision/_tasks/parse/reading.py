"""Has a model read one page: turns it level, reads it, checks the result, and reads again what went wrong."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from llamavision._engine.job import Result, Steps
from llamavision._engine.job_context import JobContext
from llamavision._families.family import PageTask
from llamavision._generation.loops import without_repeats
from llamavision._generation.options import GenerationParams
from llamavision._generation.reply import Reply
from llamavision._media.documents.document import KeptPage, Page
from llamavision._media.images import Pixels
from llamavision._prompt.messages import SpecialToken
from llamavision._tasks.ask import Ask, is_cut, why_cut
from llamavision._tasks.boxes import Block, Box
from llamavision._tasks.parse.checking import check, check_text
from llamavision._tasks.parse.doctags import read_doctags
from llamavision._tasks.parse.evidence import Evidence
from llamavision._tasks.parse.framing import Frame, FramedPage, turned_back
from llamavision._tasks.parse.grounded import read_grounded
from llamavision._tasks.parse.ink import MIN_SIDE
from llamavision._tasks.parse.layout import Part
from llamavision._tasks.parse.markdown import to_markdown, unfenced
from llamavision._tasks.parse.parsed_page import ParsedPage
from llamavision._tasks.parse.rereading import FindViews, View, close_ups, combined, without_margin
from llamavision._tasks.parse.verdict import MIN_LETTERS, Verdict
from llamavision._tasks.parse.watchdog import Watchdog
from llamavision._tasks.task import Pipeline

# A less likely turn is taken only if the page reads about this well in it.
_MAX_FLAWS = 0.3


class _Checked(NamedTuple):
    evidence: Evidence  # for the turn at which the page was read
    reply: Reply  # to the whole page, before any second reading
    verdict: Verdict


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
        if self._task.format == "doctags":
            first, *others = evidence.possible_turns()
            return self._read_in_full(self._first_reading(page, evidence, first), evidence, others)
        level = self._turned(page, evidence, evidence.possible_turns()[0])
        view = View(Frame.of(page, self._task, level.turns), self._task.prompt)
        return self._context.then(
            self._ask(page, view, self._params), partial(self._from_markdown, level, view.frame)
        )

    def _draw(self, page: Page) -> Pixels:
        frame, encoder = Frame.of(page, self._task, 0), self._pipeline.builder.encoder
        size = frame.page_size_for(encoder.input_size(frame.size, self._params.prompt.detail))
        scale = MIN_SIDE / max(page.size)
        return page._render(max(size, (round(page.size[0] * scale), round(page.size[1] * scale))))

    def _turned(self, page: Page, evidence: Evidence, turns: int) -> Evidence:
        return evidence.turned(turns, self._draw(page)) if turns else evidence

    def _first_reading(self, page: Page, unturned: Evidence, turns: int) -> Steps[_Checked]:
        evidence = self._turned(page, unturned, turns)
        steps = self._read(page, View(Frame.of(page, self._task, turns), self._task.prompt), evidence)
        return self._context.then(steps, lambda read: _Checked(evidence, read[0], check(read[1], evidence)))

    def _read_in_full(
        self, first: Steps[_Checked], unturned: Evidence, other_turns: Sequence[int]
    ) -> Steps[ParsedPage]:
        best = yield from first
        # A caller's own limit on tokens is no failure of the model's.
        if len(best.reply.tokens) != self._params.max_tokens:
            for turns in other_turns:
                if best.verdict.needs_another_reading:
                    other = yield from self._then(self._first_reading, self._page, unturned, turns)
                    best = other if other.verdict.flaws < min(best.verdict.flaws / 2, _MAX_FLAWS) else best
            for find_views in without_margin, close_ups:
                if best.verdict.needs_another_reading:
                    best = yield from self._read_again(best, find_views)
        return (yield from self._context.call(partial(self._to_page, *best)))

    def _read_again(self, checked: _Checked, find_views: FindViews) -> Steps[_Checked]:
        evidence, _, verdict = checked
        first, parts = Frame.of(self._page, self._task, evidence.turns), []
        for view in find_views(self._task, first, evidence, verdict):
            plan = partial(self._read, self._page, view, evidence, bans_pictures=verdict.has_print_as_picture)
            _, read = yield from self._then(plan)
            parts.append([part for part in read if not view.is_given_up(part)])
        if not parts:
            return checked
        other = yield from self._context.call(lambda: check(combined(verdict.sound, parts), evidence))
        return checked._replace(verdict=verdict.or_better(other))

    def _read(
        self, page: Page, view: View, evidence: Evidence, *, bans_pictures: bool = False
    ) -> Steps[tuple[Reply, list[Part]]]:
        watchdog = Watchdog(evidence)

        def parts_of(answer: str) -> list[Part]:
            parts = read_doctags(answer)
            return [replace(one, box=one.box and view.frame.on_level_page(one.box)) for one in parts]

        def with_parts(reply: Reply) -> tuple[Reply, list[Part]]:
            parts = parts_of(reply.text)
            return reply, watchdog.without_loop(parts) if is_cut(reply) else parts

        params = replace(self._params, is_astray=lambda answer: watchdog.is_astray(parts_of(answer)))
        if bans_pictures and len(tokens := self._pipeline.vocab.tokenize("<picture>", special=True)) == 1:
            params = replace(params, logit_bias={**(params.logit_bias or {}), tokens[0]: -math.inf})
        return self._context.then(self._ask(page, view, params), with_parts)

    def _ask(self, page: Page, view: View, params: GenerationParams) -> Steps[Reply]:
        request = (ask := Ask(params)).read(self._pipeline, view.prompt, FramedPage(page, view.frame))
        if self._task.prompt_token:
            assert not callable(request)
            *earlier, asked = request
            picture, prompt = asked.parts
            request = [*earlier, asked.with_parts([picture, SpecialToken(self._task.prompt_token), prompt])]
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
        # An answer that was cut short is no error if the layer, or another reading, gave the rest.
        has_lost_text = (
            verdict.n_missing >= MIN_LETTERS if reply.finish_reason == "length" else verdict.is_short
        )
        error = (
            why_cut(reply, self._params.max_tokens) if has_lost_text and not verdict.is_mostly_layer else None
        )
        warnings = (*evidence.warnings, *verdict.warnings())
        markdown, page = to_markdown(verdict.parts), self._page
        return ParsedPage(
            page.number, markdown, blocks, page.size, reply, error, warnings, 90 * evidence.turns, page
        )

    def _from_markdown(self, evidence: Evidence, frame: Frame, reply: Reply) -> ParsedPage:
        answer = without_repeats(reply.text) if reply.finish_reason == "repetition" else reply.text
        markdown, blocks = (
            _grounded(answer, frame) if self._task.format == "grounded" else (unfenced(answer), ())
        )
        error, page = why_cut(reply, self._params.max_tokens), self._page
        warnings = (*evidence.warnings, *(() if error else check_text(markdown, evidence).warnings()))
        return ParsedPage(
            page.number, markdown, blocks, page.size, reply, error, warnings, 90 * evidence.turns, page
        )


def _grounded(answer: str, frame: Frame) -> tuple[str, tuple[Block, ...]]:
    read = list(read_grounded(answer))
    placed = ((frame.on_page(Box(one.label, *rect)), one.text) for one in read for rect in one.boxes)
    blocks = tuple(Block(**asdict(box), text=text) for box, text in placed)
    return "\n\n".join(filter(None, (one.markdown for one in read))), blocks
