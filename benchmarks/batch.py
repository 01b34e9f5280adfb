"""How soon `llamavision batch` starts on a huge folder, and in how much memory. The model is a tiny one.

python -m benchmarks.batch
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import psutil
from PIL import Image

from llamavision._runs.scan import Reading
from tests.pictures import noise
from tests.tiny import write_family

ANSWERS = 500


def fill(folder: Path, n_files: int) -> None:
    folder.mkdir()
    for number in range(n_files):
        if number < 1000:
            Image.fromarray(noise(number)).save(folder / f"{number:06}.png")
        else:
            (folder / f"{number:06}.png").hardlink_to(folder / f"{number % 1000:06}.png")


def measure(folder: Path, model: Path, output: Path) -> tuple[float, float]:
    """The seconds to the first new line, and the most megabytes held until there are ANSWERS of them."""
    command = ["batch", folder, "What is this?", "-o", output, "-m", model, "--max-tokens", "2", "-q"]
    started, first, peak, lines = time.perf_counter(), None, 0, 0
    with output.open("a+b") as file, psutil.Popen([sys.executable, "-m", "llamavision", *command]) as run:
        try:
            while lines < ANSWERS:
                assert run.poll() is None
                peak, lines = max(peak, run.memory_info().rss), lines + file.read().count(b"\n")
                first = first or (lines and time.perf_counter() - started)
                time.sleep(0.005)
        finally:
            run.kill()
    return first, peak / 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        model, _ = write_family("smolvlm-fast", home / "model")
        fill(home / "small", 1_000)
        fill(home / "huge", 100_000)
        output = home / "huge.jsonl"
        results = {
            "1,000 files": measure(home / "small", model, home / "small.jsonl"),
            "100,000 files": measure(home / "huge", model, output),
        }
        # Stand-ins for the lines of a long run.
        line = json.loads(output.read_text().splitlines()[0])
        with output.open("w") as file:
            for name in (f"{number:06}.png" for number in range(99_000)):
                fingerprint = Reading(str(home / "huge" / name)).fingerprint._asdict()
                print(json.dumps(line | {"image": name, "file": fingerprint}), file=file)
        results["100,000 files, 99,000 done"] = measure(home / "huge", model, output)

    least = results["1,000 files"][1]
    for name, (first, peak) in results.items():
        print(f"{name:27} first line after {first:.1f} s; {peak:.0f} MB, {peak / least:.2f} times the first")
    sys.exit(any(first > 10 or peak > 1.1 * least for first, peak in results.values()))


if __name__ == "__main__":
    main()
