"""No request gets a 500."""

import copy
import json

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from tests.cases import DEPTH
from tests.server.routes import PICTURE, VALID, error_of
from tests.server.running import CHAT, data_url, in_process

WORDS = [
    "type",
    "text",
    "image_url",
    "url",
    "role",
    "user",
    "content",
    "$ref",
    "#",
    "enum",
    "tool",
    "assistant",
    "function",
    "properties",
    "required",
    "data:",
    "data:,",
]
ODD_TEXT = ["\ud800", "\udc01", "\0", "<image>", "<end_of_utterance>", "{{ x }}", "http:", "//[", "²", "`"]
ODD_NUMBERS = [0, -1, 2**31, 2**63, -(2**64), 10**400, 1e308, 1e-320]

texts = st.sampled_from(WORDS + ODD_TEXT) | st.text(max_size=8)
damaged_pictures = st.builds(
    lambda at, cut, extra: data_url(PICTURE[:at] + extra + PICTURE[at + cut :]),
    st.integers(0, len(PICTURE)),
    st.integers(0, 300),
    st.binary(max_size=4),
)
numbers = st.sampled_from(ODD_NUMBERS) | st.integers(-3, 30) | st.floats()
values = st.recursive(
    st.none() | st.booleans() | numbers | texts | damaged_pictures,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=4,
)


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@st.composite
def bodies(draw, valid):
    """A valid request with a few values changed, dropped or added, and now and then some bytes too."""
    request = copy.deepcopy(valid) | ({"stream": draw(st.booleans())} if "stream" in valid else {})
    for _ in range(draw(st.integers(1, 2))):
        holder, key = draw(st.sampled_from(list(places(request)) or [({0: 0}, 0)]))
        change = draw(st.sampled_from(["alike", "alike", "any", "drop", "add"]))
        if change == "drop":
            del holder[key]
        elif change == "alike" and isinstance(old := holder[key], str | int):
            alike = (
                damaged_pictures
                if str(old).startswith("data:")
                else texts
                if isinstance(old, str)
                else numbers
            )
            holder[key] = draw(alike)
        else:
            holder[draw(texts) if change == "add" and isinstance(holder, dict) else key] = draw(values)
    body = json.dumps(request).encode()
    if draw(st.integers(0, 9)) == 9:
        at = draw(st.integers(0, len(body)))
        body = body[:at] + draw(st.binary(max_size=3)) + body[at + draw(st.integers(0, 3)) :]
    return body


@pytest.fixture(scope="module")
def server(tiny_files, tiny_embedder_file):
    models = ["--name", "any", "-m", str(tiny_embedder_file()), "--name", "vectors"]
    with in_process(tiny_files(), *models, "--context-size", "4096") as running:
        yield running
        assert "Traceback" not in running.log.read_text()


@pytest.mark.fuzz
@pytest.mark.parametrize("route", VALID)
def test_no_malformed_request_gets_a_500(server, route):
    statuses = set()

    @seed(8)
    @settings(
        max_examples=DEPTH * (400 if route == CHAT else 150),
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(bodies(VALID[route]))
    def post(body):
        response = server.http.post(route, content=body, headers={"content-type": "application/json"})
        statuses.add(response.status_code)
        assert "The server failed" not in response.text
        if response.status_code != 200:
            error_of(response, 404 if "This server has" in response.text else 400)

    post()
    assert statuses - {404} == {200, 400}
    assert server.http.post(route, json=VALID[route]).status_code == 200
