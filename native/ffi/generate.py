"""Write the C glue of `llamavision._native`. Usage: generate.py GLUE.c CORE.h OWN.h..."""

import sys
from pathlib import Path

from cffi import FFI

CORE_HEADERS = ["ggml-backend.h", "llama.h", "mtmd.h", "mtmd-helper.h"]


def declarations(header: Path) -> str:
    """A header's text, without the preprocessor and `extern "C"` lines that cffi cannot parse."""
    lines = header.read_text().splitlines()
    return "\n".join(line for line in lines if not line.startswith("#") and 'extern "C"' not in line)


def main() -> None:
    glue, core, *own = map(Path, sys.argv[1:])
    ffi = FFI()
    ffi.cdef("\n".join(map(declarations, [core, *own])))
    includes = [*CORE_HEADERS, *(header.name for header in own)]
    ffi.set_source("llamavision._native", "\n".join(f'#include "{name}"' for name in includes))
    ffi.emit_c_code(str(glue))


if __name__ == "__main__":
    main()
