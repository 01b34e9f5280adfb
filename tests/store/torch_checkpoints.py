"""Tiny random checkpoints in the published layouts of LLaVA, MobileVLM and MiniCPM-V. Needs torch."""

import io
import json
import shutil

import sentencepiece
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from torch import nn

WIDTH, VISION_WIDTH = 128, 32
TEXT = {
    "hidden_size": WIDTH,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,  # As in Llama 2. With more, LLaVA does not get the Vicuna format.
    "rms_norm_eps": 1e-5,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
}
VISION = {
    "hidden_size": VISION_WIDTH,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
}
CLIP = VISION | {"image_size": 336, "patch_size": 14}
PINPOINTS = [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]
_CORPUS = [
    "A chat between a curious user and an artificial intelligence assistant gives helpful, polite answers.",
    "USER: What is in the picture, and which of the two is larger? ASSISTANT: The system thinks of a model.",
]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def llava(folder, *, model_type="llava", projector="mlp2x_gelu", anyres=False):
    """The authors' layout: torch files, and the name of a CLIP model. LLaVA-1.6 holds a trained copy."""
    text = _language_model("llama", sentencepiece_vocabulary(folder))
    tensors = text.state_dict() | _prefixed("model.mm_projector.", _PROJECTORS[projector]())
    clip = transformers.CLIPModel(transformers.CLIPConfig(vision_config=CLIP, text_config=VISION))
    clip.save_pretrained(folder.parent / "clip")
    config = text.config.to_dict() | {
        "model_type": model_type,
        "architectures": ["LlavaLlamaForCausalLM"],
        "mm_projector_type": projector,
        "mm_vision_tower": str(folder.parent / "clip"),
        "mm_vision_select_layer": -2,
        "image_aspect_ratio": "anyres" if anyres else "pad",
    }
    if anyres:
        config |= {"image_grid_pinpoints": PINPOINTS, "mm_patch_merge_type": "spatial_unpad"}
        tensors |= _prefixed("model.vision_tower.vision_tower.vision_model.", clip.vision_model)
        tensors["model.image_newline"] = torch.randn(WIDTH)
        (folder.parent / "clip" / "model.safetensors").unlink()
    _write_json(folder / "config.json", config)
    for number in (1, 2):
        shard = dict(list(tensors.items())[number - 1 :: 2])
        torch.save(shard, folder / f"pytorch_model-0000{number}-of-00002.bin")
    return text


def llava_hf(folder, name):
    """transformers' layout, as transformers itself saves it."""
    text_config = TEXT | {"model_type": "llama", "vocab_size": sentencepiece_vocabulary(folder)}
    config = getattr(transformers, f"{name}Config")(
        text_config=text_config, vision_config=CLIP | {"model_type": "clip_vision_model"}
    )
    model = getattr(transformers, f"{name}ForConditionalGeneration")(config)
    model.save_pretrained(folder)
    return model


def minicpm(folder, version, model_type, queries):
    """Like the real ones, it names code of its own, which must not be run."""
    tags = [
        "<image>",
        "</image>",
        "<slice>",
        "</slice>",
        "<image_id>",
        "</image_id>",
        "<|im_start|>",
        "<|im_end|>",
    ]
    text = _language_model(model_type, _VOCABULARIES[model_type](folder, tags))
    tokenizer = json.loads((folder / "tokenizer_config.json").read_text())
    tokenizer |= {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": [None, "custom.Custom"]}}
    _write_json(folder / "tokenizer_config.json", tokenizer)
    (folder / "custom.py").write_text("raise SystemExit('the code of the checkpoint was run')")

    vision = VISION | {"image_size": 980, "patch_size": 14}
    tower = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**vision, vision_use_head=False))
    resampler = nn.ModuleDict({f"ln_{name}": nn.LayerNorm(WIDTH) for name in ("q", "kv", "post")})
    resampler["kv_proj"] = nn.Linear(VISION_WIDTH, WIDTH, bias=False)
    resampler["attn"] = nn.MultiheadAttention(WIDTH, 1)
    resampler.query = nn.Parameter(torch.randn(queries, WIDTH))
    resampler.proj = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH**0.5)
    parts = {"llm.": text, "vpm.": getattr(tower, "vision_model", tower), "resampler.": resampler}
    tensors = {name: t for prefix, part in parts.items() for name, t in _prefixed(prefix, part).items()}
    save_file(tensors, folder / "model.safetensors")
    config = text.config.to_dict() | {
        "model_type": "minicpmv",
        "architectures": ["MiniCPMV"],
        "auto_map": {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"},
        "version": version,
        "query_num": queries,
        "image_size": 448,
        "vision_config": vision | {"model_type": "idefics2" if version == 2.5 else "siglip_vision_model"},
    }
    _write_json(folder / "config.json", config)
    return text


def qwen2_vl(folder):
    """An architecture that llama.cpp's main script takes whole."""
    tags = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|im_start|>"]
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [4, 6, 6]}
    text = TEXT | {"vocab_size": sentencepiece_vocabulary(folder, tags), "rope_parameters": rope}
    vision = {"depth": 3, "embed_dim": VISION_WIDTH, "hidden_size": WIDTH, "num_heads": 2}
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision)
    model = transformers.Qwen2VLForConditionalGeneration(config)
    model.save_pretrained(folder)
    _write_json(folder / "preprocessor_config.json", {"image_mean": [0.5] * 3, "image_std": [0.5] * 3})
    return model


def _language_model(model_type, vocab_size):
    config = transformers.AutoConfig.for_model(model_type, **TEXT, vocab_size=vocab_size)
    return transformers.AutoModelForCausalLM.from_config(config)


def sentencepiece_vocabulary(folder, tags=()):
    """Returns the vocabulary's size."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        control_symbols=list(tags),
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    _write_json(
        folder / "tokenizer_config.json",
        {"chat_template": CHATML, "add_bos_token": False} if "<|im_start|>" in tags else {},
    )
    return 400


def byte_pair_vocabulary(folder, tags):
    """llama.cpp's script takes only the byte-pair vocabularies that it knows, so this is a real one."""
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name), folder / name)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, chat_template=CHATML)
    tokenizer.add_tokens(tags, special_tokens=True)
    tokenizer.save_pretrained(folder)
    return len(tokenizer)


# transformers gives a Qwen2 model Qwen's way of splitting text, which the script knows only on Qwen's own.
_VOCABULARIES = {"llama": byte_pair_vocabulary, "qwen2": sentencepiece_vocabulary}


def _mlp(*before):
    return nn.Sequential(*before, nn.Linear(VISION_WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))


def _depthwise(bias):
    return nn.Conv2d(WIDTH, WIDTH, 3, groups=WIDTH, bias=bias)


def _mobile_block():
    squeeze = nn.ModuleDict({"fc1": nn.Conv2d(WIDTH, 32, 1), "fc2": nn.Conv2d(32, WIDTH, 1)})
    first = nn.Sequential(_depthwise(bias=False), nn.LayerNorm(WIDTH))
    last = nn.Sequential(nn.Conv2d(WIDTH, WIDTH, 1, bias=False), nn.LayerNorm(WIDTH))
    return nn.ModuleDict({"block": nn.Sequential(first, squeeze, last)})


def _ldp():
    blocks = nn.Sequential(nn.Identity(), _mobile_block(), _mobile_block())
    return nn.ModuleDict({"model": nn.ModuleDict({"mlp": _mlp(nn.Identity()), "mb_block": blocks})})


def _ldp2():
    parts = {"mlp": _mlp(), "peg": nn.Sequential(_depthwise(bias=True))}
    return nn.ModuleDict({name: nn.ModuleDict({name: part}) for name, part in parts.items()})


_PROJECTORS = {"mlp2x_gelu": _mlp, "ldpnet": _ldp, "ldpnetv2": _ldp2}


def _prefixed(prefix, module):
    return {prefix + name: tensor for name, tensor in module.state_dict().items()}


def _write_json(path, value):
    path.write_text(json.dumps(value))
