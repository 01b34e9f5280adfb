"""A question about every row of a Ray dataset: pass `Generate` to its `map_batches`."""

import sys
from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Unpack

import llamavision as lv
from llamavision._api.question import Answer, Question, answer_each
from llamavision._prompt.messages import PromptLike
from llamavision._store.files import StrPath

__all__ = ["Generate"]

_AT_ONCE = 16


class Generate:
    """Each worker makes one, and so loads the model once. A row that fails says why in its "error" column.

    prompt, prompt_column: the question for all rows, or the column that holds each row's own.
    image_column: holds arrays, bytes, paths or URLs; or for several images in a row, lists of them.
    model, load: what `llamavision.load` is given, and its keyword arguments.
    options: score these answers, as `Model.choose` does. The other settings are those of `Model.generate`.
    """

    def __init__(
        self,
        prompt: PromptLike | None = None,
        *,
        model: StrPath | lv.ModelFiles | None = None,
        load: Mapping[str, Any] | None = None,
        image_column: str = "image",
        prompt_column: str | None = None,
        options: Iterable[str] | None = None,
        **settings: Unpack[lv.Options],
    ) -> None:
        if (prompt is None) == (prompt_column is None):
            raise lv.PromptError("Give either a prompt or a prompt_column.")
        self._prompt, self._prompt_column, self._image_column = prompt, prompt_column, image_column
        self._model = lv.load(model, **{"threads": _granted_cores(), "progress": False, **(load or {})})
        self._question = Question(self._model, options, settings)
        # What would fail in every row fails here, once: a bad schema, say.
        trial = settings if options is not None else settings | {"max_tokens": 1}
        Question(self._model, self._question.options, trial | {"timeout": None}).ask(prompt or "?", ())

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        images = _column(batch, self._image_column)
        prompts = _column(batch, self._prompt_column) if self._prompt_column else [self._prompt] * len(images)
        added = self._blank_columns(len(images))
        if taken := [name for name in added if name in batch]:
            raise lv.PromptError(f"The answers would overwrite the column {taken[0]!r}. Rename it first.")

        def ask(row: int) -> Answer:
            image = _unpacked(images[row])
            if image is None or (isinstance(image, list) and not image):
                raise lv.ImageError("This row has no image.")
            return self._question.ask(_unpacked(prompts[row]), image)

        tolerated = lv.ImageError, lv.PromptError, lv.DeadlineError
        with closing(answer_each(ask, range(len(images)), _AT_ONCE, tolerated)) as answers:
            for row, outcome in answers:
                for name, value in self._cells(outcome).items():
                    added[name][row] = value
        return {**batch, **added}

    def _blank_columns(self, n_rows: int) -> dict[str, NDArray[Any]]:
        """No cell is None, or a column's type would depend on which rows failed."""
        columns: dict[str, NDArray[Any]] = {name: np.full(n_rows, "", object) for name in ("answer", "error")}
        if self._question.options is not None:
            return columns | {"scores": np.full((n_rows, len(list(self._question.options))), np.nan)}
        counts = {name: np.zeros(n_rows, np.int64) for name in ("prompt_tokens", "completion_tokens")}
        return columns | {"finish_reason": np.full(n_rows, "", object)} | counts

    def _cells(self, outcome: Answer | lv.Error) -> dict[str, Any]:
        if isinstance(outcome, lv.Error):
            return {"error": str(outcome)}
        if not isinstance(outcome, lv.Reply):
            scores = [outcome[option] for option in self._question.options or ()]
            return {"answer": next(iter(outcome)), "scores": scores}
        cells = {
            "answer": outcome.text.strip(),
            "finish_reason": outcome.finish_reason,
            "prompt_tokens": outcome.usage.prompt_tokens,
            "completion_tokens": outcome.usage.completion_tokens,
        }
        try:
            _ = outcome.parsed
        except lv.Error as error:
            cells["error"] = str(error)
        return cells


def _column(batch: Mapping[str, Any], name: str) -> list[Any]:
    if name not in batch:
        raise lv.PromptError(f"There is no column {name!r}, only {', '.join(map(repr, batch))}.")
    return list(batch[name])


def _unpacked(cell: Any) -> Any:
    """Ray hands over a row's list as an array."""
    if isinstance(cell, np.ndarray) and (cell.dtype.kind in "OSU" or cell.ndim == 4):
        return list(cell)
    return cell


def _granted_cores() -> int | None:
    """Ray does not hold a worker to its share, and workers that each took every core would all crawl."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized() or not ray.get_runtime_context().get_actor_id():
        return None
    return max(1, int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1)))
