"""The page, in headless Chromium."""

import json
import re
from importlib.metadata import requires

import pytest
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount

import llamavision as lv
from llamavision.server import create_app
from tests.documents.samples import numbered
from tests.media.samples import quarters, saved
from tests.pictures import CAT, COFFEE
from tests.server.browser import ask, attach, chromium, figure, find_chromium
from tests.server.running import encoded, in_process, in_thread, wait_until

pytestmark = [
    pytest.mark.browser,
    pytest.mark.skipif(not find_chromium(), reason="needs Chromium, on PATH or named by CHROMIUM"),
]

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


@pytest.fixture
def endless(page, serve, load_tiny):
    """A model whose answers go on until they are stopped, and its page with a picture."""
    model = load_tiny(context_size=131072)
    page.goto(serve(model).url)
    attach(page, CAT)
    page.fill("#length", "100000")
    return model


def open_page(page, server, *files):
    page.goto(server.url)
    page.fill("#length", "8")
    if files:
        attach(page, *files)


def tray(page):
    return page.locator("#tray li")


def test_a_conversation_remembers_its_turns_and_needs_no_other_site(page, twin):
    asked, pdf = [], numbered(2)
    page.on("request", lambda request: asked.append(request.url))
    with in_thread(Starlette(routes=[Mount("/vision", create_app(twin))])) as server:
        page.goto(f"{server.url}/vision")
        page.fill("#length", "8")
        attach(page, CAT, COFFEE, ("report.pdf", pdf))
        turns = [ask(page, "What?"), ask(page, "Why?")]
        messages = [{"role": "user", "content": [CAT, COFFEE, lv.Document(pdf), "What?"]}]
        for turn in turns:
            reply = twin.generate(messages, max_tokens=8)
            text = reply.text.removeprefix(" ")
            assert turn.locator(".answer").text_content() == text
            shown = [figure(turn, name) for name in ("Prompt tokens", "From images", "Answer tokens")]
            assert shown == [reply.usage.prompt_tokens, reply.usage.image_tokens, 8]
            messages += [{"role": "assistant", "content": text}, {"role": "user", "content": "Why?"}]
        expect(turns[0].locator("span")).to_have_text(["cat.png", "coffee.png", "report.pdf, 2 pages"])

        page.get_by_role("button", name="New conversation").click()
        attach(page, CAT)
        assert figure(ask(page, "What?"), "Prompt tokens") == twin.prepare("What?", CAT).n_tokens
    assert [url for url in asked if not url.startswith((f"{server.url}/vision", "data:"))] == []


@pytest.mark.parametrize("kind", ["drop", "paste"])
def test_dropping_pasting_and_removing(page, server, twin, kind):
    open_page(page, server, COFFEE)
    page.evaluate(GIVE_FILE, [kind, encoded(CAT.read_bytes())])
    expect(tray(page)).to_have_count(2)
    page.get_by_role("button", name="Remove coffee.png").click()
    assert figure(ask(page), "From images") == twin.prepare("", CAT).image_tokens


def test_reasoning_is_folded_away(page, serve, scripted):
    page.goto(serve(scripted()).url)
    attach(page, CAT)
    expect(ask(page).locator("details")).to_be_hidden()
    page.get_by_label("Reason first").check()
    turn = ask(page, "Why?")
    expect(turn.locator(".answer")).to_have_text("It is<|box|> wet")
    expect(turn.locator(".reasoning")).to_be_hidden()
    turn.locator("summary").click()
    expect(turn.locator(".reasoning")).to_have_text("Let me see.", use_inner_text=True)


def test_the_view_follows_a_long_answer_until_the_reader_scrolls_up(page, endless):
    page.set_viewport_size({"width": 320, "height": 640})
    page.click("#ask")
    scroller = page.locator("#scroller")
    wait_until(lambda: scroller.evaluate("one => one.scrollTop") > 600)
    height = scroller.evaluate("one => { one.scrollTop = 100; return one.scrollHeight; }")
    wait_until(lambda: scroller.evaluate("one => one.scrollHeight") > height + 100)
    assert scroller.evaluate("one => one.scrollTop") == 100


def test_the_keyboard_starts_and_stops_an_answer(page, endless):
    page.press("#question", "Enter")
    expect(page.locator(".answer")).not_to_be_empty()
    assert endless.stats.pending == 1
    page.keyboard.press("Escape")
    expect(page.get_by_role("status")).to_have_text("Stopped")
    wait_until(lambda: endless.stats.pending == 0)


def test_stop_works_while_the_token_limit_is_blank(page, endless):
    page.click("#ask")
    expect(page.locator(".answer")).not_to_be_empty()
    page.fill("#length", "")
    page.click("#stop")
    wait_until(lambda: endless.stats.pending == 0)
    page.fill("#length", "7")
    assert figure(ask(page, "More?"), "Answer tokens") == 7


def test_a_double_click_asks_once_and_does_not_stop(page, endless):
    page.dblclick("#ask", delay=50)
    wait_until(lambda: len(page.text_content(".answer")) > 200)
    assert (endless.stats.pending, page.locator("article").count()) == (1, 1)


def test_a_text_file_is_named_and_the_good_picture_stays(page, server):
    open_page(page, server, CAT)
    attach(page, ("notes.png", b"Buy milk."))
    expect(page.get_by_role("alert")).to_have_text("notes.png was not added. It is not a picture or a PDF.")
    expect(tray(page).locator("span")).to_have_text(["cat.png"])
    assert figure(ask(page), "From images") > 0


def test_a_question_waits_for_its_file_and_does_not_go_without_it(page, server):
    open_page(page, server, CAT)
    expect(tray(page)).to_have_count(1)
    held = []
    page.route("**/preview", lambda route: held.append(route))
    page.evaluate(GIVE_FILE, ["drop", encoded(b"Buy milk.")])
    page.click("#ask")
    expect(page.locator("#webcam")).to_be_disabled()
    wait_until(lambda: page.title() and held)  # routes are handled only during a call to the page
    held[0].continue_()
    expect(page.get_by_role("alert")).to_contain_text("a.png was not added")
    expect(page.locator("#ask")).to_be_enabled()
    assert page.locator("article").count() == 0


def test_a_heic_is_shown_and_read(page, server):
    open_page(page, server, ("IMG_1.HEIC", saved(quarters(), "HEIC")))
    expect(tray(page).locator("img")).to_have_js_property("naturalWidth", 64)
    assert figure(ask(page), "From images") > 0


def test_the_servers_extra_reads_all_that_the_page_takes():
    needs = {
        re.match(r"[\w\[\]-]+", line)[0] for line in requires("llamavision") if line.endswith('"server"')
    }
    assert {"llamavision[heic]", "pypdfium2"} <= needs


def test_nothing_is_asked_with_no_picture_or_from_the_key_field(page, serve):
    server = serve(api_key="sesame")
    page.goto(server.url)
    page.get_by_label("API key").fill("sesame")
    page.keyboard.press("Enter")
    expect(page.locator("#model")).to_contain_text("tokens of context")
    page.click("#ask")
    expect(page.get_by_role("alert")).to_have_text("Add a picture or a PDF first.")
    assert page.locator("article").count() == 0
    assert (
        "completion_tokens_total 0.0"
        in server.http.get("/metrics", headers={"authorization": "Bearer sesame"}).text
    )


def test_a_model_that_reads_only_text_needs_no_picture(page, serve, load_tiny):
    open_page(page, serve(load_tiny("text")))
    assert figure(ask(page, "Hello"), "Answer tokens") == 8


def test_a_key_with_a_curly_quote_is_called_that_and_the_page_fits_a_phone(page, serve):
    page.set_viewport_size({"width": 320, "height": 640})
    open_page(page, serve(api_key="sesame", name="owner/" + "long" * 20))
    for key, problem in [("\u201csesame\u201d", "An API key cannot hold \u201c"), ("sesam", "key is wrong")]:
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text(problem)
    page.get_by_label("API key").fill(" sesame ")
    page.keyboard.press("Enter")
    expect(page.locator("#model")).to_contain_text("owner/")
    attach(page, CAT)
    ask(page)
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_a_killed_server_is_reported_and_its_successor_is_named(page, tiny_files):
    with in_process(tiny_files(), "--name", "first", "--context-size", "131072") as server:
        open_page(page, server, CAT)
        page.fill("#length", "100000")
        page.click("#ask")
        expect(page.locator(".answer")).not_to_be_empty()
    expect(page.get_by_role("alert")).to_contain_text("The server stopped in the middle of its answer")
    expect(page.locator("#model")).to_have_text("Not connected")
    with in_process(tiny_files(), "--name", "second", "--port", str(server.port)):
        expect(page.locator("#model")).to_contain_text("second")
        expect(page.get_by_role("alert")).to_be_hidden()


def test_a_question_that_fails_goes_back_with_its_files(page, server):
    open_page(page, server, CAT)
    page.fill("#question", "x" * 9000)
    page.click("#ask")
    expect(page.get_by_role("alert")).to_contain_text("no room to answer")
    assert (tray(page).count(), page.input_value("#question"), page.locator("article").count()) == (
        1,
        "x" * 9000,
        0,
    )


def test_the_webcam_loops_and_its_last_answer_stays_beside_its_own_frame(page, server, twin):
    open_page(page, server, CAT)
    photo_answer = ask(page).locator(".answer").text_content()
    page.get_by_role("button", name="Start the webcam").click()
    frames = set()
    while len(frames) < 3:
        with page.expect_request("**/completions") as request:
            pass
        (message,) = request.value.post_data_json["messages"]
        frames.add(message["content"][0]["image_url"]["url"])
    assert {lv.read_image(frame).shape for frame in frames} == {(384, 512, 3)}
    track = page.evaluate_handle("document.getElementById('video').srcObject.getTracks()[0]")
    page.get_by_role("button", name="Stop the webcam").click()

    photo, live = page.locator("article").all()
    expect(live.get_by_role("status")).to_have_text("Stopped")
    assert track.evaluate("track => track.readyState") == "ended"
    assert photo.locator(".answer").text_content() == photo_answer
    frame, text = live.locator("img").get_attribute("src"), live.locator(".answer").text_content()
    expected = twin.generate(live.locator(".question").text_content(), frame, max_tokens=8).text
    assert text
    assert expected.removeprefix(" ").startswith(text)


def test_markup_in_an_answer_or_a_files_name_stays_text(page, server):
    markup = "<img src=x onerror=window.ran=1><script>window.ran=1<\\script><b>&amp;"
    forced = {"response_format": {"type": "json_object", "schema": {"const": markup}}, "max_tokens": 200}
    page.route(
        "**/completions", lambda r: r.continue_(post_data=json.dumps(r.request.post_data_json | forced))
    )
    open_page(page, server, (markup, CAT.read_bytes()))
    turn = ask(page, markup)
    assert json.loads(turn.locator(".answer").text_content()) == turn.locator("span").text_content() == markup
    assert (page.locator("article :is(p, span) *").count(), page.evaluate("window.ran")) == (0, None)
