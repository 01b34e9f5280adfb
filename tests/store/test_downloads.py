"""Corrupt downloads and rate limits, with the real hub client and a server of our own."""

import hashlib
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

from llamavision import download
from llamavision.errors import ModelError

WEIGHTS = b"weights"

# Exits at once when huggingface_hub has put a file in its cache.
KILLED_AFTER_DOWNLOAD = """
import os, sys
import llamavision

def exit_on_return(frame, event, argument):
    if event == "return" and frame.f_code.co_name == "hf_hub_download":
        os._exit(9)

sys.setprofile(exit_on_return)
llamavision.download("owner/m:Q8_0")
"""


@pytest.fixture
def hub(hub):
    hub.publish("owner/m", {"m-Q8_0.gguf": WEIGHTS, "m-Q4_0.gguf": b"other"})
    return hub


@pytest.fixture
def sleeps(monkeypatch):
    """The seconds of each pause on this thread, ours or the hub client's. None of them is taken."""
    asked, thread, sleep = [], threading.get_ident(), time.sleep
    monkeypatch.setattr(
        time, "sleep", lambda n: asked.append(n) if threading.get_ident() == thread else sleep(n)
    )
    return asked


def weights():
    return download("owner/m:Q8_0").model.read_bytes()


def kill_after_download(hub):
    settings = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_HUB_OFFLINE": "0"}
    environment = os.environ | settings | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    process = subprocess.run([sys.executable, "-c", KILLED_AFTER_DOWNLOAD], env=environment, check=False)
    assert process.returncode == 9


@pytest.mark.parametrize(
    "etag",
    [
        lambda content: hashlib.sha256(content).hexdigest(),
        lambda content: hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest(),
        lambda content: hashlib.sha256(b"blob %d\0%b" % (len(content), content)).hexdigest(),
    ],
    ids=["lfs", "git-sha1", "git-sha256"],
)
def test_a_corrupt_download_is_repeated(hub, etag):
    hub.etag, hub.corrupt["m-Q8_0.gguf"] = etag, 1
    assert weights() == WEIGHTS
    assert hub.downloads == ["m-Q8_0.gguf"] * 2
    assert not scan_cache_dir(constants.HF_HUB_CACHE).warnings


def test_a_file_that_stays_corrupt_is_refused_and_not_kept(hub, tmp_path):
    hub.corrupt["m-Q8_0.gguf"] = 2
    with pytest.raises(ModelError, match=r"m-Q8_0\.gguf of owner/m did not match its checksum"):
        weights()
    assert not list(tmp_path.glob("hub/*/blobs/*"))
    assert not list(tmp_path.glob("hub/*/snapshots/*/*"))
    assert weights() == WEIGHTS


def test_a_mirror_with_etags_of_its_own_still_works(hub):
    hub.etag = lambda content: f"5f3a-{len(content)}"
    assert weights() == WEIGHTS


@pytest.mark.parametrize("has_listing", [False, True])
def test_the_next_process_checks_what_a_killed_one_downloaded(hub, has_listing):
    if has_listing:
        download("owner/m:Q4_0")
    hub.corrupt["m-Q8_0.gguf"] = 1
    kill_after_download(hub)
    assert weights() == WEIGHTS
    assert hub.downloads.count("m-Q8_0.gguf") == 2


def test_that_check_needs_no_request(hub):
    download("owner/m:Q4_0")
    kill_after_download(hub)
    hub.requests.clear()
    assert weights() == WEIGHTS
    assert not hub.requests


def test_a_checked_file_is_not_read_again(hub):
    download("owner/m:Q8_0").model.write_bytes(b"altered")
    assert weights() == b"altered"


def test_deleting_a_file_that_was_cached_corrupt_mends_it(hub):
    hub.corrupt["m-Q8_0.gguf"] = 1
    hf_hub_download("owner/m", "m-Q8_0.gguf")
    assert weights() != WEIGHTS
    download("owner/m:Q8_0").model.unlink()
    assert weights() == WEIGHTS


def test_callers_that_start_together_all_get_the_sound_file(hub):
    hub.corrupt["m-Q8_0.gguf"] = 1
    with ThreadPoolExecutor(4) as pool:
        results = [pool.submit(weights) for _ in range(4)]
    assert [result.result() for result in results] == [WEIGHTS] * 4
    assert hub.downloads == ["m-Q8_0.gguf"] * 2


@pytest.mark.parametrize(("step", "status"), [("listing", 429), ("HEAD", 429), ("GET", 429), ("HEAD", 503)])
def test_a_refused_request_is_retried(hub, sleeps, step, status):
    hub.refusals[step].append((status, {}))
    assert weights() == WEIGHTS
    assert not hub.refusals[step]
    assert len(sleeps) == 1


@pytest.mark.parametrize("headers", [{"Retry_After": 2}, {"RateLimit": '"api";r=0;t=2'}])
def test_it_waits_as_long_as_the_hub_asks(hub, sleeps, caplog, headers):
    hub.refusals["listing"].append((429, headers))
    assert weights() == WEIGHTS
    assert sleeps == [2]
    assert "Trying again in 2 s" in caplog.text


@pytest.mark.parametrize(("seconds", "n_requests", "when"), [(3600, 1, "in 3600 s"), (0, 6, "later")])
def test_waiting_has_a_bound(hub, seconds, n_requests, when):
    hub.refusals["listing"] += [(429, {"Retry_After": seconds})] * 10
    with pytest.raises(ModelError, match=f"limiting requests: try again {when}"):
        weights()
    assert len(hub.requests) == n_requests
