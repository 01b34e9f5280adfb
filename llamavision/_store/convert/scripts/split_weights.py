"""Sorts a checkpoint's tensors into parts: split_weights.py RULES OUT_DIR WEIGHT_FILE...

RULES is a JSON list of [pattern, replacement, part]. A part whose name has a suffix becomes one float32 torch
file, as llama.cpp's legacy scripts want. Any other part becomes a folder of safetensors shards.
"""

import json
import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file


def read(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            sys.exit(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository.")
    if path.suffix == ".safetensors":
        return dict(load_file(path))
    return dict(torch.load(path, map_location="cpu", weights_only=True))


def sort(tensors: dict[str, Any], rules: list[list[str]]) -> dict[str, dict[str, Any]]:
    parts: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, tensor in tensors.items():
        for pattern, replacement, part in rules:
            if re.match(pattern, name):
                # The tensor is cloned, as safetensors refuses tensors that share memory, like tied weights.
                parts[part][re.sub(pattern, replacement, name, count=1)] = tensor.contiguous().clone()
                break
    return parts


def main(rules: list[list[str]], out_dir: Path, paths: list[Path]) -> None:
    gathered: dict[str, dict[str, Any]] = defaultdict(dict)
    indexes: dict[str, dict[str, str]] = defaultdict(dict)
    out_dir.mkdir(exist_ok=True)
    for number, path in enumerate(paths, 1):
        for part, tensors in sort(read(path), rules).items():
            if Path(part).suffix:
                gathered[part] |= {name: tensor.float() for name, tensor in tensors.items()}
            else:
                shard = f"model-{number:05}-of-{len(paths):05}.safetensors"
                (out_dir / part).mkdir(exist_ok=True)
                save_file(tensors, out_dir / part / shard, metadata={"format": "pt"})
                indexes[part] |= dict.fromkeys(tensors, shard)
    for part, tensors in gathered.items():
        torch.save(tensors, out_dir / part)
    for part, index in indexes.items():
        document = {"metadata": {}, "weight_map": index}
        (out_dir / part / "model.safetensors.index.json").write_text(json.dumps(document))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), Path(sys.argv[2]), [Path(path) for path in sys.argv[3:]])
