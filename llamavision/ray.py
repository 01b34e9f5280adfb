"""Answers or embeds every row of a Ray dataset. Pass `Generate` or `Embed` to the dataset's `map_batches`."""

import os
import sys
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Unpack

import llamavision as lv
from llamavision._requests.each import REQUEST_ERRORS, Results, find_mistake, run_each
from llamavision._search.columns import embed_hashed
from llamavision._tasks.keywords import task_for

__all__ = ["Embed", "Generate"]


class Generate:
    """Answers each row of a Ray batch. Each worker makes one instance, and so loads the model once.

    A row that fails has the reason in its "error" column.

    prompt, prompt_column: the question for all rows, or the column that holds each row's question.
    image_column: the column of arrays, bytes, paths or URLs. A cell may hold a list of several images.
    model, load: the model's name, and the keyword arguments for `llamavision.load`.
    options: score these answers, as `Model.choose` does. The other settings are those of `Model.generate`.
    extract, locale: in place of a prompt, ask for this schema's fields, as `Model.extract` does.
    """

    def __init__(
        self,
        prompt: lv.PromptLike | None = None,
        *,
        model: str | os.PathLike[str] | lv.ModelFiles | None = None,
        load: Mapping[str, Any] | None = None,
        image_column: str = "image",
        prompt_column: str | None = None,
        options: Iterable[str] | None = None,
        extract: lv.Schema[Any] | None = None,
        locale: str | None = None,
        **settings: Unpack[lv.Options],
    ) -> None:
        if sum(one is not None for one in (prompt, prompt_column, extract)) != 1:
            raise lv.PromptError("Give either a prompt or a prompt_column, or a schema as extract.")
        self._prompt, self._prompt_column, self._image_column = prompt, prompt_column, image_column
        task = task_for(settings, options, extract, locale)
        self._model = lv.load(model, **_load_settings(load))
        if self._model.vision_device is None:
            raise lv.ImageError("This model reads only text: it has no projector. Put mmproj in load=.")
        self._task = task.for_model(self._model._pipeline)
        # What would fail in every row fails here, once.
        if mistake := find_mistake(self._model._pipeline, self._task, prompt or "?"):
            raise mistake

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        images = _column(batch, self._image_column)
        prompts = _column(batch, self._prompt_column) if self._prompt_column else [self._prompt] * len(images)
        # No cell is None, or a column's type would depend on which rows failed.
        blank = {"answer": "", "error": ""} | self._task.blank_row()
        added = {name: _filled(cell, len(images)) for name, cell in blank.items()}
        _check_free(added, batch)

        requests: dict[int, Any] = {}
        for row, (prompt, image) in enumerate(zip(prompts, images, strict=True)):
            if image is None or (isinstance(image, list) and not image):
                added["error"][row] = "This row has no image."
            elif not self._task.takes_prompt:
                requests[row] = image
            elif not isinstance(prompt, str | list | tuple | lv.Prompt):
                added["error"][row] = f"A prompt is a string or a list, not {type(prompt).__name__}."
            else:
                requests[row] = prompt, image
        rows = list(requests)
        begin = partial(
            run_each, self._model._pipeline, self._task, list(requests.values()), keep_errors=True
        )
        with Results(begin) as answers:
            for index, outcome in answers:
                for name, value in self._cells(outcome).items():
                    added[name][rows[index]] = value
        return {**batch, **added}

    def _cells(self, outcome: object) -> dict[str, Any]:
        if isinstance(outcome, REQUEST_ERRORS):
            return {"error": str(outcome)}
        if isinstance(outcome, lv.Error):
            raise outcome  # the model's fault, not the row's
        return self._task.to_row(outcome) | {"error": str(self._task.problem(outcome) or "")}


class Embed:
    """Adds a vector to each row of a Ray batch. `Index.add_vectors` takes the resulting batches.

    A row that fails has the reason in its "error" column, and a vector of zeros.

    image_column: the column of arrays, bytes, paths or URLs.
    model, load: the embedder's name, and the keyword arguments for `llamavision.load_embedder`.
    """

    def __init__(
        self,
        *,
        model: str | os.PathLike[str] | lv.ModelFiles | None = None,
        load: Mapping[str, Any] | None = None,
        image_column: str = "image",
    ) -> None:
        self._image_column = image_column
        self._embedder = lv.load_embedder(model, **_load_settings(load))

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        images, embedder = _column(batch, self._image_column), self._embedder
        blank = {"embedding": np.zeros(embedder.width, np.float32), "embedder": embedder.fingerprint}
        added = {
            name: _filled(cell, len(images)) for name, cell in (blank | {"sha256": "", "error": ""}).items()
        }
        _check_free(added, batch)
        outcomes = embedder._run(lambda call: list(embed_hashed(embedder._siglip, images, call)))
        for row, (sha256, outcome) in enumerate(outcomes):
            if isinstance(outcome, lv.ImageError):
                added["error"][row] = "This row has no image." if images[row] is None else str(outcome)
            else:
                added["embedding"][row], added["sha256"][row] = outcome, sha256
        return {**batch, **added}


def _load_settings(load: Mapping[str, Any] | None) -> dict[str, Any]:
    return {"threads": _granted_cores(), "progress": False, **(load or {})}


def _check_free(added: Iterable[str], batch: Mapping[str, Any]) -> None:
    if taken := [name for name in added if name in batch]:
        raise lv.PromptError(f"The answers would overwrite the column {taken[0]!r}. Rename it first.")


def _filled(cell: Any, n_rows: int) -> NDArray[Any]:
    return np.full((n_rows, *np.shape(cell)), cell, object if isinstance(cell, str) else None)


def _column(batch: Mapping[str, Any], name: str) -> list[Any]:
    if name not in batch:
        raise lv.PromptError(f"There is no column {name!r}, only {', '.join(map(repr, batch))}.")
    return list(map(_unpacked, batch[name]))


def _unpacked(cell: Any) -> Any:
    """Ray hands over a row's list as an array."""
    if isinstance(cell, np.ndarray) and (cell.dtype.kind in "OSU" or cell.ndim == 4):
        return list(cell)
    return cell


def _granted_cores() -> int | None:
    """Ray does not enforce a worker's share of the cores, and oversubscribing them is very slow."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized() or not ray.get_runtime_context().get_actor_id():
        return None
    return max(1, int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1)))
