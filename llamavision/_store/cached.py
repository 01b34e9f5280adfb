"""Lists and deletes the models in the hub's cache and in our own. It never touches the network."""

import difflib
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from llamavision._gguf.model_files import shard_names
from llamavision._store.convert.checkpoint import Checkpoint
from llamavision._store.convert.conversion import conversions_folder, converted_folder
from llamavision._store.hub.cached_file import MARKERS_FOLDER, hub_cache, repo_folder
from llamavision._store.hub.file_names import language_models_in, pick_model, projectors_in, quant_of
from llamavision._store.hub.sources import Address, Folder, Repo, check_text, listings_folder
from llamavision._store.paths import StrPath
from llamavision.errors import ModelError


@dataclass(frozen=True)
class CachedModel:
    """What is on disk for one model. Pass its `source` to `remove` to delete it."""

    source: str
    # The types of its GGUF files, such as "Q8_0".
    types: tuple[str, ...]
    downloaded_bytes: int
    converted_bytes: int
    folders: tuple[Path, ...]

    @property
    def total_bytes(self) -> int:
        return self.downloaded_bytes + self.converted_bytes


@dataclass(frozen=True)
class CacheEntry:
    """One model's folders in the two caches. Only folders that exist are listed."""

    source: str
    converted: list[Path]
    downloads: list[Path]
    listings: list[Path]

    @property
    def is_ours(self) -> bool:
        """Whether llamavision has used the model. An interrupted download has markers but no listing."""
        has_markers = any(os.path.lexists(folder / MARKERS_FOLDER) for folder in self.downloads)
        return bool(self.converted or self.listings) or has_markers

    def snapshots(self) -> list[Path]:
        """The folder of each downloaded commit, leaving out any that is reached through a link."""
        parents = (folder / "snapshots" for folder in self.downloads if not folder.is_symlink())
        found = (one for parent in parents if not parent.is_symlink() for one in _folders_in(parent))
        return [snapshot for snapshot in found if not snapshot.is_symlink()]

    def files(self) -> dict[Path, str]:
        """Maps each file to its name within its snapshot or conversion. Hidden files are left out."""
        roots = self.snapshots() + self.converted
        names = {file: file.relative_to(root).as_posix() for root in roots for file in files_in([root])}
        return {file: name for file, name in names.items() if not name.startswith(".")}

    def describe(self) -> CachedModel:
        types = set(map(quant_of, language_models_in(self.files().values())))
        return CachedModel(
            self.source,
            tuple(sorted(filter(None, types))),
            _count_bytes(self.downloads),
            _count_bytes(self.converted),
            (*self.downloads, *self.converted),
        )


def cached_models(*, others: bool = False) -> list[CachedModel]:
    """The models that llamavision has downloaded or converted, by name.

    `others` adds those that only other programs have put in the hub's cache.
    """
    found = [entry.describe() for entry in list_entries() if others or entry.is_ours]
    return sorted((model for model in found if model.folders), key=lambda model: model.source.lower())


def list_entries() -> list[CacheEntry]:
    """A conversion that matches no cached commit, as from a local checkpoint, is named after its folder."""
    downloads = [one.name for one in _folders_in(hub_cache()) if one.name.startswith("models--")]
    names = {name.removeprefix("models--") for name in downloads}
    names |= {folder.name for folder in _folders_in(listings_folder())}
    entries = [_repo_entry(name.replace("--", "/", 1)) for name in names]
    claimed = {folder for entry in entries for folder in entry.converted}
    unclaimed = set(_folders_in(conversions_folder())) - claimed
    return entries + [CacheEntry(folder.name, [folder], [], []) for folder in unclaimed]


def files_in(folders: list[Path]) -> list[Path]:
    """No link to a folder is followed, as it may lead out of the cache."""
    levels = (level for folder in folders if not folder.is_symlink() for level in os.walk(folder))
    return [Path(parent, name) for parent, _, names in levels for name in names]


def converted_from(repo_id: str, commit: str) -> Path:
    return converted_folder(Checkpoint(Repo(repo_id, commit, ())))


def _repo_entry(repo_id: str) -> CacheEntry:
    downloads, listings = repo_folder(repo_id), listings_folder(repo_id)
    listed = (Repo.from_listing(repo_id, unquote(file.stem)) for file in files_in([listings]))
    commits = {repo.commit for repo in listed if repo}
    commits |= {snapshot.name for snapshot in _folders_in(downloads / "snapshots")}
    converted = [converted_from(repo_id, commit) for commit in sorted(commits)]
    return CacheEntry(repo_id, *map(_existing, (converted, [downloads], [listings])))


def _existing(folders: list[Path]) -> list[Path]:
    return list(filter(os.path.lexists, folders))


def _folders_in(parent: Path) -> list[Path]:
    with suppress(FileNotFoundError, NotADirectoryError):
        return [path for path in parent.iterdir() if path.is_dir() and not path.name.startswith(".")]
    return []


def _count_bytes(folders: list[Path]) -> int:
    """Counts each file once, however many links lead to it. Links out of the hub's cache count nothing."""
    sizes, cache = {}, hub_cache().resolve()
    for file in files_in(folders):
        with suppress(OSError):  # a broken link, or a file that has just been deleted
            target = Path(os.path.realpath(file))
            if not file.is_symlink() or target.is_relative_to(cache):
                sizes[target] = file.stat().st_size
    return sum(sizes.values())


def remove(source: StrPath, *, keep_converted: bool = False) -> int:
    """Deletes a model's downloads and conversions, and returns the number of bytes that they took.

    `source` is a name from `cached_models`, an alias, or a local checkpoint's folder. For a folder, only the
    converted copy is deleted. With a tag such as `":Q8_0"`, only that type is deleted.

    `keep_converted` deletes only the weights of a checkpoint that has been converted. The model still loads.
    """
    try:
        entry, tag = _find(source)
        n_bytes = entry.describe().total_bytes
        if keep_converted and tag:
            raise ModelError(f"All converted types are kept. Name {entry.source} without :{tag}.")
        if keep_converted or tag:
            _remove_files(entry, _files_of_type(entry, tag) if tag else _converted_weights(entry))
        if not (keep_converted or tag) or not entry.files():
            _remove_folders(entry)
        return n_bytes - entry.describe().total_bytes
    except OSError as error:
        raise ModelError(f"Could not delete {os.fspath(source)} from the caches: {error}") from error


def _find(source: StrPath) -> tuple[CacheEntry, str | None]:
    text, entries = check_text("source", source), {entry.source: entry for entry in list_entries()}
    if text.endswith(":"):
        raise ModelError(f"{text!r:.300} has no type after its colon. Leave that out to remove every type.")
    name, _, tag = text.partition(":")
    if isinstance(source, str) and name in entries:
        return entries[name], tag or None
    near = "".join(f" Did you mean {one}?" for one in difflib.get_close_matches(name[:300], entries, 1, 0.8))
    missing = ModelError(f"The caches hold nothing of {text!r:.300}.{near} See `llamavision list`.")
    try:
        address = Address.parse(source)
    except ModelError:
        raise missing from None
    if address.revision != "main":
        raise ModelError(f"All revisions of a model are removed together. Name {address.location} alone.")
    name = str(address.location)
    if isinstance(address.location, Path) and address.location.is_dir():
        name = converted_folder(Checkpoint(Folder.scan(address.location))).name
    if name not in entries:
        raise missing
    return entries[name], address.tag


def _files_of_type(entry: CacheEntry, tag: str) -> list[Path]:
    """The files of the model that `tag` names. If no other model is left, its projectors are included."""
    files = entry.files()
    names = sorted(set(files.values()))
    if not language_models_in(names):
        raise ModelError(f"{entry.source} has no {tag} model in the caches. Name it alone to remove it all.")
    model = pick_model(f"The cache of {entry.source}", names, tag)
    if language_models_in(names) == [model]:
        return [file for file in files if file.suffix.lower() == ".gguf"]
    return [file for file, name in files.items() if name in shard_names(model)]


def _converted_weights(entry: CacheEntry) -> list[Path]:
    """The checkpoint's weight files, in each revision that has been completely converted."""
    weights, is_converted = [], False
    for snapshot in entry.snapshots():
        checkpoint = Checkpoint(Folder.scan(snapshot))
        made = [file.name for file in converted_from(entry.source, snapshot.name).glob("*.gguf")]
        if language_models_in(made) and (projectors_in(made) or not checkpoint.has_vision):
            weights += [snapshot / name for name in checkpoint.weight_names]
            is_converted = True
    # Without a listing, the repository's name would no longer lead to its conversion.
    if not (is_converted and entry.listings):
        raise ModelError(f"{entry.source} has no whole converted copy of a download, so nothing was removed.")
    return weights


def _remove_files(entry: CacheEntry, files: list[Path]) -> None:
    """A snapshot's file is a link to a blob, which another name or revision may share."""
    cached = files_in(entry.downloads)
    blobs = {file for file in cached if file.parent.name == "blobs"}
    links = {
        file: Path(os.path.normpath(file.parent / file.readlink())) for file in cached if file.is_symlink()
    }
    still_used = {target for link, target in links.items() if link not in files}
    for file in files:
        file.unlink()
    _delete_in_hub_cache(blobs=blobs & {links.get(file) for file in files} - still_used)


def _remove_folders(entry: CacheEntry) -> None:
    for folder in entry.downloads + entry.converted + entry.listings:
        if folder.is_symlink():
            folder.unlink()
        elif folder in entry.downloads:
            _delete_in_hub_cache(repos=[folder])
        else:
            shutil.rmtree(folder)


def _delete_in_hub_cache(*, repos: Collection[Path] = (), blobs: Collection[Path] = ()) -> None:
    """Deletes through the hub's client, as only the client knows which blobs other repositories share."""
    from huggingface_hub import DeleteCacheStrategy

    none = frozenset[Path]()
    DeleteCacheStrategy(
        0, blobs=frozenset(blobs), refs=none, repos=frozenset(repos), snapshots=none, cache_dir=hub_cache()
    ).execute()
    if left := next(filter(os.path.lexists, [*repos, *blobs]), None):  # the client only logs a failure
        raise PermissionError(f"{left} is still there. Check its permissions, and that no program uses it")
