"""The official client, against a server process."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest

import llamavision as lv
from tests.pictures import CAT, SMOLVLM
from tests.scripted import END
from tests.server.running import COUNT, ENDLESS, HELLO, about, data_url, in_process, picture, wait_until


@pytest.fixture
def create(server):
    def create(messages=HELLO, **fields):
        return server.client().chat.completions.create(model="any", messages=messages, **fields)

    return create


def content(completion):
    return completion.choices[0].message.content


def text_of(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def expected(twin, messages=HELLO, **options):
    return twin.generate(messages, **options).text.removeprefix(" ")


def test_a_plain_answer_is_the_librarys(create, twin):
    messages = about(picture(1))
    completion, prompt = create(messages, max_tokens=12), twin.prepare(messages)
    assert content(completion) == expected(twin, messages, max_tokens=12)
    assert (completion.choices[0].finish_reason, completion.model) == ("length", twin.files.model.stem)
    usage = completion.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (prompt.n_tokens, 12)
    assert usage.total_tokens == prompt.n_tokens + 12
    assert usage.prompt_tokens_details.image_tokens == prompt.image_tokens > 0
    assert (
        0 < completion.timings["preprocess"] < completion.timings["first_token"] < completion.timings["total"]
    )


def test_a_prediction_changes_no_answer_and_is_counted(serve, scripted, untimed):
    text = "abcdefghijklmnopqrstuvwxyz"
    client = serve(scripted([*text, END], doctags=True)).client()
    halves = [{"type": "text", "text": half} for half in (text[:13], text[13:])]
    n_accepted = []
    for given in text, halves, 7, "a" * 1_000_001:
        prediction = {"type": "content", "content": given}
        completion = client.chat.completions.create(model="any", messages=HELLO, prediction=prediction)
        assert content(completion) == text
        n_accepted.append(completion.usage.completion_tokens_details.accepted_prediction_tokens)
    assert n_accepted[0] == n_accepted[1] >= 15
    assert n_accepted[2:] == [0, 0]


def test_a_stream_adds_up_to_the_plain_answer(create, twin):
    messages = about(picture(2))
    chunks = list(create(messages, max_tokens=20, stream=True, stream_options={"include_usage": True}))
    assert text_of(chunks) == expected(twin, messages, max_tokens=20)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert len({chunk.id for chunk in chunks}) == 1
    *pieces, ending, counts = chunks
    assert len(pieces) > 5
    assert {(chunk.choices[0].finish_reason, chunk.usage) for chunk in pieces} == {(None, None)}
    assert (ending.choices[0].finish_reason, counts.choices) == ("length", [])
    assert (counts.usage.prompt_tokens, counts.usage.completion_tokens) == (
        twin.prepare(messages).n_tokens,
        20,
    )


def test_a_stream_has_no_empty_choices_unless_usage_is_asked_for(create):
    assert all(chunk.choices and chunk.usage is None for chunk in create(max_tokens=3, stream=True))


def test_several_images_and_turns(create, twin):
    history = [{"role": "developer", "content": "Be brief."}, *about(picture(3), picture(4, 100, 60))]
    first = create(history, max_tokens=6, response_format={"type": "json_object"})
    messages = [*history, first.choices[0].message.model_dump(), *about(picture(5), text="And this?")]
    second = create(messages, max_tokens=8)
    assert content(second) == expected(twin, messages, max_tokens=8)
    assert second.usage.prompt_tokens == twin.prepare(messages).n_tokens
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


@pytest.mark.parametrize(
    ("detail", "meaning"),
    [("low", "low"), ("auto", "auto"), ("high", "high"), ("original", "high"), (30, 30)],
)
def test_detail_decides_the_count(create, server, twin, detail, meaning):
    url = picture(6, 90, 90)
    prompt, messages = twin.prepare(about(url), detail=meaning), about(url, detail=detail)
    assert create(messages, max_tokens=1).usage.prompt_tokens == prompt.n_tokens
    counts = server.http.post(COUNT, json={"messages": messages}).json()
    assert (counts["input_tokens"], counts["image_tokens"]) == (prompt.n_tokens, prompt.image_tokens)


def test_llava_16_counts_its_tiles_and_row_breaks(tiny_files):
    files, messages = tiny_files("llava-1.6"), about(picture(7, 672, 672))
    with in_process(files) as server, lv.load(files, threads=1) as model:
        usage = server.client().chat.completions.create(model="any", messages=messages, max_tokens=1).usage
        assert usage.prompt_tokens_details.image_tokens == 5 * 576 + 48
        assert usage.prompt_tokens == model.prepare(messages).n_tokens > 2928


def test_a_schema(server):
    class Sighting(pydantic.BaseModel):
        animal: Literal["cat", "dog"]
        asleep: bool

    completions = server.client().chat.completions
    options = {"model": "any", "messages": about(picture(8)), "response_format": Sighting}
    answer = completions.parse(**options).choices[0]
    assert (type(answer.message.parsed), answer.finish_reason) == (Sighting, "stop")
    with completions.stream(**options) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == answer.message.parsed
    again = completions.create(
        model="any", messages=[*HELLO, answer.message.model_dump(warnings=False), *HELLO], max_tokens=1
    )
    assert again.usage.completion_tokens == 1


def test_a_json_object(create, twin):
    eager_to_end = {str(twin.tokenize("}")[0]): 100}
    assert json.loads(content(create(response_format={"type": "json_object"}, logit_bias=eager_to_end))) == {}
    with_schema = {"type": "json_object", "schema": {"const": {"a": 1}}}
    assert json.loads(content(create(response_format=with_schema))) == {"a": 1}


@pytest.mark.parametrize("stream", [False, True])
def test_stop(create, twin, stream):
    whole = expected(twin, max_tokens=40)
    word = next(letter for letter in whole[3:] if letter not in whole[:3] + "\ufffd ")
    for stop in (word, ["never", "", word]):
        answer = create(max_tokens=40, stop=stop, stream=stream)
        assert (text_of(answer) if stream else content(answer)) == whole.partition(word)[0]


@pytest.mark.parametrize(
    "options",
    [
        {"seed": 2},
        {"temperature": 0.4},
        {"top_p": 0.3},
        {"top_k": 2},
        {"min_p": 0.5},
        {"repeat_penalty": 50},
        {"frequency_penalty": -2},
        {"presence_penalty": -2},
        {"logit_bias": {65: 100}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_each_sampling_option_reaches_the_model(create, twin, options):
    base = {"temperature": 2, "seed": 1, "max_tokens": 60}
    answer = content(create(extra_body=base | options))
    assert answer == expected(twin, **base | options) != expected(twin, **base)


def test_either_name_for_max_tokens(create):
    for fields in [
        {"max_tokens": 3},
        {"max_completion_tokens": 3},
        {"max_tokens": 3, "max_completion_tokens": 3},
    ]:
        assert create(**fields).usage.completion_tokens == 3


def test_logprobs_come_once_each_whole_or_streamed(create, twin):
    reply, fields = twin.generate(HELLO, max_tokens=16, logprobs=3), {"logprobs": True, "top_logprobs": 3}
    whole = create(max_tokens=16, **fields).choices[0].logprobs.content
    chunks = create(max_tokens=16, stream=True, **fields)
    for entries in (whole, [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content]):
        assert [bytes(entry.bytes) for entry in entries] == [entry.piece for entry in reply.logprobs]
        assert [e.logprob for e in entries] == pytest.approx([e.logprob for e in reply.logprobs], abs=0.01)
        assert [(len(e.top_logprobs), e.top_logprobs[0].bytes) for e in entries] == [
            (3, e.bytes) for e in entries
        ]
    assert create(max_tokens=1).choices[0].logprobs is None
    assert create(max_tokens=1, logprobs=True).choices[0].logprobs.content[0].top_logprobs == []


def test_models(server, twin):
    (model,) = server.client().models.list()
    assert (model.id, model.context_size) == (twin.files.model.stem, 4096)
    assert server.client().models.retrieve(model.id) == model
    with pytest.raises(openai.NotFoundError, match=model.id):
        server.client().models.retrieve("owner/other")


@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_gives_both_numbers(create, server, twin, stream):
    messages = about(picture(9), text="x" * 5000)
    needed = twin.prepare(messages).n_tokens
    with pytest.raises(openai.BadRequestError, match=f"{needed:,} .* 4,096") as caught:
        create(messages, stream=stream)
    error = caught.value
    assert (error.code, error.body["needed"], error.body["available"]) == (
        "context_length_exceeded",
        needed,
        4096,
    )
    assert server.http.post(COUNT, json={"messages": messages}).json()["input_tokens"] == needed


def test_401_413_and_429(tiny_files):
    flags = ["--max-body-bytes", "5000", "--max-pending", "1", "--context-size", "32768"]
    with in_process(tiny_files(), *flags, LLAMAVISION_API_KEY="sesame") as server:
        create = server.client("sesame").chat.completions.create
        with pytest.raises(openai.AuthenticationError):
            server.client("sesam").chat.completions.create(model="any", messages=HELLO)
        with pytest.raises(openai.APIStatusError, match="5,000 bytes") as caught:
            create(model="any", messages=about(picture(0, 1000, 1000)))
        assert caught.value.status_code == 413
        with create(model="any", stream=True, **ENDLESS), pytest.raises(openai.RateLimitError) as caught:
            create(model="any", messages=HELLO)
        assert caught.value.response.headers["retry-after"] == "1"
        patient = server.client("sesame").with_options(max_retries=20)
        assert patient.chat.completions.create(model="any", messages=HELLO, max_tokens=1).choices


@pytest.mark.long
def test_8_clients_make_200_requests_and_none_is_lost_or_crossed(create, server, twin):
    """Each answer must spell its own number, and have the count and first logprob of its own picture."""

    def request(number):
        schema = {
            "type": "json_schema",
            "json_schema": {"name": "n", "schema": {"const": f"number {number}"}},
        }
        fields = {"response_format": schema, "logprobs": True, "top_logprobs": 1}
        messages = about(picture(1000 + number), text="?" * (1 + number % 7))
        if number % 2:
            answer = create(messages, **fields)
            return messages, content(answer), answer.usage, answer.choices[0].logprobs.content[0]
        chunks = list(create(messages, stream=True, stream_options={"include_usage": True}, **fields))
        return messages, text_of(chunks), chunks[-1].usage, chunks[1].choices[0].logprobs.content[0]

    wait_until(lambda: server.metric("pending_requests") == 0)
    before = server.metric("requests_total", status="200")
    with ThreadPoolExecutor(8) as clients:
        results = list(clients.map(request, range(200)))
    for number, (messages, text, usage, first) in enumerate(results):
        alone = twin.generate(messages, max_tokens=1, logprobs=1)
        assert (json.loads(text), usage.prompt_tokens) == (f"number {number}", alone.usage.prompt_tokens)
        assert first.top_logprobs[0].logprob == pytest.approx(alone.logprobs[0].top[0].logprob, abs=0.01)
    assert server.metric("requests_total", status="200") == before + 200


def test_a_real_model_sees_the_picture(serve, smolvlm):
    messages = about(data_url(CAT.read_bytes()), text="What animal is this?", detail="low")
    create = serve(smolvlm, name=SMOLVLM).client().chat.completions.create
    # A computed prompt and a reused one are rounded differently, so both answers below reuse it.
    create(model="any", messages=messages, max_tokens=1)
    whole = create(model="any", messages=messages, max_tokens=12)
    assert "cat" in content(whole).lower()
    assert not content(whole).startswith(" ")
    assert text_of(create(model="any", messages=messages, max_tokens=12, stream=True)) == content(whole)
    assert (whole.model, whole.usage.prompt_tokens) == (SMOLVLM, smolvlm.prepare(messages).n_tokens)
