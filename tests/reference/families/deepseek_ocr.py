"""Tiny checkpoints of DeepSeek-OCR. transformers has version 1 as Unlimited-OCR, which only adds tiles."""

import json
from functools import partial

import transformers

from tests.reference.families.with_transformers import byte_pair_tokenizer
from tests.store.torch_checkpoints import TEXT, VISION

# The converter reads its makers' config, and transformers another. This file replaces config.json for it.
PUBLISHED_CONFIG = "published_config.json"
_EXPERTS = {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
}


def checkpoint(folder, version):
    tokenizer = byte_pair_tokenizer(folder, image_token="<image>")
    # The converter takes version 2's numbers of heads for granted.
    name, width, heads = ("UnlimitedOcr", 64, 2) if version == 1 else ("DeepseekOcr2", 224, 14)
    text = TEXT | _EXPERTS | {"vocab_size": len(tokenizer), "num_key_value_heads": 4, "rms_norm_eps": 1e-6}
    sam = VISION | {"output_channels": 16, "downsample_channels": [32, width], "mlp_dim": 64}
    encoder = VISION | {"hidden_size": width, "num_attention_heads": heads, "num_hidden_layers": 4}
    if version == 2:
        encoder |= {"num_key_value_heads": 2, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    config = getattr(transformers, f"{name}Config")(
        text_config=text | {"mlp_layer_types": ["dense", "sparse"]},
        vision_config={"sam_config": sam, "encoder_config": encoder},
        image_token_id=tokenizer.image_token_id,
    )
    getattr(transformers, f"{name}ForConditionalGeneration")(config).save_pretrained(folder)
    (folder / PUBLISHED_CONFIG).write_text(json.dumps(_published_config(version, text, sam, encoder)))

    if version == 1:
        images = transformers.UnlimitedOcrImageProcessor(max_patches=9)
    else:
        images = transformers.DeepseekOcr2ImageProcessorPil()
    images.save_pretrained(folder)
    return getattr(transformers, f"{name}Processor")(images, tokenizer)


def _published_config(version, text, sam, encoder):
    def sizes(tower):
        names = {"width": "hidden_size", "layers": "num_hidden_layers", "heads": "num_attention_heads"}
        return {short: tower[name] for short, name in names.items()}

    vision = {"image_size": 1024, "width": {"sam_vit_b": sizes(sam)}}
    if version == 1:
        vision["width"]["clip-l-14-224"] = sizes(encoder) | {"image_size": 224, "patch_size": 14}
    else:
        vision["width"]["qwen2-0-5b"] = {"dim": encoder["hidden_size"]}
        vision |= {"layers": encoder["num_hidden_layers"], "intermediate_size": encoder["intermediate_size"]}
    text = text | {
        "architectures": ["DeepseekV2ForCausalLM"],
        "first_k_dense_replace": 1,
        "qk_rope_head_dim": 0,
    }
    architecture = "DeepseekOCRForCausalLM" if version == 1 else "DeepseekOCR2ForCausalLM"
    return {"architectures": [architecture], "language_config": text, "vision_config": vision}


CHECKPOINTS = {
    "deepseek-ocr": partial(checkpoint, version=1),
    "deepseek-ocr-2": partial(checkpoint, version=2),
}
