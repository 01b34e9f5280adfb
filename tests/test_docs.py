"""The docs' examples run, their links lead somewhere, and the reference leaves nothing out."""

import re
import shutil
from pathlib import Path

import pytest

from llamavision._cli import COMMANDS
from tests.pictures import PHOTOS, SMOLVLM
from tests.release.surface import describe

ROOT = Path(__file__).parents[1]
README, DOCS = ROOT / "README.md", sorted((ROOT / "docs").glob("*.md"))
BLOCK = re.compile(r"^(<!-- not run: .+ -->\n)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)


def read(page):
    return page.read_text(encoding="utf-8")


def examples(page):
    """The Python blocks to run, compiled so that a traceback names the page's own lines."""
    text = read(page)
    return [
        compile("\n" * text.count("\n", 0, block.start(3)) + block[3], page, "exec")
        for block in BLOCK.finditer(text)
        if block[2] == "python" and not block[1]
    ]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", BLOCK.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.real
@pytest.mark.parametrize("page", list(filter(examples, [README, *DOCS])), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(PHOTOS, tmp_path, dirs_exist_ok=True)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LLAMAVISION_MODEL", SMOLVLM)
    namespace = {"__name__": "__main__"}
    try:
        for example in examples(page):
            exec(example, namespace)
    finally:
        namespace.clear()


@pytest.mark.parametrize("page", [README, *DOCS], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", read(page))):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    assert [page.name for page in DOCS if f"(docs/{page.name})" not in read(README)] == []


def test_ci_runs_the_readmes_test_command():
    (command,) = [block[3].strip() for block in BLOCK.finditer(read(README)) if "pytest" in block[3]]
    assert f"\n{command} " in read(ROOT / ".ci" / "run")


def test_every_public_name_is_documented():
    words = set(re.findall(r"\w+", "".join(re.findall(r"`[^`\n]+`", "".join(map(read, DOCS))))))
    names = {re.match(r"[\w.]+", line)[0].rpartition(".")[2] for line in describe() if line[0] != "$"}
    assert {name for name in names if not name.startswith("_")} - words == set()
    assert [name for name in COMMANDS if f"`{name}`" not in read(ROOT / "docs" / "cli.md")] == []


def test_the_architecture_page_has_the_contracts_layers_and_names_real_files():
    text = read(ROOT / "docs" / "architecture.md")
    table = text.partition("| Part |")[2].partition("\n\n")[0]
    parts = [re.findall(r"`(\w+)", row.split("|")[1]) for row in table.splitlines()[2:]]
    layers = re.search(r"layers = \[(.*?)]", read(ROOT / "pyproject.toml"), re.DOTALL)[1]
    assert [["__main__"], *parts] == [re.findall(r"\w+", layer) for layer in layers.split(",")[:-1]]

    paths = re.findall(r"`(\w+/[\w./]+)`", text)
    assert [
        path for path in paths if not any((top / path).exists() for top in (ROOT, ROOT / "llamavision"))
    ] == []
