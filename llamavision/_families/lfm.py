"""LFM2-VL, and LFM3-VL, which sizes pictures and writes tool calls much as Qwen3.5 does."""

from dataclasses import replace

from PIL import Image

from llamavision._constraints.tool_format import (
    JSON_CONSTANTS,
    PYTHON_CONSTANTS,
    Notation,
    Quoting,
    ToolFormat,
)
from llamavision._families.family import Family
from llamavision._families.processors import Setup
from llamavision._families.projector import POSITIONS, SEPARATE_QKV, ProjectorSpec, linear, norm, required
from llamavision._families.qwen import XML_CALLS, Qwen2Processor, timed_frame_pairs
from llamavision._gguf.checks import check_rotary_size


class Lfm3Processor(Qwen2Processor):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.resample = Image.Resampling[self.metadata["clip.vision.image_resize_algo"].upper()]

    @property
    def max_tokens(self) -> int:
        """libmtmd gives a picture no more than 4,096 tokens, whatever the file allows."""
        return min(super().max_tokens, 4096)


_LFM2_PROJECTOR = ProjectorSpec(
    {POSITIONS: "width positions"}
    | norm("mm.input_norm", "merge*merge*width")
    | linear("mm.1", "merge*merge*width", "middle")
    | linear("mm.2", "middle", "output"),
    f32_tensors=(POSITIONS,),
    merge=1,
    square_positions=True,
)
_LFM3_PROJECTOR = ProjectorSpec(
    {"v.patch_embd.weight.1": "patch patch 3 width", "v.embedding_norm.weight": "width"}
    | required(norm("mm.input_norm", "width"))
    | required(linear("mm.0", "4*width", "middle") | linear("mm.2", "middle", "output")),
    attention=SEPARATE_QKV | norm("attn_q_norm attn_k_norm", "head"),
    convolution={"conv2d_spatial.weight": "3 3 width"}
    | linear("conv2d_in_proj", "width", "3*width")
    | linear("conv2d_out_proj", "width", "width"),
    forbidden=("v.class_embd",),
    required_token="<|vision_start|>",
)

# A Python list of calls with keyword arguments.
_STRINGS = tuple(Quoting(quote, quote, escapes=True) for quote in "\"'")
_DICT_KEYS = tuple(Quoting(quote, f"{quote}: ", escapes=True) for quote in "\"'")
_CONSTANTS = (PYTHON_CONSTANTS, JSON_CONSTANTS)
_PYTHON_CALLS = ToolFormat(
    before_name="",
    after_name="(",
    after_call=")",
    arguments=Notation((Quoting("", "="),), _STRINGS, constants=_CONSTANTS),
    nested=Notation(_DICT_KEYS, _STRINGS, constants=_CONSTANTS),
    separator=", ",
    opening="<|tool_call_start|>[",
    closing="]<|tool_call_end|>",
    tool_list_heading="List of tools: ",
)
_XML_CALLS = replace(
    XML_CALLS, separator="\n\n", arguments=replace(XML_CALLS.arguments, constants=(JSON_CONSTANTS,))
)

FAMILIES = [
    Family(
        "lfm2",
        tool_formats=(_PYTHON_CALLS,),
        projector=_LFM2_PROJECTOR,
        architectures={"lfm[23]": check_rotary_size},
    ),
    Family(
        "lfm3vl",
        image_processor=Lfm3Processor,
        video_format=timed_frame_pairs,
        tool_formats=(_XML_CALLS,),
        projector=_LFM3_PROJECTOR,
    ),
]
