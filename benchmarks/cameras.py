"""How far a watch can be trusted: its events, the changes that it notices, and a long run with outages.

`visits` needs one-by-one-person-detection.mp4 and car-detection.mp4, from
https://github.com/intel-iot-devkit/sample-videos (CC BY 4.0). It also needs Mosquitto.
"""

import json
import random
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from threading import Thread

import numpy as np
import psutil

import llamavision as lv
from benchmarks.support.harness import row, table
from tests.cli.receivers import Broker, Webhook, without_repeats
from tests.engine.tools import wait_until
from tests.media.cameras import HttpCamera, RtspCamera, SnapshotCamera
from tests.media.scenes import Display, compressed, resized, still_scene
from tests.media.videos import counting_video
from tests.pictures import PHOTOS
from tests.tiny import write_family

MODEL = "smolvlm-500m"

# The seconds from the first sampled frame that shows each visit to the first that does not. They were
# model-labelled from the frames, one a second.
VISITS = {
    "one-by-one-person-detection.mp4": (
        "person",
        [(7, 20), (23, 45), (51, 70), (75, 87), (93, 120), (124, 136)],
    ),
    "car-detection.mp4": ("car", [(5, 9), (15, 19), (26, 28)]),
}


def add_arguments(parser):
    parser.add_argument("--videos", type=Path, help="the folder of the two videos")
    parser.add_argument(
        "--photos", type=Path, default=PHOTOS, help="a folder of scenes (default: the examples)"
    )
    parser.add_argument("--font", action="append", default=[None], help="a font to use besides Pillow's own")
    parser.add_argument("--seed", type=int, default=1)


def watch_command(*words):
    command = [sys.executable, "-m", "llamavision", "watch", *map(str, words), "--events"]
    return psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def visits(run):
    """The broker is stopped at the second line of events, and started again at the fourth."""
    if not (run.videos or run.quick):
        sys.exit("Name the folder of the videos with --videos.")
    table(
        "Video",
        "Events",
        "Labelled",
        "Worst edge, s",
        "Lines",
        "At the webhook",
        "At the broker",
        "Frames reused",
    )
    for name, (field, labelled) in run.size(VISITS, quick={"a.mp4": ("thing", [])}).items():
        video = counting_video(run.scratch / name, 20) if run.quick else run.videos / name
        schema = {"properties": {field: {"type": "boolean", "description": f"Is there a {field}?"}}}
        (folder := run.scratch / field).mkdir()
        with ExitStack() as stack:
            webhook, broker = stack.enter_context(Webhook()), stack.enter_context(Broker(folder))
            flags = ["--notify", webhook.url, "--notify", broker.url, "--snapshots", folder, "-m", run.model]
            lines = []
            with watch_command(video, "--extract", json.dumps(schema), *flags) as command:
                for line in command.stdout:
                    lines.append(json.loads(line))
                    if len(lines) == 2 and not run.quick:
                        broker.stop()
                    elif len(lines) == 4:
                        broker.start()
                summary = re.search(r"(\d+) frames .* (\d+) unchanged", command.stderr.read())
            time.sleep(1)  # the subscriber is one step behind the broker
        found = [(line["start"], line["end"]) for line in lines if line["end"] is not None]
        worst = np.abs(np.subtract(found, labelled)).max(initial=0) if len(found) == len(labelled) else np.inf
        counts = len(lines), len(webhook.events), len(broker.events)
        row(name, len(found), len(labelled), f"{worst:.2f}", *counts, f"{summary[2]} of {summary[1]}")
        run.expect(worst <= 2, f"{name}: the labelled events and no other, each edge within two frames")
        run.expect(webhook.events == without_repeats(broker.events) == lines, f"{name}: every event arrives")


def photos_in(run):
    return sorted(path for path in run.photos.iterdir() if path.suffix.lower() in (".jpg", ".jpeg", ".png"))


def digits(run):
    """A change counts as readable if the model reads the number rightly both before and after it."""
    rng, photos, n_changes = np.random.default_rng(run.seed), photos_in(run), run.size(800, quick=2)
    question, noticed = "What number follows the word Temp? Answer with the number.", []

    def is_read(display, frame):
        answer = model.generate(question, frame, detail="low", max_tokens=10).text
        return re.findall(r"\d+", answer)[:1] == [display.number]

    with lv.load(run.model) as model:
        for seed in range(n_changes):
            before = Display.random(rng, photos, run.font)
            after = before.with_one_digit_changed(rng)
            frames = before.frame(2 * seed), after.frame(2 * seed + 1, gain=rng.uniform(0.95, 1.05))
            if is_read(before, frames[0]) and is_read(after, frames[1]):
                noticed.append(not list(model.watch(frames, question, max_tokens=1))[1].reused)
    table("Changes of one digit", "That the model can read", "Noticed")
    row(n_changes, len(noticed), sum(noticed))
    run.expect(sum(noticed) >= 0.99 * len(noticed) > 0, "99% of the readable changes are noticed")


def still(run):
    """Each scene is three minutes of JPEGs at one a second, with noise, a drift of exposure and a clock."""
    rng, photos, shares = np.random.default_rng(run.seed), photos_in(run), []
    with lv.load(run.model) as model:
        for _ in range(run.size(12, quick=1)):
            width, height = [(640, 360), (1280, 720), (1920, 1080)][rng.integers(run.size(3, quick=1))]
            size = round(height * rng.uniform(0.025, 0.06))
            frames = still_scene(
                resized(photos[rng.integers(len(photos))], (width, height)),
                range(run.size(180, quick=62)),
                noise=rng.uniform(1, 8),
                corner=[(10, 8), (width // 2, height - 2 * size)][rng.integers(2)],
                size=size,
                font=run.font[rng.integers(len(run.font))],
                stroke_width=max(1, size // 14),
                stroke_fill="black",
            )
            watch = model.watch((compressed(frame, 85) for frame in frames), "What is this?", max_tokens=1)
            shares.append(np.mean([not seen.reused for seen in watch if seen.time >= 60]))
    table("Still scenes", "Frames that ran the model after the first minute", "In the worst scene")
    row(len(shares), f"{np.mean(shares):.1%}", f"{max(shares):.1%}")
    run.expect(max(shares) <= 0.1, "the model runs on at most 10% of a still scene's frames")


def outages(run):
    """Each camera goes away for 0.5 to 3 s at random times. Each stream also falls silent once, for 12 s.

    At high detail the model is slower than the cameras, so they compete for it.
    """
    cameras = {
        "mjpeg": HttpCamera(),
        "mjpeg2": HttpCamera(),
        "rtsp": RtspCamera(),
        "snapshot": SnapshotCamera(),
    }
    n_outages, model = run.size(75, quick=1), write_family("smolvlm-fast", run.scratch / "outages")[0]
    lines, sizes = [], []

    def offline(name, *, has_ended):
        own = [line for line in lines if (line["source"], line["name"]) == (name, "offline")]
        return [line for line in own if (line["end"] is not None) == has_ended]

    def disturb(name):
        camera, rng = cameras[name], random.Random(f"{run.seed}{name}")
        wait_until(lambda: any(line["source"] == name for line in lines))
        for number in range(n_outages):
            time.sleep(rng.uniform(1.5, 5))
            n_before = len(offline(name, has_ended=True))
            if number == 10 and name != "snapshot":
                camera.frozen = True
                time.sleep(12)
                camera.frozen = False
            else:
                camera.__exit__()
                time.sleep(rng.uniform(0.5, 3))
                camera.__enter__()
            deadline = time.monotonic() + 10
            while len(offline(name, has_ended=True)) == n_before and time.monotonic() < deadline:
                time.sleep(0.01)
            sizes.append(command.memory_info().rss / 1e6)

    with ExitStack() as stack:
        for camera in cameras.values():
            stack.enter_context(camera).showing = None
        sources = [f"{name}={camera.url()}" for name, camera in cameras.items()]
        flags = ["--option", "here", "--every", "0", "--detail", "high", "--threads", "1", "-m", model]
        command = stack.enter_context(watch_command(*sources, "Is it here?", *flags))
        reader = Thread(target=lambda: [lines.append(json.loads(line)) for line in command.stdout])
        reader.start()
        with ThreadPoolExecutor(len(cameras) + 1) as threads:
            log = threads.submit(command.stderr.read)
            try:
                list(threads.map(disturb, cameras))
            finally:
                command.send_signal(signal.SIGTERM)
        reader.join()

    frames = {
        name: int(n.replace(",", "")) for name, n in re.findall(r"(\w+): ([\d,]+) frames", log.result())
    }
    table("Camera", "Outages", "Events", "Frames", "Of an equal share")
    for name in cameras:
        n_events, share = len(offline(name, has_ended=False)), frames[name] / np.mean(list(frames.values()))
        row(name, n_outages, n_events, f"{frames[name]:,}", f"{share:.2f}")
        run.expect(n_events == n_outages, f"{name}: each outage is one event")
        run.expect(share >= 0.5, f"{name}: at least half of its share")
    quarters = [np.median(quarter) for quarter in np.array_split(sizes, 4)]
    print("\nResident MB in each quarter of the run:", *(f"{size:.1f}" for size in quarters))
    run.expect(sum(frames.values()) >= 10_000, "10,000 frames")
    run.expect(quarters[-1] < 1.02 * quarters[0], "memory grows by under 2%")


PARTS = [visits, digits, still, outages]
