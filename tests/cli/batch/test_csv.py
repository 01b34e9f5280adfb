"""`--csv`"""

import csv
import json

import pytest

from llamavision._cli import main
from tests.cli.batch.tools import records, write_records
from tests.systems import HAS_LINKS


@pytest.fixture
def table(tmp_path):
    return tmp_path / "tables" / "out.csv"


def rows(table):
    with table.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def export(fill, words, output, table):
    """`export(fields, ...)` gives the rows for lines that hold these fields."""

    def export(*changes):
        folder = fill("000.png")
        main(words(folder))
        line = records(output)["000.png"]
        write_records(output, (line | {"image": f"{n:03}.png"} | new for n, new in enumerate(changes)))
        assert main(words(folder, "--csv", table)) == 0
        return rows(table)

    return export


def test_a_row_for_each_picture_of_every_run(fill, words, output, table):
    answer = ["--regex", 'a,\n"é']
    main(words(fill("é.png"), *answer, "--max-tokens", 20))
    folder = fill("é.png", "=1+1.png")
    (folder / "broken.png").write_bytes(b"nothing")
    assert main(words(folder, *answer, "--max-tokens", 20, "--csv", table)) == 1
    assert table.read_bytes().startswith(b'\xef\xbb\xbf"image","text","error","finish_reason","usage.')
    lines = records(output)
    assert [(row["image"], row["text"], row["error"]) for row in rows(table)] == [
        ("'=1+1.png", 'a,\n"é', ""),
        ("broken.png", "", lines["broken.png"]["error"]),
        ("é.png", 'a,\n"é', ""),
    ]
    assert rows(table)[2]["usage.prompt_tokens"] == str(lines["é.png"]["usage"]["prompt_tokens"])


def test_each_option_has_a_column(fill, words, output, table):
    main(words(fill("a.png"), "--option", "yes", "--option", "=no", "--csv", table))
    scores = records(output)["a.png"]["scores"]
    assert rows(table) == [
        {
            "image": "a.png",
            "choice": "yes" if scores["yes"] > scores["=no"] else "'=no",
            "scores.=no": str(scores["=no"]),
            "scores.yes": str(scores["yes"]),
            "error": "",
        }
    ]


def test_each_parsed_field_has_a_column(fill, words, table):
    value = {"shop": {"name": "@home"}, "total": -1.5, "paid": True, "items": ["é", 2]}
    main(words(fill("a.png"), "--schema", json.dumps({"const": value}), "--max-tokens", 200, "--csv", table))
    assert {name: cell for name, cell in rows(table)[0].items() if name.startswith("parsed")} == {
        "parsed.shop.name": "'@home",
        "parsed.total": "-1.5",
        "parsed.paid": "true",
        "parsed.items": '["é", 2]',
    }


def test_keys_that_the_model_makes_up_stay_in_one_column(export):
    values = [{f"key{number}": number} for number in range(300)]
    assert [json.loads(row["parsed"]) for row in export(*({"parsed": value} for value in values))] == values


def test_no_text_is_a_formula(export):
    formulas = ["=1+1", "+A1", "-1+A1", "- a list", "@SUM(A1)", "\tx", "\rx", " =1", "\n\u200b=1", "\uff1d1"]
    plain = ["-1.5", "1+1=2", "a\n=b", "'tis", ""]
    found = [row["text"] for row in export(*({"text": text} for text in formulas + plain))]
    assert found == [f"'{text}" for text in formulas] + plain


def test_an_output_named_like_a_spreadsheet_gets_a_warning(fill, words, table):
    with pytest.warns(UserWarning, match="gets JSON Lines.*--csv"):
        assert main(words(fill("a.png"), "-o", table)) == 0
    assert list(records(table)) == ["a.png"]


def test_the_table_cannot_take_the_place_of_the_results_or_a_folder(fill, words, output, capsys):
    folder = fill("a.png")
    main(words(folder))
    before = output.read_bytes()
    for target, cause in [(folder / ".." / output.name, "a file of its own"), (folder, "an ordinary file")]:
        assert main(words(folder, "--csv", target)) == 1
        assert cause in capsys.readouterr().err
    assert output.read_bytes() == before


def test_a_resumed_run_replaces_its_own_table(fill, words, output, table):
    main(words(fill("=a.png", "b.png"), "--csv", table))
    write_records(output, [records(output)["=a.png"]])
    assert main(words(fill("=a.png", "b.png", "c.png"), "--csv", table)) == 0
    assert [row["image"] for row in rows(table)] == ["'=a.png", "b.png", "c.png"]


def test_a_table_with_no_hash_on_record_is_replaced_if_it_is_just_the_results(fill, words, output, table):
    main(words(fill("a.png"), "--csv", table))
    output.with_name(f".{output.name}.tables").unlink()
    assert main(words(fill("a.png", "b.png"), "--csv", table)) == 0
    assert len(rows(table)) == 2


@pytest.mark.parametrize("owner", ["another run", "an editor", "another batch's -o", "notes"])
def test_any_other_file_is_replaced_only_with_overwrite(fill, words, output, table, tmp_path, capsys, owner):
    folder, other = fill("a.png"), tmp_path / "other.jsonl"
    main(words(folder, "--csv", table))
    main(words(folder, "-o", other, "--csv", other.with_suffix(".csv"), prompt="Why is it so?"))
    before = {
        "another run": other.with_suffix(".csv").read_bytes(),
        "an editor": table.read_bytes().replace(b"length", b"edited"),
        "another batch's -o": other.read_bytes(),
        "notes": b"notes",
    }[owner]
    table.write_bytes(before)
    assert main(words(fill("a.png", "b.png"), "--csv", table)) == 1
    assert "pass --overwrite" in capsys.readouterr().err
    assert (table.read_bytes(), list(records(output))) == (before, ["a.png"])
    assert main(words(folder, "--csv", table, "--overwrite")) == 0
    assert len(rows(table)) == 2


def test_a_table_that_is_saved_or_wanted_during_the_run_is_kept(
    fill, words, table, tmp_path, meanwhile, capsys
):
    folder = fill("a.png")

    def interfere():
        assert main(words(folder, "-o", tmp_path / "other.jsonl", "--csv", table)) == 1
        assert "Another run is writing" in capsys.readouterr().err
        table.write_text("notes")

    meanwhile(1, interfere)
    assert (main(words(folder, "--csv", table)), table.read_text()) == (1, "notes")


@pytest.mark.parametrize("flag", ["--csv", "-o"])
def test_no_input_is_replaced_even_with_overwrite(fill, words, tmp_path, tiny_files, capsys, flag):
    folder, link = fill("a.png"), tmp_path / "link.csv"
    (schema := tmp_path / "schema.json").write_text('{"type": "boolean"}')
    if HAS_LINKS:
        link.symlink_to(folder / "a.png")
    for target in (folder / "a.png", *[link] * HAS_LINKS, schema, tiny_files().mmproj):
        before = target.read_bytes()
        assert main(words(folder, "--schema", schema, flag, target, "--overwrite")) == 1
        assert (f"llamavision: {flag} w" in capsys.readouterr().err, target.read_bytes()) == (True, before)
