import pytest
from PIL import Image

from tests.pictures import noise


@pytest.fixture
def fill(tmp_path):
    """`fill(*names)` gives a folder with a different picture under each name."""

    def fill(*names):
        for seed, name in enumerate(names):
            path = tmp_path / "photos" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(noise(seed)).save(path, "PNG")
        return tmp_path / "photos"

    return fill
