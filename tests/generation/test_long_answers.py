"""With no `max_tokens`, an answer runs until the model stops, loops or fills the context."""

import pytest

import llamavision as lv
from llamavision._generation.loops import LoopDetector
from tests.scripted import CALLS, END, LOOP, WEATHER

ROW = ["|", " 0", " |", " -", " |\n", "|"]


def test_a_long_answer_is_whole(tiny):
    pattern = "".join(f"{number}," for number in range(300))
    reply = tiny.generate("Count.", regex=pattern)
    assert (reply.text, reply.finish_reason) == (pattern, "stop")
    assert len(reply.tokens) > 512


def test_an_answer_that_never_repeats_fills_the_context(load_tiny):
    reply = load_tiny(context_size=1024).generate("?", temperature=100, seed=0, regex="[a-z]{2000}")
    assert (reply.finish_reason, reply.usage.prompt_tokens + len(reply.tokens)) == ("length", 1024)


def test_a_loop_is_stopped_unless_the_caller_names_a_limit(scripted):
    model = scripted(LOOP)
    with model.stream("?") as stream:
        text = "".join(stream)
    assert (stream.reply.finish_reason, len(stream.reply.tokens)) == ("repetition", 512)
    assert text == stream.reply.text
    limited = model.generate("?", max_tokens=700)
    assert (limited.finish_reason, len(limited.tokens)) == ("length", 700)


def test_a_loop_inside_json_is_stopped_and_cannot_be_parsed(scripted):
    reply = scripted(['["', *LOOP]).generate("?", schema={"type": "array"})
    assert reply.finish_reason == "repetition"
    with pytest.raises(lv.IncompleteError, match="repeated itself"):
        _ = reply.parsed


def test_repeats_that_a_constraint_will_end_are_no_loop(scripted):
    reply = scripted(ROW, [" ", END]).generate("?", regex=r"(\| 0 \| - \|\n){1,450}")
    assert (reply.text, reply.finish_reason) == ("| 0 | - |\n" * 450, "stop")


def test_repeats_that_a_constraint_asks_for_are_no_loop(scripted):
    """The model ends the list as soon as it may."""
    model = scripted(["[", "0", "]", END], [",", "0"])
    schema, prefers_comma = {"type": "array", "items": {"const": 0}}, {model.tokenize(",")[0]: 1}
    assert (
        model.generate("?", schema=schema | {"minItems": 900}, logit_bias=prefers_comma).parsed == [0] * 900
    )


def test_a_loop_in_a_tools_arguments_is_stopped(scripted):
    model = scripted(["<tool_call>", *CALLS[:3], *LOOP])
    reply = model.generate("?", tools=[WEATHER], tool_choice="weather")
    assert (reply.finish_reason, reply.tool_calls, len(reply.tokens) < 600) == ("repetition", (), True)


class Words:
    """The vocabulary of some text that is cut into tokens at each "~"."""

    def __init__(self, text):
        self.words = list(dict.fromkeys(pieces := text.split("~")))
        self.tokens = list(map({word: n for n, word in enumerate(self.words)}.get, pieces))
        self.text = self.words.__getitem__


def stopped_at(text):
    """The number of tokens after which the text is taken for a loop, or None."""
    words, so_far = Words(text), []
    detector = LoopDetector(words, lambda *_: False)
    for token in words.tokens:
        so_far.append(token)
        if detector.is_looping(so_far, 100):
            return len(so_far)
    return None


def paragraph(n_words):
    return "".join(f" word{number}~" for number in range(n_words))


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("".join(f"|~{n}~|~ none~|~ 0~|\n~" for n in range(1000)), id="numbered rows"),
        pytest.param("".join(f"{n}~.~ Buy~ milk~.~\n~" for n in range(1000)), id="numbered list"),
        pytest.param(("|~  ~" * 8 + "|\n~") * 110, id="blank form"),
        pytest.param(("<ecel>~" * 11 + "<nl>~") * 150, id="blank DocTags table"),
        pytest.param("<tr>~\n~<td>~N/A~</td>~\n~</tr>~\n~" * 200, id="HTML table"),
        pytest.param("COKE~ 330~ml~ 1~.~50~\n~" * 200, id="receipt"),
        pytest.param("-~ Not~ applicable~\n\n~" * 200, id="list"),
        pytest.param('{"~count~":~ 0~},~\n~' * 200, id="JSON"),
        pytest.param("".join(f"{day}~,~Open~,~9~-~17~\n~" for day in "MTWRFSU") * 20, id="rota"),
        pytest.param("-~ Yes~.~\n~-~ No~.~\n~" * 120, id="alternating list"),
        pytest.param("-~ name~:~ none~\n~  ~count~:~ 0~\n~" * 120, id="YAML"),
        pytest.param(("0~ ~" * 24 + "\n~") * 24, id="matrix"),
        pytest.param(paragraph(900) * 3, id="a text, drafted twice and then given"),
        pytest.param("".join(f"Verse{n}\n~{paragraph(60)}\n~" for n in range(30)), id="refrain"),
    ],
)
def test_what_only_looks_like_a_loop_is_not_stopped(text):
    assert stopped_at(text) is None


@pytest.mark.parametrize(
    ("one_round", "n_tokens"),
    [
        (" the~", 512),
        (" It~ is~ a~ cat~.~", 512),
        (f"{paragraph(20)}.~\n\n~{paragraph(30)}.~\n\n~", 512),
        (paragraph(400), 1600),
        (".~", 768),
        ("|~ Total~ |\n~", 768),
        ("|~ A~ |~ 1~ |~ B~ |~ 2~ |\n~", 2048),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_loop_is_stopped_soon_after_it_begins(one_round, n_tokens):
    opening = "".join(f"start{number}~" for number in range(100))
    assert 0 <= stopped_at(opening + one_round * 1000) - 100 - n_tokens < 32
