"""Replies in the shapes of chat completions: whole, or chunk by chunk."""

import secrets
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict

import llamavision as lv
from llamavision.server.answers import Piece, total_usage
from llamavision.server.endpoint import Responder
from llamavision.server.errors import APIError
from llamavision.server.http.json_body import Json
from llamavision.server.protocols.fields import logprob_json
from llamavision.server.protocols.openai_chat.request import Chat
from llamavision.server.protocols.openai_common import arguments_text, error_body, server_sent_event


class Completion(Responder):
    def __init__(self, model_name: str, chat: Chat) -> None:
        self.is_streamed = chat.stream
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time())}
        self._head["model"] = model_name
        self._has_logprobs = chat.logprobs
        self._includes_usage = chat.stream_options.include_usage
        self._n_choices = chat.n
        self._opened: set[int] = set()
        self._n_calls: Counter[int] = Counter()
        self._replies: dict[int, lv.Reply] = {}

    def whole(self, replies: list[lv.Reply]) -> Json:
        choices = [
            self._choice(index, {"message": _message(reply)}, reply.logprobs or (), reply.finish_reason)
            for index, reply in enumerate(replies)
        ]
        counts = {"usage": _usage(total_usage(replies)), "timings": asdict(replies[0].timings)}
        return self._head | {"object": "chat.completion", "choices": choices, **counts}

    def piece(self, piece: Piece) -> bytes:
        index, event, opening = piece.index, piece.event, b""
        if index not in self._opened:
            self._opened.add(index)
            opening = self._chunk([self._choice(index, {"delta": {"role": "assistant", "content": ""}}, ())])
        if not isinstance(event, lv.Reply):
            return opening + self._chunk(
                [self._choice(index, {"delta": self._delta(index, event)}, piece.logprobs)]
            )
        self._replies[index] = event
        choice = self._choice(index, {"delta": {}}, piece.logprobs, event.finish_reason)
        return opening + self._chunk([choice], timings=asdict(event.timings)) + self._closing()

    def failure(self, error: APIError) -> bytes:
        return server_sent_event(error_body(error))

    def _delta(self, index: int, event: lv.ReasoningEvent | lv.TextEvent | lv.ToolCallEvent) -> Json:
        if isinstance(event, lv.ReasoningEvent):
            return {"reasoning_content": event.text}
        if isinstance(event, lv.TextEvent):
            return {"content": event.text}
        self._n_calls[index] += 1
        return {"tool_calls": [{"index": self._n_calls[index] - 1, **_call(event.call)}]}

    def _closing(self) -> bytes:
        if len(self._replies) < self._n_choices:
            return b""
        usage = total_usage([self._replies[index] for index in range(self._n_choices)])
        return (self._chunk([], usage=_usage(usage)) if self._includes_usage else b"") + b"data: [DONE]\n\n"

    def _chunk(self, choices: list[Json], **fields: Json) -> bytes:
        usage = {"usage": None} if self._includes_usage else {}
        return server_sent_event(
            self._head | {"object": "chat.completion.chunk", "choices": choices, **usage, **fields}
        )

    def _choice(
        self, index: int, content: Json, logprobs: Sequence[lv.TokenLogprob], finish: str | None = None
    ) -> Json:
        listed = (
            {"content": list(map(logprob_json, logprobs)), "refusal": None} if self._has_logprobs else None
        )
        return {"index": index, **content, "logprobs": listed, "finish_reason": finish}


def _message(reply: lv.Reply) -> Json:
    message: Json = {"role": "assistant", "content": reply.text, "refusal": None}
    message |= {"reasoning_content": reply.reasoning} if reply.reasoning else {}
    if reply.tool_calls:
        message |= {"content": reply.text or None, "tool_calls": list(map(_call, reply.tool_calls))}
    return message


def _call(call: lv.ToolCall) -> Json:
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": arguments_text(call)},
    }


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
            "reasoning_tokens": usage.reasoning_tokens,
            "accepted_prediction_tokens": usage.accepted_draft_tokens,
            "rejected_prediction_tokens": usage.draft_tokens - usage.accepted_draft_tokens,
        },
    }
