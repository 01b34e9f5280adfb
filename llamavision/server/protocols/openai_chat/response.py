"""A reply in OpenAI's shapes: whole, or chunk by chunk."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import llamavision as lv

Json = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Completion:
    """Builds one response. It drops the leading space that many models write, unless it continues a text."""

    def __init__(self, model_name: str, *, logprobs: bool, include_usage: bool, continues: bool) -> None:
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time())}
        self._head["model"] = model_name
        self._logprobs = logprobs
        self._include_usage = include_usage
        self._begun = continues
        self._logprobs_sent = 0

    def whole(self, reply: lv.Reply) -> Json:
        message = {"role": "assistant", "content": self._content(reply.text), "refusal": None}
        message |= {"reasoning_content": reply.reasoning} if reply.reasoning else {}
        choice = self._choice({"message": message}, reply.logprobs or (), reply.finish_reason)
        counts = {"usage": _usage(reply.usage), "timings": asdict(reply.timings)}
        return self._head | {"object": "chat.completion", "choices": [choice], **counts}

    def opening(self) -> Json:
        return self._chunk([self._choice({"delta": {"role": "assistant", "content": ""}}, ())])

    def piece(self, event: lv.StreamEvent, stream: lv.Stream) -> Json:
        if isinstance(event, lv.ReasoningEvent):
            delta = {"reasoning_content": event.text}
        else:
            delta = {"content": self._content(event.text)}
        return self._chunk([self._choice({"delta": delta}, stream.logprobs if self._logprobs else ())])

    def closing(self, reply: lv.Reply) -> list[Json]:
        choice = self._choice({"delta": {}}, reply.logprobs or (), reply.finish_reason)
        last = self._chunk([choice]) | {"timings": asdict(reply.timings)}
        return [last, self._chunk([]) | {"usage": _usage(reply.usage)}] if self._include_usage else [last]

    def _content(self, text: str) -> str:
        text, self._begun = text if self._begun else text.removeprefix(" "), True
        return text

    def _chunk(self, choices: list[Json]) -> Json:
        usage = {"usage": None} if self._include_usage else {}
        return self._head | {"object": "chat.completion.chunk", "choices": choices, **usage}

    def _choice(self, content: Json, so_far: Sequence[lv.TokenLogprob], finish: str | None = None) -> Json:
        """Each token's log-probability goes out once, with the first chunk after it is known."""
        logprobs = None
        if self._logprobs:
            fresh = so_far[self._logprobs_sent :]
            self._logprobs_sent += len(fresh)
            entries = [_logprob(entry) | {"top_logprobs": list(map(_logprob, entry.top))} for entry in fresh]
            logprobs = {"content": entries, "refusal": None}
        return {"index": 0, **content, "logprobs": logprobs, "finish_reason": finish}


def _logprob(entry: lv.TokenLogprob) -> Json:
    return {"token": entry.text, "bytes": list(entry.piece), "logprob": max(entry.logprob, _LOWEST_LOGPROB)}


def _usage(usage: lv.Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "image_tokens": usage.image_tokens,
            "text_tokens": usage.prompt_tokens - usage.image_tokens,
        },
        "completion_tokens_details": {
            "accepted_prediction_tokens": usage.accepted_draft_tokens,
            "rejected_prediction_tokens": usage.draft_tokens - usage.accepted_draft_tokens,
        },
    }
