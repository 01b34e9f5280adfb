"""Which projector a model gets, in a repository and in a folder."""

import platform
import re

import pytest

import llamavision as lv
from llamavision._cli import main
from llamavision._store.hub.sources import ALIASES
from tests.pictures import noise
from tests.store.test_local import touch
from tests.tiny import build_family, write_family

CJPAIS = "llava-1.6-mistral-7b.Q8_0.gguf llava-v1.6-mistral-7b.Q4_K_M.gguf mmproj-model-f16.gguf"
MINICPM_O = (
    "{}-Q4_K_M.gguf {}-F16.gguf audio/{}-audio-F16.gguf tts/{}-tts-F16.gguf tts/{}-projector-F16.gguf "
    "token2wav-gguf/encoder.gguf vision/{}-vision-F16.gguf"
).replace("{}", "MiniCPM-o-4_5")

# Each publisher's way of naming files, and the tag that is asked for. "{}" is the model's name, and the
# projector that is meant has a star.
PUBLISHED = {
    "ggml-org": ("gemma-3-4b-it", "{}-Q4_K_M {}-f16 *mmproj-model-f16", "Q4_K_M"),
    "ggml-org, named": ("SmolVLM2-2.2B-Instruct", "{}-Q8_0 {}-f16 mmproj-{}-Q8_0 *mmproj-{}-f16", "Q8_0"),
    "ggml-org, moondream": ("moondream2", "{}-text-model-f16_ct-vicuna *{}-mmproj-f16-20250414", "F16"),
    "unsloth": ("gemma-3-4b-it", "{}-UD-Q4_K_XL {}-BF16 mmproj-BF16 *mmproj-F16 mmproj-F32", "Q4_K_XL"),
    "unsloth, sharded": (
        "Qwen3-VL-32B",
        "{}-Q2_K BF16/{}-BF16-00001-of-00001 *mmproj-BF16 mmproj-F16",
        "BF16",
    ),
    "bartowski": ("google_gemma-3-4b-it", "{}-Q6_K_L {}-imatrix mmproj-{}-bf16 *mmproj-{}-f16", "Q6_K_L"),
    "mradermacher": ("ChartVerse-2B", "{}.Q4_K_M {}.f16 {}.mmproj-Q8_0 *{}.mmproj-f16", "Q4_K_M"),
    "mradermacher, i1": ("LightOnOCR-2-1B", "{}.i1-Q5_K_M {}.Q8_0 *{}.mmproj-Q8_0", "Q5_K_M"),
    "lmstudio-community": ("Qwen2.5-VL-7B-Instruct", "{}-Q4_K_M {}-Q8_0 *mmproj-model-f16", "Q8_0"),
    "Qwen": ("Qwen3VL-2B-Instruct", "{}-Q4_K_M {}-F16 *mmproj-{}-F16 mmproj-{}-Q8_0", "Q4_K_M"),
    "google": ("gemma-3-4b-it", "{}-q4_0 *mmproj-model-f16-4B", "Q4_0"),
    "second-state": ("llava-v1.5-7b", "{}-Q4_K_M {}-Q8_0 *{}-mmproj-model-f16", "Q4_K_M"),
    "cjpais": ("mistral-7b", "llava-1.6-{}.Q8_0 llava-v1.6-{}.Q4_K_M *mmproj-model-f16", "Q4_K_M"),
    "mys": ("", "ggml-model-q4_k ggml-model-f16 *mmproj-model-f16", "Q4_K"),
    "concedo": ("joycaption-beta-one", "{}-hf-llava-Q4_K {}-hf-llava-F16 *{}-llava-mmproj-model-f16", "Q4_K"),
    "ibm": ("granite-vision-3.2-2b", "{}-Q4_K_M {}-f16 *mmproj-model-f16", "F16"),
    "openbmb": ("", "ggml-model-Q4_K_M ggml-model-f16 *mmproj-model-f16", "Q4_K_M"),
    "LiquidAI": ("LFM2-VL-450M", "{}-Q4_0 {}-F16 *mmproj-{}-F16 mmproj-{}-Q8_0", "Q4_0"),
    "LiquidAI, recased": ("LFM2.5-VL", "{}-1.6B-Q4_0 *mmproj-{}-1.6b-BF16 mmproj-{}-1.6b-Q8_0", "Q4_0"),
    "LiquidAI, audio": ("LFM2-Audio-1.5B", "{}-Q8_0 mmproj-audioencoder-{}-Q8_0", "Q8_0"),
    "two modalities": ("omni", "{}-Q8_0 mmproj-audio-F16 *mmproj-vision-F16", "Q8_0"),
    "speech in the model's name": ("Speech-Omni", "{}-Q8_0 *mmproj-{}-F16", "Q8_0"),
    "a folder for each size": ("", "2b/m-2b-Q4_0 2b/mmproj-F16 7b/m-7b-Q8_0 *7b/mmproj-F16", "Q8_0"),
}


def layout(name, files):
    """The files' names, and the starred one."""
    names = [f"{file}.gguf" for file in files.replace("{}", name).split()]
    starred = [name[1:] for name in names if name.startswith("*")]
    return " ".join(names).replace("*", ""), starred[0] if starred else None


@pytest.fixture(autouse=True)
def x86(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")


@pytest.fixture
def repo(hub):
    """`repo(names)` publishes files that hold their own names, and returns the source."""

    def publish(names):
        hub.publish("owner/m", {name: name.encode() for name in names.split()})
        return "owner/m"

    return publish


@pytest.fixture
def folder(tmp_path):
    def write(names):
        touch(tmp_path / "m", names)
        for name in names.split():
            (tmp_path / "m" / name).write_text(name)
        return tmp_path / "m"

    return write


@pytest.fixture(params=["repo", "folder"])
def place(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def warned(recwarn):
    return lambda: " ".join(str(one.message) for one in recwarn if one.category is RuntimeWarning)


def projector_of(source, **options):
    mmproj = lv.download(source, **options).mmproj
    return mmproj and mmproj.read_text()


@pytest.mark.parametrize("publisher", PUBLISHED)
def test_published_layouts(place, warned, publisher):
    name, files, tag = PUBLISHED[publisher]
    names, expected = layout(name, files)
    assert projector_of(f"{place(names)}:{tag}") == expected
    assert ("will read only text" in warned()) == (expected is None)


@pytest.mark.parametrize(
    "files",
    [
        "Model-7.6B-Q4_0 ggml-model-f16 *mmproj-model-f16",
        "gemma-3-4b-it-qat-Q4_0 gemma-3-4b-it-Q8_0 *mmproj-gemma-3-4b-it-f16 mmproj-gemma-3-4b-it-Q8_0",
        "gemma-3-4b-it-qat-Q4_0 gemma-3-4b-it-Q8_0 *mmproj-F16",
        "ggml-model-Q4_0 bakllava-f16 *mmproj-bakllava-f16",
    ],
)
def test_a_repositorys_only_projector_is_taken_whatever_its_name(repo, files):
    names, expected = layout("", files)
    assert projector_of(f"{repo(names)}:Q4_0") == expected


@pytest.mark.parametrize("tag", ["Q4_K_M", "F16"])
def test_minicpm_o_gets_its_vision_part(place, tag):
    source = f"{place(MINICPM_O)}:{tag}"
    assert lv.download(source).model.name == f"MiniCPM-o-4_5-{tag}.gguf"
    assert (
        projector_of(source) == projector_of(source, mmproj="F16") == "vision/MiniCPM-o-4_5-vision-F16.gguf"
    )


def test_a_file_finds_the_vision_folder_beside_it(folder):
    model = folder(MINICPM_O) / "MiniCPM-o-4_5-Q4_K_M.gguf"
    assert projector_of(model) == "vision/MiniCPM-o-4_5-vision-F16.gguf"


def test_a_file_ignores_other_models_in_a_vision_folder(folder):
    assert (
        projector_of(folder("a.gguf mmproj.gguf vision/b.gguf vision/mmproj-c.gguf") / "a.gguf")
        == "mmproj.gguf"
    )


def test_the_llava_alias_answers(hub, tmp_path):
    model, mmproj = (path.read_bytes() for path in write_family("llava-1.6", tmp_path))
    files = {name: mmproj if "mmproj" in name else model for name in CJPAIS.split()}
    hub.publish(ALIASES["llava-1.6-7b"].partition(":")[0], files)
    with lv.load("llava-1.6-7b", threads=1) as loaded:
        assert loaded.files.model.name == "llava-v1.6-mistral-7b.Q4_K_M.gguf"
        assert loaded.generate("What?", noise(0), detail="low", max_tokens=1).tokens


@pytest.mark.parametrize(
    ("names", "unused"),
    [
        ("llama-3-Q4_0.gguf gemma-3-Q8_0.gguf mmproj-gemma-3-f16.gguf", "mmproj-gemma-3-f16.gguf"),
        ("llama/llama-Q4_0.gguf gemma/gemma-Q8_0.gguf gemma/mmproj-F16.gguf", "gemma/mmproj-F16.gguf"),
        ("omni-Q4_0.gguf tts/omni-projector-F16.gguf", "tts/omni-projector-F16.gguf"),
    ],
)
def test_a_model_says_which_projector_it_goes_without(place, warned, names, unused):
    source = f"{place(names)}:Q4_0"
    assert projector_of(source, mmproj=False) is None
    assert not warned()
    assert projector_of(source) is None
    assert re.search(f"Q4_0.gguf will read only text.*{unused}.*mmproj=False", warned())


def test_the_command_line_can_go_without_a_projector(folder, capsys):
    source = str(folder("m-Q4_0.gguf mmproj-m-F16.gguf"))
    for flags, n_files in ([], 2), (["--no-mmproj"], 1):
        assert main(["pull", source, *flags]) == 0
        assert len(capsys.readouterr().out.splitlines()) == n_files


def test_a_folder_does_not_lend_a_projector_to_a_similar_name(folder, warned):
    downloads = folder("Qwen2.5-7B-Q4_0.gguf Qwen2.5-VL-7B-Q4_0.gguf mmproj-Qwen2.5-VL-7B-f16.gguf")
    assert projector_of(downloads / "Qwen2.5-7B-Q4_0.gguf") is None
    assert "will read only text" in warned()


@pytest.mark.parametrize("suffix", ["Q8_0", "Q8_0/m-Q8_0.gguf"])
def test_a_folder_for_one_type_points_to_the_projector_above(folder, warned, suffix):
    root = folder("Q8_0/m-Q8_0.gguf mmproj-F16.gguf")
    assert projector_of(root / suffix) is None
    assert str(root / "mmproj-F16.gguf") in warned()


def test_a_model_with_no_projector_near_says_nothing(place, warned):
    assert projector_of(f"{place('phi-Q8_0.gguf phi-vision-Q4_0.gguf')}:Q8_0") is None
    assert not warned()


def test_a_repository_with_several_projectors_lists_them(repo):
    with pytest.raises(lv.ModelError, match=r"which projector.*mmproj-b\.gguf, mmproj-c\.gguf"):
        lv.download(repo("a.gguf mmproj-b.gguf mmproj-c.gguf"))


def test_a_projector_whose_header_says_audio_is_left(hub, tmp_path, warned):
    model, mmproj = build_family("llava-1.5")
    mmproj.metadata |= {"clip.has_vision_encoder": False, "clip.has_audio_encoder": True}
    audio = mmproj.write(tmp_path / "audio.gguf").read_bytes()
    files = {"Llama-Q8_0.gguf": model.write(tmp_path / "model.gguf").read_bytes()}
    hub.publish("owner/m", files | {"mmproj-ultravox-f16.gguf": audio, "mmproj-ultravox-Q8_0.gguf": audio})
    with lv.load("owner/m", threads=1) as loaded:
        assert loaded.files.mmproj is None
    assert "will read only text" in warned()
    assert hub.downloads == ["Llama-Q8_0.gguf", "mmproj-ultravox-f16.gguf"]


def test_a_language_model_named_vision_is_no_projector(tmp_path):
    model, _ = build_family("text")
    plain, vision = (model.write(tmp_path / name) for name in ("phi-F16.gguf", "phi-vision-F16.gguf"))
    assert lv.download(plain) == lv.ModelFiles(plain)
    assert lv.download(f"{tmp_path}:{vision.name}") == lv.ModelFiles(vision)


@pytest.mark.parametrize(
    ("machine", "model", "types", "expected"),
    [
        ("x86_64", "Q4_0", "BF16 Q8_0", "BF16"),
        ("aarch64", "Q4_0", "BF16 Q8_0", "Q8_0"),
        ("arm64", "BF16", "BF16 Q8_0", "Q8_0"),
        ("ARM64", "BF16", "BF16 F16 Q8_0", "F16"),
        ("aarch64", "Q4_0", "BF16 Q4_0", "BF16"),
    ],
)
def test_arm_avoids_bf16(place, monkeypatch, machine, model, types, expected):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    source = place(" ".join([f"m-{model}.gguf", *(f"mmproj-{kind}.gguf" for kind in types.split())]))
    assert projector_of(source) == f"mmproj-{expected}.gguf"


def test_arm_keeps_a_cached_bf16_projector_until_a_faster_one_is_fetched(hub, repo, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    source = repo("m-Q4_0.gguf mmproj-BF16.gguf mmproj-Q8_0.gguf")
    lv.download(source, mmproj="BF16")
    hub.requests.clear()
    assert projector_of(source) == "mmproj-BF16.gguf"
    assert not hub.requests
    lv.download(source, mmproj="Q8_0")
    assert projector_of(source) == "mmproj-Q8_0.gguf"
