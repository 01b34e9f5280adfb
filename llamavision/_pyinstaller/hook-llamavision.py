"""Tells PyInstaller what llamavision loads by path or by name, since no import statement shows that."""

from pathlib import PurePosixPath

from PyInstaller.utils.hooks import can_import_module, collect_data_files, collect_submodules, copy_metadata

from llamavision._core import LIBRARY_DIR
from llamavision._core.backends.loader import COMPANIONS, find_companions, find_installed

hiddenimports = ["_cffi_backend", "llamavision._native", *collect_submodules("llamavision._cli.commands")]
hiddenimports += ["pillow_heif"] if can_import_module("pillow_heif") else []

_files = [(path, "llamavision/lib") for path in LIBRARY_DIR.iterdir() if path.is_file()]
for _extra, _library in find_companions().items():
    _files += [(path, _library.parent.name) for path in _library.parent.iterdir() if path.is_file()]
    for _name in (PurePosixPath("nvidia", name) for name in COMPANIONS[_extra].nvidia_libraries):
        if _path := find_installed(str(_name)):
            _files.append((_path, str(_name.parent)))

# The libraries are listed as data, since PyInstaller tells the two apart by itself.
datas = [(str(path), folder) for path, folder in _files]
datas += collect_data_files("llamavision", includes=["server/page/*"])
datas += copy_metadata("llguidance")  # it reads its own version as it is imported
