import json
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

import llamavision as lv
from llamavision._core import LIBRARY_DIR
from llamavision._core.backends.cuda_wheels import find_companions

ROOT = Path(__file__).parents[2]
GGML = ROOT / "vendor/llama.cpp/upstream/ggml"


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """`stand_in(name)` gives the library compiled from stand_ins/name.c."""
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")

    @cache
    def build(name):
        library = tmp_path_factory.mktemp(name) / f"{name}.so"
        command = [
            "cc",
            "-shared",
            "-fPIC",
            Path(__file__).with_name("stand_ins") / f"{name}.c",
            "-o",
            library,
        ]
        if name == "gpu":
            if not GGML.is_dir():
                pytest.skip("needs llama.cpp's headers, which building unpacks")
            command += [f"-I{GGML}/include", f"-I{GGML}/src", f"-L{LIBRARY_DIR}"]
            command += ["-lllamavision-ggml", "-lllamavision-ggml-base"]
        subprocess.run(command, check=True)
        return library

    return build


class Install:
    """A private copy of the package, with the CPU backend alone, for a test to add to or damage."""

    def __init__(self, folder, stand_in):
        self.site, self.cwd, self.stand_in = folder / "site", folder / "cwd", stand_in
        self.lib = self.site / "llamavision/lib"
        self.environment = {"PYTHONPATH": str(self.site), "LLAMAVISION_JETPACK": ""}
        self.cwd.mkdir()
        self.lib.mkdir(parents=True)
        for path in Path(lv.__file__).parent.iterdir():
            if path.name != "lib" and not path.name.startswith("_native."):
                (self.lib.parent / path.name).symlink_to(path)
        shutil.copy(sys.modules["llamavision._native"].__file__, self.lib.parent)
        for pattern in ("*llamavision-*", "*ggml-cpu*", "build.json"):
            for path in LIBRARY_DIR.glob(pattern):
                (self.lib / path.name).symlink_to(path)

    def add_driver(self, gpus="90", cuda=13000):
        folder = self.site.with_name("driver")
        folder.mkdir()
        shutil.copy(self.stand_in("driver"), folder / "libcuda.so.1")
        self.environment |= {
            "LD_LIBRARY_PATH": str(folder),
            "STAND_IN_GPUS": gpus,
            "STAND_IN_CUDA": str(cuda),
        }

    def add_cuda(self, extra="cuda13", *, library="gpu", folder=None, **changes):
        """Add a companion, or with `folder=install.lib` what a source build would."""
        folder = folder or self.site / f"llamavision_{extra}"
        folder.mkdir(exist_ok=True)
        manifest = json.loads((self.lib / "build.json").read_text())
        manifest |= {"toolkit": "13.0.88", "architectures": ["90-real"]} | changes
        (folder / "cuda.json").write_text(json.dumps(manifest))
        return Path(shutil.copy(self.stand_in(library), folder / "libggml-cuda.so"))

    def python(self, *arguments):
        command, environment = [sys.executable, *map(str, arguments)], os.environ | self.environment
        return subprocess.run(command, cwd=self.cwd, env=environment, capture_output=True, text=True)

    def output(self, *arguments):
        result = self.python(*arguments)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def doctor(self):
        return json.loads(self.output("-m", "llamavision", "doctor", "--json"))

    def device_names(self):
        return [device["name"] for device in self.doctor()["devices"]]


@pytest.fixture
def install(tmp_path, stand_in):
    if find_companions():
        pytest.skip("an installed companion would show through")
    return Install(tmp_path, stand_in)
