"""What differs between systems: marks for the tests that one cannot run, and ways to end a process."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

ON_WINDOWS = sys.platform == "win32"


def _can_link():
    with tempfile.TemporaryDirectory() as folder:
        try:
            Path(folder, "link").symlink_to("target")
        except OSError:
            return False
        return Path(folder, "link").is_symlink()


def windows_lacks(what):
    return pytest.mark.skipif(ON_WINDOWS, reason=f"Windows lacks {what}")


def only_linux_has(what):
    system = "Windows" if ON_WINDOWS else "This system"
    return pytest.mark.skipif(sys.platform != "linux", reason=f"{system} lacks {what}")


HAS_LINKS = _can_link()
NO_SUCH_FILE = "No such file|File not found|cannot find the file"  # as Linux, Wine and Windows say it

needs_links = pytest.mark.skipif(
    not HAS_LINKS, reason="Wine lacks symbolic links, as does Windows outside its developer mode"
)
needs_fork = windows_lacks("fork")
needs_fifos = windows_lacks("named pipes in folders")
needs_sigterm = windows_lacks("SIGTERM")
needs_unlink_while_open = windows_lacks("a way to change or delete a file that is in use")
needs_address_space_limit = only_linux_has("a limit on address space")
needs_any_bytes_in_names = only_linux_has("file names of any bytes")
needs_linux_cameras = only_linux_has("Video4Linux's devices")
needs_second_loopback = pytest.mark.skipif(
    sys.platform == "darwin", reason="macOS lacks the address 127.0.0.2"
)

# The options of `Popen` for a process that `press_ctrl_c` is to reach.
OWN_CONSOLE = {"creationflags": subprocess.CREATE_NO_WINDOW} if ON_WINDOWS else {}

# Ctrl-C goes to every process of a console, so another process joins that console to press it.
_PRESS_IN_CONSOLE = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1]))
kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""


def press_ctrl_c(process):
    if ON_WINDOWS:
        # Its status is ignored, as it may be ended with the console. Tests check the effect on `process`.
        subprocess.run([sys.executable, "-c", _PRESS_IN_CONSOLE, str(process.pid)], check=False)
    else:
        process.send_signal(signal.SIGINT)


def kill(process):
    """On Windows, the process may be a launcher, whose child outlives it by a moment. This waits for that."""
    children = psutil.Process(process.pid).children() if ON_WINDOWS else []
    process.kill()
    psutil.wait_procs(children)


def crash(pid):
    """Ends the process as a bad read of memory would. On Windows, the number becomes its exit status."""
    os.kill(pid, 0xC0000005 if ON_WINDOWS else signal.SIGSEGV)
