"""Private installs with stand-ins for a driver and a GPU."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import llamavision as lv
from llamavision._core import LIBRARY_DIR

ROOT = Path(__file__).parents[2]
GGML = ROOT / "vendor/llama.cpp/upstream/ggml"
CUDA_HEADERS = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")


def compile_stand_in(name, folder):
    """The library of stand_ins/name.c."""
    library = folder / f"{name}.so"
    command = ["cc", "-shared", "-fPIC", Path(__file__).with_name("stand_ins") / f"{name}.c", "-o", library]
    if name == "gpu":
        command += [f"-I{GGML}/include", f"-I{GGML}/src", f"-L{LIBRARY_DIR}"]
        command += ["-lllamavision-ggml", "-lllamavision-ggml-base"]
    if name == "runtime":
        command += [f"-I{CUDA_HEADERS}"]
    subprocess.run(command, check=True)
    return library


class Install:
    """A private copy of the package, with the CPU backend alone, for a test to add to or damage."""

    def __init__(self, folder, stand_in):
        self.site, self.cwd, self.stand_in = folder / "site", folder / "cwd", stand_in
        self.lib = self.site / "llamavision/lib"
        self.environment = {"PYTHONPATH": str(self.site), "LLAMAVISION_JETPACK": "", "LLAMAVISION_DEVICE": ""}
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
        for name in "libcuda.so.1", "libnvidia-ml.so.1":
            shutil.copy(self.stand_in("driver"), folder / name)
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
        manifest |= {"toolkit": "13.0.88", "architectures": ["90-real"], "compressed": True} | changes
        (folder / "cuda.json").write_text(json.dumps(manifest))
        return Path(shutil.copy(self.stand_in(library), folder / "libggml-cuda.so"))

    def add_vulkan(self, description="Stand-in", **changes):
        (folder := self.site / "llamavision_vulkan").mkdir()
        (folder / "vulkan.json").write_text(
            json.dumps(json.loads((self.lib / "build.json").read_text()) | changes)
        )
        shutil.copy(self.stand_in("gpu"), folder / "libggml-vulkan.so")
        self.environment = {"STAND_IN_GPUS": "00"} | self.environment | {"STAND_IN_DESCRIPTION": description}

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
