"""MiniCPM-V."""

from dataclasses import replace

from llamavision._families.family import Family
from llamavision._families.projector import POSITIONS, ProjectorSpec, Sizes, linear, norm
from llamavision._gguf.checks import check_equal_head_sizes
from llamavision._gguf.header import GgufHeader


def _check_resampler(mmproj: GgufHeader, sizes: Sizes) -> None:
    default_queries = 64 if mmproj.metadata.get("clip.minicpmv_version", 2) > 2 else 96
    queries = mmproj.metadata.get("clip.minicpmv_query_num") or default_queries
    mmproj.require(sizes["queries"] == queries, f"resampler.query has the wrong shape for {queries} queries")
    mmproj.require(sizes["positions"] >= 70 * 70, "it has too few position embeddings for its image size")
    mmproj.require(sizes["image"] >= sizes["patch"], "its image size is below its patch size")
    mmproj.require(sizes["output"] % 128 == 0, "its resampler's width is not a multiple of 128")


_RESAMPLER = (
    {POSITIONS: "width positions", "resampler.query": "output queries"}
    | {"resampler.kv.weight": "width output", "resampler.proj.weight": "output output"}
    | linear("resampler.attn.q resampler.attn.k resampler.attn.v resampler.attn.out", "output", "output")
    | norm("resampler.ln_q resampler.ln_kv resampler.ln_post", "output")
)
_VERSION_2_5 = Family(
    "resampler",
    low_tokens=1,
    auto_tokens=None,
    part_separator="\n",
    projector=ProjectorSpec(
        _RESAMPLER,
        forbidden=("v.class_embd",),
        f32_tensors=("resampler.query",),
        check=_check_resampler,
        required_token="<image>",
    ),
    architectures={"minicpm": check_equal_head_sizes},
)
_VERSIONS_2_6_TO_4_5 = replace(
    _VERSION_2_5,
    matches=lambda metadata: metadata.get("clip.minicpmv_version", 2) > 2,
    before_image="<image_id>{index}</image_id>",
)
_LATER_VERSIONS = [
    Family(kind, low_tokens=1, auto_tokens=None, numbers_images=True)
    for kind in ("minicpmv4_6", "minicpmv4_7", "minicpm_ocr_1_0")
]
FAMILIES = [_VERSIONS_2_6_TO_4_5, _VERSION_2_5, *_LATER_VERSIONS]
