"""The page, in headless Chromium."""

import base64
import json

import pytest
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount

import llamavision as lv
from llamavision.server import create_app
from tests.pictures import CAT
from tests.server.browser import answered, chromium, find_chromium, upload
from tests.server.running import in_thread, wait_until

pytestmark = pytest.mark.skipif(not find_chromium(), reason="needs Chromium, on PATH or named by CHROMIUM")

GIVE_FILE = """([kind, encoded]) => {
  const data = new DataTransfer();
  data.items.add(new File([Uint8Array.from(atob(encoded), (c) => c.charCodeAt(0))], "a.png"));
  const Event = kind === "drop" ? DragEvent : ClipboardEvent;
  document.dispatchEvent(new Event(kind, { dataTransfer: data, clipboardData: data }));
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser, serve):
    """It closes before the servers do. No script may fail, and none may break the page's content policy."""
    page, failures = browser.new_page(), []
    page.on("pageerror", lambda error: failures.append(error))
    page.on("console", lambda note: "Security Policy" in note.text and failures.append(note.text))
    yield page
    page.close()
    assert failures == []


def test_an_upload_is_answered_with_its_counts_and_needs_no_other_site(page, twin):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    with in_thread(Starlette(routes=[Mount("/vision", create_app(twin))])) as server:
        page.goto(f"{server.url}/vision")
        upload(page, CAT)
    reply = twin.generate(page.input_value("#question"), CAT, max_tokens=128)
    assert page.locator("#answer").text_content() == reply.text.removeprefix(" ")
    shown = [int(page.inner_text(f"#{name}-tokens")) for name in ("prompt", "image", "answer")]
    assert shown == [reply.usage.prompt_tokens, reply.usage.image_tokens, 128]
    assert page.evaluate("document.getElementById('picture').naturalWidth") == 451
    assert [url for url in asked if not url.startswith((f"{server.url}/vision", "data:"))] == []


@pytest.mark.parametrize("kind", ["drop", "paste"])
def test_dropping_and_pasting(page, server, twin, kind):
    page.goto(server.url)
    page.evaluate(GIVE_FILE, [kind, base64.b64encode(CAT.read_bytes()).decode()])
    answered(page)
    assert int(page.inner_text("#image-tokens")) == twin.prepare("", CAT).image_tokens
    page.evaluate(GIVE_FILE, [kind, base64.b64encode(b"%PDF-1.4").decode()])
    expect(page.get_by_role("alert")).to_contain_text("PDF")


def test_the_answer_streams_and_the_keyboard_starts_and_stops_it(page, serve, load_tiny):
    model = load_tiny(context_size=131072)
    page.goto(serve(model).url)
    reached = []
    for _ in range(6):
        page.keyboard.press("Tab")
        reached.append(page.evaluate("document.activeElement.id"))
    assert reached == ["choose", "webcam", "question", "detail", "length", "ask"]
    page.fill("#length", "100000")
    page.press("#question", "Enter")
    expect(page.locator("#answer")).not_to_be_empty()
    assert model.stats.pending == 1
    page.keyboard.press("Escape")
    expect(page.get_by_role("status")).to_have_text("Stopped")
    wait_until(lambda: model.stats.pending == 0)


def test_the_webcam_loops_until_it_is_stopped(page, server):
    page.goto(server.url)
    page.fill("#length", "8")
    page.get_by_role("button", name="Start the webcam").click()
    frames = set()
    while len(frames) < 3:
        with page.expect_request("**/completions") as request:
            pass
        frames.add(request.value.post_data_json["messages"][0]["content"][0]["image_url"]["url"])
    assert {lv.read_image(frame).shape for frame in frames} == {(384, 512, 3)}
    expect(page.locator("#answer-tokens")).to_have_text("8")
    expect(page.locator("#answer")).not_to_be_empty()
    track = page.evaluate_handle("document.getElementById('video').srcObject.getTracks()[0]")
    page.get_by_role("button", name="Stop the webcam").click()
    assert track.evaluate("track => track.readyState") == "ended"
    expect(page.get_by_role("status")).to_have_text("Stopped")


def test_markup_in_an_answer_stays_text(page, server):
    markup = "<img src=x onerror=window.ran=1><script>window.ran=1</script><b>&amp;</b>"
    forced = {"response_format": {"type": "json_object", "schema": {"const": markup}}}
    page.route(
        "**/completions", lambda r: r.continue_(post_data=json.dumps(r.request.post_data_json | forced))
    )
    page.goto(server.url)
    page.click("#ask")
    answered(page)
    assert page.locator("#answer").text_content() == f'"{markup}"'
    assert (page.locator("#answer *").count(), page.evaluate("window.ran")) == (0, None)


def test_it_asks_for_the_key_and_fits_a_phone(page, serve):
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(serve(api_key="sesame", name="owner/" + "long" * 20).url)
    page.get_by_label("API key").fill("sesame")
    page.keyboard.press("Tab")
    expect(page.locator("#model")).to_contain_text("owner/")
    upload(page, CAT)
    assert page.evaluate("document.documentElement.scrollWidth") == 320
