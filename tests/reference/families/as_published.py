"""MobileVLM and MiniCPM-V, which transformers lacks, computed as their makers' published code describes.

The sources are mobilevlm/model/vision_projector.py and utils.py in Meituan-AutoML/MobileVLM, and MiniCPM-V's
resampler.py and image_processing_minicpmv.py. The towers and language models are transformers' own.
"""

import math
import re
from functools import partial

import numpy as np
import sentencepiece
import torch
import transformers
from PIL import Image
from timm.layers import LayerNormAct2d
from torch import nn
from torchvision.models.mobilenetv3 import InvertedResidual, InvertedResidualConfig

from tests.reference.families.with_transformers import VICUNA
from tests.store import torch_checkpoints
from tests.store.torch_checkpoints import VISION, WIDTH


def mobilevlm(folder, projector):
    text = torch_checkpoints.llava(folder, model_type="mobilevlm", projector=projector)
    return partial(_load_mobilevlm, folder, text, projector)


def _load_mobilevlm(folder, text, projector, weights):
    text.load_state_dict({name: weights[name] for name in text.state_dict()})
    tower = transformers.CLIPModel.from_pretrained(folder.parent / "clip").vision_model
    processor = transformers.LlavaImageProcessorPil(size=336, crop_size=336, do_pad=True)
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    project = partial(_PROJECTORS[projector], _under("model.mm_projector.", weights))

    def encode(picture):
        pixels = processor(Image.fromarray(picture), return_tensors="pt")["pixel_values"]
        return project(tower(pixels, output_hidden_states=True).hidden_states[-2][0, 1:])

    def run(parts):
        *pictures, question = parts
        first, *rest = (
            VICUNA.format("<image>\n" * len(pictures) + question).removeprefix("<s>").split("<image>")
        )
        items = [pieces.bos_id(), *pieces.encode(first)]
        for picture, following in zip(pictures, rest, strict=True):
            items += [encode(picture), *pieces.encode(following)]
        return _answer(text, items)

    return run


def _two_layers(weights, first, second, patches):
    """Returns a 1 x channels x 24 x 24 map."""
    hidden = nn.functional.gelu(patches @ weights[f"{first}.weight"].T + weights[f"{first}.bias"])
    return (hidden @ weights[f"{second}.weight"].T + weights[f"{second}.bias"]).T.reshape(1, -1, 24, 24)


def _ldp(weights, patches):
    features = _two_layers(weights, "model.mlp.1", "model.mlp.3", patches)
    for stride in (1, 2):
        shape = InvertedResidualConfig(WIDTH, 3, WIDTH, WIDTH, True, "HS", stride, 1, 1)
        block = InvertedResidual(shape, partial(LayerNormAct2d, act_layer=None))
        block.load_state_dict(_under(f"model.mb_block.{stride}.", weights))
        features = block(features)
    return features[0].flatten(1).T


def _ldp_2(weights, patches):
    pooled = nn.functional.adaptive_avg_pool2d(_two_layers(weights, "mlp.mlp.0", "mlp.mlp.2", patches), 12)
    kernel, bias = weights["peg.peg.0.weight"], weights["peg.peg.0.bias"]
    return (pooled + nn.functional.conv2d(pooled, kernel, bias, padding=1, groups=WIDTH))[0].flatten(1).T


_PROJECTORS = {"ldpnet": _ldp, "ldpnetv2": _ldp_2}


def minicpm(folder, version, model_type, queries):
    text = torch_checkpoints.minicpm(folder, version, model_type, queries)
    return partial(_load_minicpm, folder, text, version)


def _load_minicpm(folder, text, version, weights):
    text.load_state_dict(_under("llm.", weights))
    config = transformers.SiglipVisionConfig(**VISION, image_size=980, patch_size=14, vision_use_head=False)
    tower = transformers.SiglipVisionModel(config)
    tower.load_state_dict(_under("vpm.", weights))
    encode = partial(_encode_slice, tower, _under("resampler.", weights))
    tokenize, token = _minicpm_tokenizer(folder)
    opening, closing = ("<image>", "</image>") if version == 2.5 else ("<slice>", "</slice>")

    def run(parts):
        *pictures, question = parts
        items, pending = [], "<|im_start|>user\n"
        for index, picture in enumerate(pictures):
            overview, rows = slice_picture(Image.fromarray(picture))
            pending += "" if version == 2.5 else f"<image_id>{index}</image_id>"
            items += [*tokenize(pending), token("<image>"), encode(overview), token("</image>")]
            grid = []
            for row in rows:
                grid += [token("\n")] if grid else []
                grid += [item for tile in row for item in (token(opening), encode(tile), token(closing))]
            items += [token("<slice>"), *grid, token("</slice>")] if grid and version == 2.5 else grid
            pending = "\n"
        return _answer(text, items + tokenize(f"{pending}{question}<|im_end|>\n<|im_start|>assistant\n"))

    return run


def _minicpm_tokenizer(folder):
    """Functions from text to ids, and from one token's text to its id."""
    if not (folder / "tokenizer.model").exists():
        tokenizer = transformers.TokenizersBackend(tokenizer_file=str(folder / "tokenizer.json"))
        return tokenizer.encode, lambda text: tokenizer.encode(text)[0]
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))

    def tokenize(text):
        runs = enumerate(re.split("(<.*?>)", text))
        return [one for index, run in runs for one in ([pieces[run]] if index % 2 else pieces.encode(run))]

    return tokenize, lambda text: pieces[text.replace("\n", "<0x0A>")]


def slice_picture(image):
    """The overview, and the rows of slices."""
    n_slices = min(math.ceil(image.width * image.height / 448**2), 9)
    overview = image.resize(_slice_size(*image.size), Image.Resampling.BICUBIC)
    if n_slices <= 1:
        return overview, []
    counts = [count for count in (n_slices - 1, n_slices, n_slices + 1) if 1 < count <= 9]
    grids = [(x, count // x) for count in counts for x in range(1, count + 1) if count % x == 0]
    aspect = math.log(image.width / image.height)
    columns, rows = min(grids, key=lambda grid: abs(aspect - math.log(grid[0] / grid[1])))
    width, height = _slice_size(round(image.width / columns), round(image.height / rows))
    canvas = image.resize((columns * width, rows * height), Image.Resampling.BICUBIC)
    return overview, [
        [canvas.crop((x * width, y * height, (x + 1) * width, (y + 1) * height)) for x in range(columns)]
        for y in range(rows)
    ]


def _slice_size(width, height):
    """About 448 x 448 pixels in area, in whole patches."""
    new_height = int(448 / math.sqrt(width / height))
    return tuple(max(1, round(side / 14)) * 14 for side in (int(new_height * (width / height)), new_height))


def _encode_slice(tower, weights, image):
    pixels = torch.tensor(np.asarray(image) / 127.5 - 1, dtype=torch.float32).permute(2, 0, 1)
    patches = tower.embeddings.patch_embedding(pixels)
    y, x = (axis.flatten() for axis in torch.meshgrid(*map(torch.arange, patches.shape[1:]), indexing="ij"))
    # Each patch takes the position in a 70 x 70 table that its top left corner falls in.
    positions = tower.embeddings.position_embedding(
        70 * y // patches.shape[1] * 70 + 70 * x // patches.shape[2]
    )
    hidden = tower.post_layernorm(
        tower.encoder((patches.flatten(1).T + positions)[None]).last_hidden_state[0]
    )

    def norm(name, values):
        return nn.functional.layer_norm(
            values, [WIDTH], weights[f"{name}.weight"], weights[f"{name}.bias"], 1e-6
        )

    frequencies = 10000 ** -(torch.arange(WIDTH // 4) / (WIDTH // 4))
    waves = [wave(axis[:, None] * frequencies) for axis in (x, y) for wave in (torch.sin, torch.cos)]
    attention = nn.MultiheadAttention(WIDTH, WIDTH // 128)
    attention.load_state_dict(_under("attn.", weights))
    values = norm("ln_kv", hidden @ weights["kv_proj.weight"].T)
    attended, _ = attention(norm("ln_q", weights["query"]), values + torch.cat(waves, 1), values)
    return norm("ln_post", attended) @ weights["proj"]


def _under(prefix, weights):
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}


def _answer(text, items):
    """`items` are token ids, and images' embeddings."""
    table = text.get_input_embeddings().weight
    rows = torch.cat([table[[item]] if isinstance(item, int) else item for item in items])
    tokens = torch.tensor(
        [one for item in items for one in ([item] if isinstance(item, int) else [-1] * len(item))]
    )
    return tokens, rows[tokens < 0], text(inputs_embeds=rows[None]).logits[0, -1]


# Each writes a checkpoint, and returns a function that takes its weights and returns the reference.
CHECKPOINTS = {
    "mobilevlm": partial(mobilevlm, projector="ldpnet"),
    "mobilevlm-v2": partial(mobilevlm, projector="ldpnetv2"),
    "minicpm-v-2.5": partial(minicpm, version=2.5, model_type="llama", queries=96),
    "minicpm-v-2.6": partial(minicpm, version=2.6, model_type="qwen2", queries=64),
}
