"""Records the vectors that transformers gives for SigLIP. It needs torch, torchvision and transformers 5.

python -m tests.reference.make_siglip
"""

import io
import tempfile
from pathlib import Path

import numpy as np
import sentencepiece
from PIL import Image

from tests.pictures import CAT, COFFEE, ROCKET, SIGLIP, SIGLIP_2, noise, written
from tests.tiny.siglip import LENGTH, write_siglip

VECTORS = Path(__file__).with_name("siglip.npz")
TEXTS = [
    "A dog on grass",
    "Ein Hund läuft über die Wiese.",
    "Un café, s'il vous plaît !",
    "草地上的一只狗",
    "Красная машина на дороге",
    "قطة نائمة",
    "",
    "one word after another " * 30,
]


def pictures():
    """The last is a 12-megapixel JPEG, which llamavision decodes at a fraction of its size."""
    Image.open(ROCKET).resize((4032, 3024)).save(large := io.BytesIO(), "JPEG", quality=92)
    drawn = [written("OPEN"), Image.fromarray(noise(0, 90, 700))]
    return [CAT, COFFEE, ROCKET, *drawn, large.getvalue()]


def record(source, tokenize):
    import torch
    from transformers import AutoModel, SiglipImageProcessor

    model, processor = AutoModel.from_pretrained(source).eval(), SiglipImageProcessor.from_pretrained(source)
    opened = [io.BytesIO(one) if isinstance(one, bytes) else one for one in pictures()]
    images = [(one if isinstance(one, Image.Image) else Image.open(one)).convert("RGB") for one in opened]
    # The models were trained on lower case, which SigLIP 2's tokenizer leaves to its caller.
    tokens = torch.tensor(tokenize([text.lower().strip() for text in TEXTS]))
    with torch.inference_mode():
        output = model(tokens, **processor(images, return_tensors="pt"))
    return np.concatenate([output.image_embeds, output.text_embeds])


def record_real(repo):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(repo)
    return record(
        repo, lambda texts: tokenizer(texts, padding="max_length", max_length=64, truncation=True).input_ids
    )


def record_tiny():
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_siglip(Path(scratch))
        encode = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode
        return record(
            folder, lambda texts: [[*one[: LENGTH - 1], 1, *[0] * LENGTH][:LENGTH] for one in encode(texts)]
        )


if __name__ == "__main__":
    np.savez(
        VECTORS,
        tiny=record_tiny(),
        **{repo.partition("/")[2]: record_real(repo) for repo in (SIGLIP, SIGLIP_2)},
    )
