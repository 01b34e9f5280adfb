"""Downloads a file into huggingface_hub's cache and verifies its checksum, which that library does not."""

import hashlib
import logging
import re
import time
from collections.abc import Callable, Container, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from llamavision._files import atomically
from llamavision._store.paths import writing_in
from llamavision._store.progress import Stage, report
from llamavision.errors import ModelError

logger = logging.getLogger("llamavision")

MARKERS_FOLDER = ".unchecked"

_MIN_TIMEOUT = 60
_CHUNK_BYTES = 8 << 20
_WEIGHT_SUFFIXES = (".gguf", ".safetensors", ".bin")
_CHECKSUM = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")

RATE_LIMITED = (429,)
TRANSIENT = (408, 429, 500, 502, 503, 504)

# A refused request is tried five more times, after these waits unless the hub asks for others. The waits may
# add up to two minutes. huggingface_hub retries the transfer of a file by itself.
_BACKOFF_SECONDS = (1, 2, 4, 8, 16)
_MAX_TOTAL_SECONDS = 120

Result = TypeVar("Result")


@dataclass(frozen=True)
class CachedFile:
    """A file in the hub's cache. It is checked once, after its download.

    A marker that holds the checksum is written before the download, and removed after the check. If the
    process is killed in between, the next one finds the marker and checks. A file with no marker is trusted.
    """

    repo_id: str
    commit: str
    name: str

    @property
    def path(self) -> Path:
        return repo_folder(self.repo_id) / "snapshots" / self.commit / self.name

    def is_ready(self) -> bool:
        return self.path.is_file() and not self._marker.exists()

    def check(self) -> bool:
        """Finishes any check that is due, with no request. Returns whether a sound file is there."""
        if self._is_unchecked():
            with self._lock():
                self._check()
        return self.is_ready()

    def download(self) -> None:
        from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url

        from llamavision._store.hub.transfer import transfer  # slow to import

        url = hf_hub_url(self.repo_id, self.name, revision=self.commit)
        timeout = max(constants.HF_HUB_ETAG_TIMEOUT, _MIN_TIMEOUT)
        about = with_retries(partial(get_hf_file_metadata, url, timeout=timeout), TRANSIENT)
        etag, size = about.etag or "", about.size or 0
        download = partial(hf_hub_download, self.repo_id, self.name, revision=self.commit)
        on_bytes = partial(self._report, "download", total=size)
        with self._lock():
            # The first try may only link to a corrupt blob that was cached earlier.
            for _ in range(2):
                if self.is_ready():
                    return
                if _CHECKSUM.fullmatch(etag):  # A mirror's ETags may not be checksums, and get no check.
                    with writing_in(self._marker.parent), atomically(self._marker) as marker:
                        marker.write_text(etag)
                on_bytes(0)
                transfer(download, on_bytes, is_on_xet=about.xet_file_data is not None)
                on_bytes(size)
                self._check()
            if not self.is_ready():
                raise ModelError(
                    f"{self.name} of {self.repo_id} did not match its checksum twice, and was deleted. "
                    "Check the disk, and any proxy or HF_ENDPOINT mirror."
                )

    @property
    def _marker(self) -> Path:
        # The marker is in the hub's cache, so that it is copied and deleted together with the file.
        key = hashlib.sha256(f"{self.commit}/{self.name}".encode()).hexdigest()[:32]
        return repo_folder(self.repo_id) / MARKERS_FOLDER / key

    def _is_unchecked(self) -> bool:
        return self.path.is_file() and self._marker.exists()

    def _lock(self) -> AbstractContextManager[object]:
        # The hub client's lock is used because it also works on file systems that lack flock.
        from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

        self._marker.parent.mkdir(parents=True, exist_ok=True)
        return WeakFileLock(self._marker.with_suffix(".lock"))

    def _report(self, stage: Stage, done: int, total: int) -> None:
        if self.name.endswith(_WEIGHT_SUFFIXES):
            report(stage, self.name, min(done, total), total)

    def _check(self) -> None:
        """Deletes the file if it is corrupt. The caller holds the lock."""
        if not self._is_unchecked():
            return
        if not self._matches(self._marker.read_text()):
            logger.warning("%s does not match its checksum, and is deleted.", self.path)
            # The snapshot links to a blob, which would otherwise be linked to again.
            self.path.resolve().unlink()
            self.path.unlink(missing_ok=True)
        self._marker.unlink()

    def _matches(self, etag: str) -> bool:
        """The hub's ETag is the SHA-256 of a large file, and Git's object id of a small one."""
        size = self.path.stat().st_size
        git_header = b"blob %d\0" % size
        algorithm, headers = ("sha1", [git_header]) if len(etag) == 40 else ("sha256", [b"", git_header])
        for header in headers:
            digest = hashlib.new(algorithm, header, usedforsecurity=False)
            self._report("check", 0, size)
            with self.path.open("rb") as file:
                while chunk := file.read(_CHUNK_BYTES):
                    digest.update(chunk)
                    self._report("check", file.tell(), size)
            if digest.hexdigest() == etag:
                return True
        return False


def hub_cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser().absolute()


def repo_folder(repo_id: str) -> Path:
    return hub_cache() / f"models--{repo_id.replace('/', '--')}"


def with_retries(request: Callable[[], Result], statuses: Container[int]) -> Result:
    """Calls `request`, and tries again after an HTTP error with one of these statuses.

    huggingface_hub does not retry a request for a listing or a checksum, and its `http_backoff` has no bound.
    """
    from huggingface_hub.errors import HfHubHTTPError

    total = 0
    for backoff in _BACKOFF_SECONDS:
        try:
            return request()
        except HfHubHTTPError as error:
            status, asked = error.response.status_code, retry_after(error.response.headers)
            delay = backoff if asked is None else asked
            total += delay
            if status not in statuses or total > _MAX_TOTAL_SECONDS:
                raise
        logger.warning("The hub answered with HTTP %d. Trying again in %d s.", status, delay)
        time.sleep(delay)
    return request()


def retry_after(headers: Mapping[str, str]) -> int | None:
    """The seconds that the server asks us to wait. The hub gives them in RateLimit, as `"api";r=0;t=55`."""
    standard = re.fullmatch(r"(\d{1,9})", headers.get("Retry-After", ""))
    match = standard or re.search(r"\br=0; ?t=(\d{1,9})", headers.get("RateLimit", ""))
    return int(match[1]) if match else None
