"""The embedder's vectors, through the official clients."""

import shutil

import numpy as np
import ollama
import pytest

from tests.documents.samples import numbered
from tests.pictures import CAT, COFFEE
from tests.server.routes import error_of
from tests.server.running import data_url, encoded, refusal
from tests.systems import needs_unlink_while_open

EMBEDDINGS = "/v1/embeddings"
TEXTS = ["a cat", "Hund", ""]
PASSAGE = "a long passage " * 100


def assert_same(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_both_clients_get_the_librarys_vectors(serve, embedder):
    server, expected = serve(embedder), embedder.embed_texts(TEXTS)
    for form in ({}, {"encoding_format": "float"}):  # by default, the client asks for base64 and decodes it
        answer = server.http.post(EMBEDDINGS, json={"input": TEXTS} | form).json()
        assert [one["index"] for one in answer["data"]] == [0, 1, 2]
        client = server.client().with_options(_extra_kwargs={"_strict_response_validation": False})
        answer = client.embeddings.create(model="any", input=TEXTS, **form)
        assert_same([one.embedding for one in answer.data], expected)
    assert server.metric("prompt_tokens_total") == 4 * answer.usage.total_tokens > 0
    api = ollama.Client(server.url, trust_env=False)
    assert_same(api.embed("any", TEXTS).embeddings, expected)
    assert_same(api.embed("any", TEXTS[0]).embeddings, expected[:1])
    assert_same(api.embeddings("any", TEXTS[0]).embedding, expected[0])
    assert api.show("any").capabilities == ["embedding", "vision"]


def test_pictures_and_texts_keep_their_order(serve, embedder):
    cat, coffee = (path.read_bytes() for path in (CAT, COFFEE))
    part = {"type": "image_url", "image_url": {"url": data_url(cat)}}
    unlabelled = f" DATA:application/octet-stream;base64,{encoded(cat)}"
    inputs = [unlabelled, "data: a cat", {"image": encoded(coffee)}, {"text": str(CAT)}, part, str(CAT)]
    answer = serve(embedder).http.post("/api/embed", json={"input": inputs}).json()
    pictures, texts = embedder.embed_images([CAT, COFFEE]), embedder.embed_texts(["data: a cat", str(CAT)])
    assert_same(answer["embeddings"], [pictures[0], texts[0], pictures[1], texts[1], pictures[0], texts[1]])


def test_a_long_text_is_cut_only_where_the_client_expects_that(serve, embedder, log):
    post = serve(embedder).http.post
    error = refusal(post(EMBEDDINGS, json={"input": ["a cat", PASSAGE]}), 400)
    assert (error.code, error.param) == ("context_length_exceeded", "input[1]")
    assert "truncate" in error_of(post("/api/embed", json={"input": PASSAGE, "truncate": False}), 400)
    cut = post(EMBEDDINGS, json={"input": PASSAGE, "truncate": True}).json()["data"][0]["embedding"]
    by_default = post("/api/embed", json={"input": PASSAGE}).json()["embeddings"][0]
    assert_same([cut, by_default], embedder.embed_texts([PASSAGE] * 2))
    assert log.text.count("Cutting texts") == 1


@pytest.mark.parametrize(
    ("fields", "param", "problem"),
    [
        ({"input": []}, "input", "a text or a picture"),
        ({"input": [[1, 2]]}, "input[0]", "not token ids"),
        ({"input": ["a"] * 2049}, "input", "2048"),
        ({"input": {"text": "a", "image": "AAAA"}}, "input[0]", "only one of these"),
        ({"input": {"type": "image_url", "image_url": "a", "text": "a"}}, "input[0]", "only one of these"),
        ({"input": {"image": str(CAT)}}, "input[0]", "base64"),
        ({"input": ["a", data_url(b"text")]}, "input[1]", "Cannot find a picture"),
        ({"input": {"image": encoded(numbered(2))}}, "input[0]", "2 pages"),
        ({"input": "a", "images": ["AAAA"]}, "images", "cannot honour"),
        ({"input": "a", "dimensions": 3}, "dimensions", "cannot be resized"),
    ],
)
def test_what_has_no_vector_is_named(serve, embedder, fields, param, problem):
    error = refusal(serve(embedder).http.post(EMBEDDINGS, json=fields), 400)
    assert (error.param, problem in error.message) == (param, True), error.message


def test_no_picture_is_fetched_by_default(serve, embedder):
    server = serve(embedder)
    response = server.http.post(EMBEDDINGS, json={"input": {"image": f"{server.url}/health"}})
    assert refusal(response, 400).code == "image_host_not_allowed"


def test_a_request_to_the_wrong_kind_of_model_is_told_the_right_one(serve, serve_all, embedder):
    both, asking = serve_all(), {"model": "any", "input": "a cat"}
    assert refusal(both.http.post(EMBEDDINGS, json=asking), 400).message.endswith("are: 'vectors'.")
    assert refusal(both.ask(model="vectors"), 400).message.endswith("do: 'any'.")
    assert "needs an embedder" in refusal(serve().http.post(EMBEDDINGS, json=asking), 400).message
    assert "writes answers" in refusal(serve(embedder).ask(), 400).message
    assert both.ask().json()["model"] == "any"


def test_an_embedders_file_is_loaded_and_unloaded_like_any_model(serve, twin, tiny_embedder_file, embedder):
    server = serve({"chat": twin, "vectors": tiny_embedder_file()})
    api = ollama.Client(server.url, trust_env=False)
    for _ in range(2):
        assert [one.model for one in api.ps().models] == ["chat"]
        assert_same(api.embed("vectors", TEXTS).embeddings, embedder.embed_texts(TEXTS))
        assert api.generate("vectors", keep_alive=0).done_reason == "unload"
    assert server.metric("model_loads_total", model="vectors") == 2


@needs_unlink_while_open
def test_an_embedder_is_loaded_again_if_its_file_is_written_over(
    serve, twin, tiny_embedder_file, load_tiny_embedder, tmp_path
):
    path = shutil.copy(tiny_embedder_file(), tmp_path / "vectors.gguf")
    api = ollama.Client(serve([twin, path]).url, trust_env=False)
    for seed in range(2):
        shutil.copy(tiny_embedder_file("F32", seed), path)
        found = api.embed("vectors", data_url(CAT.read_bytes())).embeddings
        assert_same(found, load_tiny_embedder(seed=seed).embed_images([CAT]))
