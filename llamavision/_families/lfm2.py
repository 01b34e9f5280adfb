"""LFM2-VL."""

from llamavision._families.common.family import Family
from llamavision._families.common.head_size_checks import check_rotary_size
from llamavision._families.common.projector import POSITIONS, ProjectorSpec, linear, norm

_PROJECTOR = ProjectorSpec(
    {POSITIONS: "width positions"}
    | norm("mm.input_norm", "merge*merge*width")
    | linear("mm.1", "merge*merge*width", "middle")
    | linear("mm.2", "middle", "output"),
    f32_tensors=(POSITIONS,),
    merge=1,
    square_positions=True,
)
FAMILIES = [Family("lfm2", projector=_PROJECTOR, architectures={"lfm2": check_rotary_size})]
