"""Records what transformers makes of real models' prompts and pictures. It needs torch and transformers 5.

python -m tests.reference.make
"""

import json
from itertools import groupby
from pathlib import Path

import numpy as np
from PIL import Image

from tests.pictures import CAT, COFFEE, DOCLING, SMOLVLM

HERE = Path(__file__).parent
# By the name of the model's fixture, which is also that of its files here.
REPOS = {"smolvlm": SMOLVLM, "docling": DOCLING}

# Every 13th row: they fall on different places in each tile of 64.
ROW_STEP = 13

SIZES = [
    (1, 1), (2, 3), (17, 9), (64, 64), (451, 300), (512, 512), (513, 512), (640, 480), (480, 640),
    (1024, 256), (1025, 256), (30, 900), (2, 5000), (5000, 2), (1000, 751), (1920, 1080), (1080, 1920),
    (2048, 2048), (2049, 1537), (4032, 3024), (6000, 1499),
]  # fmt: skip

# Our detail, and the processor's options that mean the same for the pictures here.
DETAILS = {
    "high": {},
    "auto": {},
    "low": {"do_image_splitting": False},
    320: {"size": {"longest_edge": 1024}},
}
PICTURES = {"smolvlm": {"high": CAT, 320: COFFEE, "low": COFFEE}, "docling": {"auto": HERE / "page.png"}}


def cases():
    """Each is a detail and a conversation, in which a pair of numbers stands for a picture of that size."""
    for size in SIZES:
        yield "high", [("user", [size, "What is this?"])]
    for detail in ("high", "auto", "low"):
        yield detail, [("user", [(640, 480), (300, 900), "How do they differ?"])]
        yield detail, [("user", ["Is this ", (600, 400), " like this\n", (700, 700), "? Say 'ja' or 'né'."])]
    turns = [("user", [(640, 480), "What is it?"]), ("assistant", ["A cat."]), ("user", ["Its colour?"])]
    yield "low", [("system", ["Be brief."]), *turns]
    yield "auto", [("user", [(1191, 1684), "Convert this page to docling."])]
    yield "low", [("user", [(64, 64), "It's 1234567.5 \u20ac,  WE'LL see\n\n\t<loc_12> \u6f22\u5b57 "])]


def record(name):
    import torch
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(REPOS[name], backend="pil")
    image_token = processor.tokenizer.convert_tokens_to_ids("<image>")

    def tokens(detail, turns):
        """The ids, with a run of n image rows written as -n."""
        typed = [
            [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
            for _, parts in turns
        ]
        messages = [{"role": role, "content": parts} for (role, _), parts in zip(turns, typed, strict=True)]
        images = [Image.new("RGB", part) for _, parts in turns for part in parts if not isinstance(part, str)]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        ids = processor(text=text, images=[images], input_data_format="channels_last", **DETAILS[detail])
        runs = [(token, len(list(run))) for token, run in groupby(ids["input_ids"][0])]
        return [int(t) for token, n in runs for t in ([-n] if token == image_token else [token] * n)]

    lines = [json.dumps({"detail": case[0], "turns": case[1], "tokens": tokens(*case)}) for case in cases()]
    listed = ",\n".join(lines)
    (HERE / f"{name}.json").write_text(
        f'{{"transformers": "{transformers.__version__}", "cases": [\n{listed}\n]}}\n'
    )

    model = transformers.AutoModel.from_pretrained(REPOS[name], dtype=torch.float32)

    @torch.inference_mode()
    def rows(detail):
        image = Image.open(PICTURES[name][detail]).convert("RGB")
        tiles = processor.image_processor([[image]], return_tensors="pt", **DETAILS[detail]).pixel_values[0]
        encoded = [model.connector(model.vision_model(tile[None]).last_hidden_state)[0] for tile in tiles]
        return torch.cat(encoded)[::ROW_STEP].numpy().astype(np.float16)

    np.savez_compressed(HERE / f"{name}.npz", **{str(detail): rows(detail) for detail in PICTURES[name]})


if __name__ == "__main__":
    for name in REPOS:
        record(name)
