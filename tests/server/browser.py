"""Headless Chromium with a fake webcam. `python -m tests.server.browser FILE` takes the docs' screenshot."""

import io
import os
import shutil
import sys
from contextlib import contextmanager

from PIL import Image
from playwright.sync_api import expect, sync_playwright

import llamavision as lv
from llamavision.server import create_app
from tests.pictures import CAT
from tests.server.running import in_thread

_FLAGS = [
    "--use-fake-device-for-media-stream",
    "--use-fake-ui-for-media-stream",
    "--disable-gpu",
    "--disable-quic",
]


def find_chromium():
    names = [os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"]
    return next(filter(None, map(shutil.which, names)), None)


@contextmanager
def chromium():
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_chromium(), args=_FLAGS)


def upload(page, path):
    """Chooses a picture, and waits for the whole answer."""
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Choose a picture").click()
    chooser.value.set_files(path)
    answered(page)


def answered(page):
    expect(page.locator("#total")).to_contain_text("s")
    expect(page.locator("#ask")).to_have_text("Ask")


def screenshot(path):
    with lv.load() as model, in_thread(create_app(model)) as server, chromium() as browser:
        page = browser.new_page(viewport={"width": 1100, "height": 560}, device_scale_factor=1.5)
        page.goto(server.url)
        upload(page, CAT)
        page.evaluate("document.activeElement.blur()")
        page.mouse.move(0, 0)
        taken = Image.open(io.BytesIO(page.screenshot(full_page=True))).convert("RGB")
    taken.quantize(method=Image.Quantize.MAXCOVERAGE, kmeans=3).save(path, optimize=True)


if __name__ == "__main__":
    screenshot(sys.argv[1])
