"""Runs a script of llama.cpp's on a checkpoint that is not trusted: run_untrusted.py SCRIPT ARGUMENT...

For some architectures the script has transformers run the checkpoint's Python, or has torch unpickle its
files. Either ends the process here, with the status 77 and a last line that says what was wanted.
"""

import os
import runpy
import sys
from pathlib import Path
from typing import NoReturn
from unittest import mock

NEEDS_TRUST = 77


def refuse(need: str) -> NoReturn:
    """It raises nothing, since the script might catch that and go on with the wrong tokenizer."""
    print(f"\n{need}", file=sys.stderr, flush=True)
    os._exit(NEEDS_TRUST)


def refuse_code(*_: object, **__: object) -> NoReturn:
    refuse("would run its own Python")


def refuse_pickle(file: object, *_: object, **__: object) -> NoReturn:
    refuse(f"would unpickle {Path(str(file)).name}")


if __name__ == "__main__":
    # `patch` fails if a later version has no such function, so the guard cannot vanish unnoticed.
    mock.patch("transformers.dynamic_module_utils.get_cached_module_file", refuse_code).start()
    mock.patch("transformers.dynamic_module_utils.get_class_in_module", refuse_code).start()
    mock.patch("torch.load", refuse_pickle).start()
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).parent)
    runpy.run_path(sys.argv[0], run_name="__main__")
