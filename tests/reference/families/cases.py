"""The prompts that every family is compared on, and the templates that both sides render them with."""

from tests.pictures import noise
from tests.real_templates import real_template
from tests.tiny import templates

# Parts of one user message. A pair is a picture's width and height.
PROMPTS = {
    "small": [(90, 70), "What is it?"],
    "landscape": [(451, 300), "What is it?"],
    "vga": [(640, 480), "What is it?"],
    "square": [(1000, 1000), "What is it?"],
    "tall": [(300, 1210), "What is it?"],
    "two": [(336, 336), (330, 700), "Which is larger?"],
    # MiniCPM-V's size for the first depends on double precision, and for the second on rounding a half.
    "rounding": [(256, 196), (170, 130), "Which is larger?"],
}

# With None, the model has no template, and gets the Vicuna format.
TEMPLATES = {
    "llava-1.5": None,
    "llava-1.6": None,
    "mobilevlm": None,
    "mobilevlm-v2": None,
    "minicpm-v-2.5": templates.CHATML,
    "minicpm-v-2.6": templates.CHATML,
    "qwen2-vl": templates.QWEN_VL,
    "qwen2.5-vl": templates.QWEN_VL,
    "qwen3-vl": templates.QWEN_VL,
    "qwen3.5": real_template("Qwen3.5-4B"),
    "gemma-3": templates.GEMMA3,
    "gemma-4": real_template("google-gemma-4-31B-it"),
    "gemma-4-e2b": real_template("google-gemma-4-31B-it"),
    "lfm2-vl": real_template("LFM2.5-VL"),
    "lfm3-vl": real_template("LFM3"),
    "internvl": templates.CHATML,
    "minicpm-v-4.6": templates.BARE_IMAGES,
    "minicpm-v-4.7": templates.SOME_LINE_BREAKS,
    "minicpm-ocr": templates.BARE_IMAGES,
    "pixtral": real_template("mistralai-Ministral-3-14B-Reasoning-2512"),
    "mistral-3": real_template("mistralai-Ministral-3-14B-Reasoning-2512"),
    "lightonocr": templates.BARE_IMAGES,
    "deepseek-ocr": templates.NO_TURNS,
    "deepseek-ocr-2": templates.NO_TURNS,
}


def parts(name):
    return [part if isinstance(part, str) else noise(sum(part), *part) for part in PROMPTS[name]]


def pictures(name):
    return [part for part in parts(name) if not isinstance(part, str)]


def default_detail(family):
    """The detail that is the model's own processor with its default settings."""
    return "auto" if family.startswith("gemma-4") else "high"
