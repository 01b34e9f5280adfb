"""Only our own libraries are loaded, and only they serve our calls."""

import shutil

import pytest

from llamavision._core import LIBRARY_DIR
from tests.pictures import noise

TRIPPED = 86
IMPORT = "import llamavision as lv"
ANSWER = """
from numpy.random import default_rng
model = lv.load(sys.argv[1], mmproj=sys.argv[2], device="cpu", threads=1)
image = default_rng(0).integers(0, 256, (32, 32, 3), dtype="uint8")
print(list(model.generate("Hi", image, max_tokens=4).tokens))
"""


def foreign(stand_in):
    return f"ctypes.CDLL({str(stand_in('foreign'))!r}, os.RTLD_GLOBAL)"


def answering(files, *steps):
    return "-c", "\n".join(["import ctypes, os, sys", *steps, ANSWER]), files.model, files.mmproj


@pytest.mark.parametrize("first", [True, False], ids=["before-import", "before-load"])
def test_a_global_ggml_gets_none_of_our_calls(install, stand_in, tiny_files, load_tiny, first):
    steps = [foreign(stand_in), IMPORT] if first else [IMPORT, foreign(stand_in)]
    expected = load_tiny(device="cpu").generate("Hi", noise(0), max_tokens=4).tokens
    assert install.output(*answering(tiny_files(), *steps)).strip() == str(list(expected))


def test_private_names_alone_would_not_keep_it_out(install, stand_in, tiny_files):
    arguments = answering(tiny_files(), "del os.RTLD_DEEPBIND", foreign(stand_in), IMPORT)
    assert install.python(*arguments).returncode == TRIPPED


def test_mtmd_keeps_its_logger_to_itself(install):
    """GCC shares an exported inline variable with every other copy of libmtmd, even one loaded locally."""
    code = f"import ctypes, sys; {IMPORT}; print(hasattr(ctypes.CDLL(sys.argv[1]), 'g_logger'))"
    assert install.output("-c", code, install.lib / "libllamavision-mtmd.so").strip() == "False"


@pytest.fixture
def surrounded(install, stand_in):
    """An install, with a tripwire wherever ggml or the system's loader might look."""
    names = [path.name for path in LIBRARY_DIR.glob("*.so")]
    for name in [*names, "libggml-cpu-zen4.so", "libggml-cuda.so", "libggml-vulkan.so"]:
        shutil.copy(stand_in("tripwire"), install.cwd / name)
    install.add_driver()
    install.add_cuda(library="tripwire", folder=install.cwd / "llamavision_cuda13")
    install.environment["GGML_BACKEND_PATH"] = str(stand_in("tripwire"))
    # The usual `export LD_LIBRARY_PATH=$LD_LIBRARY_PATH:...` leaves an empty entry, which means ".".
    install.environment["LD_LIBRARY_PATH"] += ":"
    return install


def test_nothing_comes_from_the_current_directory_or_ggmls_variable(surrounded):
    assert surrounded.device_names() == ["cpu"]


def test_a_missing_cpu_backend_is_an_error_and_starts_no_search(surrounded):
    for path in surrounded.lib.glob("libggml-cpu*"):
        path.unlink()
    result = surrounded.python("-m", "llamavision", "doctor")
    assert result.returncode == 1
    assert "No CPU backend" in result.stderr
    assert "Reinstall" in result.stderr


def test_a_damaged_core_library_is_an_import_error(install):
    (install.lib / "libllamavision-llama.so").unlink()
    (install.lib / "libllamavision-llama.so").write_text("cut short")
    assert (
        "ImportError: llamavision's compiled part could not be loaded" in install.python("-c", IMPORT).stderr
    )
