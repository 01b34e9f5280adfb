"""The families that have no tiny model of their own, on the files that the reference tests rebuild."""

import numpy as np
import pytest

import llamavision as lv
from llamavision import _families
from llamavision._tasks.task import Pipeline
from tests.cases import mostly_long
from tests.documents.samples import drawn
from tests.families.reference import last_logits
from tests.pictures import CAT, noise
from tests.reference.families.expected import Result, converted_pair, expected_result, load
from tests.scripted import END, write_scripted
from tests.tiny import language, templates
from tests.tiny.files import write_pair

_NAMES = ["lfm3-vl", "minicpm-v-4.6", "minicpm-v-4.7", "minicpm-ocr", "pixtral", "mistral-3", "lightonocr"]
_NAMES += ["deepseek-ocr", "deepseek-ocr-2"]
PAGE = drawn(lambda canvas: canvas.drawImage(str(CAT), 0, 0, 595, 842))


@pytest.fixture(scope="module", params=mostly_long(_NAMES, quick=["minicpm-v-4.7", "pixtral"]))
def family(request):
    return request.param


@pytest.fixture(scope="module")
def files(family, tmp_path_factory):
    folder, (model, projector) = tmp_path_factory.mktemp("converted"), converted_pair(family)
    return lv.ModelFiles(
        model.write(folder / "model.gguf", "F16"), projector.write(folder / "mmproj.gguf", "F16")
    )


@pytest.fixture(scope="module")
def model(family, files):
    with load(family, files) as model:
        yield model


@pytest.fixture
def prompts(monkeypatch):
    """Every prompt that is run."""
    seen, check_fit = [], Pipeline.check_fit
    monkeypatch.setattr(Pipeline, "check_fit", lambda *given: seen.append(given[1]) or check_fit(*given))
    return seen


def text_of(model, prompt):
    """With "@" for each run of image tokens."""
    tokens = prompt.tokens
    runs = np.split(tokens, np.flatnonzero(np.diff(tokens < 0)) + 1)
    return "".join("@" if run[0] < 0 else model.detokenize(run) for run in runs)


def test_16_bit_weights_on_our_kernels_stay_near_the_reference(model, family):
    ours, theirs = Result.of(model, family, "two").sample(), expected_result(family, "two")
    assert ours.worst_cosine(theirs) > 0.999
    assert ours.logit_error(theirs) < 0.2


def test_a_saved_encoding_gives_the_logits_of_its_picture(model, tmp_path):
    model.encode_image(picture := noise(0, 800, 300)).save(tmp_path / "saved")
    direct, saved = (model.prepare("Hi", one) for one in (picture, lv.EncodedImage.load(tmp_path / "saved")))
    assert direct.tokens.tolist() == saved.tokens.tolist()
    np.testing.assert_allclose(last_logits(model, saved), last_logits(model, direct), atol=1e-3)


def test_an_encoding_in_libmtmds_layout_still_answers(model, family, files, monkeypatch):
    """The releases had no record for these families."""
    with monkeypatch.context() as patch:
        patch.setattr(_families, "FAMILIES", [])
        with load(family, files) as general:
            image = general.encode_image(noise(0, 451, 300))
    assert model.generate("Hi", image, max_tokens=1).usage.image_tokens == image.n_tokens


def test_a_number_caps_the_tokens_of_any_shape(model):
    for size in [(1, 1), (5000, 2), (2, 70000), (1400, 1400), (2400, 1800)]:
        assert 0 < model.prepare("Hi", np.zeros(size[::-1], np.uint8), detail=300).image_tokens <= 300


def test_specks_hairlines_and_clips_get_an_answer(model):
    for picture in [noise(0, 1, 1), noise(0, 5000, 1), lv.Clip([noise(0), noise(1)], fps=1)]:
        assert model.generate("Hi", picture, detail="low", max_tokens=1).usage.image_tokens > 0


def test_extract_shares_the_prompt_that_generate_has(model):
    schema = {"properties": {"a": {"type": "string", "description": "Describe it."}}}
    extraction = model.extract(noise(0), schema=schema, max_tokens=6, detail="low")
    assert (
        extraction.text["a"]
        == model.generate("Describe it.", noise(0), max_tokens=6, detail="low").text.strip()
    )


def test_a_projector_with_any_tensor_cut_short_is_refused(family, tmp_path):
    model, projector = converted_pair(family)
    files = lv.ModelFiles(model.write(tmp_path / "model.gguf"), tmp_path / "mmproj.gguf")
    # One layer of each kind stands for the others.
    for name, whole in [one for one in projector.tensors.items() if "blk.3" not in one[0]]:
        projector.tensors[name] = whole[..., :-1] if whole.shape[-1] > 1 else whole[:-1]
        projector.write(files.mmproj)
        with pytest.raises(lv.ModelError, match=r"mmproj\.gguf"):
            _families.check_files(files)
        projector.tensors[name] = whole


@pytest.mark.parametrize("name", ["deepseek-ocr", "deepseek-ocr-2"])
def test_sams_positions_must_have_32_bits(tmp_path, name):
    model, projector = converted_pair(name)
    projector.tensors["v.sam.pos_embd.weight"] = projector.tensors["v.sam.pos_embd.weight"].astype(np.float16)
    with pytest.raises(lv.ModelError, match="cannot be F16"):
        load(name, write_pair(tmp_path, model, projector))


@pytest.mark.parametrize("size", [(1344, 1344), (1500, 1100), (448, 4000)])
def test_a_canvas_leaves_the_positions_after_it_to_the_text(tmp_path, size):
    with load("minicpm-v-4.7", write_pair(tmp_path, *converted_pair("minicpm-v-4.7"))) as model:
        (geometry,) = model._pipeline.builder.encoder._processor.layout(size)
    places, rows, columns, _ = geometry.longer.offsets.T
    assert places.max() < geometry.n_positions == max(rows.max(), columns.max()) + 1
    # This is the order by which llama.cpp hides later tokens.
    order = list(zip(places, rows, columns, strict=True))
    assert order == sorted(order)
    assert len(order) - len(set(order)) <= 2


@pytest.mark.filterwarnings("ignore:Page")
@pytest.mark.parametrize(
    ("name", "ending"),
    [("lightonocr", "user\n@<|im_end|>\n"), ("minicpm-ocr", "</image>Text Recognition:<|im_end|>\n")],
)
def test_a_page_reader_gets_its_own_prompt(tmp_path, prompts, name, ending):
    with load(name, write_pair(tmp_path, *converted_pair(name))) as model:
        next(model.parse(PAGE, max_tokens=1, detail=600))
        assert text_of(model, prompts[0]).endswith(f"{ending}<|im_start|>assistant\n")


@pytest.mark.filterwarnings("ignore:Page")
def test_deepseek_ocr_gives_blocks_and_markdown_with_no_labels(tmp_path, prompts):
    script = [
        "<|ref|>sub_title<|/ref|><|det|>[[0, 0, 999, 333]]<|/det|>\n",
        "## Rivers\n\n",
        "<|ref|>image<|/ref|><|det|>[[0, 333, 333, 999], [333, 333, 999, 999], [5, 5, 5, 5]]<|/det|>\n\n",
        "<|ref|>table<|/ref|><|det|>[[1200, 1500, 9999, 9999], [1, 1, 9, 9]]<|/det|>\n<table>",
        '<tr><td rowspan="2">A &amp; B</td><td colspan="2">C</td></tr><tr><td>1</td><td>2</td></tr></table>',
        "<|ref|>text<|/ref|><|det|>[[1, 2",
        END,
    ]
    files = write_scripted(
        tmp_path, script, template=templates.NO_TURNS, tags=["<|grounding|>"], family="internvl"
    )
    projector = converted_pair("deepseek-ocr-2")[1]
    for name in ("mm.model.fc.weight", "mm.model.fc.bias", "v.view_seperator"):
        projector.tensors[name] = projector.tensors[name].squeeze()[: language.WIDTH]
    projector.write(files.mmproj)
    with lv.load(files, threads=2) as model:
        (page,) = model.parse(PAGE, detail="low")
        assert text_of(model, prompts[0]) == "@\n<|grounding|>Convert the document to markdown."
        assert model.tokenize("<|grounding|>", special=True)[0] in prompts[0].tokens
        assert model.page_format == "grounded"
    assert page.markdown.startswith("## Rivers\n\n<!-- image -->\n\n<!-- image -->\n\n| A &amp; B | C ")
    assert page.markdown.endswith("| 1   | 2   |")
    assert [(one.label, one.text) for one in page.blocks] == [
        ("section_header", "## Rivers"),
        *[("picture", "")] * 2,
        ("table", "A & B\tC\t\n\t1\t2"),
    ]
    (width, height), box = page.size, page.blocks[2]
    assert (box.left, box.top, box.right, box.bottom) == pytest.approx(
        (width / 3, height / 3, width, height), abs=0.1
    )
    assert len(page.figures) == 2
