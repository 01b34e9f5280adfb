"""Requests in the shapes that real apps send, with each answer read as its app reads it."""

import json
import socket
from datetime import datetime, timezone

import jsonschema
import numpy as np
import ollama
import pytest

import llamavision as lv
from tests.pictures import noise
from tests.scripted import BOTH, END, LOOK, WEATHER
from tests.server.running import CHAT, HELLO, about, data_url, encoded, png
from tests.tiny import build_family, templates
from tests.tiny.files import write_pair

PHOTO = png(noise(0, 48, 32))
SHOWN = [{"role": "user", "content": "What?", "images": [encoded(PHOTO)]}]
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, LOOK)]
TEXTS = ["a cat", "a rocket"]
PASSAGE = "a long passage " * 100
REASONING = ["Hm", " so.", "</think>", "\n\n"]


def closed(**properties):
    keys = {"required": [*properties], "additionalProperties": False}
    return {"type": "object", "properties": properties, **keys}


def strictly(schema):
    return {"type": "json_schema", "json_schema": {"name": "schema", "strict": True, "schema": schema}}


def post(server, path, **fields):
    response = server.http.post(path, json=fields)
    assert response.status_code == 200, response.text
    return response


def lines(response):
    assert response.status_code == 200, response.text
    return [json.loads(line) for line in response.content.splitlines()]


def joined(pieces, field="content"):
    return "".join(piece["message"].get(field) or "" for piece in pieces)


def calls_in(pieces):
    calls = [call["function"] for piece in pieces for call in piece["message"].get("tool_calls") or ()]
    return [(call["name"], call["arguments"]) for call in calls]


def own_answer(model, prompt="What?", **options):
    return model.generate(prompt, PHOTO, **{"max_tokens": 8} | options).text.removeprefix(" ")


def moment(text):
    """A time with no zone, which Go refuses, cannot be compared with the present."""
    return datetime.fromisoformat(text.replace("Z", "+00:00"))


def running(server):
    return {one["model"]: one for one in server.http.get("/api/ps").json()["models"]}


@pytest.fixture
def several(serve, tiny_files, embedder):
    """A server that loads its model "eyes" on demand, beside the embedder "vectors"."""
    return serve({"eyes": {"source": tiny_files(), "threads": 1, "context_size": 2048}, "vectors": embedder})


@pytest.fixture(scope="module")
def litellm(server):
    with pytest.MonkeyPatch.context() as patch:
        # Otherwise it downloads its price list, and asks Ollama's usual port about each model.
        patch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
        patch.setenv("OLLAMA_API_BASE", server.url)
        import litellm

        yield litellm


@pytest.mark.long
@pytest.mark.parametrize(
    ("provider", "prompt"), [("ollama", "### User:\nWhat?\n\n"), ("ollama_chat", "What?")]
)
def test_litellm_gets_the_librarys_answer(litellm, server, twin, provider, prompt):
    """Its providers in llms/ollama send no Content-Type, and the first writes its own turn markers."""
    messages = about(data_url(PHOTO), text="What?")
    fields = {"api_base": server.url, "max_tokens": 8, "temperature": 0, "frequency_penalty": 0}
    whole = litellm.completion(f"{provider}/any", messages, **fields)
    pieces = litellm.completion(f"{provider}/any", messages, stream=True, **fields)
    streamed = "".join(piece.choices[0].delta.content or "" for piece in pieces)
    assert whole.choices[0].message.content == streamed == own_answer(twin, prompt)
    assert whole.usage.completion_tokens == 8


@pytest.mark.long
def test_litellm_gets_the_librarys_vectors(litellm, several, embedder):
    """The request comes from llms/ollama/completion/handler.py."""
    answer = litellm.embedding("ollama/vectors", TEXTS, api_base=several.url)
    assert np.allclose([one["embedding"] for one in answer.data], embedder.embed_texts(TEXTS), atol=1e-6)


@pytest.mark.parametrize("headers", [{}, {"Content-Type": "application/x-www-form-urlencoded"}])
def test_json_that_is_not_labelled_as_json(server, twin, headers):
    """The examples in Ollama's docs/api.md use `curl -d`, which labels the body as a form."""
    body = {"model": "any", "prompt": "What?", "images": [encoded(PHOTO)], "options": {"num_predict": 8}}
    pieces = lines(server.http.post("/api/generate", content=json.dumps(body), headers=headers))
    assert "".join(piece["response"] for piece in pieces) == own_answer(twin)


def test_a_repeat_penalty_of_zero_is_no_penalty(server, twin):
    """Older releases of LiteLLM's llms/ollama send frequency_penalty under this name."""
    options = {"num_predict": 40, "repeat_penalty": 0}
    pieces = lines(post(server, "/api/chat", model="any", messages=SHOWN, options=options))
    assert joined(pieces) == own_answer(twin, max_tokens=40)


def test_a_role_may_have_capitals(server, twin):
    native = post(server, "/api/chat", messages=[SHOWN[0] | {"role": "User"}], options={"num_predict": 8})
    answer = server.ask([about(data_url(PHOTO), text="What?")[0] | {"role": "User"}], max_tokens=8).json()
    assert joined(lines(native)) == answer["choices"][0]["message"]["content"] == own_answer(twin)


def test_the_names_by_which_a_container_reaches_its_host(server, twin):
    """Open WebUI's config.py looks for Ollama at the first of these."""
    for host in ("host.docker.internal", "host.containers.internal", "jetson.local", socket.gethostname()):
        listed = server.http.get("/api/tags", headers={"Host": f"{host}:11434"})
        assert [one["model"] for one in lines(listed)[0]["models"]] == [twin.files.model.stem]


def test_open_webui_lists_loads_and_unloads(several):
    """The requests come from routers/ollama.py."""
    version = several.http.get("/api/version").json()["version"]
    assert len([int(part) for part in version.split(".")]) == 3
    listed = several.http.get("/api/tags").json()["models"]
    assert [(one["model"], one["name"]) for one in listed] == [("eyes", "eyes"), ("vectors", "vectors")]
    assert "eyes" not in running(several)
    post(several, "/api/chat", model="eyes", messages=HELLO, options={"num_predict": 1})
    assert moment(running(several)["eyes"]["expires_at"]) > datetime.now(timezone.utc)
    post(several, "/api/generate", model="eyes:latest", keep_alive=0, prompt="")
    assert "eyes" not in running(several)


@pytest.mark.parametrize("limit", [{"num_predict": 1000}, {"options": {"num_predict": 1000}}])
def test_open_webui_titles_a_chat(serve, scripted, limit):
    """The request comes from routers/tasks.py. Older releases of utils/payload.py put the limit on top."""
    server = serve(scripted([*REASONING, "Rain", END]))
    answer = post(server, "/api/chat", model="any", messages=HELLO, stream=False, **limit).json()
    assert (answer["message"]["content"], answer["done_reason"]) == ("Rain", "stop")


def test_open_webui_calls_tools_about_a_picture_with_no_text(caller):
    """It writes the turns in utils/payload.py, and tells the calls apart by index in utils/response.py."""
    asked, fields = [{"role": "user", "images": [encoded(PHOTO)]}], {"stream": True, "tools": TOOLS}
    first = lines(post(caller, "/api/chat", model="any", messages=asked, **fields))
    calls = [call for piece in first for call in piece["message"].get("tool_calls", ())]
    assert (calls_in(first), [call["function"]["index"] for call in calls]) == (BOTH, [0, 1])
    made = [{"index": call["function"].pop("index"), **call} for call in calls]
    results = [{"role": "tool", "content": "Rain. " * 50, "tool_call_id": call["id"]} for call in calls]
    turns = [*asked, {"role": "assistant", "content": "", "tool_calls": made}, *results]
    second = lines(post(caller, "/api/chat", model="any", messages=turns, **fields))
    assert second[-1]["prompt_eval_count"] > first[-1]["prompt_eval_count"] + 100


def test_open_webui_embeds_passages_that_are_too_long(several, embedder):
    """The request comes from retrieval/utils.py."""
    passages = [*TEXTS, PASSAGE]
    answer = post(several, "/api/embed", input=passages, model="vectors", truncate=True).json()
    assert np.allclose(answer["embeddings"], embedder.embed_texts(passages), atol=1e-6)


def test_paperless_gpt_reads_a_page(server, twin):
    """Its ocr/llm_provider.go sends this through langchaingo's llms/ollama, which joins the lines."""
    options = {"temperature": 0, "think": True, "num_predict": 8}
    pieces = lines(post(server, "/api/chat", model="any", messages=SHOWN, format="", options=options))
    assert joined(pieces) == own_answer(twin)
    assert moment(pieces[-1]["created_at"]) <= datetime.now(timezone.utc)
    assert {type(value) for name, value in pieces[-1].items() if name.endswith("_duration")} == {int}
    assert pieces[-1]["eval_count"] == 8


@pytest.mark.parametrize("top_k", [40, -1])
def test_n8n_analyses_a_picture_with_every_option(server, twin, top_k):
    """Its vendors/Ollama/actions/image/analyze.operation.js puts the whole form in `options`."""
    sampling = {"temperature": 0.8, "top_p": 0.7, "min_p": 0, "seed": 0, "repeat_penalty": 1.1}
    options = sampling | {"top_k": top_k, "num_predict": 8, "frequency_penalty": 0, "presence_penalty": 0}
    options |= {"system": "", "stop": "", "keep_alive": "5m", "format": "json", "repeat_last_n": 64}
    options |= {"num_ctx": 4096, "num_batch": 512, "num_gpu": -1, "main_gpu": 0, "num_thread": 0}
    options |= dict.fromkeys(["low_vram", "use_mlock", "vocab_only"], False)
    options |= {"use_mmap": True, "penalize_newline": True}
    answer = post(server, "/api/chat", model="any", messages=SHOWN, stream=False, options=options).json()
    assert answer["message"]["content"] == own_answer(twin, top_k=max(top_k, 0), **sampling)


ENTITIES = {"type": "array", "items": {"type": "string", "format": "entity_id"}}
THREE_NUMBERS = {"type": "array", "items": {"type": "number"}, "minItems": 3, "maxItems": 3}
# Each is a field's schema, what the model writes for the field, and what the app should get.
SELECTORS = [
    ({"type": "string", "format": "entity_id"}, "light.hall", "light.hall"),
    ({"type": "string", "format": "ISO 3166-1 alpha-2"}, "CH", "CH"),
    ({"type": "string", "format": "RFC 5646"}, "de-CH", "de-CH"),
    ({"type": "string", "format": "jinja2"}, "{{ 1 }}", "{{ 1 }}"),
    (THREE_NUMBERS | {"format": "RGB"}, [255, 0, 9], [255, 0, 9]),
    ({"type": "array", "items": {"type": "string", "enum": [*"ab"]}, "uniqueItems": True}, [*"aba"], [*"ab"]),
    ({"type": "object", "propertyNames": {"pattern": "^[a-z]+$"}}, {"hall": 1}, {"hall": 1}),
]


def home_assistant_chat(server, messages, **fields):
    fields |= {"stream": True, "keep_alive": -1, "options": {"num_ctx": 8192}, "think": False}
    return list(ollama.Client(server.url, trust_env=False).chat("any:latest", messages, **fields))


def test_home_assistant_pulls_a_name_that_is_not_listed(server):
    """The requests come from components/ollama/config_flow.py."""
    api = ollama.Client(server.url, trust_env=False)
    assert "qwen3:latest" not in {one["model"] for one in api.list()["models"]}
    assert api.pull("qwen3:latest").status == "success"


def test_home_assistant_converses_with_tools(caller):
    """The turns come from components/ollama/entity.py, and the tool's schema from helpers/llm.py."""
    script = {"type": "function", "function": {"name": "dim", "parameters": closed(lights=ENTITIES)}}
    asked = [{"role": "system", "content": "Run the house."}, *HELLO]
    first = home_assistant_chat(caller, asked, tools=[*TOOLS, script])
    assert (joined(first), joined(first, "thinking"), calls_in(first)) == ("Let me check.", "", BOTH)
    made = [{"function": {"name": name, "arguments": arguments}} for name, arguments in BOTH]
    result = {"role": "tool", "content": json.dumps({"data": "Rain. " * 50, "error": False})}
    turns = [*asked, {"role": "assistant", "tool_calls": made}, result, result]
    second = home_assistant_chat(caller, turns, tools=[*TOOLS, script])
    assert second[-1].prompt_eval_count > first[-1].prompt_eval_count + 100


@pytest.mark.parametrize(("schema", "written", "expected"), SELECTORS)
def test_home_assistant_fills_a_structure(serve, scripted, schema, written, expected):
    """Its components/ollama/ai_task.py parses the joined stream. The formats come from helpers/llm.py."""
    server = serve(scripted([*REASONING, json.dumps({"field": written}), END]))
    pieces = home_assistant_chat(server, SHOWN, format=closed(field=schema))
    assert json.loads(joined(pieces)) == {"field": expected}


def test_the_ollama_command(several):
    """These are the requests of list, pull, show, run, ps and stop, in cmd/cmd.go."""
    assert several.http.head("/").status_code == 200
    for listed in several.http.get("/api/tags").json()["models"]:
        assert len(listed["digest"]) >= 12
        assert moment(listed["modified_at"]) <= datetime.now(timezone.utc)
    pulled = post(several, "/api/pull", model="", name="eyes", username="", password="")
    assert lines(pulled) == [{"status": "success"}]
    blank = {"system": "", "template": "", "options": None}
    shown = post(several, "/api/show", model="", name="eyes", verbose=False, **blank).json()
    assert {"completion", "vision"} <= set(shown["capabilities"])
    assert shown["model_info"][shown["model_info"]["general.architecture"] + ".context_length"] == 2048
    post(several, "/api/generate", model="eyes", prompt="", suffix="", **blank)
    loaded = running(several)["eyes"]
    assert (len(loaded["digest"]) >= 12, loaded["size"] > 0, loaded["context_length"]) == (True, True, 2048)
    post(several, "/api/generate", model="eyes", prompt="", suffix="", keep_alive="0s", **blank)
    assert "eyes" not in running(several)


def test_frigate_learns_what_a_model_can_do(several, serve, load_tiny):
    """Its genai/plugins/llama_cpp.py reads the first two fields, and genai/plugins/openai.py the third."""
    blind = serve(load_tiny("text", context_size=512))
    for server, expected in [(several, (True, 2048, 2048)), (blind, (False, 512, 512))]:
        card = server.http.get("/v1/models").json()["data"][0]
        sees = "image" in card["architecture"]["input_modalities"]
        assert (sees, card["meta"]["n_ctx"], card["max_model_len"]) == expected


def test_frigate_learns_that_it_may_turn_reasoning_off(caller):
    """Its genai/plugins/llama_cpp.py sends enable_thinking only if the template in /props has that word."""
    name = caller.http.get("/v1/models").json()["data"][0]["id"]
    (props,) = lines(caller.http.get("/props", params={"model": name}))
    assert "enable_thinking" in props["chat_template"]
    assert props["chat_template_caps"]["supports_tools"]


def test_frigate_describes_88_frames(serve, load_tiny):
    """Its data_processing/post/review_descriptions.py picks this many for a context of 8,192."""
    frames = [png(noise(seed, 320, 180)) for seed in range(88)]
    model = load_tiny("qwen2-vl", context_size=8192, chat_template=templates.THINKING)
    schema = closed(potential_threat_level={"type": "integer", "minimum": 0, "maximum": 2})
    fields = {"context_size": 8192, "chat_template_kwargs": {"enable_thinking": False}}
    fields |= {"model": "any", "response_format": strictly(schema)}
    answer = post(serve(model), CHAT, messages=about(*map(data_url, frames)), **fields).json()
    jsonschema.validate(json.loads(answer["choices"][0]["message"]["content"]), schema)
    assert answer["usage"]["prompt_tokens"] > 88 * 320 * 180 / 1250


def test_frigate_through_ollamas_api(serve, scripted):
    """Its genai/plugins/ollama.py turns reasoning off if the model is shown to have it."""
    api = ollama.Client(serve(scripted([*REASONING, "Rain", END])).url, trust_env=False)
    assert "thinking" in api.show("any").get("capabilities")
    options = {"temperature": 0.5, "repeat_penalty": 1.05, "presence_penalty": 0.3}
    answer = api.generate("any", "What?", images=[PHOTO] * 3, options=options, think=False)
    assert (answer["response"], answer.thinking) == ("Rain", None)


def test_codex_calls_functions_beside_other_tools(caller):
    """The tools are those of tools/src/tool_spec.rs, and codex-api/src/sse/responses.rs reads the events."""
    tools = [{"type": "function", "strict": False, **function} for function in (WEATHER, LOOK)]
    tools += [
        {"type": "web_search", "external_web_access": False},
        {"type": "namespace", "name": "notes", "description": "", "tools": [tools[0] | {"name": "read"}]},
        {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark"}},
    ]
    fields = {"model": "any", "instructions": "Write code.", "tools": tools, "tool_choice": "auto"}
    fields |= {"parallel_tool_calls": True, "reasoning": {"summary": "auto"}, "text": {"verbosity": "low"}}
    fields |= {"store": False, "stream": True, "include": ["reasoning.encrypted_content"]}
    fields |= {"prompt_cache_key": "one", "client_metadata": {"thread": "one"}}

    def ask(items):
        stream = post(caller, "/v1/responses", input=items, **fields).content.splitlines()
        events = [json.loads(line[5:]) for line in stream if line.startswith(b"data:")]
        assert events[-1]["type"] == "response.completed"
        done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
        return done, events[-1]["response"]["usage"]

    text = [{"type": "input_text", "text": "Hello"}]
    asked = [{"type": "message", "role": role, "content": text} for role in ("developer", "user", "user")]
    (reasoning, message, *calls), usage = ask(asked)
    assert (reasoning["summary"], reasoning["content"][0]["text"]) == ([], "Hm so.")
    assert message["content"][0]["text"] == "Let me check."
    assert [(call["name"], json.loads(call["arguments"])) for call in calls] == BOTH
    assert usage["total_tokens"] == usage["input_tokens"] + usage["output_tokens"]
    outputs = ["Rain.", [{"type": "input_image", "image_url": data_url(PHOTO)}]]
    results = [
        {"type": "function_call_output", "call_id": call["call_id"], "output": output}
        for call, output in zip(calls, outputs, strict=True)
    ]
    _, usage = ask([*asked, reasoning | {"encrypted_content": None}, message, *calls, *results])
    assert usage["input_tokens_details"]["image_tokens"] > 0


TAGS = closed(tags={"type": "array", "items": {"type": "string"}})
AS_TAGS = strictly(TAGS)


def test_karakeep_gets_tags_from_a_model_that_reasons(serve, scripted):
    """Its packages/shared/inference.ts has a client for each API."""
    server = serve(scripted([*REASONING, '{"tags": ["', "cat", '"]}', END]))
    answer = server.ask(about(data_url(PHOTO), detail="low"), max_tokens=2048, response_format=AS_TAGS).json()
    assert json.loads(answer["choices"][0]["message"]["content"]) == {"tags": ["cat"]}
    schema = TAGS | {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    fields = {"format": schema, "stream": True, "options": {"num_ctx": 2048, "num_predict": 2048}}
    pieces = lines(post(server, "/api/generate", prompt="What?", images=[encoded(PHOTO)], **fields))
    assert json.loads("".join(piece["response"] for piece in pieces)) == {"tags": ["cat"]}


@pytest.mark.parametrize(
    ("in_file", "expected"),
    [
        ({}, {"temperature": 0.6, "top_p": 0.95}),
        ({"temp": 1.5, "top_k": 5}, {"temperature": 1.5, "top_k": 5}),
    ],
)
def test_karakeep_sends_no_temperature_and_reasoning_is_sampled(serve, tmp_path, in_file, expected):
    """Its packages/shared/inference.ts sends no seed either. One is added here to compare the settings."""
    language, projector = build_family("qwen2-vl")
    language.metadata["tokenizer.chat_template"] = templates.THINKING
    language.metadata |= {f"general.sampling.{name}": value for name, value in in_file.items()}
    files = write_pair(tmp_path, language, projector)
    server = serve([{"source": files, "threads": 1}])

    def reasoning(**fields):
        answer = server.ask(max_tokens=60, response_format=AS_TAGS, **fields).json()
        return answer["choices"][0]["message"]["reasoning_content"]

    assert len({reasoning() for _ in range(4)}) > 1
    with lv.load(files, threads=1) as model:
        own = model.generate("Hello", max_tokens=60, schema=TAGS, thinking=True, seed=1, **expected)
    assert reasoning(seed=1) == own.reasoning


def test_karakeep_embeds_a_note(several, embedder):
    """The request comes from workers/embeddingsWorker.ts."""
    answer = post(several, "/v1/embeddings", model="vectors", input=TEXTS, encoding_format="float").json()
    assert np.allclose([one["embedding"] for one in answer["data"]], embedder.embed_texts(TEXTS), atol=1e-6)
