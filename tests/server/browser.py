"""Headless Chromium with a fake webcam. `python -m tests.server.browser FILE` takes the docs' screenshot."""

import io
import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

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


def attach(page, *files):
    """Chooses files: paths, or each a name and its bytes. Waits until the server has looked at the first."""
    files = [(file.name, file.read_bytes()) if isinstance(file, Path) else file for file in files]
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Add pictures or PDFs").click()
    with page.expect_response("**/preview"):
        chooser.value.set_files([{"name": name, "mimeType": "", "buffer": data} for name, data in files])


def ask(page, question=None):
    """Waits for the whole answer, and returns its turn."""
    turn = page.locator("article").nth(page.locator("article").count())
    if question:
        page.fill("#question", question)
    page.click("#ask")
    expect(turn.locator("dl")).to_be_visible()
    expect(page.locator("#ask")).to_be_enabled()
    return turn


def figure(turn, name):
    return int(turn.locator("dl div", has_text=name).locator("dd").inner_text().replace(",", ""))


def screenshot(path):
    with lv.load() as model, in_thread(create_app(model)) as server, chromium() as browser:
        page = browser.new_page(viewport={"width": 900, "height": 720}, device_scale_factor=1.5)
        page.goto(server.url)
        attach(page, CAT)
        ask(page)
        ask(page, "What colour are its eyes?")
        page.evaluate("document.activeElement.blur()")
        page.mouse.move(0, 0)
        taken = Image.open(io.BytesIO(page.screenshot(full_page=True))).convert("RGB")
    taken.quantize(method=Image.Quantize.MAXCOVERAGE, kmeans=3).save(path, optimize=True)


if __name__ == "__main__":
    screenshot(sys.argv[1])
