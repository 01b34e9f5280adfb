"""The chat templates that go by a name, for models whose files have none."""

from dataclasses import dataclass
from typing import Literal, TypeAlias


@dataclass(frozen=True)
class NamedFormat:
    source: str
    stop: tuple[str, ...] = ()


_VICUNA_SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)

ChatFormat: TypeAlias = Literal["vicuna", "mistral", "chatml"]
CHAT_FORMATS = {
    "vicuna": NamedFormat(
        "{% if messages[0].role != 'system' %}" + _VICUNA_SYSTEM + " {% endif %}"
        "{% for m in messages %}{% if m.role == 'system' %}{{ m.content + ' ' }}"
        "{% elif m.role == 'user' %}{{ 'USER: ' + m.content + ' ' }}"
        "{% else %}{{ 'ASSISTANT: ' + m.content + eos_token }}{% endif %}{% endfor %}ASSISTANT:",
        stop=("USER:", "ASSISTANT:"),
    ),
    "mistral": NamedFormat(
        "{% for m in messages %}{% if m.role == 'user' %}{{ '[INST] ' + m.content + ' [/INST]' }}"
        "{% elif m.role == 'assistant' %}{{ ' ' + m.content + eos_token }}{% endif %}{% endfor %}"
    ),
    "chatml": NamedFormat(
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
        "{{ '<|im_start|>assistant\n' }}",
        stop=("<|im_end|>",),
    ),
}
