"""The flags for reasoning, control tokens and template variables."""

import json

import pytest

from tests.scripted import REASONED, write_scripted


@pytest.fixture
def model(tmp_path):
    files = write_scripted(tmp_path / "model", REASONED)
    return "-m", files.model, "--mmproj", files.mmproj


@pytest.mark.parametrize("words", [("ask", "Wet?"), ("chat",)])
def test_reasoning_goes_to_stderr(command, model, words):
    done = command(*words, *model, "--thinking", stdin=b"Wet?\n")
    assert (done.status, done.out) == (0, "It is<|box|> wet\n")
    assert done.err.endswith("Let me see.\n\n")


def test_json_has_the_reasoning_only_if_there_is_some(command, model):
    assert "reasoning" not in json.loads(command("ask", "Wet?", *model, "--json").out)
    flags = "--template-variables", '{"enable_thinking": true}', "--skip-special-tokens"
    reply = json.loads(command("ask", "Wet?", *model, "--json", *flags).out)
    assert (reply["reasoning"], reply["text"]) == ("Let me see.", "It is wet")


def test_scoring_takes_a_system_message_and_refuses_to_think(command, model):
    ask = "ask", "Wet?", *model, "--option", "yes", "--option", "no"
    assert command(*ask, "--system", "Be brief.", "--template-variables", "{}").status == 0
    refused = command(*ask, "--thinking")
    assert (refused.status, "--thinking cannot go with it" in refused.err) == (1, True)


def test_batch_output_keeps_both_and_does_not_mix_settings(command, model, fill, tmp_path):
    batch = "batch", fill("a.png"), "Wet?", *model, "--threads", 1, "-o", (results := tmp_path / "out.jsonl")
    assert command(*batch, "--thinking").status == 0
    line = json.loads(results.read_text())
    assert (line["reasoning"], line["text"]) == ("Let me see.", "It is<|box|> wet")
    assert command(*batch, "--thinking", "--system", "").status == 0
    assert "other settings" in command(*batch).err
