"""Chat templates that give each family's format, and share its habits: some take only strings."""


def _content(image):
    """Jinja for a message that is a string or a list of typed parts."""
    return (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{% if part.type == 'image' %}" + image + "{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
        "{% endfor %}{% endif %}"
    )


def _chat(turn, opening, *, start=""):
    ending = "{% if add_generation_prompt %}{{ '" + opening + "' }}{% endif %}"
    return start + "{% for m in messages %}" + turn + "{% endfor %}" + ending


_BOS = "{{ bos_token }}"
_MODEL_ROLE = "{{ 'model' if m.role == 'assistant' else m.role }}{{ '\\n' }}"
_ALTERNATE = (
    "{% if (m.role == 'user') != (loop.index is odd) %}"
    "{{ raise_exception('Turns must alternate between user and assistant') }}{% endif %}"
)
_DEFAULT_SYSTEM = (
    "{% if messages[0].role != 'system' %}"
    "{{ '<|im_start|>system\\nYou are a helpful assistant.<|im_end|>\\n' }}{% endif %}"
)

# These join strings, so a list of parts makes them fail.
CHATML = _chat(
    "{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}", "<|im_start|>assistant\\n"
)
MINICPM = _chat("{{ '<用户>' + m.content.strip() + '<AI>' if m.role == 'user' else m.content.strip() }}", "")
MISTRAL = _chat(
    _ALTERNATE + "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else m.content + eos_token }}",
    "",
    start=_BOS,
)
# This one would print a list of parts as Python does.
LLAMA3 = _chat(
    "<|start_header_id|>{{ m.role }}<|end_header_id|>{{ '\\n\\n' }}{{ m.content | trim }}<|eot_id|>",
    "<|start_header_id|>assistant<|end_header_id|>\\n\\n",
    start=_BOS,
)
# As Llama 3.2 Vision's first template, this refuses a system message if there is a picture.
MLLAMA = _chat(
    "{% if messages[0].role == 'system' and m.content is not string %}"
    "{{ raise_exception('No system message') }}{% endif %}"
    "<|start_header_id|>{{ m.role }}<|end_header_id|>{{ '\\n\\n' }}" + _content("<|image|>") + "<|eot_id|>",
    "<|start_header_id|>assistant<|end_header_id|>\\n\\n",
    start=_BOS,
)

SMOLVLM = _chat(
    "{{ m.role | capitalize }}:{{ '' if m.content is not string and m.content[0].type == 'image' else ' ' }}"
    + _content("<image>")
    + "<end_of_utterance>{{ '\\n' }}",
    "Assistant:",
    start="<|im_start|>",
)
QWEN_VL = _chat(
    "<|im_start|>{{ m.role + '\\n' }}"
    + _content("<|vision_start|><|image_pad|><|vision_end|>")
    + "<|im_end|>{{ '\\n' }}",
    "<|im_start|>assistant\\n",
    start=_DEFAULT_SYSTEM,
)
# As LightOnOCR, which writes nothing around an image.
BARE_IMAGES = _chat(
    "<|im_start|>{{ m.role + '\\n' }}" + _content("<|image_pad|>") + "<|im_end|>{{ '\\n' }}",
    "<|im_start|>assistant\\n",
)
# A line break follows each image but the second, as MiniCPM-V 4.7 places a picture differently before one.
SOME_LINE_BREAKS = BARE_IMAGES.replace("<|image_pad|>", "<|image_pad|>{{ '\\n' if loop.index != 2 }}")
# As DeepSeek-OCR, which has no turns.
NO_TURNS = "{% for m in messages %}{{ m.content }}{% endfor %}"
LFM2 = _chat(
    "<|im_start|>{{ m.role + '\\n' }}" + _content("<image>") + "<|im_end|>{{ '\\n' }}",
    "<|im_start|>assistant\\n",
    start=_BOS,
)
# Gemma 3 has no system turn: that text opens the first user turn.
GEMMA3 = (
    "{% set system = messages[0].content if messages[0].role == 'system' else none %}"
    "{% set messages = messages if system is none else messages[1:] %}"
) + _chat(
    _ALTERNATE
    + "<start_of_turn>"
    + _MODEL_ROLE
    + "{% if loop.first and system %}"
    + "{{ system if system is string else system[0].text }}{{ '\\n\\n' }}{% endif %}"
    + _content("<start_of_image>")
    + "<end_of_turn>{{ '\\n' }}",
    "<start_of_turn>model\\n",
    start=_BOS,
)
GEMMA4 = _chat(
    "<|turn>" + _MODEL_ROLE + _content("<|image|>") + "<turn|>{{ '\\n' }}", "<|turn>model\\n", start=_BOS
)

# As Qwen3.5: it opens the model's reasoning unless told not to, and shows none from earlier turns.
THINKING = QWEN_VL + (
    "{% if add_generation_prompt %}"
    "{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '<think>\\n' }}{% endif %}"
)
