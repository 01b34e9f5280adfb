"""Makes the files in expected/, and prints how near llamavision is over every image token and logit.

pip install '.[convert]' timm torchvision
python -m tests.reference.families.make [FAMILY...]
"""

import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import llamavision as lv
from tests.reference.families import as_published, cases, deepseek_ocr, expected, with_transformers
from tests.reference.families.recipes import find_recipe, seeded


def seed_weights(root):
    """Replaces every weight under `root` with its seeded value, and returns them all."""
    weights = {}
    for path in [*root.rglob("*.safetensors"), *root.rglob("*.bin")]:
        is_torch = path.suffix == ".bin"
        stored = torch.load(path) if is_torch else load_file(path)
        tensors = {name: torch.tensor(seeded(name, tuple(old.shape))) for name, old in stored.items()}
        if is_torch:
            torch.save(tensors, path)
        else:
            save_file(tensors, path, {"format": "pt"})
        weights |= tensors
    return weights


def make(family, root):
    folder = root / "tiny"
    folder.mkdir()
    if family in as_published.CHECKPOINTS:
        load_reference = as_published.CHECKPOINTS[family](folder)
        reference = load_reference(weights := seed_weights(root))
    else:
        processor = (with_transformers.CHECKPOINTS | deepseek_ocr.CHECKPOINTS)[family](folder)
        weights = seed_weights(root)
        reference = with_transformers.reference(folder, processor, cases.TEMPLATES[family])
    results = {
        name: expected.Result(*map(torch.Tensor.numpy, reference(cases.parts(name))))
        for name in cases.PROMPTS
    }

    if (published := folder / deepseek_ocr.PUBLISHED_CONFIG).exists():
        published.replace(folder / "config.json")
    files = lv.convert(folder, root / "converted", quant="F32", trust_remote_code=True, progress=False)
    shapes = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    expected.save(family, [find_recipe(path, shapes) for path in (files.model, files.mmproj)], results)
    with expected.load(family, files) as model:
        for name, theirs in results.items():
            ours = expected.Result.of(model, family, name)
            if ours.tokens.tolist() != theirs.tokens.tolist():
                print(f"{family:14} {name:10} the tokens differ")
                continue
            figures = f"cosine {ours.worst_cosine(theirs):.6f}, logits within {ours.logit_error(theirs):.5f}"
            print(f"{family:14} {name:10} {len(theirs.embeddings):5} image tokens, {figures}")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for family in sys.argv[1:] or cases.TEMPLATES:
        with tempfile.TemporaryDirectory() as root:
            make(family, Path(root))
