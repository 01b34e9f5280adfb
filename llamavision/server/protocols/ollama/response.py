"""A reply in Ollama's shapes: one object, or a line for each piece."""

from collections.abc import Sequence
from datetime import datetime, timezone

import llamavision as lv
from llamavision.server.answers import Piece
from llamavision.server.endpoint import Responder
from llamavision.server.errors import APIError, to_json
from llamavision.server.http.json_body import Json
from llamavision.server.protocols.fields import logprob_json
from llamavision.server.protocols.ollama.request import Chat, Request


class Response(Responder):
    stream_type = "application/x-ndjson"

    def __init__(self, model_name: str, request: Request) -> None:
        self.is_streamed = request.stream
        self._model_name = model_name
        self._is_chat = isinstance(request, Chat)
        self._n_calls = 0

    def loaded(self) -> Json:
        """The answer to a request with no prompt, which asks only that the model be loaded."""
        return self._object() | {"done": True, "done_reason": "load"}

    def whole(self, replies: list[lv.Reply]) -> Json:
        (reply,) = replies
        return self._object(reply.text, reply.reasoning, reply.tool_calls, reply.logprobs or ()) | _ending(
            reply
        )

    def piece(self, piece: Piece) -> bytes:
        event = piece.event
        line = self._object(
            event.text if isinstance(event, lv.TextEvent) else "",
            event.text if isinstance(event, lv.ReasoningEvent) else "",
            [event.call] if isinstance(event, lv.ToolCallEvent) else [],
            piece.logprobs,
        )
        return to_json(line | (_ending(event) if isinstance(event, lv.Reply) else {})) + b"\n"

    def failure(self, error: APIError) -> bytes:
        return to_json(error_body(error)) + b"\n"

    def _object(
        self,
        text: str = "",
        reasoning: str = "",
        calls: Sequence[lv.ToolCall] = (),
        logprobs: Sequence[lv.TokenLogprob] = (),
    ) -> Json:
        extras: Json = {"thinking": reasoning} if reasoning else {}
        extras |= {"tool_calls": list(map(self._call, calls))} if calls else {}
        content = (
            {"message": {"role": "assistant", "content": text, **extras}}
            if self._is_chat
            else {"response": text, **extras}
        )
        listed = {"logprobs": list(map(logprob_json, logprobs))} if logprobs else {}
        return {"model": self._model_name, "created_at": timestamp(), **content, **listed, "done": False}

    def _call(self, call: lv.ToolCall) -> Json:
        self._n_calls += 1
        return {
            "id": call.id,
            "function": {"index": self._n_calls - 1, "name": call.name, "arguments": call.arguments},
        }


def error_body(error: APIError) -> Json:
    return {"error": str(error)}


def timestamp() -> str:
    return datetime.now(timezone.utc).isoformat().replace("+00:00", "Z")


def _ending(reply: lv.Reply) -> Json:
    timings = reply.timings
    seconds = {
        "total": timings.total,
        "load": 0,
        "prompt_eval": timings.first_token,
        "eval": timings.generate,
    }
    return {
        "done": True,
        "done_reason": "length" if reply.finish_reason == "length" else "stop",
        "prompt_eval_count": reply.usage.prompt_tokens,
        "eval_count": reply.usage.completion_tokens,
        **{f"{name}_duration": round(value * 1e9) for name, value in seconds.items()},
    }
