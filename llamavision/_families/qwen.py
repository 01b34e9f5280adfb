"""Qwen2-VL, Qwen2.5-VL, and Qwen3-VL, whose projector Qwen3.5 also uses."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from llamavision._constraints.tool_format import (
    JSON,
    JSON_CALLS,
    JSON_CONSTANTS,
    PYTHON_CONSTANTS,
    Notation,
    Quoting,
    ToolFormat,
)
from llamavision._families.family import Family, LocateTask, VideoParts, json_boxes
from llamavision._families.processors import DynamicProcessor
from llamavision._families.projector import POSITIONS, SEPARATE_QKV, ProjectorSpec, Sizes, linear, norm
from llamavision._gguf.checks import check_equal_head_sizes, check_rotary_size, head_sizes
from llamavision._gguf.header import GgufHeader
from llamavision._media.pixels import Size
from llamavision._media.video_clip import Clip


class Qwen2Processor(DynamicProcessor):
    """Rounds a picture's size to whole squares, and scales it only if it has too few or too many tokens."""

    default_min_tokens = 4

    @staticmethod
    def merge_size(metadata: Mapping[str, Any]) -> int:
        return 2

    @property
    def max_tokens(self) -> int:
        return self._stated_tokens("image_max_pixels") or 4096

    def grid(self, size: Size, max_tokens: int, is_frame: bool) -> Size:
        min_tokens = self._stated_tokens("image_min_pixels") or self.default_min_tokens
        min_tokens = 1 if is_frame else min_tokens
        (width, height), side = size, self.token_side
        columns, rows = round(width / side), round(height / side)
        if columns * rows < min_tokens:
            scale = math.sqrt(min_tokens * side**2 / (width * height))
            columns, rows = math.ceil(width * scale / side), math.ceil(height * scale / side)
        if columns * rows > max_tokens:
            shrink = math.sqrt(width * height / (max_tokens * side**2))
            columns, rows = int(width / shrink / side), int(height / shrink / side)
        return columns, rows

    def _stated_tokens(self, key: str) -> int:
        return int(self.metadata.get(f"clip.vision.{key}", 0) // self.token_side**2)


class Qwen3Processor(Qwen2Processor):
    default_min_tokens = 64


def _frame_pairs(clip: Clip, label: str = "") -> VideoParts:
    for first in range(0, len(clip.frames), 2):
        second = min(first + 1, len(clip.frames) - 1)
        yield label.format((clip.times[first] + clip.times[second]) / 2)
        yield clip.frames[first], clip.frames[second]


timed_frame_pairs = partial(_frame_pairs, label="<{:.1f} seconds>")


def _check_window_attention(mmproj: GgufHeader, sizes: Sizes) -> None:
    if pattern := mmproj.metadata.get("clip.vision.n_wa_pattern"):
        mmproj.require(pattern > 1, "none of its layers attends in windows")
        stated_width = mmproj.metadata.get("clip.vision.projection_dim")
        mmproj.require(stated_width == sizes["output"], "its widths disagree")


def _check_mrope_sections(model: GgufHeader) -> None:
    if model.types.get(key := f"{model.architecture}.rope.dimension_sections") == "int32[]":
        sections, key_size = model.metadata[key], head_sizes(model)[0]
        fits = any(sections[:3]) and min(sections) >= 0 and sum(sections) <= key_size
        model.require(fits, "its M-RoPE sections do not fit its heads")


def _check_qwen35(model: GgufHeader) -> None:
    number = model.hyperparameter
    state_size = number("ssm.state_size") * number("ssm.time_step_rank")
    model.require(number("ssm.inner_size") == state_size, "the sizes of its recurrent state disagree")
    check_rotary_size(model)


_MERGER = {"v.patch_embd.weight.1": "patch patch 3 width"}
_MERGER |= linear("mm.0", "4*width", "middle") | linear("mm.2", "middle", "output")
_DEEPSTACK = (
    norm("v.deepstack.{}.norm", "4*width")
    | linear("v.deepstack.{}.fc1", "4*width", "deep", "?")
    | linear("v.deepstack.{}.fc2", "deep", "output", "?")
)

# Qwen3.5's format. A string argument has no quotes, and any other argument is JSON.
XML_CALLS = ToolFormat(
    before_name="<tool_call>\n<function=",
    after_name=">\n",
    after_call="</function>\n</tool_call>",
    arguments=Notation(
        keys=(Quoting("<parameter=", ">\n"),),
        strings=(Quoting("", ""),),
        comma="",
        after_value="\n</parameter>\n",
        constants=(PYTHON_CONSTANTS, JSON_CONSTANTS),
    ),
    nested=JSON,
)

_BOX = "<|box_start|>($left, $top), ($right, $bottom)<|box_end|>"
_QWEN2_BOXES = LocateTask(
    "Detect the bounding box of {}.", (f"<|object_ref_start|>$label<|object_ref_end|>{_BOX}", _BOX), 1000
)
_EDGES = "$left, $top, $right, $bottom"
_QWEN25_BOXES = json_boxes(
    "Outline the position of each {} and output all the coordinates in JSON format.", "bbox_2d", _EDGES, None
)
_QWEN3_BOXES = json_boxes(
    'Locate every object that matches the description "{}" in the image. '
    "Report bbox coordinates in JSON format.",
    "bbox_2d",
    _EDGES,
    1000,
)

_QWEN2_VL = Family(
    "qwen2vl_merger",
    image_processor=Qwen2Processor,
    video_format=_frame_pairs,
    tool_formats=(JSON_CALLS,),
    locate_task=_QWEN2_BOXES,
    projector=ProjectorSpec(
        _MERGER,
        attention=SEPARATE_QKV | {f"attn_{part}.bias": "width" for part in "qkv"},
        forbidden=("v.class_embd", "v.patch_embd.bias"),
        check=_check_window_attention,
        required_token="<|vision_start|>",
        needs_mrope=True,
    ),
    architectures={"qwen.*": _check_mrope_sections, "qwen2(vl)?": check_equal_head_sizes},
)
_QWEN3_VL = Family(
    "qwen3vl_merger",
    image_processor=Qwen3Processor,
    video_format=timed_frame_pairs,
    tool_formats=(JSON_CALLS, XML_CALLS),
    locate_task=_QWEN3_BOXES,
    projector=ProjectorSpec(
        _MERGER | {POSITIONS: "width positions", "v.patch_embd.bias": "width"} | _DEEPSTACK,
        attention={"attn_qkv.weight": "width 3*width", "attn_qkv.bias": "3*width"},
        forbidden=("v.class_embd",),
        f32_tensors=(POSITIONS,),
        square_positions=True,
        required_token="<|vision_start|>",
        needs_mrope=True,
    ),
    architectures={"qwen3(vl)?": check_equal_head_sizes, "qwen35": _check_qwen35},
)
_QWEN25_VL = replace(_QWEN2_VL, projector_type="qwen2.5vl_merger", locate_task=_QWEN25_BOXES)
FAMILIES = [_QWEN2_VL, _QWEN25_VL, _QWEN3_VL]
