"""A chain of references once ended the process, so these go to one that is not pytest's."""

import pytest

from tests.server.running import refusal

LINKS = {
    "bare": lambda link: link,
    "anyOf": lambda link: {"anyOf": [link, {"type": "integer"}]},
    "properties": lambda link: {"type": "object", "properties": {"next": link}},
}


def chain(length, wrap):
    links = {f"d{n}": wrap({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"type": "json_object", "schema": {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {}}}}


@pytest.mark.parametrize("kind", LINKS)
def test_a_long_chain_is_refused_and_a_hundred_links_are_not(server, kind):
    assert "too many parts" in refusal(server.ask(response_format=chain(5000, LINKS[kind])), 400).message
    assert server.ask(response_format=chain(100, LINKS[kind])).status_code == 200


def test_links_that_read_alike_under_different_ids_count_separately(server):
    parts = {f"d{n}": {"$id": f"urn:d{n}", "$ref": "#/$defs/a", "$defs": {"a": {}}} for n in range(1000)}
    wanted = {"type": "json_object", "schema": {"type": "null", "$defs": parts}}
    assert "too many parts" in refusal(server.ask(response_format=wanted), 400).message
