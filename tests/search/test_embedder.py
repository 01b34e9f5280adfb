import asyncio
import gc
import io
import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import llamavision as lv
from llamavision._media.images import read_reduced
from tests.documents.samples import numbered
from tests.engine.tools import run_python, wait_until
from tests.pictures import CAT, COFFEE, ROCKET, patches
from tests.systems import needs_fifos, needs_fork, needs_unlink_while_open
from tests.tiny.siglip import CONFIG, SIDE, WIDTH, write_siglip


def assert_same(found, expected, tolerance=1e-3):
    np.testing.assert_allclose(found, expected, atol=tolerance)


def endless(started=None):
    for seed in count():
        if started and seed == 30:
            started.set()
        yield patches(seed)


def as_jpeg(picture, **options):
    picture.save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def test_rows_have_unit_length_and_keep_their_order_across_batches(embedder):
    pictures, texts = (
        list(map(patches, range(60))),
        [f"text {chr(97 + n % 26) * (n // 26 + 1)}" for n in range(120)],
    )
    for embed, inputs in (embedder.embed_images, pictures), (embedder.embed_texts, texts):
        rows = embed(inputs)
        assert (rows.shape, rows.dtype) == ((len(inputs), WIDTH), np.float32)
        assert_same(np.linalg.norm(rows, axis=1), 1)
        assert_same(rows[::7], np.concatenate([embed(one) for one in inputs[::7]]))
        assert embed([]).shape == (0, WIDTH)


def test_every_kind_of_source_gives_the_same_vector(embedder):
    with CAT.open("rb") as file, Image.open(CAT) as opened:
        sources = [
            CAT,
            str(CAT),
            CAT.read_bytes(),
            file,
            file,
            opened,
            opened,
            lv.read_image(CAT),
            lv.Document(CAT),
        ]
        rows = embedder.embed_images(sources)
    assert_same(rows, np.repeat(embedder.embed_images(CAT), len(sources), axis=0))
    assert_same(
        embedder.embed_images(np.stack([patches(0), patches(1)]))[1:], embedder.embed_images(patches(1))
    )
    document = lv.Document(numbered(3))
    assert_same(embedder.embed_images(document), embedder.embed_images(map(lv.read_image, document)))


def test_an_iterator_may_reuse_its_buffer_and_its_file(embedder, tmp_path):
    def frames(buffer):
        for seed in range(3):
            buffer[:] = patches(seed)
            yield buffer
            Image.fromarray(buffer).save(tmp_path / "frame.png")
            yield tmp_path / "frame.png"

    expected = embedder.embed_images([patches(seed // 2) for seed in range(6)])
    assert_same(embedder.embed_images(frames(patches(9).copy())), expected)


def test_a_text_is_read_as_people_type_it_and_stays_text(embedder):
    rows = embedder.embed_texts(["a café", " A  CAFE\u0301\n", "a café</s>", "x" * 5_000_000, "x" * 99])
    assert_same(rows[0], rows[1])
    assert_same(rows[3], rows[4])
    assert embedder._siglip._padded("a</s><pad>").count(1) == 1


def test_a_large_jpeg_is_decoded_smaller_and_upright():
    (exif := Image.Exif())[0x0112] = 6
    data = as_jpeg(Image.open(ROCKET).resize((2000, 1200)), exif=exif)
    whole = Image.fromarray(lv.read_image(data))
    assert_same(read_reduced(data, 290) / 255, np.asarray(whole.reduce(4)) / 255, 0.2)
    assert read_reduced(data, 700).shape == (2000, 1200, 3)
    assert read_reduced(data[:-2], 290).shape[0] in (500, 2000)  # it lacks only its end marker
    with pytest.raises(lv.ImageError, match="cut short"):
        read_reduced(data[: len(data) // 2], 290)


def test_classify_gives_probabilities_and_embeds_the_same_labels_once(embedder, monkeypatch):
    labels = ["cat", "a {dog}", "owl"]
    logits = np.exp(3) * embedder.embed_texts([f"my {one}" for one in labels]) @ embedder.embed_images(CAT)[0]
    found = embedder.classify(CAT, iter(labels), template="my {}")
    assert found == pytest.approx(
        dict(zip(labels, np.exp(logits) / np.exp(logits).sum(), strict=True)), abs=1e-4
    )
    assert list(found.values()) == sorted(found.values(), reverse=True)
    monkeypatch.setattr(embedder._siglip, "embed_texts", None)
    assert embedder.classify(COFFEE, labels, template="my {}") != found


@needs_unlink_while_open
def test_each_tower_is_loaded_when_it_is_needed_even_if_the_file_is_deleted(tiny_embedder_file, tmp_path):
    path = shutil.copy(tiny_embedder_file(), tmp_path / "copy.gguf")
    with lv.load_embedder(path) as embedder:
        assert list(embedder._siglip.towers) == []
        embedder.embed_texts("a")
        assert list(embedder._siglip.towers) == ["text"]
        path.unlink()
        assert embedder.embed_images(CAT).shape == embedder.embed_texts("b").shape


@needs_unlink_while_open
def test_a_file_that_is_written_to_is_not_read(tiny_embedder_file, tmp_path):
    with lv.load_embedder(path := shutil.copy(tiny_embedder_file(), tmp_path / "copy.gguf")) as embedder:
        embedder.embed_texts("a")
        shutil.copy(tiny_embedder_file(seed=1), path)
        for embed in embedder.embed_texts, embedder.embed_images:
            with pytest.raises(lv.ModelError, match="has been changed"):
                embed(str(CAT))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda e: e.embed_images([CAT, "absent.png"]), lv.ImageError, "absent.png"),
        (lambda e: e.embed_images(None), lv.ImageError, "not NoneType"),
        (lambda e: e.embed_images([[CAT]]), lv.ImageError, "not list"),
        (lambda e: e.embed_images([lv.Document(numbered(2))]), lv.ImageError, "has 2 pages"),
        (lambda e: e.embed_images(np.zeros((0, 0, 3), np.uint8)), lv.ImageError, "empty"),
        (lambda e: e.embed_texts(["a", 3]), lv.PromptError, "not int"),
        (lambda e: e.embed_texts(b"a"), lv.PromptError, "not bytes"),
        (lambda e: e.embed_texts("\ud800"), lv.PromptError, "surrogate"),
        (lambda e: e.embed_texts("a", timeout=-1), lv.PromptError, "timeout"),
        (lambda e: e.classify(CAT, "cat"), lv.PromptError, "labels is a list"),
        (lambda e: e.classify(CAT, ["a", " "]), lv.PromptError, "blank"),
        (lambda e: e.classify(CAT, map(str, count())), lv.PromptError, "100,000"),
        (lambda e: e.classify(CAT, ["a", "a"]), lv.PromptError, "differ"),
        (lambda e: e.classify(CAT, ["a"], template="a photo"), lv.PromptError, "in place of the label"),
    ],
)
def test_bad_input_gets_a_typed_error_and_the_embedder_goes_on(embedder, call, error, words):
    with pytest.raises(error, match=words):
        call(embedder)
    assert len(embedder.embed_images(CAT)) == 1


def test_threads_share_it_while_others_time_out(load_tiny_embedder):
    embedder, pictures = load_tiny_embedder(threads=2), list(map(patches, range(30)))
    expected = embedder.embed_images(pictures), embedder.embed_texts(["a", "b"])

    def work(turn):
        if turn % 2:
            with pytest.raises(lv.DeadlineError):
                embedder.embed_images(endless(), timeout=turn / 1000)
        else:
            assert_same(embedder.embed_images(pictures), expected[0])
            assert_same(embedder.embed_texts(["a", "b"]), expected[1])

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(40)))


def test_closing_ends_running_calls(embedder):
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(embedder.embed_images, endless(started := threading.Event()))
        started.wait()
        embedder.close()
        with pytest.raises(lv.ModelError, match="closed"):
            running.result()
    assert not embedder._siglip.towers
    with pytest.raises(lv.ModelError, match="is closed"):
        embedder.embed_texts([])


def test_a_dropped_embedder_is_freed(tiny_embedder_file):
    embedder = lv.load_embedder(tiny_embedder_file())
    embedder.embed_texts("a")
    siglip = embedder._siglip
    del embedder
    wait_until(lambda: gc.collect() >= 0 and not siglip.towers, 10)


@needs_fifos
def test_a_deadline_and_ctrl_c_end_a_read_that_hangs(embedder, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.png")
    with pytest.raises(lv.DeadlineError):
        embedder.embed_images([pipe], timeout=0.05)
    threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        embedder.embed_images([pipe])
    pipe.write_bytes(b"")
    assert len(embedder.embed_images(CAT)) == 1


def test_aio_gives_the_same_and_cancelling_stops_the_work(embedder):
    async def main():
        task = asyncio.create_task(
            embedder.aio.embed_images(pictures := endless(started := threading.Event()))
        )
        await asyncio.to_thread(started.wait)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        wait_until(lambda: not [one for one in threading.enumerate() if one.name == "llamavision-async"], 10)
        assert not pictures.gi_running
        with pytest.raises(lv.DeadlineError):
            await embedder.aio.embed_images(endless(), timeout=0.02)
        assert_same(await embedder.aio.embed_images(CAT), embedder.embed_images(CAT))
        assert_same(await embedder.aio.embed_texts("a"), embedder.embed_texts("a"))
        assert await embedder.aio.classify(CAT, ["a", "b"]) == embedder.classify(CAT, ["a", "b"])
        await embedder.aio.close()
        with pytest.raises(lv.ModelError, match="closed"):
            await embedder.aio.embed_texts("a")

    asyncio.run(main())


@needs_fork
def test_a_fork_is_refused_and_a_process_may_exit_while_it_computes(tiny_embedder_file):
    code = """
        import itertools, os, sys, threading, time, numpy, llamavision as lv
        embedder = lv.load_embedder(sys.argv[1])
        embedder.embed_texts("a")
        if not os.fork():
            try:
                embedder.embed_texts("a")
            except lv.ModelError as error:
                print(error)
            sys.exit()
        os.wait()
        pictures = itertools.repeat(numpy.zeros((9, 9, 3), "uint8"))
        threading.Thread(target=embedder.embed_images, args=[pictures], daemon=True).start()
        time.sleep(0.2)
    """
    result = run_python(code, tiny_embedder_file())
    assert ("'spawn'" in result.stdout, result.returncode) == (True, 0)


def test_a_hub_checkpoint_is_converted_once_and_its_weights_can_go(hub, tmp_path):
    folder = write_siglip(tmp_path / "tiny")
    hub.publish("owner/siglip", {path.name: path.read_bytes() for path in folder.iterdir()})
    stages = []
    assert (
        lv.download("owner/siglip", progress=lambda one: stages.append(one.stage)).model.name
        == "siglip-F16.gguf"
    )
    assert {"download", "convert"} <= set(stages)
    assert lv.remove("owner/siglip", keep_converted=True) > 0
    hub.requests.clear()
    with lv.load_embedder("owner/siglip") as embedder, lv.load_embedder(f"{folder}:F32") as local:
        assert_same(embedder.embed_images(CAT), local.embed_images(CAT), 0.01)
        assert embedder.fingerprint == local.fingerprint
    assert hub.requests == []
    with pytest.raises(lv.ModelError, match="Use load_embedder"):
        lv.load("owner/siglip")


def test_the_fingerprint_never_changes_and_tells_models_apart(load_tiny_embedder):
    assert load_tiny_embedder().fingerprint == "d7e6290b2d559da3" != load_tiny_embedder(seed=1).fingerprint


@pytest.mark.parametrize(
    ("config", "tag", "lacking", "words"),
    [
        ({"model_type": "llama"}, "", None, "not SigLIP"),
        ({"model_type": "siglip2"}, "", None, "NaFlex"),
        ({"text_config": {"hidden_act": "relu"}}, "", None, "uses 'relu'"),
        ({}, ":Q4_K_M", None, "type is one of"),
        ({}, "", "tokenizer.model", "lacks its tokenizer"),
    ],
)
def test_another_model_is_refused_before_its_weights_are_fetched(hub, tmp_path, config, tag, lacking, words):
    files = {
        path.name: path.read_bytes()
        for path in write_siglip(tmp_path / "tiny").iterdir()
        if path.name != lacking
    }
    hub.publish("owner/other", files | {"config.json": json.dumps(CONFIG | config).encode()})
    with pytest.raises(lv.ModelError, match=words):
        lv.load_embedder(f"owner/other{tag}", progress=False)
    assert "model.safetensors" not in hub.downloads


def test_a_language_model_is_no_embedder(tiny_files):
    with pytest.raises(lv.ModelError, match="is not an embedder"):
        lv.load_embedder(tiny_files())


@pytest.mark.parametrize(
    "change",
    [
        lambda weights: weights.pop("text_model.head.bias"),
        lambda weights: weights.pop("logit_scale"),
        lambda weights: weights.update({"vision_model.post_layernorm.bias": np.zeros(7, np.float32)}),
        lambda weights: weights.update({"text_model.head.weight": np.zeros((WIDTH, 64, 2), np.float32)}),
        lambda weights: weights["vision_model.head.probe"].fill(np.nan),
        lambda weights: weights.update(
            {"text_model.embeddings.token_embedding.weight": np.ones((9, 64), np.float32)}
        ),
    ],
)
def test_a_damaged_checkpoint_gets_a_model_error(cache, tmp_path, change):
    folder = write_siglip(tmp_path / "tiny")
    change(weights := load_file(folder / "model.safetensors"))
    save_file(weights, folder / "model.safetensors")
    with (
        pytest.raises(lv.ModelError, match=r"damaged|malformed"),
        lv.load_embedder(folder, progress=False) as embedder,
    ):
        embedder.classify(CAT, ["a"])


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (b'"n_heads":4', b'"n_heads":0', "settings are not valid"),
        (b'"n_heads":4', b'"n_heads":5', "heads do not divide"),
        (b'"n_layers":2', b'"n_layers":3', "image.blk.2"),
        (b'"image_side":%d' % SIDE, b'"image_side":99', "picture size"),
        (b"siglip.version\4\0\0\0\1", b"siglip.version\4\0\0\0\2", "newer llamavision"),
        (b"\n\5<pad>", b"\xff\xff<pad>", "tokenizer cannot be read"),
    ],
)
def test_a_damaged_file_gets_a_model_error(tiny_embedder_file, tmp_path, old, new, words):
    (path := tmp_path / "damaged.gguf").write_bytes(tiny_embedder_file().read_bytes().replace(old, new))
    with pytest.raises(lv.ModelError, match=words):
        lv.load_embedder(path).embed_texts("a")


def test_the_real_model_classifies(siglip):
    labels = ["a rocket", "a cat", "a cup of coffee"]
    for picture, label in zip([ROCKET, CAT, COFFEE], labels, strict=True):
        assert siglip.classify(picture, labels)[label] > 0.95
