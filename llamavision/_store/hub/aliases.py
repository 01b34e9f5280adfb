"""Short names for models. docs/models.md says which have been run."""

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"

ALIASES = {
    "smolvlm-256m": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "smolvlm-500m": "HuggingFaceTB/SmolVLM-500M-Instruct",
    "smolvlm2-256m": "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
    "smolvlm2-2.2b": "ggml-org/SmolVLM2-2.2B-Instruct-GGUF:Q4_K_M",
    "granite-docling": "ibm-granite/granite-docling-258M",
    "qwen2-vl-2b": "ggml-org/Qwen2-VL-2B-Instruct-GGUF:Q4_K_M",
    "qwen2.5-vl-3b": "ggml-org/Qwen2.5-VL-3B-Instruct-GGUF:Q4_K_M",
    "qwen2.5-vl-7b": "ggml-org/Qwen2.5-VL-7B-Instruct-GGUF:Q4_K_M",
    "qwen3-vl-2b": "ggml-org/Qwen3-VL-2B-Instruct-GGUF:Q8_0",
    "gemma-3-4b": "ggml-org/gemma-3-4b-it-GGUF:Q4_K_M",
    "gemma-4-e2b": "ggml-org/gemma-4-E2B-it-GGUF:Q8_0",
    "llava-1.5-7b": "second-state/Llava-v1.5-7B-GGUF:Q4_K_M",
    "llava-1.6-7b": "cjpais/llava-1.6-mistral-7b-gguf:Q4_K_M",
    "minicpm-v-2.6": "openbmb/MiniCPM-V-2_6-gguf:Q4_K_M",
}

# About the GiB that each takes with the default settings, for `doctor`, which has no headers to read. They
# are worked out from each model's size and attention cache.
MEMORY_GIB = {
    "smolvlm-256m": 0.6,
    "smolvlm-500m": 1.1,
    "smolvlm2-256m": 0.6,
    "smolvlm2-2.2b": 3.5,
    "granite-docling": 0.7,
    "qwen2-vl-2b": 2.8,
    "qwen2.5-vl-3b": 3.8,
    "qwen2.5-vl-7b": 6.6,
    "qwen3-vl-2b": 3.7,
    "gemma-3-4b": 4.7,
    "gemma-4-e2b": 6.1,
    "llava-1.5-7b": 6.6,
    "llava-1.6-7b": 5.9,
    "minicpm-v-2.6": 6.1,
}
