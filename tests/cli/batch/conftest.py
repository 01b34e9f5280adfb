import pytest

import llamavision as lv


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
    generate_each = lv.Model.generate_each

    def plan(n, action):
        def interrupted(*arguments, **options):
            monkeypatch.setattr(lv.Model, "generate_each", generate_each)
            count = 0
            for outcome in generate_each(*arguments, **options):
                if count == n:
                    action()
                yield outcome
                count += 1
            if count == n:
                action()

        monkeypatch.setattr(lv.Model, "generate_each", interrupted)

    return plan
