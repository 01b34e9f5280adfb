"""LFM2-VL."""

from llamavision._constraints.tool_format import (
    JSON_CONSTANTS,
    PYTHON_CONSTANTS,
    Notation,
    Quoting,
    ToolFormat,
)
from llamavision._families.family import Family
from llamavision._families.projector import POSITIONS, ProjectorSpec, linear, norm
from llamavision._gguf.checks import check_rotary_size

_PROJECTOR = ProjectorSpec(
    {POSITIONS: "width positions"}
    | norm("mm.input_norm", "merge*merge*width")
    | linear("mm.1", "merge*merge*width", "middle")
    | linear("mm.2", "middle", "output"),
    f32_tensors=(POSITIONS,),
    merge=1,
    square_positions=True,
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

FAMILIES = [
    Family(
        "lfm2", tool_formats=(_PYTHON_CALLS,), projector=_PROJECTOR, architectures={"lfm2": check_rotary_size}
    )
]
