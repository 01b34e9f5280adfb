"""Options are declared once, and reach the library, the command line and the server."""

from typing import get_args

import pytest

import llamavision as lv
from llamavision._prompt.chat_template import CHAT_FORMATS
from llamavision.server.protocols.openai_chat import read_chat, to_query
from tests.release.surface import describe_command


def test_the_specs_give_the_documented_defaults():
    defaults = {name: spec.default for name, spec in lv.OPTIONS.items() if spec.default}
    assert defaults == {
        "detail": "auto",
        "top_p": 1,
        "repeat_penalty": 1,
        "tool_choice": "auto",
        "parallel_tool_calls": True,
    }
    assert list(lv.OPTIONS) == list(lv.Options.__annotations__)


@pytest.mark.parametrize("name", [name for name, spec in lv.OPTIONS.items() if spec.sampling])
def test_a_sampling_option_is_also_a_flag_and_a_request_field(name):
    assert f"$ llamavision ask --{name.replace('_', '-')}" in describe_command("ask")
    chat = read_chat({"messages": [{"role": "user", "content": "Hi"}], name: 1})
    assert to_query(chat, vocab_size=10).options[name] == 1


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"top_p": 1.5}, "from 0 to 1"),
        ({"temprature": 1}, "'temperature'"),
        ({"regex": "a", "schema": {}}, "only one"),
    ],
)
def test_options_are_checked_with_no_model(options, why):
    lv.check_options(top_p=1, regex="a", schema=None)
    with pytest.raises(lv.PromptError, match=why):
        lv.check_options(**options)


def test_the_alias_names_every_chat_format():
    assert get_args(lv.ChatFormat) == tuple(CHAT_FORMATS)
