"""Tools, several answers and videos in chat completions, through the official client."""

import json

import openai
import pytest

import llamavision as lv
from tests.media.videos import counting_video
from tests.scripted import BOTH, LOOK, WEATHER
from tests.server.running import (
    COUNT,
    ENDLESS,
    HELLO,
    Sighting,
    about,
    data_url,
    picture,
    refusal,
    wait_until,
)

TOOLS = [{"type": "function", "function": function} for function in (WEATHER, LOOK)]


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]


def whole_and_streamed(server, **fields):
    """The two completions. The client puts the second together from its chunks."""
    chat, fields = server.client().chat.completions, {"model": "any", "messages": HELLO} | fields
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in chat.create(stream=True, stream_options={"include_usage": True}, **fields):
        list(state.handle_chunk(chunk))
    return chat.create(**fields), state.current_completion_snapshot


def test_calls_after_reasoning_and_text(caller):
    for completion in whole_and_streamed(caller, tools=TOOLS):
        (choice,) = completion.choices
        message = choice.message
        assert (message.reasoning_content, message.content) == ("Hm so.", "Let me check.")
        assert (calls_of(message), choice.finish_reason) == (BOTH, "tool_calls")
        assert len({call.id for call in message.tool_calls}) == 2
        assert completion.usage.completion_tokens_details.reasoning_tokens == 3


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"parallel_tool_calls": False}, BOTH[:1]),
        ({"tool_choice": "none"}, []),
        ({"tool_choice": TOOLS[0], "tools": [{"function": {"name": "weather"}}, TOOLS[1]]}, BOTH[:1]),
        ({"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS}}}, BOTH),
    ],
)
def test_which_calls_are_allowed(caller, fields, expected):
    completion = caller.client().chat.completions.create(
        model="any", messages=HELLO, **{"tools": TOOLS} | fields
    )
    assert [name for name, _ in calls_of(completion.choices[0].message)] == [name for name, _ in expected]


@pytest.mark.parametrize(("max_tokens", "expected"), [(11, []), (15, BOTH[:1])])
def test_a_call_that_is_cut_short_is_never_sent(caller, max_tokens, expected):
    for completion in whole_and_streamed(caller, tools=TOOLS, max_tokens=max_tokens):
        assert (completion.choices[0].finish_reason, calls_of(completion.choices[0].message)) == (
            "length",
            expected,
        )


def test_a_typed_call_and_its_result_with_a_picture(server, twin):
    chat, messages = server.client().chat.completions, about(picture(0))
    tools = [openai.pydantic_function_tool(Sighting)]
    choice = {"type": "function", "function": {"name": "Sighting"}}
    message = chat.parse(model="any", messages=messages, tools=tools, tool_choice=choice).choices[0].message
    (call,) = message.tool_calls
    assert isinstance(call.function.parsed_arguments, Sighting)
    assert message.content is None

    result = about(picture(1))[0] | {"role": "tool", "tool_call_id": call.id}
    usage = chat.create(model="any", messages=[*messages, message, result], tools=tools, max_tokens=1).usage
    ours = {"role": "assistant", "tool_calls": [call.model_dump()]}
    prompt = twin.prepare([*messages, ours, result], tools=[Sighting])
    assert (usage.prompt_tokens, usage.prompt_tokens_details.image_tokens) == (prompt.n_tokens, 8)


def test_a_tool_that_cannot_be_enforced_is_named(server):
    tools = [{"function": {"name": "odd", "parameters": {"properties": {"a": {"not": {}}}}}}]
    assert "'odd'" in refusal(server.ask(tools=tools, stream=True), 400).message


def test_several_answers_have_their_own_seeds_and_share_the_prompt(serve, tiny):
    server, messages = serve(tiny), about(picture(0), text="What? " * 50)
    options = {"max_tokens": 9, "temperature": 1, "logprobs": True}
    whole, streamed = whole_and_streamed(server, messages=messages, n=3, seed=5, **options)
    prompt_tokens = whole.usage.prompt_tokens
    assert tiny.stats.tokens_decoded < 2 * prompt_tokens
    assert server.metric("prompt_tokens_total") == 2 * prompt_tokens
    expected = [tiny.generate(messages, seed=seed, **options).text.removeprefix(" ") for seed in (5, 6, 7)]
    for completion in (whole, streamed):
        assert [choice.message.content for choice in completion.choices] == expected
        assert [len(choice.logprobs.content) for choice in completion.choices] == [9] * 3
        assert completion.usage.completion_tokens == 27


def test_each_of_several_answers_takes_a_place_until_its_client_leaves(serve, load_tiny):
    model = load_tiny(context_size=32768)
    server = serve(model, max_pending=4)
    with server.send_raw(json.dumps(ENDLESS | {"n": 3}).encode()):
        wait_until(lambda: model.stats.pending == server.metric("pending_requests") == 3)
        assert (server.ask().status_code, server.ask(n=2).status_code) == (200, 429)
    wait_until(lambda: model.stats.pending == server.metric("pending_requests") == 0)


def with_video(video):
    return [
        {
            "role": "user",
            "content": [{"type": "video_url", "video_url": video}, {"type": "text", "text": "?"}],
        }
    ]


def test_a_video_is_a_clip_whose_frames_count_against_the_limits(serve, twin, tmp_path):
    path = counting_video(tmp_path / "a.mp4", 30)
    url = data_url(path.read_bytes())
    for video, clip in [(url, lv.Clip(path)), ({"url": url, "max_frames": 3}, lv.Clip(path, max_frames=3))]:
        counts = serve().http.post(COUNT, json={"messages": with_video(video)}).json()
        assert counts["input_tokens"] == twin.prepare("?", clip).n_tokens
    assert serve(max_images=8, max_pixels=8 * 96 * 64).ask(with_video(url)).status_code == 200
    assert "--max-images" in refusal(serve(max_images=7).ask(with_video(url)), 400).message
    for max_pixels in (96 * 64 - 1, 8 * 96 * 64 - 1):
        assert "--max-pixels" in refusal(serve(max_pixels=max_pixels).ask(with_video(url)), 400).message


@pytest.mark.parametrize("url", ["/etc/hostname", "file:///etc/hostname", data_url(b"no video")])
def test_a_video_is_never_a_local_file(server, url):
    assert refusal(server.ask(with_video(url)), 400).param == "messages[0].content[0].video_url"
