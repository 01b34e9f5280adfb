"""Where drafts come from, and how much of an answer they give."""

import io
import json

import pytest
from PIL import Image
from reportlab.lib.utils import ImageReader

import llamavision as lv
from llamavision._cli import main
from llamavision._generation import drafts
from llamavision._generation.drafts import Drafter, Quoted, as_written
from tests.documents.samples import PROSE, TITLE, drawn, report
from tests.pictures import noise
from tests.scripted import END, write_scripted

pytestmark = pytest.mark.usefixtures("untimed")

# A scripted model's words are not in its tokenizer's merges, but single letters are.
LETTERS = "abcdefghijklmnopqrstuvwxyz"
SCRIPT = [*LETTERS, END]


def accepted(reply):
    assert reply.text == LETTERS
    return reply.usage.accepted_draft_tokens


@pytest.fixture
def speller(scripted):
    return scripted(SCRIPT, doctags=True)


def test_a_prediction(speller):
    assert accepted(speller.generate("?")) == 0
    assert accepted(speller.generate("?", prediction=LETTERS)) >= 15


def test_the_prompt(speller):
    assert accepted(speller.generate(f"Repeat {LETTERS}, please.")) >= 10


def test_the_answer_so_far(tiny):
    reply = tiny.generate("?", max_tokens=100, logit_bias={tiny.tokenize("a")[0]: 100})
    assert reply.usage.accepted_draft_tokens > 80


def test_a_text_layer_however_its_page_is_given(speller):
    document = lv.Document(drawn("Another page", LETTERS))
    (parsed,) = speller.parse(document, pages=2)
    replies = [parsed.reply, speller.generate("?", document), speller.chat().ask("?", document[1])]
    replies.append(speller.generate(speller.prepare("?", document[1])))
    assert min(map(accepted, replies)) >= 10
    assert accepted(speller.generate("?", lv.read_image(document[1]))) == 0


def test_the_last_answer_of_a_watch(speller):
    first, second = (one.reply for one in speller.watch([noise(0), noise(1)], "?", reuse=False))
    assert accepted(first) == 0
    assert accepted(second) >= 15


@pytest.mark.parametrize(
    "constraint",
    [{"regex": "[01]{2}, 2345; 6789!"}, {"schema": {"enum": [f"{n}, 2345; 6789!" for n in "01"]}}],
)
def test_what_a_constraint_forces(speller, constraint):
    assert speller.generate("?", **constraint).usage.accepted_draft_tokens >= 6


def test_a_forced_text_that_is_too_long_to_look_through_fails_no_request(tiny):
    bias = {tiny.tokenize("c")[0]: 100}
    assert tiny.generate("?", regex="[ac]c{300000}", max_tokens=5, logit_bias=bias).text == "ccccc"


def test_a_text_layer_that_is_slow_to_read_is_left_out(speller, monkeypatch):
    def paint(canvas):
        canvas.drawString(20, 800, LETTERS)
        # pdfium's time grows with the square of the pieces on a line, if they come from the right.
        for index in range(20_000):
            canvas.drawString(590 - index / 40, 400, str(index))

    monkeypatch.setattr(drafts, "_MAX_SECONDS", 0.05)
    assert accepted(speller.generate("?", lv.Document(drawn(paint)))) == 0


def test_a_page_that_has_outlasted_its_file_is_still_read(speller, tmp_path):
    (path := tmp_path / "page.pdf").write_bytes(drawn(LETTERS))
    prompt = speller.prepare("?", lv.Document(path))
    path.unlink()
    assert accepted(speller.generate(prompt)) == 0


def test_the_command_takes_a_file_and_can_turn_drafts_off(tmp_path, capsys):
    (prediction := tmp_path / "prediction.txt").write_text(LETTERS, "utf-8-sig")
    model = write_scripted(tmp_path, SCRIPT, doctags=True).model
    usages = []
    for flags in [], ["--no-speculate"]:
        assert main(["ask", "?", "-m", str(model), "--json", "--prediction", str(prediction), *flags]) == 0
        usages.append(json.loads(capsys.readouterr().out)["usage"])
    assert usages[0]["accepted_draft_tokens"] >= 15
    assert usages[1]["draft_tokens"] == 0


@pytest.mark.parametrize(
    ("prediction", "why"),
    [(b"text", "string"), (["text"], "string"), ("\ud800", "Unicode"), ("a" * 1_000_001, "1,000,000")],
    ids=range(4),
)
def test_a_bad_prediction_is_refused(prediction, why):
    with pytest.raises(lv.PromptError, match=why):
        lv.check_options(prediction=prediction)


@pytest.mark.parametrize("text", ["", " ", "\0", f"ab{END}cd", "<image>", "ab" * 500_000], ids=range(6))
def test_no_prediction_changes_the_answer(speller, text):
    assert speller.generate("?", prediction=text).text == LETTERS


def test_a_text_layer_loses_its_line_breaks_hyphens_and_ligatures():
    layer = "The \ufb01rst har-\nvest\n  wasn\u2019t well-known, or \u201cpro\u00adper\u201d -\nyet"
    assert as_written(layer) == 'The first harvest wasn\'t well-known, or "proper" - yet'


def n_unguessed(model, source, answer):
    drafter, count = Drafter([Quoted(model.tokenize(source), model._vocab)]), 0
    for token in model.tokenize(answer):
        count += drafter.draft(1).tokens != [token]
        drafter.follow(token)
    return count


FIRST, SECOND = (f" {sentence}." for sentence in PROSE.rstrip(".").split(". "))


@pytest.mark.parametrize(
    ("source", "at_most"),
    [
        (FIRST + SECOND, 0),
        (SECOND + FIRST, 4),
        (FIRST + " A footer, which the model skips over: page 7 of 12." + SECOND, 2),
        (FIRST.replace(" second week of", "") + SECOND, 4),
        (FIRST.replace("September", "Septernber") + SECOND, 2),
        (FIRST + SECOND.replace(",", " ,"), 1),
    ],
    ids=["the same", "out of order", "more", "less", "a wrong word", "a space"],
)
def test_the_place_is_soon_found_again(docling, source, at_most):
    assert n_unguessed(docling, source, FIRST + SECOND) <= at_most


def test_a_useless_prediction_costs_few_rows(smolvlm):
    request = {"prompt": "Write a story about an orchard.", "max_tokens": 150, "repeat_penalty": 1.3}
    without, useless = (smolvlm.generate(**request, prediction=text).usage for text in (None, PROSE * 20))
    assert useless.draft_tokens <= without.draft_tokens + 0.1 * useless.completion_tokens


def test_a_page_is_read_from_its_picture_where_its_text_layer_differs(docling):
    page = lv.Document(report(whole=False), dpi=200)[0]
    lies = (
        f"{TITLE} {PROSE}".replace("nineteen", "ninety").replace("second", "third").replace("more", "fewer")
    )

    def paint(canvas):
        Image.fromarray(lv.read_image(page)).save(picture := io.BytesIO(), "PNG")
        canvas.drawImage(ImageReader(picture), 0, 0, 420, 595)
        text = canvas.beginText(10, 300)
        text.setFont("Helvetica", 3)
        text.setTextRenderMode(3)  # invisible, as in a scan that has been through OCR
        text.textLine(lies)
        canvas.drawText(text)

    document = lv.Document(drawn(paint, size=(420, 595)))
    assert document[0].text.strip() == lies
    (parsed,) = docling.parse(document)
    assert [block.text for block in parsed.blocks] == [TITLE, PROSE]
    assert parsed.reply.usage.accepted_draft_tokens >= 20
