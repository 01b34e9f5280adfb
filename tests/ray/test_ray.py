import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import llamavision as lv
from llamavision.ray import Generate
from tests.pictures import noise
from tests.scripted import BOTH, CALLS, LOOK, WEATHER


@pytest.mark.long
def test_two_workers_of_a_real_ray(tiny, embedder, tiny_embedder_file, fill, tmp_path):
    folder = fill(*(f"{number}.png" for number in range(11)))
    (folder / "broken.png").write_bytes(b"no picture")
    # Unless it finds this file, Ray asks the clouds' metadata services where it is, statistics or no.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    private = {
        "HOME": str(tmp_path),
        "USERPROFILE": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps it to the loopback interface
    }
    command = [
        Path(__file__).with_name("on_ray.py"),
        tiny.files.model,
        tiny_embedder_file(),
        folder,
        tmp_path / "rows",
    ]
    subprocess.run([sys.executable, *command], env=os.environ | private, check=True, timeout=300)

    rows, batches = pickle.loads((tmp_path / "rows").read_bytes())
    assert sorted(row["path"] for row in rows) == sorted(path.name for path in folder.iterdir())
    assert len({row["worker"] for row in rows}) == 2
    for row in rows:
        if row["path"] == "broken.png":
            assert "Cannot find a picture" in row["error"]
        else:
            expected = tiny.generate("What?", row["image"], max_tokens=4)
            assert (row["answer"], row["error"]) == (expected.text.strip(), "")
            assert row["prompt_tokens"] == expected.usage.prompt_tokens

    with lv.Index(tmp_path / "index.db", embedder) as index:
        assert sum(map(index.add_vectors, batches)) == 11
        assert index.search(folder / "3.png")[0] == lv.Hit(folder / "3.png", pytest.approx(1, abs=1e-3))
        assert index.add(folder, progress=False).reused == 11


@pytest.fixture
def make(tiny_files):
    return lambda *prompt, **options: Generate(*prompt, model=tiny_files(), load={"threads": 1}, **options)


def objects(*cells):
    column = np.empty(len(cells), object)
    for row, cell in enumerate(cells):
        column[row] = cell
    return column


def test_each_row_has_its_own_prompt_images_and_error(make, tiny, fill):
    path = str(fill("a.png") / "a.png")
    batch = {
        "photo": objects(path, objects(noise(0), noise(1)), None, objects(), path, path),
        "question": objects("One?", "Two?", "None?", "Empty?", None, "Long? " * 9000),
    }
    done = make(image_column="photo", prompt_column="question", max_tokens=4)(batch)
    assert done["photo"] is batch["photo"]
    assert done["answer"][1] == tiny.generate("Two?", [noise(0), noise(1)], max_tokens=4).text.strip()
    assert done["completion_tokens"].tolist() == [4, 4, 0, 0, 0, 0]
    causes = ["", "", "no image", "no image", "not NoneType", "context"]
    assert all(
        cause in error and bool(cause) == bool(error)
        for cause, error in zip(causes, done["error"], strict=True)
    )


def test_scores_are_in_the_order_of_the_options(make, tiny):
    images = np.stack([noise(0), noise(1)])
    for options in (["yes", "no"], ["no", "yes"]):
        done = make("?", options=options)({"image": images})
        expected = tiny.choose("?", images[1], options=options)
        assert done["scores"][1].tolist() == pytest.approx([expected[option] for option in options], 1e-3)
        assert done["answer"][1] == next(iter(expected))


def test_data_that_was_cut_short_is_an_error(make):
    done = make("?", schema={"const": [1, 2, 3, 4]}, max_tokens=2)({"image": [noise(0)]})
    assert "cut short" in done["error"][0]


def test_what_is_wrong_for_all_rows_raises(make):
    with pytest.raises(lv.PromptError, match="either a prompt"):
        make()
    with pytest.raises(lv.PromptError, match="cannot be enforced"):
        make("?", schema={"type": "thing"})
    with pytest.raises(lv.PromptError, match="no column 'image', only 'bytes'"):
        make("?")({"bytes": [b""]})
    with pytest.raises(lv.PromptError, match="overwrite the column 'answer'"):
        make("?")({"image": [noise(0)], "answer": ["mine"]})


def test_thinking_adds_a_column(scripted):
    files, batch = scripted().files, {"image": [noise(0), None]}
    assert "reasoning" not in Generate("Wet?", model=files, load={"threads": 1})(batch)
    columns = Generate("Wet?", model=files, load={"threads": 1}, thinking=True, system="Be brief.")(batch)
    assert list(columns["reasoning"]) == ["Let me see.", ""]
    assert list(columns["answer"]) == ["It is<|box|> wet", ""]


def test_tools_add_a_column(scripted):
    files = scripted(["<tool_call>", *CALLS]).files
    columns = Generate("?", model=files, load={"threads": 1}, tools=[WEATHER, LOOK])(
        {"image": [noise(0), None]}
    )
    called, failed = map(json.loads, columns["tool_calls"])
    assert ([(call["name"], call["arguments"]) for call in called], failed) == (BOTH, [])
