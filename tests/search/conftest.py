import pytest
from PIL import Image

import llamavision as lv
from tests.cli.conftest import command  # noqa: F401
from tests.pictures import patches
from tests.store.conftest import cache, hub  # noqa: F401


@pytest.fixture
def album(tmp_path):
    """`album(*names)` saves a picture under each name. The picture is `patches(n)`, for the n in its name."""

    def save(*names):
        for name in names:
            path = tmp_path / "album" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(patches(int("".join(filter(str.isdigit, name))))).save(path, "PNG")
        return tmp_path / "album"

    return save


@pytest.fixture
def index(tmp_path, embedder):
    with lv.Index(tmp_path / "index.db", embedder) as opened:
        yield opened


@pytest.fixture
def settled(monkeypatch):
    """A file's size and times are trusted at once, where they usually are once it is two seconds old."""
    monkeypatch.setattr("llamavision._runs.scan._SETTLED_NANOSECONDS", -1)
