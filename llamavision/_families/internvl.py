"""InternVL."""

from llamavision._families.common.family import Family
from llamavision._families.common.projector import POSITIONS, ProjectorSpec, Sizes, linear, norm
from llamavision._store.gguf.header import GgufHeader


def _check_positions(mmproj: GgufHeader, sizes: Sizes) -> None:
    fits = sizes["positions"] == sizes["grid"] ** 2 + 1
    mmproj.require(fits, "its position embeddings do not fit its image size")


_PROJECTOR = ProjectorSpec(
    {POSITIONS: "width positions", "v.class_embd": "width"}
    | norm("mm.model.mlp.0", "merge*merge*width")
    | linear("mm.model.mlp.1", "merge*merge*width", "middle")
    | linear("mm.model.mlp.3", "middle", "output"),
    f32_tensors=(POSITIONS,),
    merge=1,
    check=_check_positions,
)
FAMILIES = [Family("internvl", projector=_PROJECTOR)]
