"""Pictures that fail, and `--retry-errors`."""

import pytest
from PIL import Image

import llamavision as lv
from llamavision._cli import main
from tests.cli.batch.tools import records, texts
from tests.pictures import noise
from tests.scripted import END, write_scripted
from tests.systems import needs_links

NAMES = ["a.png", "b.png", "c.png"]


def test_a_rerun_reports_timeouts_and_retry_errors_answers_them(fill, words, output, answer, capsys):
    folder = fill("a.png")
    main(words(folder))
    first = output.read_bytes()
    assert main(words(fill(*NAMES), "--timeout", "1e-9", "-q")) == 1
    assert (
        "0 answered, 2 failed, 1 done before (1 of them cut short); --retry-errors" in capsys.readouterr().err
    )
    failed = output.read_bytes()

    assert main(words(folder, "-q")) == 1
    assert (
        "0 failed, 1 done before (1 of them cut short), 2 failed before; --retry-errors"
        in capsys.readouterr().err
    )
    assert output.read_bytes() == failed

    assert main(words(folder, "--retry-errors")) == 0
    assert "2 cut short, 0 failed, 1 done before" in capsys.readouterr().err
    assert texts(output) == {name: answer(folder / name) for name in NAMES}
    assert output.read_bytes().startswith(first)


def test_a_picture_that_fails_again_keeps_one_line(fill, words, output, capsys):
    folder = fill("a.png")
    (folder / "broken.png").write_bytes(b"nothing")
    for _ in range(3):
        assert main(words(folder, "--retry-errors")) == 1
        assert ", 1 failed," in capsys.readouterr().err
        assert texts(output)["broken.png"] is None


@pytest.mark.parametrize("killed", [False, True], ids=["ctrl-c", "kill"])
def test_a_retry_that_is_stopped_loses_nothing(fill, words, output, answer, meanwhile, capsys, killed):
    folder, on_disk = fill(*NAMES), []
    main(words(folder, "--timeout", "1e-9"))

    def stop():
        on_disk.append(output.read_bytes())
        raise KeyboardInterrupt

    meanwhile(1, stop)
    assert main(words(folder, "--retry-errors", "--jobs", "1")) == 130
    expected = {"a.png": answer(folder / "a.png"), "b.png": None, "c.png": None}
    assert texts(output) == expected
    if killed:
        output.write_bytes(on_disk[0])
    assert main(words(folder)) == 1
    assert "1 done before (1 of them cut short), 2 failed before" in capsys.readouterr().err
    assert texts(output) == expected


@needs_links
def test_a_rewritten_output_keeps_its_link_and_permissions(fill, words, output, tmp_path):
    (real := tmp_path / "real.jsonl").touch(0o600)
    output.symlink_to(real)
    mode = real.stat().st_mode
    main(words(fill("a.png"), "--timeout", "1e-9"))
    main(words(fill("a.png"), "--retry-errors"))
    assert "error" not in records(real)["a.png"]
    assert (output.is_symlink(), real.stat().st_mode) == (True, mode)


@pytest.mark.parametrize("flags", [[], ["--option", "yes", "--option", "no"]], ids=["text", "options"])
def test_a_picture_that_overflows_the_context_fails_alone(fill, words, output, tiny_files, flags):
    folder = fill("a.png", "z.png")
    Image.fromarray(noise(9, 1024, 1024)).save(folder / "large.png")
    command = words(folder, "-m", tiny_files("qwen2-vl").model, "--detail", "high", *flags)
    assert main([*command, "--context-size", "256"]) == 1
    errors = {name: line["error"] for name, line in records(output).items() if "error" in line}
    assert (len(records(output)), list(errors)) == (3, ["large.png"])
    assert "raise context_size" in errors["large.png"]

    assert main([*command, "--context-size", "4096", "--retry-errors"]) == 0
    assert ["error" in line for line in records(output).values()] == [False] * 3


def test_a_picture_that_needs_more_than_the_detail_allows_fails_alone(fill, words, output, tiny_files):
    folder = fill("a.png", "z.png")
    Image.fromarray(noise(9, 4000, 28)).save(folder / "strip.png")
    assert main(words(folder, "-m", tiny_files("lfm2-vl").model, "--detail", "64")) == 1
    assert [name for name, text in texts(output).items() if text is None] == ["strip.png"]
    assert "detail=64 is too few" in records(output)["strip.png"]["error"]


def test_a_failure_of_the_model_ends_the_run_and_names_the_picture(
    tiny, fill, words, output, meanwhile, monkeypatch, capsys
):
    monkeypatch.setattr(lv, "load", lambda *_, **__: tiny)
    meanwhile(0, tiny.close)
    assert main(words(fill(*NAMES), "--jobs", "1", "-q")) == 1
    assert "b.png: The model is closed" in capsys.readouterr().err
    assert list(records(output)) == ["a.png"]


def test_cut_answers_are_counted_apart_and_asked_again_only_with_retry_cut(fill, command, output, tmp_path):
    model = write_scripted(tmp_path / "model", [*(f" word{n}" for n in range(60)), END]).model
    words = ["batch", fill(*NAMES), "?", "-o", output, "-m", model, "--threads", 1, "--detail", 4]
    cut = command(*words, "--context-size", 100, "-q")
    assert (cut.status, "0 answered, 3 cut short, 0 failed" in cut.err) == (0, True)
    assert "3 done before (3 of them cut short); --retry-cut" in command(*words, "--retry-errors").err
    assert command(*words, "--retry-cut").err.endswith(": 3 answered, 0 failed, 0 done before\n")
    assert [line["finish_reason"] for line in records(output).values()] == ["stop"] * 3
