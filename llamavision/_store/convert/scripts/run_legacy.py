"""Runs a legacy script of llama.cpp, written for transformers 4: run_legacy.py SCRIPT ARGUMENT..."""

import runpy
import sys
from typing import Any

import torch
from transformers import CLIPVisionModel

load_tower = CLIPVisionModel.from_pretrained


def load_nested_tower(folder: str) -> Any:
    """The scripts expect float32 weights under `.vision_model`. transformers 5 gives neither."""
    tower, report = load_tower(folder, dtype=torch.float32, output_loading_info=True)
    if missing := [name for name in report["missing_keys"] if "post_layernorm" not in name]:
        sys.exit(f"the vision tower lacks {min(missing)}")  # It would be filled with random numbers.
    return tower if hasattr(tower, "vision_model") else torch.nn.ModuleDict({"vision_model": tower})


if __name__ == "__main__":
    CLIPVisionModel.from_pretrained = load_nested_tower
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
