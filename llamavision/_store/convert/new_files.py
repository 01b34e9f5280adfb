"""Puts a new model and its projector in a caller's folder, whole, and over nothing that would be lost."""

import filecmp
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from llamavision._files import check_replaceable, locked, move_into_place, scratch_folder
from llamavision._gguf.model_files import ModelFiles
from llamavision._store.paths import writing_in
from llamavision.errors import ModelError


class NewFiles:
    """`model` and `mmproj` are in a scratch folder, until `move_into_place`."""

    def __init__(self, target: Path, scratch: Path, overwrite: bool) -> None:
        self.model = scratch / target.name
        self.mmproj: Path | None = None
        self._folder = target.parent
        self._overwrite = overwrite
        self._check_free(self.model)

    def add_projector(self, name: str, write: Callable[[Path], object]) -> None:
        """Call this before writing the model, so that a name that is taken is found before the long work."""
        self.mmproj = self.model.with_name(name)
        write(self.mmproj)
        if not self._is_in_place(self.mmproj):
            self._check_free(self.mmproj)

    def move_into_place(self) -> ModelFiles:
        # A model's several types share one projector. It goes first, so that no model is ever without it.
        moving = [self.mmproj] if self.mmproj and not self._is_in_place(self.mmproj) else []
        moving.append(self.model)
        for path in moving:
            self._check_free(path)  # again, as the work may have taken long
        for path in moving:
            move_into_place(path, self._folder / path.name)
        return ModelFiles(self._folder / self.model.name, self.mmproj and self._folder / self.mmproj.name)

    def _is_in_place(self, path: Path) -> bool:
        return (old := self._folder / path.name).is_file() and filecmp.cmp(old, path, shallow=False)

    def _check_free(self, path: Path) -> None:
        if os.path.lexists(old := self._folder / path.name) and not self._overwrite:
            raise ModelError(
                f"{old} exists, and would be lost. "
                "Choose another folder, or pass overwrite=True (--overwrite)."
            )
        check_replaceable(old)


@contextmanager
def new_files(target: Path, overwrite: bool) -> Iterator[NewFiles]:
    """`target` is where the model goes."""
    with writing_in(target.parent), locked(target), scratch_folder(target, is_only_writer=True) as scratch:
        yield NewFiles(target, scratch, overwrite)
