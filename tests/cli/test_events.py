"""`llamavision watch` with several sources, events, snapshots and receivers."""

import base64
import json
import re
import shlex
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import llamavision as lv
from llamavision._cli import _parse, main, notify
from llamavision._cli.event_log import EventLog
from tests.cli.receivers import MOSQUITTO, Broker, Webhook, without_repeats
from tests.engine.tools import wait_until
from tests.media.cameras import HttpCamera
from tests.media.videos import counting_video, number_of, numbered
from tests.systems import OWN_CONSOLE, needs_sigterm, press_ctrl_c

# With a single option, every answer is sure of it.
ALWAYS = ["Is it here?", "--option", "here"]
UNIT = Path(__file__).parents[2] / "examples" / "llamavision-watch.service"


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def model_flags(tiny_files):
    return ["-m", str(tiny_files().model), "--threads", "1"]


@pytest.fixture
def run(model_flags, capsys):
    def run(*words):
        code = main(["watch", *map(str, words), *model_flags])
        out, err = capsys.readouterr()
        return code, list(map(json.loads, out.splitlines())), err

    return run


@pytest.fixture
def video(tmp_path):
    return counting_video(tmp_path / "a.mp4", 4, fps=1)


def edges(lines):
    return [(line["source"], line["name"], line["end"] is None) for line in lines]


def event(name, start, end=None, number=0):
    frame = numbered(number)
    return lv.WatchEvent(name, start, end, 0.9, frame, whole_frame=frame, timestamp=1_800_000_000)


def test_each_source_has_its_own_events(run, video):
    code, lines, err = run(video, video, f"gate={video}", *ALWAYS, "--events", "--count", "3")
    assert code == 0
    for source in str(video), f"{video} (2)", "gate":
        own = [line for line in lines if line["source"] == source]
        assert [(line["name"], line["start"], line["end"]) for line in own] == [
            ("here", 0, None),
            ("here", 0, 2),
        ]
        assert f"{source}: 3 frames" in err
    fields = ["version", "source", "name", "start", "end", "confidence", "timestamp", "snapshot"]
    assert all(list(line) == fields and line["version"] == 1 for line in lines)


def test_observations_name_their_source_and_no_password(run):
    with HttpCamera("hunter2") as camera:
        url = camera.url("admin:hunter2@", "/live?key=hunter2")
        _, lines, err = run(url, f"door={url}", *ALWAYS, "--json", "--count", "2")
    assert sorted(line["source"] for line in lines) == ["door"] * 2 + [camera.url(path="")] * 2
    assert "hunter2" not in f"{lines}{err}"


def test_ignore_is_passed_on(run, video):
    _, lines, _ = run(video, *ALWAYS, "--json", "--ignore", "48,0,72,64", "--ignore", "64,0,96,64")
    assert [line["reused"] for line in lines] == [False, True, True, True]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["What?", "--events"], "Events need options"),
        (["rtsp://admin:hunter2@127.0.0.1/live", "--option", "yes"], "Give either a question"),
        (["What?", "--extract", '{"properties": {"a": {"type": "boolean"}}}'], "Give either a question"),
        ([f"gate={__file__}", "--option", "yes"], "Give either a question"),
        (["missing.mp4", *ALWAYS], "missing.mp4"),
        ([*ALWAYS, "--notify", "nosuch://hunter2"], "--notify URL was not understood"),
        ([*ALWAYS, "--notify", "mqtt://me:hunter2@127.0.0.1"], "needs a topic"),
        ([*ALWAYS, "--snapshots", __file__], "Cannot save snapshots"),
    ],
)
def test_mistakes_are_named_before_a_model_loads(video, capsys, words, message):
    assert main(["watch", str(video), *words, "-m", "./no-such-model.gguf"]) == 1
    assert message in (err := capsys.readouterr().err)
    assert "hunter2" not in err


def test_notify_names_its_extra(run, video, monkeypatch):
    monkeypatch.delitem(sys.modules, notify.__name__)
    monkeypatch.setitem(sys.modules, "apprise", None)
    code, _, err = run(video, *ALWAYS, "--notify", "mqtt://127.0.0.1/cameras")
    assert (code, 'pip install ".[notify]"' in err) == (1, True)


def test_a_source_that_cannot_be_opened_stops_the_others_if_it_is_not_waited_for(run):
    with HttpCamera() as camera, HttpCamera("another") as locked:
        code, lines, err = run(camera.url(), locked.url(), *ALWAYS, "--events", "--no-wait-for-camera")
    assert (code, "401" in err) == (1, True)
    assert [is_beginning for *_, is_beginning in edges(lines)] in ([], [True, False])


@pytest.mark.parametrize(
    ("stop", "status"),
    [pytest.param(subprocess.Popen.terminate, 0, marks=needs_sigterm), (press_ctrl_c, 130)],
)
def test_a_dead_camera_stops_no_other_and_a_signal_ends_every_event(model_flags, stop, status):
    with HttpCamera() as dead:
        pass
    with HttpCamera() as camera, Webhook() as webhook:
        words = [
            f"door={camera.url()}",
            f"gate={dead.url('me:hunter2@')}",
            *ALWAYS,
            "--notify",
            f"{webhook.url}/hunter2",
        ]
        command = [sys.executable, "-m", "llamavision", "watch", *words, *model_flags]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, **pipes, **OWN_CONSOLE) as process:
            try:
                lines = [json.loads(process.stdout.readline()) for _ in range(2)]
            finally:
                stop(process)
            lines += map(json.loads, process.stdout)
            assert "hunter2" not in process.stderr.read()
    assert process.returncode == status
    assert sorted(edges(lines[:2])) == [("door", "here", True), ("gate", "offline", True)]
    assert sorted(edges(lines[2:])) == [("door", "here", False), ("gate", "offline", False)]
    assert webhook.events == lines


def test_an_event_has_one_snapshot_which_ends_as_its_best_frame(tmp_path, capsys):
    log = EventLog(tmp_path / "seen", [])
    for start in 0, 5:
        log.report("../a/b", event("kind=../cat", start, number=1))
        path = json.loads(capsys.readouterr().out)["snapshot"]
        assert number_of(lv.read_image(path)) == 1
        log.report("../a/b", event("kind=../cat", start, 9, number=2 + start))
        assert json.loads(capsys.readouterr().out)["snapshot"] == path
    saved = {path.name[15:]: number_of(lv.read_image(path)) for path in (tmp_path / "seen").iterdir()}
    assert saved == {"-a-b-kind-cat.jpg": 2, "-a-b-kind-cat-2.jpg": 7}


def test_a_snapshot_that_cannot_be_saved_loses_no_event(tmp_path, capsys, caplog):
    log = EventLog(folder := tmp_path / "seen", [])
    folder.rmdir()
    folder.touch()
    log.report("door", event("person", 0))
    assert json.loads(capsys.readouterr().out)["snapshot"] is None
    assert "Cannot save a snapshot" in caplog.text


@pytest.mark.parametrize("wants_snapshots", [False, True])
def test_a_webhook_gets_each_event_at_its_exact_address(run, video, tmp_path, wants_snapshots):
    path = "/api/web%20hook/a,b;c=1/?token=a%26b&method=get&method=put"
    with Webhook() as webhook:
        snapshots = ["--snapshots", tmp_path / "seen"] * wants_snapshots
        _, lines, _ = run(f"door={video}", *ALWAYS, "--notify", webhook.url + path, *snapshots)
    assert (webhook.paths, webhook.events) == ([path] * 2, lines)
    began, ended = webhook.bodies
    assert re.fullmatch(r"door: here since [\d:]{8} \(100%\)", began["message"])
    assert re.fullmatch(r"door: here ended at [\d:]{8}, after 3 s", ended["message"])
    pictures = [lv.read_image(base64.b64decode(one["base64"])) for one in ended["attachments"]]
    assert list(map(number_of, pictures)) == [0] * wants_snapshots


def test_a_phone_gets_a_sentence(run, video):
    """Gotify is a push service that runs on one's own server."""
    with Webhook() as gotify:
        run(f"door={video}", *ALWAYS, "--notify", f"gotify://127.0.0.1:{gotify.server_port}/token")
    assert [body["message"][:16] for body in gotify.bodies] == ["door: here since", "door: here ended"]


def test_a_receiver_that_hangs_holds_up_no_other_and_what_it_misses_is_counted(monkeypatch, caplog):
    monkeypatch.setattr(notify, "_MAX_WAITING", 3)
    released = threading.Event()
    with Webhook(lambda _: released.wait(60) and 200) as slow, Webhook() as quick:
        log = EventLog(None, [slow.url, quick.url])
        for start in range(7):
            log.report("door", event("person", start))
            wait_until(lambda start=start: len(quick.events) > start)
        released.set()
        log.close()
    assert [one["start"] for one in slow.events] == [0, 5, 6]
    assert [one.message for one in caplog.records if one.name == "llamavision"] == [
        f"{slow.url} has fallen too far behind, so its oldest events are dropped.",
        f"{slow.url} missed 4 of 7 events.",
    ]


def test_a_receiver_that_is_down_delays_the_end_only_briefly(run, video, monkeypatch, caplog):
    monkeypatch.setattr("llamavision._cli.event_log._SECONDS_TO_FINISH", 0.5)
    with Webhook(lambda _: 503) as webhook:
        code, lines, _ = run(video, *ALWAYS, "--notify", webhook.url)
    assert (code, len(lines)) == (0, 2)
    assert "missed 2 of 2 events" in caplog.text


@pytest.mark.parametrize("status", [413, 500])
def test_an_event_is_tried_again_without_its_picture(run, video, tmp_path, monkeypatch, status):
    monkeypatch.setattr(notify, "_FIRST_RETRY", 0.01)
    with Webhook(lambda body: status if body["attachments"] else 200) as webhook:
        _, lines, _ = run(video, *ALWAYS, "--notify", webhook.url, "--snapshots", tmp_path)
    assert webhook.events == lines


@pytest.mark.parametrize(("status", "max_age"), [(400, 3600), (301, 3600), (503, 0)])
def test_an_event_that_is_never_taken_gives_way_to_the_next(monkeypatch, caplog, status, max_age):
    monkeypatch.setattr(notify, "_MAX_AGE", max_age)
    with Webhook(lambda body: 200 if body["event"]["start"] else status) as webhook:
        log = EventLog(None, [webhook.url])
        log.report("door", event("person", 0))
        log.report("door", event("person", 1))
        log.close()
    assert [one["start"] for one in webhook.events] == [1]
    assert "missed 1 of 2 events" in caplog.text


@pytest.mark.long
def test_a_slow_webhook_gets_an_event_once():
    with Webhook(lambda _: time.sleep(4.5) or 200) as webhook:
        log = EventLog(None, [webhook.url])
        log.report("door", event("person", 0))
        log.close()
    assert len(webhook.events) == 1


@pytest.mark.skipif(not MOSQUITTO, reason="this system lacks Mosquitto")
def test_a_broker_gets_every_event_although_it_restarts(tmp_path, caplog):
    with Broker(tmp_path) as broker:
        log = EventLog(None, [broker.url])
        log.report("door", event("person", 0))
        wait_until(lambda: broker.events)
        broker.stop()
        for start in 1, 2:
            log.report("door", event("person", start))
        wait_until(lambda: "Cannot notify mqtt://127.0.0.1" in caplog.text)
        broker.start()
        log.report("door", event("person", 3))
        wait_until(lambda: broker.events[-1]["start"] == 3)
        log.close()
    assert [one["start"] for one in without_repeats(broker.events)] == [0, 1, 2, 3]


def test_the_systemd_unit_is_the_one_in_the_docs_and_its_command_has_real_flags(monkeypatch):
    monkeypatch.chdir(UNIT.parents[1])
    assert f"```ini\n{UNIT.read_text()}```" in Path("docs/install.md").read_text("utf-8")
    command = re.search("^ExecStart=(.*)", UNIT.read_text().replace("\\\n", ""), re.MULTILINE)[1]
    assert _parse(shlex.split(command)[1:]).wait_for_camera
