"""Boxes, from tiny models that are made to write each family's format."""

import io
import json

import numpy as np
import pytest
from PIL import Image

import llamavision as lv
from llamavision._cli import main
from llamavision._families.processors import ImageProcessor
from tests.cases import long
from tests.documents.samples import drawn, numbered
from tests.engine.tools import assert_idle
from tests.pictures import noise
from tests.scripted import END

SIZE, TRUTH = (470, 310), (61, 97, 283, 214)
# For each EXIF orientation, the turn that makes the stored picture of the upright one.
TURNS = {1: None, 2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM"}
TURNS |= {5: "TRANSPOSE", 6: "ROTATE_90", 7: "TRANSVERSE", 8: "ROTATE_270"}


def fenced(key, indent, *boxes):
    lines = ",\n".join(
        indent + json.dumps({key: edges, "label": label}, ensure_ascii=False) for label, edges in boxes
    )
    return ["```", "json\n", f"[\n{lines}\n]", "\n```"]


def scaled(edges, size, scale):
    return [round(edge / side * scale) for edge, side in zip(edges, size * 2, strict=True)]


def qwen2(edges, size):
    corners = "({},{}),({},{})".format(*scaled(edges, size, 1000))
    label = ["<|object_ref_start|>", "picture", "<|object_ref_end|>"]
    return [*label, "<|box_start|>", corners, "<|box_end|>", END]


def qwen25(edges, size):
    return [*fenced("bbox_2d", "    ", ("picture", list(map(round, edges)))), END]


def qwen3(edges, size):
    return [*fenced("bbox_2d", "\t", ("picture", scaled(edges, size, 1000))), END]


def gemma4(edges, size):
    left, top, right, bottom = scaled(edges, size, 1000)
    return [*fenced("box_2d", "  ", ("picture", [top, left, bottom, right])), "<eos>"]


def doctags(edges, size):
    box = "".join(f"<loc_{edge}>" for edge in scaled(edges, size, 500))
    text = "<text><loc_5><loc_5><loc_90><loc_20>Words</text>"
    return ["<doctag>", text, f"<picture>{box}</picture>", "</doctag>", "<end_of_utterance>"]


# How each family's makers say that it writes a box, given the box in the picture that it sees.
WRITERS = {"qwen2-vl": qwen2, "qwen2.5-vl": qwen25, "qwen3-vl": qwen3, "hybrid": qwen3, "gemma4": gemma4}
WRITERS |= {"docling": doctags}


@pytest.fixture
def pointing(scripted):
    def load(script, family="qwen3-vl", *detours):
        kind = {"doctags": True} if family == "docling" else {"family": family}
        return scripted(script, *detours, template=None, **kind)

    return load


def marked(orientation=1):
    """A PNG that shows a tinted rectangle at TRUTH, once it is upright."""
    image = Image.new("RGB", SIZE, (128, 128, 128))
    image.paste((178, 128, 78), TRUTH)
    (exif := Image.Exif())[274] = orientation
    stored = image.transpose(Image.Transpose[TURNS[orientation]]) if TURNS[orientation] else image
    stored.save(file := io.BytesIO(), "PNG", exif=exif)
    return file.getvalue()


def find_mark(image):
    """Its edges, to a fraction of a pixel."""
    tint = (np.asarray(image, float) @ [1, 0, -1]) / 100
    column, row = (
        np.average(np.arange(len(sums)) + 0.5, weights=sums) for sums in (tint.sum(0), tint.sum(1))
    )
    width, height = tint[int(row)].sum(), tint[:, int(column)].sum()
    return column - width / 2, row - height / 2, column + width / 2, row + height / 2


def edges_of(box):
    return box.left, box.top, box.right, box.bottom


@pytest.mark.parametrize("detail", ["low", *map(long, ["auto", "high", 80])])
@pytest.mark.parametrize("family", WRITERS)
def test_boxes_map_back_within_a_pixel(pointing, monkeypatch, family, detail):
    """The model writes where the mark is in the very picture that its encoder is given."""
    shown, resize = [], ImageProcessor.resize

    def intercept(*arguments):
        shown.append(resize(*arguments))
        raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):  # noqa: PT012
        patch.setattr(ImageProcessor, "resize", intercept)
        pointing(WRITERS[family]((0, 0, 9, 9), SIZE), family).locate("picture", marked(), detail=detail)
    model = pointing(WRITERS[family](find_mark(shown[0]), shown[0].size), family)
    for orientation in TURNS:
        (box,) = model.locate("picture", marked(orientation), detail=detail)
        assert (type(box), box.label) == (lv.Box, "picture")
        assert edges_of(box) == pytest.approx(TRUTH, abs=1)


def test_a_page_that_lies_sideways_gives_boxes_in_its_own_pixels(pointing):
    def sideways(canvas):
        canvas.rotate(-90)
        canvas.drawString(-300, 100, "This line runs down the page, so the page is turned to be read.")

    page = lv.Document(drawn(sideways, size=(400, 400)), dpi=72)
    (box,) = pointing(qwen3((0, 0, 500, 250), (1000, 1000))).locate("heading", page)
    assert edges_of(box) == (300, 0, 400, 200)


def test_boxes_are_ordered_kept_inside_and_given_once(pointing):
    boxes = [("cat", [500, 900, 100, 200]), ("über dog", [0, 0, 1200, 999]), ("cat", [100, 200, 500, 900])]
    model = pointing([*fenced("bbox_2d", "", *boxes, ("empty", [0, 0, 0, 0])), END])
    assert model.locate("pets", noise(0, 200, 100)) == [
        lv.Box("cat", 20, 20, 100, 90),
        lv.Box("über dog", 0, 0, 200, 99.9),
    ]


def test_boxes_with_no_label_have_what_was_asked_for(pointing):
    second = "<|box_end|><|box_start|>(500,500),(1000,1000)"
    model = pointing(["<|box_start|>", f"(0,0),(500,500){second}", "<|box_end|>", END], "qwen2-vl")
    assert model.locate("a  {red}\ncar", noise(0, 64, 64)) == [
        lv.Box("a {red} car", 0, 0, 32, 32),
        lv.Box("a {red} car", 32, 32, 64, 64),
    ]


@pytest.mark.parametrize("family", ["qwen2-vl", "qwen3-vl"])
@pytest.mark.parametrize("script", [["There are none.", END], ["I don't see one", END], [END]])
def test_none_is_an_answer(pointing, script, family):
    assert pointing(script, family).locate("unicorn", noise(0)) == []


CAT = '{"bbox_2d": [0, 0, 500, 500], "label": "cat"}'


@pytest.mark.parametrize(
    ("answer", "n_boxes"),
    [
        ("```json\n[]\n```", 0),
        ("[]", 0),
        (f"[{CAT}]", 1),
        (f"```json\n{CAT}\n```", 1),
        (f"The cat is here:\n```json\n[{CAT}]\n```", 1),
        ('[{"label": "cat", "bbox_2d": [0,0,500,500]}]', 1),
        ('[{"bbox_2d": [0, 0, 500, 500]}]', 1),
    ],
)
def test_the_usual_departures_from_the_format_are_read(pointing, answer, n_boxes):
    assert pointing([answer, END]).locate("cat", noise(0)) == [lv.Box("cat", 0, 0, 16, 16)] * n_boxes


def test_a_model_that_only_talks_is_asked_again_and_held_to_the_format(pointing):
    """It is never taken to have found nothing. Of the tokens that it does not want, "[" comes first."""
    model = pointing(["It is on the left.", END], "qwen3-vl", ["[", CAT, "]", END])
    assert model.generate("cat", noise(0)).text == "It is on the left."
    assert model.locate("cat", noise(0)) == [lv.Box("cat", 0, 0, 16, 16)]


def test_an_answer_that_is_cut_short_raises(pointing):
    with pytest.raises(lv.IncompleteError, match=r"boxes may be missing\. It reached the limit of 2 tokens"):
        pointing(["[", CAT, "]", END]).locate("cat", noise(0), max_tokens=2)


def test_a_model_that_repeats_a_box_for_ever_is_stopped(pointing):
    model = pointing(["```json\n[", CAT, ", ", CAT])
    with pytest.warns(UserWarning, match="repeat itself"):
        assert model.locate("cat", noise(0)) == [lv.Box("cat", 0, 0, 16, 16)]


@pytest.mark.parametrize("family", ["smolvlm-fast", "gemma3", "llava-1.5", "internvl"])
def test_a_model_that_was_not_trained_to_point_names_some_that_were(load_tiny, family):
    model = load_tiny(family)
    with pytest.raises(lv.ModelError, match=r"not trained to point.*qwen3-vl-2b.*granite-docling"):
        model.locate("cat", noise(0))
    assert model.stats.tiles_encoded == 0


def test_a_document_model_finds_only_parts_of_pages(pointing):
    model = pointing(doctags(TRUTH, SIZE), "docling")
    assert model.locate("The Figures", marked()) == model.locate("picture", marked()) != []
    assert model.locate("table", marked()) == []
    with pytest.raises(lv.PromptError, match=r"parts of a page: table, .* Not 'cat'"):
        model.locate("cat", marked())


def test_mistakes_are_refused(pointing):
    model = pointing([END])
    for what, image, options, error, words in [
        (noise(0), "cat", {}, lv.PromptError, "what to find first"),
        (" ", noise(0), {}, lv.PromptError, "what to find first"),
        ("cat", [noise(0)], {}, lv.ImageError, "one picture"),
        ("cat", model.encode_image(noise(0)), {}, lv.ImageError, "not EncodedImage"),
        ("cat", lv.Document(numbered(2)), {}, lv.ImageError, "2 pages"),
        ("cat", b"no picture", {}, lv.ImageError, "image"),
        ("cat", noise(0), {"max_tokens": 0}, lv.PromptError, "max_tokens"),
        ("cat", noise(0), {"timeout": 0}, lv.DeadlineError, "timeout"),
    ]:
        with pytest.raises(error, match=words):
            model.locate(what, image, **options)
    assert_idle(model)


def test_the_command_prints_and_draws_boxes(pointing, tmp_path, capfd):
    model = ["-m", str(pointing(qwen3((0, 500, 500, 1000), (1000, 1000))).files.model)]
    (photo := tmp_path / "photo.png").write_bytes(marked(6))
    assert main(["locate", str(photo), "mark", "--draw", str(tmp_path / "new" / "out.png"), *model]) == 0
    assert capfd.readouterr().out == "0 155 235 310  picture\n"
    changed = (lv.read_image(tmp_path / "new" / "out.png") != lv.read_image(photo)).any(axis=2)
    assert changed[156:, :235].all()
    assert not changed[:, 237:].any()

    assert main(["locate", str(photo), "mark", "--json", *model]) == 0
    box = {"label": "picture", "left": 0, "top": 155, "right": 235, "bottom": 310}
    assert json.loads(capfd.readouterr().out) == {"size": [470, 310], "boxes": [box]}
    for target, words in [(photo, "would overwrite"), ("out.txt", "ends in .png")]:
        assert main(["locate", str(photo), "mark", "--draw", str(target), *model]) == 1
        assert words in capfd.readouterr().err
