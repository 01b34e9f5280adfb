import pytest

from llamavision._cli.commands import batch


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def words(tiny_files, output):
    def words(folder, *flags, prompt="What?"):
        model = ["-m", tiny_files().model, "--threads", 1]
        length = [] if "--option" in flags else ["--max-tokens", 4]
        return list(map(str, ["batch", folder, prompt, "-o", output, *model, *length, *flags]))

    return words


@pytest.fixture
def answer(tiny):
    """`answer(picture)` gives the text that its line must have."""
    return lambda picture: tiny.generate("What?", picture, max_tokens=4).text.strip()


@pytest.fixture
def meanwhile(monkeypatch):
    """`meanwhile(n, action)` calls it in the next run, once `n` results have been written."""
    run_each = batch.run_each

    def plan(n, action):
        def interrupted(*arguments, **options):
            monkeypatch.setattr(batch, "run_each", run_each)
            count = 0
            for outcome in run_each(*arguments, **options):
                if count == n:
                    action()
                yield outcome
                count += 1
            if count == n:
                action()

        monkeypatch.setattr(batch, "run_each", interrupted)

    return plan
