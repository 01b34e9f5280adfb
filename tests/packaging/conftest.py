import shutil
import sys
from functools import cache

import pytest

from llamavision._core.backends.loader import find_companions
from tests.packaging.installs import GGML, Install, compile_stand_in


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """`stand_in(name)` gives the library compiled from stand_ins/name.c."""
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")

    @cache
    def build(name):
        if name == "gpu" and not GGML.is_dir():
            pytest.skip("needs llama.cpp's headers, which building unpacks")
        return compile_stand_in(name, tmp_path_factory.mktemp(name))

    return build


@pytest.fixture
def install(tmp_path, stand_in):
    install = Install(tmp_path, stand_in)
    if find_companions() and len(install.doctor()["backends"]) > 1:
        pytest.skip("an installed companion shows through")
    return install
