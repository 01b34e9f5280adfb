"""`Model.parse`, on tiny models."""

import pickle
import sys

import numpy as np
import pytest
from PIL import Image

import llamavision as lv
from tests.documents.samples import (
    HEADING,
    MARKDOWN,
    PICTURE_SCRIPT,
    SCRIPT,
    as_pdf,
    back_of,
    drawn,
    noisy_tiff,
    report,
    rivers,
    rotated,
    scanned,
    tiff,
    with_broken_page,
    with_picture,
    write_rivers,
)
from tests.pictures import CAT, noise
from tests.scripted import END

PDF = rivers(9)

# Tiny models do not read what a page shows.
pytestmark = pytest.mark.filterwarnings("ignore:Page .* in doubt")


@pytest.fixture
def model(scripted):
    return scripted(SCRIPT, doctags=True)


def edges(block):
    return block.left, block.top, block.right, block.bottom


def test_pages_come_in_order_with_their_blocks(model):
    pages = list(model.parse(PDF))
    assert [(page.number, str(page), page.error) for page in pages] == [
        (n, MARKDOWN, None) for n in range(1, 10)
    ]
    assert pages[0].size == (1191, 1684)
    # The model's grid of 500 also spans a margin of 5% on each side.
    assert pages[0].blocks == (
        lv.Block("section_header", 71.5, 8.4, 595.5, 101, "Rivers"),
        lv.Block("text", 71.5, 286.3, 1119.5, 471.5, "They flow."),
    )
    assert isinstance(pages[0].blocks[0], lv.Box)
    assert pages[0].reply.text == "".join(SCRIPT[:-1])
    # The pages differ in two tiles or so, and what is blank in them is encoded once.
    assert model.stats.tiles_encoded < 2 * len(pages)


def test_the_prompt_and_detail_are_the_familys(model):
    (page,) = model.parse(noise(0, 20, 20), skip_special_tokens=True)
    prompt = model.prepare("Convert this page to docling.", noise(0, 20, 20))
    assert (model.page_format, page.reply.text) == ("doctags", "".join(SCRIPT[:-1]))
    assert (page.reply.usage.prompt_tokens, prompt.image_tokens) == (prompt.n_tokens, 17 * 4)
    assert next(model.parse(PDF, detail="low")).reply.usage.image_tokens == 4


def test_a_letter_page_is_lengthened_to_the_narrower_grid(model):
    upright, wide, square = (drawn(write_rivers, size=size) for size in ((612, 792), (792, 612), (700, 792)))
    pages = [next(model.parse(pdf)) for pdf in (upright, rotated(upright, 90), wide, square)]
    assert [page.reply.usage.image_tokens // 4 for page in pages] == [13, 13, 13, 17]
    # The margin is 5% at the sides, and 7% at the ends.
    assert pages[0].blocks[1] == lv.Block("text", 73.4, 249.8, 1150.6, 430.6, "They flow.")
    assert pages[1].blocks[1] == lv.Block("text", 1153.4, 73.4, 1334.2, 1150.6, "They flow.")


def test_choosing_pages(model):
    document = lv.Document(PDF, pages="3-6")
    assert [page.number for page in model.parse(PDF, pages=[7, 2])] == [7, 2]
    assert [page.number for page in model.parse(document, pages="5-")] == [5, 6]
    assert [page.number for page in model.parse(document[1])] == [4]
    assert [page.number for page in model.parse(document[2:])] == [5, 6]
    with pytest.raises(lv.ImageError, match="no page 1"):
        model.parse(document, pages=1)


@pytest.mark.parametrize(
    "picture", [CAT, CAT.read_bytes(), Image.open(CAT).copy(), lv.read_image(CAT)], ids=type
)
def test_a_picture_is_one_page(model, picture):
    (page,) = model.parse(picture)
    assert (page.number, page.size, edges(page.blocks[0])) == (1, (451, 300), (27.1, 1.5, 225.5, 18))


@pytest.mark.parametrize(
    ("degrees", "box"),
    [
        (90, (1583, 71.5, 1675.6, 595.5)),
        (180, (595.5, 1583, 1119.5, 1675.6)),
        (270, (8.4, 595.5, 101, 1119.5)),
    ],
)
def test_sideways_text_is_turned_for_the_model_and_its_boxes_are_turned_back(model, tiny, degrees, box):
    def scores(pdf):
        with pytest.warns(UserWarning, match="max_tokens"):
            (page,) = tiny.parse(pdf, max_tokens=3, logprobs=True)
        return [one.logprob for one in page.reply.logprobs]

    def square(canvas):
        canvas.rect(0, 0, 595 / 3, 842 / 2, fill=1)
        canvas.drawString(300, 100, "level")

    (page,) = model.parse(rotated(rivers(1), degrees))
    assert (edges(page.blocks[0]), page.rotation) == (box, degrees)
    assert scores(rotated(drawn(square), degrees)) == pytest.approx(scores(drawn(square)), abs=0.01)


def test_a_scan_is_not_turned_for_the_stamp_in_its_margin(model):
    def paint(canvas):
        canvas.drawImage(str(CAT), 0, 0, 595, 842)
        canvas.rotate(90)
        canvas.drawString(100, -20, "Downloaded from the library on 1 May")

    assert next(model.parse(drawn(paint))).rotation == 0


def test_a_general_model_gives_markdown_and_no_blocks(scripted):
    model = scripted(["```markdown\n", "# Rivers", "<|box|>", "\n```", END], tags=())
    (page,) = model.parse(PDF, pages=1, detail="low")
    assert (model.page_format, page.markdown, page.blocks) == ("markdown", "# Rivers", ())


@pytest.mark.filterwarnings("ignore:Page")
def test_pages_share_batches_and_each_gets_its_own_answer(load_tiny, monkeypatch):
    model, sizes, decode = load_tiny(), [], lv._engine.scheduler.Scheduler._decode
    monkeypatch.setattr(
        lv._engine.scheduler.Scheduler,
        "_decode",
        lambda *given: sizes.append(len(given[1])) or decode(*given),
    )
    document = lv.Document(noisy_tiff(6))
    together = [page.reply.tokens for page in model.parse(document, max_tokens=600)]
    assert max(sizes) > 1
    alone = [next(model.parse(page, max_tokens=8)).reply.tokens for page in document]
    assert [tokens[:8] for tokens in together] == alone
    assert min(map(len, together)) == 600


def test_a_page_that_loops_is_stopped_early_and_finished_from_its_text_layer(scripted):
    again = "<text><loc_5><loc_190><loc_90><loc_199>Again"
    model = scripted(["<doctag>", HEADING, again, "</text>", again], doctags=True)
    for page in model.parse(PDF, pages="1-2"):
        assert (page.markdown, page.error, page.reply.finish_reason) == (MARKDOWN, None, "repetition")
        assert [block.source for block in page.blocks] == ["model", "text layer"]
        assert page.reply.usage.completion_tokens <= 32


def test_a_scan_that_loops_every_way_is_incomplete_and_keeps_one_round(scripted):
    model = scripted(
        ["<doctag><text><loc_20><loc_20><loc_480><loc_100>", "Again", " and ", "Again"], doctags=True
    )
    with pytest.warns(UserWarning, match="Page 1 is") as caught:
        (page,) = model.parse(scanned(report()))
    assert (page.markdown.count("Again"), page.reply.usage.completion_tokens < 256) == (1, True)
    assert "is incomplete. The model began to repeat itself" in str(caught[0].message)
    assert "seems not to have been read" in page.warnings[0]


def test_a_blank_page_runs_no_model(model):
    backs = [back_of(lv.Document(report(), dpi=200)[0], seed) for seed in range(4)]
    for source in drawn(""), as_pdf(*backs, dpi=200), np.zeros((90, 70, 3), np.uint8):
        for page in model.parse(source):
            assert (page.markdown, page.blocks, page.reply, page.error) == ("", (), None, None)
    assert model.stats.tokens_decoded == 0


def test_figures_are_cut_out_upright(scripted):
    model = scripted(PICTURE_SCRIPT, doctags=True)
    labelled = drawn(
        lambda canvas: (
            canvas.drawImage(str(CAT), 101, 421, 393, 278),
            canvas.drawString(99, 99, "A cat. " * 90),
        )
    )
    for pdf in with_picture(CAT), rotated(labelled, 90):
        (page,) = model.parse(pdf)
        (figure,) = pickle.loads(pickle.dumps(page)).figures
        assert figure.size == pytest.approx((786, 556), abs=2)
        assert abs(np.asarray(figure.resize((451, 300)), int) - lv.read_image(CAT)).mean() < 8
        assert b"%PDF" not in pickle.dumps(page)
    assert next(scripted(SCRIPT, doctags=True).parse(PDF)).figures == ()


def test_a_general_models_answer_is_compared_with_the_text_layer(scripted):
    model = scripted(["# Rivers", "\n\nThey flow.", END], tags=())
    assert next(model.parse(PDF, detail="low")).warnings == ()
    with pytest.warns(UserWarning, match="Page 1 is in doubt"):
        (page,) = model.parse(drawn("Lakes lie still in winter."), detail="low")
    assert ["not to have been read" in page.warnings[0], "invented" in page.warnings[1]] == [True, True]


def test_a_page_that_fills_the_context_is_reported_and_the_others_go_on(load_tiny):
    model = load_tiny(context_size=768)
    with pytest.warns(UserWarning, match="context ran out"):
        pages = list(model.parse(PDF, pages="1-3"))
    assert [page.reply.usage.prompt_tokens + page.reply.usage.completion_tokens for page in pages] == [
        768
    ] * 3
    assert all(page.markdown and "Raise context_size" in page.error for page in pages)


def test_pages_that_push_each_other_out_are_encoded_once(load_tiny):
    model = load_tiny(context_size=4096)
    with pytest.warns(UserWarning, match="max_tokens"):
        pages = list(model.parse(noisy_tiff(2), max_tokens=3000, temperature=5, logit_bias=no_end(model)))
    assert model.stats.tokens_decoded > sum(page.reply.usage.prompt_tokens + 3000 for page in pages)
    assert model.stats.tiles_encoded == 2 * 17


def no_end(model):
    return dict.fromkeys(model.end_tokens, -np.inf)


def test_a_broken_page_is_reported_and_the_others_go_on(model):
    with pytest.warns(UserWarning, match="Page 2 is incomplete.*damaged"):
        first, broken, last = model.parse(with_broken_page(3, 2, rivers))
    assert (first.markdown, last.markdown) == (MARKDOWN, MARKDOWN)
    assert (broken.number, broken.markdown, broken.reply) == (2, "", None)
    with pytest.raises(lv.ImageError, match="cut short"):
        list(model.parse(CAT.read_bytes()[:9999]))


def test_unordered_pages_come_as_they_finish(model):
    slow = Image.fromarray(noise(0, 5000, 5000)), {"compression": "tiff_lzw"}
    pages = tiff(slow, *[Image.fromarray(noise(1))] * 3)
    numbers = [page.number for page in model.parse(pages, ordered=False)]
    assert sorted(numbers) == [1, 2, 3, 4] != numbers
    assert [page.number for page in model.parse(pages)] == [1, 2, 3, 4]


def test_it_is_lazy_and_closing_it_cancels_the_rest(model):
    pages = model.parse(rivers(300))
    assert model.stats.tiles_encoded == 0
    next(pages)
    pages.close()
    assert model.stats.pending == 0
    assert model.stats.tiles_encoded < 100 * 13


def test_mistakes_raise_at_the_call(model, load_tiny, monkeypatch):
    with pytest.raises(lv.PromptError, match="max_token"):
        model.parse(PDF, max_token=3)
    with pytest.raises(lv.ImageError, match="not list"):
        model.parse([PDF])
    with pytest.raises(lv.ImageError, match="only text"):
        load_tiny("text").parse(PDF)
    monkeypatch.setitem(sys.modules, "llamavision._tasks.parse.reading", None)
    with pytest.raises(lv.ModelError, match=r"pip install .\.\[documents\]"):
        model.parse(CAT)
