"""A valid request for every POST route, with as many fields as it takes."""

from tests.pictures import noise
from tests.server.running import CHAT, COUNT, ENDLESS, HELLO, about, data_url, encoded, png, refusal

RESPONSES = "/v1/responses"
PICTURE = png(noise(0, 8, 8))

_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "pattern": "a+"}}, "required": ["a"]}
_FUNCTION = {"name": "f", "description": "Does it.", "parameters": _SCHEMA}
_SAMPLING = dict.fromkeys(["seed", "temperature", "top_k", "top_p", "min_p"], 1)
_SAMPLING |= dict.fromkeys(["repeat_penalty", "frequency_penalty", "presence_penalty"], 1)

_CHAT = {
    "model": "any",
    "messages": [
        {"role": "system", "content": "Be brief.", "name": "a"},
        *about(data_url(PICTURE), detail="low"),
        {
            "role": "assistant",
            "content": [{"type": "text", "text": "A cat."}],
            "tool_calls": [
                {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": "a"}'}}
            ],
        },
        {"role": "tool", "tool_call_id": "1", "content": "Done."},
        {"role": "user", "content": "Why?"},
    ],
    "max_tokens": 3,
    "max_completion_tokens": 3,
    "n": 2,
    "stream": False,
    "stream_options": {"include_usage": True},
    "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": _SCHEMA}},
    "tools": [{"type": "function", "function": _FUNCTION}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "logit_bias": {"5": 1},
    "logprobs": True,
    "top_logprobs": 1,
    "stop": ["\n"],
    **_SAMPLING,
}
_PARTS = [
    {"type": "input_image", "image_url": data_url(PICTURE), "detail": "low"},
    {"type": "input_file", "file_data": data_url(PICTURE), "pages": "1"},
    {"type": "input_text", "text": "What?"},
]
_RESPONSE = {
    "model": "any",
    "instructions": "Be brief.",
    "input": [
        {"role": "user", "content": _PARTS},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "A cat."}]},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": _PARTS[:1]},
    ],
    "max_output_tokens": 3,
    "stream": False,
    "text": {"format": {"type": "json_schema", "name": "a", "schema": _SCHEMA}},
    "tools": [{"type": "function", **_FUNCTION}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "f"}]},
    "reasoning": {"effort": "low"},
    "metadata": {"a": "b"},
    "top_logprobs": 1,
    "temperature": 1,
}
_OLLAMA = {
    "model": "any",
    "stream": False,
    "format": _SCHEMA,
    "think": "low",
    "logprobs": True,
    "options": {"num_predict": 3, "num_ctx": 2048, "stop": ["\n"], **_SAMPLING},
}
_OLLAMA_MESSAGES = [
    {"role": "user", "content": "What?", "images": [encoded(PICTURE)]},
    {
        "role": "assistant",
        "thinking": "Hm.",
        "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}],
    },
    {"role": "tool", "tool_name": "f", "content": "Done."},
]
_INPUTS = [
    "A cat.",
    {"text": "A dog."},
    data_url(PICTURE),
    {"image": encoded(PICTURE)},
    _CHAT["messages"][1]["content"][0],
]
_EMBED = {"model": "vectors", "input": _INPUTS, "truncate": True, "dimensions": 0}

# These need a server that has the model "any" and the embedder "vectors".
VALID = {
    CHAT: _CHAT,
    COUNT: _CHAT,
    RESPONSES: _RESPONSE,
    f"{RESPONSES}/input_tokens": _RESPONSE,
    "/api/chat": _OLLAMA | {"messages": _OLLAMA_MESSAGES, "tools": _CHAT["tools"]},
    "/api/generate": _OLLAMA | {"prompt": "What?", "system": "Be brief.", "images": [encoded(PICTURE)]},
    "/api/show": {"model": "any"},
    "/api/pull": {"model": "any", "stream": False},
    "/v1/embeddings": _EMBED | {"encoding_format": "base64"},
    "/api/embed": _EMBED,
    "/api/embeddings": {"model": "vectors", "prompt": data_url(PICTURE)},
    "/page/preview": {"file": data_url(PICTURE)},
}
# For the routes that generate. These run until they are stopped.
NEVER_ENDING = {
    CHAT: ENDLESS,
    RESPONSES: {"input": "Hello", "max_output_tokens": 30_000},
    "/api/chat": {"messages": HELLO, "options": {"num_predict": 30_000}},
    "/api/generate": {"prompt": "Hello", "options": {"num_predict": 30_000}},
}


def error_of(response, status):
    """The message of an error, which must have this status and its protocol's shape."""
    if not response.url.path.startswith("/api/"):
        return refusal(response, status).message
    assert response.status_code == status, response.text
    assert isinstance(response.json()["error"], str)
    return response.json()["error"]
