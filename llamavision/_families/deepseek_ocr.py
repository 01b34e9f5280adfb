"""DeepSeek-OCR and DeepSeek-OCR 2. Their encoders start with the layers of Segment Anything (SAM)."""

from collections.abc import Iterator
from dataclasses import replace

from llamavision._core import MemoryUse
from llamavision._families.family import Family, PageTask
from llamavision._families.processors import MtmdProcessor
from llamavision._families.projector import POSITIONS, ProjectorSpec, Sizes, linear, norm, required
from llamavision._gguf.header import GgufHeader

_OVERVIEW_PATCHES = 64 * 64


class SamProcessor(MtmdProcessor):
    @classmethod
    def estimate_memory(cls, mmproj: GgufHeader, max_tokens: int | None) -> tuple[MemoryUse, MemoryUse]:
        """Each of SAM's heads has a bias for every pair of patches, made in 32 bits and copied to 16."""
        on_device, on_host = super().estimate_memory(mmproj, max_tokens)
        n_biases = mmproj.metadata["clip.vision.sam.head_count"] * _OVERVIEW_PATCHES**2
        return on_device + MemoryUse(compute=6 * n_biases), on_host


_SAM_LAYER = required(
    norm("pre_ln post_ln", "sam")
    | linear("attn.qkv", "sam", "3*sam")
    | linear("attn.out", "sam", "sam")
    | linear("mlp.lin1", "sam", "sam_hidden")
    | linear("mlp.lin2", "sam_hidden", "sam")
)
_AROUND_SAM_LAYERS = {
    "patch_embd.weight": "16 16 3 sam",
    "patch_embd.bias": "sam",
    "pos_embd.weight": "sam 64 64",
    "neck.0.weight": "1 1 sam neck",
    "neck.2.weight": "3 3 neck neck",
    "net_2.weight": "3 3 neck halved",
    "net_3.weight": "3 3 halved width",
} | required(norm("neck.1 neck.3", "neck"))


def _sam_tensors(mmproj: GgufHeader) -> Iterator[tuple[str, str]]:
    yield from ((f"v.sam.{name}", shape) for name, shape in _AROUND_SAM_LAYERS.items())
    for layer in range(mmproj.metadata.get("clip.vision.sam.block_count", 0)):
        offsets = {f"attn.pos_{axis}.weight": f"sam_head offsets_{layer}" for axis in "hw"}
        yield from ((f"v.sam.blk.{layer}.{name}", shape) for name, shape in (_SAM_LAYER | offsets).items())


def _check_sam(mmproj: GgufHeader, sizes: Sizes) -> None:
    width, heads = (
        mmproj.metadata.get(f"clip.vision.sam.{key}", 0) for key in ("embedding_length", "head_count")
    )
    fits = sizes["sam"] == width == heads * sizes.get("sam_head", 0)
    mmproj.require(fits, "its SAM layers do not have the sizes that it states")
    mmproj.require(
        1 <= mmproj.metadata.get("clip.vision.window_size", 0) <= 64, "its window size is out of range"
    )


_SAM_POSITIONS = "v.sam.pos_embd.weight"
_SEPARATOR = {"v.view_seperator": "output"}
_VERSION_2 = Family(
    "deepseekocr2",
    image_processor=SamProcessor,
    low_tokens=1,
    auto_tokens=None,
    page_task=PageTask("Convert the document to markdown.", prompt_token="<|grounding|>", format="grounded"),
    projector=ProjectorSpec(
        _SEPARATOR
        | {"v.resample_query_768.weight": "width 144", "v.resample_query_1024.weight": "width 256"}
        | required(linear("mm.model.fc", "width", "output")),
        stem=_sam_tensors,
        f32_tensors=(_SAM_POSITIONS,),
        check=_check_sam,
    ),
)
_VERSION_1 = replace(
    _VERSION_2,
    projector_type="deepseekocr",
    # Unlimited-OCR has this encoder too, with more tiles, and writes pages in another format.
    matches=lambda metadata: metadata.get("clip.vision.preproc_max_tiles", 9) <= 9,
    projector=ProjectorSpec(
        _SEPARATOR
        | {POSITIONS: "width 257", "v.class_embd": "width", "v.image_newline": "output"}
        | required(linear("mm.model.fc", "2*width", "output")),
        attention={"attn_qkv.weight": "width 3*width", "attn_qkv.bias": "3*width"},
        stem=_sam_tensors,
        f32_tensors=(POSITIONS, _SAM_POSITIONS),
        check=_check_sam,
    ),
)
FAMILIES = [_VERSION_1, _VERSION_2]
