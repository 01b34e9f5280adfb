"""How models set their reasoning apart from their answers."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ReasoningFormat:
    # What goes before the reasoning, and between it and the answer. A model may vary the outer whitespace.
    opening: str
    closing: str
    # What opens an answer that has no reasoning, and what ends any answer, where the format has such marks.
    direct: str = ""
    answer_end: str = ""
    # What opens the assistant's turn, where some templates leave that to the model.
    turn: str = ""
    # The template variables that turn reasoning on and off, if the template has switches of its own.
    on: Mapping[str, object] = field(default_factory=dict)
    off: Mapping[str, object] = field(default_factory=dict)

    @property
    def start(self) -> str:
        return self.opening.strip()

    @property
    def end(self) -> str:
        return self.closing.strip()

    def is_opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.start)

    def is_closed_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith((self.end, self.direct or self.end))


@dataclass(frozen=True)
class PendingReasoning:
    """Says that a prompt ends before the answer begins: the model is reasoning, or may start to."""

    format: ReasoningFormat
    is_open: bool
    is_wanted: bool


_FORMATS = (
    # Qwen, GLM, DeepSeek and most others
    ReasoningFormat("<think>\n", "\n</think>\n\n"),
    # Gemma 4
    ReasoningFormat("<|channel>thought\n", "<channel|>"),
    # Mistral
    ReasoningFormat("[THINK]", "[/THINK]"),
    # Seed
    ReasoningFormat("<seed:think>", "</seed:think>", off={"thinking_budget": 0}),
    # MiniMax M3
    ReasoningFormat(
        "<mm:think>", "</mm:think>", on={"thinking_mode": "enabled"}, off={"thinking_mode": "disabled"}
    ),
    # Hunyuan 3
    ReasoningFormat("<think:opensource>", "</think:opensource>", on={"reasoning_effort": "high"}),
    # K2 Horizon, which has a tag for each effort
    *(ReasoningFormat(f"<ifm|{tag}>\n", f"</ifm|{tag}>") for tag in ("think", "think_fast", "think_faster")),
    # Apertus
    ReasoningFormat("<|inner_prefix|>", "<|inner_suffix|>"),
    # Apriel
    ReasoningFormat(
        "Here are my reasoning steps:\n", "\n[BEGIN FINAL RESPONSE]\n", answer_end="[END FINAL RESPONSE]"
    ),
    # Cohere
    *(
        ReasoningFormat(
            "<|START_THINKING|>",
            f"<|END_THINKING|><|START_{tag}|>",
            direct=f"<|START_{tag}|>",
            answer_end=f"<|END_{tag}|>",
            off={"reasoning_effort": "none"},
        )
        for tag in ("RESPONSE", "TEXT")
    ),
    # Kimi K3
    ReasoningFormat(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|><|open|>response<|sep|>",
        direct="<|open|>response<|sep|>",
        answer_end="<|close|>response<|sep|>",
    ),
    # gpt-oss
    ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
        direct="<|channel|>final<|message|>",
    ),
    # Solar
    ReasoningFormat(
        "<|think|>",
        "<|end|><|begin|>assistant<|content|>",
        direct="<|content|>",
        answer_end="<|end|>",
        off={"reasoning_effort": "minimal"},
    ),
    # Muse
    ReasoningFormat(
        " to=self<|message|>",
        "<|eom|><|start|>assistant to=user<|message|>",
        direct=" to=user<|message|>",
        off={"disable_reasoning": True},
    ),
    # Inkling
    ReasoningFormat(
        "<|content_thinking|>",
        "<|end_message|><|message_model|><|content_text|>",
        direct="<|content_text|>",
        answer_end="<|end_message|>",
        turn="<|message_model|>",
        off={"reasoning_effort": "none"},
    ),
)


def find_formats(template_text: str, special_tokens: Container[str]) -> list[ReasoningFormat]:
    """The formats that a template mentions, or failing that, those whose markers are special tokens."""
    mentioned = [
        form
        for form in _FORMATS
        if form.end in template_text or (form.start in template_text and form.direct in template_text)
    ]
    return mentioned or [f for f in _FORMATS if f.start in special_tokens and f.end in special_tokens]
