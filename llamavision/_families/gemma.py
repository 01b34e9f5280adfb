"""Gemma 3 and 4."""

from PIL import Image

from llamavision._families.common.family import Family
from llamavision._families.common.head_size_checks import check_rotary_size
from llamavision._families.common.image_processor import Detail, ImageProcessor, Size
from llamavision._families.common.projector import POSITIONS, SEPARATE_QKV, ProjectorSpec, norm
from llamavision._store.gguf.header import GgufHeader


class SquareProcessor(ImageProcessor):
    """Stretches a picture to a square, as Gemma 3's own processor does. libmtmd would pad it."""

    resample = Image.Resampling.BILINEAR

    def target_size(self, size: Size, detail: Detail) -> Size:
        return super().target_size(self.input_size(size), detail)

    def input_size(self, size: Size) -> Size:
        return self.tile_side, self.tile_side


def _check_sliding_window(model: GgufHeader) -> None:
    if model.hyperparameter("attention.sliding_window"):
        pattern = model.metadata.get(f"{model.architecture}.attention.sliding_window_pattern")
        is_used = any(pattern) if isinstance(pattern, list) else pattern != 1
        model.require(is_used, "no layer has its sliding window")


_GEMMA_3 = Family(
    "gemma3",
    image_processor=SquareProcessor,
    low_tokens=1,
    auto_tokens=None,
    before_image="\n\n",
    after_image="\n\n",
    projector=ProjectorSpec(
        {POSITIONS: "width grid*grid", "mm.soft_emb_norm.weight": "width"}
        | {"mm.input_projection.weight": "output width"},
        f32_tensors=(POSITIONS,),
        merge=4,
        required_token="<start_of_image>",
    ),
    architectures={"gemma.*": _check_sliding_window, "gemma3": check_rotary_size},
)
_GEMMA_4 = Family(
    "gemma4v",
    projector=ProjectorSpec(
        {POSITIONS: "width positions 2", "mm.input_projection.weight": "width output"}
        | {"v.std_bias?": "width", "v.std_scale?": "width"},
        attention=SEPARATE_QKV | norm("attn_q_norm attn_k_norm", "head"),
        required_token="<|image>",
    ),
    architectures={"gemma4": check_rotary_size},
)
FAMILIES = [_GEMMA_3, _GEMMA_4]
