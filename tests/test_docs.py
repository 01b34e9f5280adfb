"""The docs' examples run and are well typed, their links lead somewhere, and no public name is left out."""

import csv
import inspect
import json
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from itertools import groupby, pairwise
from operator import itemgetter
from pathlib import Path

import pytest

import llamavision as lv
from llamavision._cli import COMMANDS, _parse, main
from tests.pictures import SMOLVLM
from tests.release.surface import describe
from tests.server.running import in_process

ROOT = Path(__file__).parents[1]
README, DOCS = ROOT / "README.md", sorted((ROOT / "docs").glob("*.md"))
OTHER_PAGES = [ROOT / "CHANGELOG.md"] + [
    ROOT / folder / "README.md"
    for folder in ("benchmarks", "native/accelerator", "vendor/llama.cpp", "wheels")
]
SERVER_URL = "http://127.0.0.1:8000"
BLOCK = re.compile(r"^(<!-- not run: .+ -->\n)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)

# Some examples show other libraries that the tests do not install.
MYPY_CONFIG = """
[mypy]
follow_imports = silent

[mypy-cv2.*,docling.*,llama_cpp.*]
ignore_missing_imports = True
"""
# Each line that ends in a comment has one mistake, and the comment is the code of mypy's error.
MISSPELT = """
from dataclasses import dataclass

import llamavision as lv


@dataclass
class Pet:
    animal: str


def blocking(model: lv.Model) -> None:
    print(model.generate("Which?", "cat.png", schema=Pet, max_tokens=9).parsed.animal)
    print(model.generate("Which?", "cat.png", schema=Pet).parsed.aminal)  # attr-defined
    print(model.stream("Which?", "cat.png", schema=Pet).reply.parsed.aminal)  # attr-defined
    print(model.chat().ask("Which?", "cat.png", schema=Pet).parsed.aminal)  # attr-defined
    print(model.generate_batch(["Which?"], schema=Pet)[0].parsed.aminal)  # attr-defined
    print(model.extract("cat.png", schema=Pet).value.animal)
    print(model.extract("cat.png", schema=Pet).value.aminal)  # attr-defined
    print(model.generate("Which?", "cat.png").txet)  # attr-defined
    print(model.generate("Which?", "cat.png", max_tokesn=9))  # call-arg
    for _, result in model.generate_each(["cat.png"], extract=Pet):
        print(result.value.aminal)  # attr-defined
    for seen in model.watch(0, extract=Pet):
        assert seen.extraction
        print(seen.extraction.value.aminal)  # attr-defined


async def awaiting(model: lv.Model) -> None:
    print((await model.aio.generate("Which?", "cat.png", schema=Pet, max_tokens=9)).parsed.animal)
    print((await model.aio.generate("Which?", "cat.png", schema=Pet)).parsed.aminal)  # attr-defined
    print((await model.aio.stream("Which?", "cat.png", schema=Pet)).parsed.aminal)  # attr-defined
    print((await model.aio.extract("cat.png", schema=Pet)).value.animal)
    print((await model.aio.extract("cat.png", schema=Pet)).value.aminal)  # attr-defined
    print(await model.aio.generate("Which?", "cat.png", max_tokesn=9))  # call-arg
    async for _, reply in model.aio.generate_each(["Which?"], schema=Pet):
        print(reply.parsed.aminal)  # attr-defined
"""


def read(page):
    return page.read_text(encoding="utf-8")


def examples(page, server_url=SERVER_URL):
    """The Python blocks to run, compiled so that a traceback names the page's own lines."""
    text = read(page).replace(SERVER_URL, server_url)
    return [
        compile("\n" * text.count("\n", 0, block.start(3)) + block[3], page, "exec")
        for block in BLOCK.finditer(text)
        if block[2] == "python" and not block[1]
    ]


def blocks(page, language):
    return [block[3] for block in BLOCK.finditer(read(page)) if block[2] == language]


def commands(page):
    """The arguments of each `llamavision` command in the page's shell blocks."""
    lines = re.findall(r"(?:^|&& )llamavision (.+)", "".join(blocks(page, "sh")), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def as_module(page):
    """All of a page's Python blocks, run or not, each on the lines that it has in the page."""
    text, source = read(page), ""
    for block in BLOCK.finditer(text):
        if block[2] == "python":
            source += "\n" * (text.count("\n", 0, block.start(3)) - source.count("\n")) + block[3]
    return source


def anchors(page):
    headings = re.findall(r"^#+ (.+)", BLOCK.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """The current folder holds the examples, as a clone's root does. The default model is a smaller one."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LLAMAVISION_MODEL", SMOLVLM)
    return tmp_path


@pytest.mark.real
@pytest.mark.parametrize("page", list(filter(examples, [README, *DOCS])), ids=lambda page: page.name)
def test_examples_run(page, clone):
    namespace = {"__name__": "__main__", "__file__": str(clone / "script.py")}
    with ExitStack() as stack:
        stack.callback(namespace.clear)
        url = SERVER_URL
        if page.name == "serve.md":
            others = "--name", "any", "-m", "google/siglip2-base-patch16-224", "--name", "siglip"
            url = stack.enter_context(in_process(lv.download(SMOLVLM), *others)).url
        for example in examples(page, url):
            exec(example, namespace)


@pytest.mark.parametrize("page", list(filter(commands, [README, *DOCS])), ids=lambda page: page.name)
def test_commands_have_real_flags_and_name_files_that_are_shipped(page, clone):
    for words in commands(page):
        _parse(words)
        inputs = [word for flag, word in pairwise(words) if flag not in ("-o", "--csv", "--draw", "--sheet")]
        files = [word for word in inputs if re.fullmatch(r"examples/.*|\S+\.[a-z]\w{1,4}", word)]
        assert [name for name in files if not Path(name).exists()] == []


@pytest.mark.real
def test_commands_about_the_example_files_run(clone, capsys):
    """The other commands need a camera, a terminal, a large model or minutes."""
    for page in README, *DOCS:
        for words in commands(page):
            if words[0] in ("ask", "batch", "search") and words[1].startswith("examples"):
                assert main([*words, *["--index", "index.sqlite"] * (words[0] == "search")]) == 0, (
                    capsys.readouterr().err
                )
                assert "nothing fits" not in capsys.readouterr().err

    def column(file, name):
        return [row[name] for row in csv.DictReader(Path(file).read_text("utf-8-sig").splitlines())]

    assert column("classes.csv", "choice") == ["animal", "drink", "rocket"]
    assert column("totals.csv", "parsed.total") == ["12.5", "23.75"]


def test_the_schema_that_is_shown_is_the_one_that_is_shipped():
    assert blocks(ROOT / "docs" / "get-values.md", "json") == [read(ROOT / "examples" / "receipt.json")]


def test_the_whole_signature_of_watch_is_shown():
    (shown,) = blocks(ROOT / "docs" / "watch-cameras.md", "text")
    _, *parameters = inspect.signature(lv.Model.watch).parameters.values()
    signature = inspect.Signature([one.replace(annotation=one.empty) for one in parameters])
    assert " ".join(shown.split()).replace('"', "'") == f"model.watch{signature}"


@pytest.mark.long
def test_examples_pass_strict_mypy_and_misspelt_names_fail_it(tmp_path):
    modules = {f"{page.stem}_md.py": as_module(page) for page in [README, *DOCS]}
    modules |= {script.name: read(script) for script in (ROOT / "examples").glob("*.py")}
    assert [name for name, source in modules.items() if re.search(r"# *(type|mypy):", source)] == []
    for name, source in {**modules, "misspelt.py": MISSPELT, "mypy.ini": MYPY_CONFIG}.items():
        (tmp_path / name).write_text(source, encoding="utf-8")

    flags = [
        "--strict",
        "--output=json",
        f"--config-file={tmp_path}/mypy.ini",
        f"--cache-dir={tmp_path}/cache",
    ]
    command = [sys.executable, "-m", "mypy", *flags, *tmp_path.glob("*.py")]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 1, checked.stdout + checked.stderr

    errors = [json.loads(line) for line in checked.stdout.splitlines()]
    found = [
        (Path(one["file"]).name, one["line"], one["code"]) for one in errors if one["severity"] == "error"
    ]
    lines = enumerate(MISSPELT.splitlines(), 1)
    expected = [("misspelt.py", number, line.partition("# ")[2]) for number, line in lines if "# " in line]
    assert found == expected, checked.stdout


@pytest.mark.parametrize("page", [README, *DOCS, *OTHER_PAGES], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", read(page))):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    assert [page.name for page in DOCS if f"(docs/{page.name})" not in read(README)] == []


def test_ci_runs_the_readmes_test_command():
    (command,) = [block.strip() for block in blocks(README, "sh") if "pytest" in block]
    assert f"\n{command} " in read(ROOT / ".ci" / "run")


def test_every_public_name_is_documented():
    words = set(re.findall(r"\w+", "".join(re.findall(r"`[^`\n]+`", "".join(map(read, DOCS))))))
    names = {re.match(r"[\w.]+", line)[0].rpartition(".")[2] for line in describe() if line[0] != "$"}
    assert {name for name in names if not name.startswith("_")} - words == set()
    assert [name for name in COMMANDS if f"`{name}`" not in read(ROOT / "docs" / "look-up.md")] == []


def test_the_contributors_page_has_the_contracts_layers_and_names_real_files():
    text = read(ROOT / "docs" / "contribute.md")
    rows = re.findall(r"^\| (\d+) \|([^|]+)", text, re.MULTILINE)
    parts = [re.findall(r"`(\w+)", str(list(layer))) for _, layer in groupby(rows, itemgetter(0))]
    layers = re.search(r"layers = \[(.*?)]", read(ROOT / "pyproject.toml"), re.DOTALL)[1]
    assert [["__main__"], *parts] == [re.findall(r"\w+", layer) for layer in layers.split(",")[:-1]]

    paths = re.findall(r"`(\w+/[\w./]+)`", text)
    assert [
        path for path in paths if not any((top / path).exists() for top in (ROOT, ROOT / "llamavision"))
    ] == []
