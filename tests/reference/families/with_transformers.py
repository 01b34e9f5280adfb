"""Tiny checkpoints of the families that transformers implements, and what transformers makes of a prompt.

Each function writes a checkpoint, and returns its processor. The sizes of pictures, tiles and patches are the
published models'.
"""

import json
from functools import partial

import tokenizers
import torch
import transformers
from PIL import Image

from tests.reference.families.recipes import HEAD
from tests.store.torch_checkpoints import (
    CLIP,
    PINPOINTS,
    TEXT,
    VISION,
    WIDTH,
    byte_pair_vocabulary,
    sentencepiece_vocabulary,
)

VICUNA = (
    "<s>A chat between a curious user and an artificial intelligence assistant. The assistant gives helpful, "
    "detailed, and polite answers to the user's questions. USER: {} ASSISTANT:"
)
CHATML_TAGS = ["<|im_start|>", "<|im_end|>", "<|endoftext|>"]
_TEXT = TEXT | {"head_dim": HEAD, "max_position_embeddings": 8192, "bos_token_id": 1, "eos_token_id": 2}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def sentencepiece_tokenizer(folder, tags=(), *, space_prefix=True, **names):
    """Reads text as SentencePiece does, which puts a space before each run of text between control tokens."""
    sentencepiece_vocabulary(folder, [*tags, *names.values()])
    backend = transformers.LlamaTokenizer.from_pretrained(folder).backend_tokenizer
    steps = [tokenizers.normalizers.Prepend("▁")] * space_prefix + [tokenizers.normalizers.Replace(" ", "▁")]
    backend.normalizer, backend.pre_tokenizer = tokenizers.normalizers.Sequence(steps), None
    backend.post_processor = None
    backend.add_special_tokens([*tags, *names.values()])
    ends = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>"}
    names |= {f"tag_{index}_token": tag for index, tag in enumerate(tags)}
    return transformers.TokenizersBackend(tokenizer_object=backend, extra_special_tokens=names, **ends)


def byte_pair_tokenizer(folder, tags=(), **names):
    byte_pair_vocabulary(folder, [*tags, *names.values()])
    # With no auto_map, Qwen3.5 would get its own way of splitting text, and the converter would not know it.
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"auto_map": {"AutoTokenizer": [None, "a.B"]}}))
    return transformers.TokenizersBackend.from_pretrained(folder, extra_special_tokens=names)


def llava(folder, *, any_resolution):
    tokenizer = sentencepiece_tokenizer(folder, image_token="<image>")
    name = "LlavaNext" if any_resolution else "Llava"
    text = TEXT | {"model_type": "llama", "vocab_size": len(tokenizer)}
    grids = {"image_grid_pinpoints": PINPOINTS} if any_resolution else {}
    vision = CLIP | {"model_type": "clip_vision_model"}
    _save(folder, name, text, vision, image_token_index=tokenizer.image_token_id, **grids)
    # LLaVA-1.5's makers pad a picture. Without do_pad, transformers would crop it.
    images = getattr(transformers, f"{name}ImageProcessorPil")(size=336, crop_size=336, do_pad=True, **grids)
    counting = {
        "patch_size": 14,
        "num_additional_image_tokens": 1,
        "vision_feature_select_strategy": "default",
    }
    return getattr(transformers, f"{name}Processor")(images, tokenizer, **counting)


def qwen(folder, name, *, value_heads=2):
    tags = {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
    tags |= {"image": "<|image_pad|>", "video": "<|video_pad|>"}
    tokenizer = byte_pair_tokenizer(folder, ["<think>", "</think>", *tags.values()])
    ids = {f"{role}_token_id": tokenizer.convert_tokens_to_ids(tag) for role, tag in tags.items()}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
    text = _TEXT | {"vocab_size": len(tokenizer), "rope_parameters": rope}
    vision = {
        "depth": 4,
        "num_heads": 2,
        "hidden_size": 32,
        "intermediate_size": 64,
        "out_hidden_size": WIDTH,
    }
    settings = {"size": {"shortest_edge": 56**2, "longest_edge": 16384 * 28**2}}
    if name == "Qwen2VL":
        vision = {"depth": 3, "num_heads": 2, "embed_dim": 32, "hidden_size": WIDTH}
    elif name == "Qwen2_5_VL":
        vision |= {"fullatt_block_indexes": [1, 3]}
    else:
        settings = _HALVES | {"size": {"shortest_edge": 256**2, "longest_edge": 4096**2}, "patch_size": 16}
        rope |= {"mrope_interleaved": True, "mrope_section": [6, 5, 5]}
        vision |= {"depth": 2, "deepstack_visual_indexes": [0] if name == "Qwen3VL" else []}
    if name == "Qwen3_5":
        text = _qwen35_text(tokenizer, value_heads)
    _save(folder, name, text, vision, **ids)
    images = transformers.Qwen2VLImageProcessorPil(**settings)
    images.save_pretrained(folder)
    kind = "Qwen3VL" if name == "Qwen3_5" else name
    return getattr(transformers, f"{kind}Processor")(images, tokenizer, transformers.Qwen2VLVideoProcessor())


def _qwen35_text(tokenizer, value_heads=2):
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    rope |= {"mrope_interleaved": True, "mrope_section": [3, 3, 2]}
    text = _TEXT | {"vocab_size": len(tokenizer), "rope_parameters": rope}
    text |= {"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2}
    text |= {f"linear_{part}_head_dim": HEAD for part in ("key", "value")}
    return text | {"linear_num_key_heads": 2, "linear_num_value_heads": value_heads}


def minicpm(folder, name):
    tags = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    for part in ("image", "slice", "image_id"):
        tags |= {f"{part}_start_token": f"<{part}>", f"{part}_end_token": f"</{part}>"}
    tokenizer = byte_pair_tokenizer(folder, ["<think>", "</think>"], **tags)
    ids = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("image", "video")}
    if name == "MiniCPMV4_7":
        marks = "image_start", "image_end", "slice_start", "slice_end"
        ids |= {f"{mark}_id": getattr(tokenizer, f"{mark}_token_id") for mark in marks}
        ids["newline_id"] = tokenizer.encode("\n")[0]
    vision = VISION | {"image_size": 980, "patch_size": 14}
    _save(folder, name, _qwen35_text(tokenizer), vision, insert_layer_id=1, tie_word_embeddings=False, **ids)
    kind = "MiniCPMV4_6" if name == "MiniCPMV4_7" else name
    images, videos = (getattr(transformers, f"{kind}{media}Processor")() for media in ("Image", "Video"))
    images.save_pretrained(folder)
    return getattr(transformers, f"{name}Processor")(images, videos, tokenizer)


def pixtral(folder, name):
    """Pixtral 12B is a "Llava". Mistral's later models, and LightOnOCR, merge 2 x 2 patches."""
    side, patch, merge = (1024, 16, 1) if name == "Llava" else (1540, 14, 2)
    vision = VISION | {"model_type": "pixtral", "hidden_size": 2 * HEAD, "hidden_act": "silu"}
    vision |= {"image_size": side, "patch_size": patch}
    tags = {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"}
    if name == "LightOnOcr":
        tags = dict(zip(tags, ("<|image_pad|>", "<|vision_pad|>", "<|vision_end|>"), strict=True))
    turns = ["[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[THINK]", "[/THINK]"]
    tokenizer = byte_pair_tokenizer(folder, turns, **tags)
    text = _TEXT | {
        "model_type": "qwen3" if name == "LightOnOcr" else "mistral",
        "vocab_size": len(tokenizer),
    }
    settings = {"image_token_id": tokenizer.image_token_id, "tie_word_embeddings": False}
    if name == "Llava":
        settings |= {"vision_feature_layer": -1, "vision_feature_select_strategy": "full"}
    else:
        settings["spatial_merge_size"] = merge
    _save(folder, name, text | {"sliding_window": None}, vision, **settings)
    images = transformers.PixtralImageProcessorPil(size={"longest_edge": side}, patch_size=patch * merge)
    images.save_pretrained(folder)
    processor = transformers.LightOnOcrProcessor if name == "LightOnOcr" else transformers.PixtralProcessor
    return processor(images, tokenizer, patch_size=patch, spatial_merge_size=merge)


def gemma_3(folder):
    tags = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    }
    tokenizer = sentencepiece_tokenizer(
        folder, ["<start_of_turn>", "<end_of_turn>"], space_prefix=False, **tags
    )
    # llama.cpp knows that every sixth layer attends in full.
    text = _TEXT | {"vocab_size": len(tokenizer), "num_hidden_layers": 6, "sliding_window": 300}
    text |= {"query_pre_attn_scalar": HEAD, "tie_word_embeddings": True}
    vision = VISION | {"num_hidden_layers": 1, "image_size": 896, "patch_size": 14, "vision_use_head": False}
    ids = {f"{role}_index": tokenizer.convert_tokens_to_ids(tag) for role, tag in tags.items()}
    _save(folder, "Gemma3", text, vision, **ids)
    images = transformers.Gemma3ImageProcessorPil(size={"height": 896, "width": 896}, **_HALVES)
    images.save_pretrained(folder)
    return transformers.Gemma3Processor(images, tokenizer)


def gemma_4(folder, *, e2b):
    tags = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    others = ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|think|>", "<|video|>"]
    sounds = {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    tokenizer = sentencepiece_tokenizer(folder, others, space_prefix=False, **tags, **sounds)
    tokenizer.save_pretrained(folder)
    text = _TEXT | {"vocab_size": len(tokenizer), "global_head_dim": 2 * HEAD, "sliding_window": 300}
    text |= {"layer_types": ["sliding_attention", "full_attention"], "final_logit_softcapping": 30.0}
    text |= {"tie_word_embeddings": True, "vocab_size_per_layer_input": len(tokenizer)}
    if e2b:
        # llama.cpp knows by this width that its images are causal.
        text |= {"hidden_size": 1536, "hidden_size_per_layer_input": HEAD, "use_double_wide_mlp": True}
        text |= {"layer_types": 2 * text["layer_types"], "num_hidden_layers": 4, "num_kv_shared_layers": 2}
    else:
        text |= {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
        text |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    vision = VISION | {"num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": 16}
    vision |= {"use_clipped_linears": e2b, "standardize": not e2b}
    ids = {f"{role}_id": tokenizer.convert_tokens_to_ids(tag) for role, tag in tags.items()}
    _save(folder, "Gemma4", text, vision, **ids)
    images = transformers.Gemma4ImageProcessorPil()
    images.save_pretrained(folder)
    audio, videos = transformers.Gemma4AudioFeatureExtractor(), transformers.Gemma4VideoProcessor()
    return transformers.Gemma4Processor(audio, images, tokenizer, videos)


def lfm2_vl(folder):
    tags = ["<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>"]
    tags += [f"<|img_row_{row}_col_{column}|>" for row in range(1, 11) for column in range(1, 11)]
    tokenizer = byte_pair_tokenizer(folder, tags)
    text = TEXT | {
        "vocab_size": len(tokenizer),
        "layer_types": ["conv", "full_attention"],
        "tie_word_embeddings": True,
    }
    text |= {"block_ff_dim": TEXT["intermediate_size"], "block_auto_adjust_ff_dim": False}
    text |= {"architectures": ["Lfm2ForCausalLM"]}
    vision = VISION | {"model_type": "siglip2_vision_model", "vision_use_head": False}
    image_token = tokenizer.convert_tokens_to_ids("<image>")
    _save(folder, "Lfm2Vl", text, vision, image_token_id=image_token, projector_hidden_size=64)
    images = transformers.Lfm2VlImageProcessor()
    images.save_pretrained(folder)
    return transformers.Lfm2VlProcessor(images, tokenizer)


def lfm3_vl(folder):
    tags = {f"{part}_token": f"<|{part}|>" for part in ("image", "video", "vision_start", "vision_end")}
    tokenizer = byte_pair_tokenizer(folder, ["<think>", "</think>"], **tags)
    text = _TEXT | {"vocab_size": len(tokenizer), "pad_token_id": None, "tie_word_embeddings": True}
    text |= {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "sliding_attention"]}
    vision = VISION | {"hidden_size": 2 * HEAD, "num_key_value_heads": 1}
    settings = {f"{role}_id": tokenizer.convert_tokens_to_ids(tag) for role, tag in tags.items()}
    # The published config has these two, which transformers takes for granted and the converter reads.
    settings |= {"downsample_factor": 2, "projector_layer_norm_eps": 1e-6}
    _save(folder, "Lfm3Vl", text, vision, projector_hidden_size=64, **settings)
    size = {"shortest_edge": 256**2, "longest_edge": 4096**2}
    images = transformers.Qwen2VLImageProcessorPil(size=size, patch_size=16, resample=2, **_HALVES)
    images.save_pretrained(folder)
    return transformers.Lfm3VlProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor())


def internvl(folder):
    tags = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    tokenizer = sentencepiece_tokenizer(folder, CHATML_TAGS, video_token="<video>", **tags)
    text = TEXT | {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "vocab_size": len(tokenizer)}
    vision = VISION | {"architectures": ["InternVisionModel"], "attention_bias": True, "num_hidden_layers": 4}
    ids = {"image_token_id": tokenizer.context_image_token_id, "tie_word_embeddings": False}
    _save(folder, "InternVL", text | {"max_position_embeddings": 8192}, vision, **ids)
    colours = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    images = transformers.GotOcr2ImageProcessorPil(size={"height": 448, "width": 448}, **colours)
    images.save_pretrained(folder)
    return transformers.InternVLProcessor(images, tokenizer, transformers.InternVLVideoProcessor())


def _save(folder, name, text, vision, **settings):
    config = getattr(transformers, f"{name}Config")(text_config=text, vision_config=vision, **settings)
    getattr(transformers, f"{name}ForConditionalGeneration")(config).save_pretrained(folder)


def reference(folder, processor, template):
    """Returns a function from a message's parts to its token ids, image embeddings and last logits."""
    architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
    model = getattr(transformers, architecture).from_pretrained(folder, dtype=torch.float32)
    inputs = {}
    model.model.language_model.register_forward_pre_hook(
        lambda _, __, given: inputs.update(given), with_kwargs=True
    )

    def run(parts):
        pictures = [Image.fromarray(part) for part in parts if not isinstance(part, str)]
        batch = processor(
            images=pictures,
            text=_text(processor, template, parts),
            add_special_tokens=False,
            return_tensors="pt",
        )
        logits = model(**batch, logits_to_keep=1).logits[0, -1]
        is_image = _image_rows(processor, batch["input_ids"][0], model.config)
        embeddings = [inputs["inputs_embeds"][0, is_image], *(inputs.get("deepstack_visual_embeds") or [])]
        if isinstance(processor, transformers.MiniCPMV4_7Processor):
            # A line break after a picture is an image token in a prompt, but is no part of its encoding.
            is_image |= is_image.roll(1) & (batch["input_ids"][0] == model.config.newline_id)
        return batch["input_ids"][0].masked_fill(is_image, -1), torch.cat(embeddings, 1), logits

    return run


def _image_rows(processor, ids, config):
    """Some projectors also write the rows of the tokens around an image's rows or slices."""
    is_image = ids == config.image_token_id
    if isinstance(processor, transformers.PixtralProcessor):
        is_image |= ids == processor.image_break_token_id
    if isinstance(processor, transformers.MiniCPMV4_7Processor):
        is_image |= torch.isin(
            ids, torch.tensor([config.image_start_id, config.image_end_id, config.slice_end_id])
        )
        is_image |= (ids == config.slice_start_id) | (ids.roll(-1) == config.slice_start_id)
    return is_image


def _text(processor, template, parts):
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts
    ]
    if type(processor).__name__.startswith(("Llava", "InternVL", "UnlimitedOcr", "DeepseekOcr2")):
        # Their published templates write a new line after each image. Most GGUF files have plainer ones.
        content = "".join(part if isinstance(part, str) else processor.image_token + "\n" for part in parts)
    if template is None:
        return VICUNA.format(content)
    messages = [{"role": "user", "content": content}]
    settings = {"add_generation_prompt": True, "tokenize": False, "enable_thinking": False}
    return processor.tokenizer.apply_chat_template(messages, chat_template=template, **settings)


CHECKPOINTS = {
    "llava-1.5": partial(llava, any_resolution=False),
    "llava-1.6": partial(llava, any_resolution=True),
    "qwen2-vl": partial(qwen, name="Qwen2VL"),
    "qwen2.5-vl": partial(qwen, name="Qwen2_5_VL"),
    "qwen3-vl": partial(qwen, name="Qwen3VL"),
    "qwen3.5": partial(qwen, name="Qwen3_5"),
    "gemma-3": gemma_3,
    "gemma-4": partial(gemma_4, e2b=False),
    "gemma-4-e2b": partial(gemma_4, e2b=True),
    "lfm2-vl": lfm2_vl,
    "lfm3-vl": lfm3_vl,
    "internvl": internvl,
    "minicpm-v-4.6": partial(minicpm, name="MiniCPMV4_6"),
    "minicpm-v-4.7": partial(minicpm, name="MiniCPMV4_7"),
    "minicpm-ocr": partial(minicpm, name="MiniCPMOcr"),
    "pixtral": partial(pixtral, name="Llava"),
    "mistral-3": partial(pixtral, name="Mistral3"),
    "lightonocr": partial(pixtral, name="LightOnOcr"),
}
