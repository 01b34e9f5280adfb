import json
import re

import pytest

from llamavision._cli import main
from tests.media.videos import counting_video, numbered, write_video


@pytest.fixture
def run(tiny_files, capsys):
    def run(*words):
        code = main([*map(str, words), "-m", str(tiny_files().model), "--threads", "1"])
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def scenes(tmp_path):
    return write_video(tmp_path / "a.mp4", [numbered(1)] * 3 + [numbered(200)], fps=1)


def test_watch_prints_text_and_the_rate(run, scenes):
    code, out, err = run("watch", scenes, "?", "--regex", "a\nb")
    lines = [re.fullmatch(r" +(\S+) s +[\d.]+/s  (.*)", line).groups() for line in out.splitlines()]
    assert (code, lines) == (0, [("0.0", "a b"), ("1.0", "(unchanged)"), ("3.0", "a b")])
    assert re.search(r"4 frames in [\d.]+ s \([\d.]+ a second\); 2 unchanged", err)


def test_watch_prints_json_lines(run, scenes):
    _, out, _ = run("watch", scenes, "?", "--json", "--option", "yes", "--option", "no")
    lines = list(map(json.loads, out.splitlines()))
    assert [(line["time"], line["reused"]) for line in lines] == [
        (0, False),
        (1, True),
        (2, True),
        (3, False),
    ]
    assert all(sorted(line["scores"]) == ["no", "yes"] and line["rate"] > 0 for line in lines)

    flags = ["--schema", '{"const": 5}', "--no-reuse", "--every", "2", "--count", "2"]
    _, out, _ = run("watch", scenes, "?", "--json", *flags)
    lines = list(map(json.loads, out.splitlines()))
    assert [(line["time"], line["reused"], line["parsed"]) for line in lines] == [
        (0, False, 5),
        (2, False, 5),
    ]


def test_watch_names_a_missing_source_before_it_loads_a_model(capsys):
    assert main(["watch", "missing.mp4", "?", "-m", "./no-such-model.gguf"]) == 1
    assert "missing.mp4" in capsys.readouterr().err


def test_ask_takes_a_video(run, tmp_path):
    video = counting_video(tmp_path / "a.mp4", 30)
    flags = ["--json", "--max-tokens", "1", "--detail", "low"]
    assert json.loads(run("ask", "--video", video, "Why?", *flags)[1])["usage"]["image_tokens"] == 8 * 4
    _, out, _ = run("ask", "Why?", "--video", video, "--video", video, "--max-frames", "3", *flags)
    assert json.loads(out)["usage"]["image_tokens"] == 6 * 4
