"""`ask`, `chat` and `pull`."""

import base64
import json
import subprocess
import sys

import pytest

import llamavision as lv
from tests.pictures import CAT, COFFEE, SMOLVLM
from tests.scripted import LOOP, write_scripted
from tests.systems import OWN_CONSOLE, press_ctrl_c

SCHEMA = {
    "type": "object",
    "properties": {"né": {"const": 1}},
    "required": ["né"],
    "additionalProperties": False,
}
TEMPLATE = "{% for m in messages %}\n[{{ m.content }}]\n{% endfor %}"


def start(*arguments):
    command = [sys.executable, "-m", "llamavision", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **OWN_CONSOLE)


@pytest.mark.smoke
def test_ask_answers_about_a_photo_on_stdout(smolvlm):
    with start("ask", CAT, "What animal is this?", "-m", SMOLVLM) as process:
        out, err = process.communicate()
    assert (process.returncode, err) == (0, b"")
    assert b"cat" in out.lower()


def test_a_pipe_gets_utf8_whatever_the_locale(tiny_files, monkeypatch, tmp_path):
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    (grammar := tmp_path / "cat.gbnf").write_text('root ::= "猫"', "utf-8")
    with start("ask", "What?", "-m", tiny_files().model, "--threads", 1, "--grammar", grammar) as process:
        assert process.communicate()[0].decode().strip() == "猫"


def test_json_has_the_answer_counts_and_timings(command, tiny):
    outcome = command("ask", CAT, COFFEE, "What?", "--json", "--max-tokens", 9, "--system", "Be brief.")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What?"}]
    reply, printed = tiny.generate(messages, [CAT, COFFEE], max_tokens=9), json.loads(outcome.out)
    assert (printed["text"], printed["finish_reason"]) == (reply.text.strip(), "length")
    assert lv.Usage(**printed["usage"]) == reply.usage
    assert lv.Timings(**printed["timings"]).total > 0


def test_the_question_may_come_first_and_a_picture_from_stdin(command):
    ways = [(CAT, "What?"), ("What?", CAT), ("-", "What?"), ("What?", "--seed", 1, "-")]
    assert (
        len({command("ask", *way, "--regex", "[a-z]{20}", stdin=CAT.read_bytes()).out for way in ways}) == 1
    )


def test_a_cut_answer_is_noted_and_cut_json_fails(command):
    outcome = command("ask", "What?", "--max-tokens", 2)
    assert (outcome.status, "--max-tokens" in outcome.err) == (0, True)
    assert command("ask", "What?", "--max-tokens", 2, "--schema", json.dumps(SCHEMA)).status == 1


def test_options_are_scored(command, tiny):
    arguments = ("ask", CAT, "What?", "--option", "yes", "--option", "no")
    scores = tiny.choose("What?", CAT, options=["yes", "no"])
    assert json.loads(command(*arguments, "--json").out) == {"scores": pytest.approx(scores, abs=1e-3)}
    assert command(*arguments).out.split()[1::2] == list(scores)


def test_a_question_that_starts_like_a_data_url(command):
    url = "data:image/png;base64," + base64.b64encode(CAT.read_bytes()).decode()
    question, brief = "Data:\n1,2,3\nDoes the chart match?", ("--regex", "[a-z]{20}")
    expected = command("ask", CAT, question, *brief)
    assert (expected.status, expected.out) == (0, command("ask", question, url, *brief).out)


@pytest.mark.parametrize(
    ("encoding", "mark", "newline"),
    [("utf-8", "", "\n"), ("utf-8-sig", "", "\r\n"), ("utf-16", "", "\r"), ("utf-16-be", "\ufeff", "\r\n")],
)
def test_files_are_read_as_editors_save_them(command, tmp_path, encoding, mark, newline):
    def ask(flag, text):
        (path := tmp_path / "file").write_text(mark + text, encoding, newline=newline)
        return json.loads(command("ask", "Hi", "--json", "--max-tokens", 40, flag, path).out)

    assert ask("--schema", json.dumps(SCHEMA, indent=2, ensure_ascii=False))["parsed"] == {"né": 1}
    assert ask("--grammar", '# Two rules\nroot ::= a "!"\na ::= "né"\n')["text"] == "né!"
    for template in (TEMPLATE, json.dumps({"chat_template": TEMPLATE}, indent=2)):
        assert ask("--chat-template", template)["usage"]["prompt_tokens"] == len("[Hi]\n")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("chat_template.json", '{"chat_template": "{{ messages[0].content }}",\n}'),
        ("TOKENIZER_CONFIG.JSON", '{"bos_token": "<s>", "chat_temp'),
        ("chat_template.json.txt", '// Mine\n{"chat_template": "{{ messages[0].content }}"}'),
        ("template.json", "{'chat_template': '{{ messages[0].content }}'}"),
    ],
)
def test_broken_json_is_not_taken_for_jinja(command, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    outcome = command("ask", "Hi", "--max-tokens", 1, "--chat-template", tmp_path / name)
    assert (outcome.status, outcome.out) == (2, "")
    assert f"{name} is not valid JSON" in outcome.err
    assert "line " in outcome.err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "COMMAND"),
        (["tell"], "tell"),
        (["ask"], "There is no question"),
        (["ask", CAT], "no question"),
        (["ask", "missing.png", "What?"], "missing.png"),
        (["ask", __file__, "What?"], "a picture or a PDF"),
        (["ask", "What?", "-m", "missing.gguf"], "missing.gguf"),
        (["ask", "What?", "-m", "missing.gguf", "--max-tokens", 0], "max_tokens"),
        (["ask", "What?", "--device", "cuda:99"], "cuda:99"),
        (["ask", "What?", "--detail", "some"], "low, auto, high"),
        (["ask", "What?", "--context-size", 4], "context"),
        (["ask", "What?", "--colour"], "--colour"),
        (["ask", "What?", "--regex", "("], "regex"),
        (["ask", "What?", "--option", "a", "--regex", "b"], "--regex"),
        (["ask", "What?", "--schema", "{type: 1}"], "JSON"),
        (["ask", "What?", "--schema", "null.json"], "object"),
        (["ask", "What?", "--grammar", "missing.gbnf"], "Could not read missing.gbnf"),
        (["ask", "What?", "--grammar", "null.json"], "line 1"),
        (["ask", "What?", "--grammar", CAT], "UTF-8"),
        (["ask", "What?", "--chat-template", "llama9"], "chatml"),
        (["ask", "What?", "--chat-template", "empty"], "empty"),
        (["ask", "What?", "--chat-template", "null.json"], "chat_template"),
        (["chat", "--temperature", -1], "temperature"),
        (["pull", "one", "-m", "two"], "once"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_one_line_and_a_failure(command, tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "null.json").write_text("null")
    (tmp_path / "empty").touch()
    outcome = command(*arguments)
    assert (outcome.status in (1, 2), outcome.out, outcome.err.count("\n")) == (True, "", 1)
    assert words in outcome.err


@pytest.mark.parametrize(("how", "status"), [("ctrl-c", 130), ("closed pipe", 141)])
def test_an_interrupted_answer_leaves_no_traceback(tiny_files, how, status):
    with start("ask", "What?", "-m", tiny_files().model, "--max-tokens", 8000, "--threads", 1) as process:
        assert process.stdout.read(1)
        press_ctrl_c(process) if how == "ctrl-c" else process.stdout.close()
        assert (process.stderr.read().strip(), process.wait()) == (b"", status)


def test_chat_keeps_its_history_and_survives_mistakes(command, tiny):
    typed = f"One\n/image missing.png\n/image '{COFFEE}'\n\nTwo\n/what\n/clear\nThree\n/quit\nFour\n"
    outcome = command("chat", CAT, "--regex", "[0-9]{12}", stdin=typed.encode())
    chat, digits = tiny.chat(), {"regex": "[0-9]{12}"}
    replies = [
        chat.ask("One", CAT, **digits),
        chat.ask("Two", COFFEE, **digits),
        tiny.generate("Three", **digits),
    ]
    assert (outcome.status, outcome.out.split()) == (0, [reply.text for reply in replies])
    assert "missing.png" in outcome.err


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_chat_sees_the_picture_after_a_byte_order_mark(command, tiny, encoding, newline):
    script = f"/image {CAT}{newline}Né?{newline}".encode(encoding)
    expected = tiny.generate("Né?", CAT, regex="[0-9]{12}").text
    assert command("chat", "--regex", "[0-9]{12}", stdin=script).out.split() == [expected]


def test_chat_refuses_bytes_that_are_not_text(command):
    outcome = command("chat", stdin=b"caf\xe9\n")
    assert (outcome.status, outcome.out) == (1, "")
    assert "The input is not UTF-8 text" in outcome.err


def test_pull_prints_the_files(command, tiny_files):
    model, mmproj = str(tiny_files().model), str(tiny_files().mmproj)
    assert command("pull", model).out.splitlines() == [model, mmproj]
    assert json.loads(command("pull", "-m", model, "--json").out) == {"model": model, "mmproj": mmproj}


def test_version(command):
    assert command("--version").out == f"llamavision {lv.__version__}\n"


@pytest.mark.parametrize("name", ["ask", "chat"])
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "The model began to repeat itself, and was stopped."),
        (["--max-tokens", 9], "It reached the limit of 9 tokens. Raise --max-tokens."),
        (["--max-tokens", 5000, "--context-size", 64], "tokens of answer. Raise --context-size."),
    ],
)
def test_a_cut_answer_is_reported_with_its_own_cause(command, tmp_path, name, flags, cause):
    question = ["Why?"] * (name == "ask")
    outcome = command(name, *question, "-m", write_scripted(tmp_path, LOOP).model, *flags, stdin=b"Why?")
    assert outcome.out.startswith("Again and again")
    assert outcome.err.splitlines()[-1].startswith("llamavision: the answer was cut short.")
    assert outcome.err.endswith(f"{cause}\n")
