"""Runs the installed wheel, and prints what happened as JSON. Usage: python -m wheels.probe [MODEL IMAGE]"""

import json
import platform
import sys
import tempfile
import warnings

import numpy as np

import llamavision as lv
from llamavision import _core
from llamavision._core.backends.devices import installed_backends
from tests.tiny import write_family


def tiny_tokens(dtype: str) -> list[int]:
    image = np.random.default_rng(0).integers(0, 256, (32, 32, 3), dtype=np.uint8)
    with tempfile.TemporaryDirectory() as folder:
        files = lv.ModelFiles(*write_family("smolvlm-fast", folder, dtype=dtype))
        with lv.load(files, threads=2, context_size=256) as model:
            return list(model.generate("What is this?", image, max_tokens=8).tokens)


def answer(source: str, image: str) -> str:
    with lv.load(source, progress=False) as model:
        return model.generate("What animal is this?", image, detail="low", max_tokens=12).text


def main() -> None:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        report = {
            "package": lv.__file__,
            "python": platform.python_version(),
            "variant": installed_backends()[-1].variant,
            # F32 takes the exact path, and F16 the fast kernels.
            "tokens": {dtype: tiny_tokens(dtype) for dtype in ("F32", "F16")},
            "answer": answer(*sys.argv[1:]) if sys.argv[1:] else None,
        }
    try:
        report["cuda"] = _core.choose_device("cuda")
    except lv.DeviceError as error:
        report["cuda"] = str(error)
    print(json.dumps(report | {"warnings": [str(warning.message) for warning in caught]}))


if __name__ == "__main__":
    main()
