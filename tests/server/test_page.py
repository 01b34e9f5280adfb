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
from tests.pictures import CAT, COFFEE, noise
from tests.server.browser import ask, attach, chromium, figure, find_chromium
from tests.server.running import encoded, in_process, in_thread, png, wait_until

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


def hold(page, pattern):
    """Keeps the page's requests to such an address waiting. The function that it returns lets them go."""
    held = []
    page.route(pattern, lambda route: held.append(route))

    def release():
        wait_until(lambda: page.title() and held)  # routes are handled only during a call to the page
        held[0].continue_()
        page.unroute(pattern)

    return release


def ask_and_see_request(page, question):
    with page.expect_request("**/completions") as request:
        ask(page, question)
    return request.value.post_data_json


def parts(message):
    return [part.get("text", part["type"]) for part in message["content"]]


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
    release = hold(page, "**/preview")
    page.evaluate(GIVE_FILE, ["drop", encoded(b"Buy milk.")])
    page.click("#ask")
    expect(page.locator("#webcam")).to_be_disabled()
    release()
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
    server.http.headers["authorization"] = "Bearer sesame"
    assert server.metric("requests_total") == 0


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
    assert text == expected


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


def test_a_choice_of_model_offers_reasoning_only_where_it_can_be_had(
    page, serve, server, tiny_files, scripted, embedder
):
    page.goto(server.url)
    expect(page.locator("#model")).to_contain_text("tokens of context")
    expect(page.get_by_label("Model")).to_be_hidden()
    open_page(page, serve({"vectors": embedder, "thinker": scripted(), "plain": tiny_files()}), CAT)
    expect(page.get_by_label("Model").locator("option")).to_have_text(["thinker", "plain"])
    page.get_by_label("Reason first").check()
    page.fill("#length", "20")
    expect(ask(page).locator(".answer")).to_have_text("It is<|box|> wet")

    page.get_by_label("Model").select_option("plain")
    expect(page.get_by_label("Reason first")).to_be_hidden()
    release = hold(page, "**/completions")
    page.fill("#question", "Why?")
    with page.expect_request("**/completions") as request:
        page.click("#ask")
    assert [request.value.post_data_json[name] for name in ("model", "reasoning_effort")] == ["plain", "none"]
    expect(page.get_by_role("status")).to_have_text("Loading the model…")
    release()
    expect(page.locator("dl:visible")).to_have_count(2)


def test_a_model_that_reads_only_text_says_so_of_earlier_pictures(page, serve, twin, load_tiny):
    open_page(page, serve({"eyes": twin, "blind": load_tiny("text")}), CAT)
    ask(page)
    page.get_by_label("Model").select_option("blind")
    page.fill("#question", "Why?")
    page.click("#ask")
    expect(page.get_by_role("alert")).to_contain_text("this conversation has pictures")
    page.get_by_role("button", name="Start the webcam").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be shown pictures")


def test_a_server_with_only_an_embedder_says_so(page, serve, embedder):
    page.goto(serve(embedder).url)
    expect(page.get_by_role("alert")).to_contain_text("only an embedder")


def test_a_broken_off_answer_can_be_retried_and_is_not_sent_again(page, endless):
    page.fill("#question", "What?")
    page.click("#ask")
    expect(page.locator(".answer")).not_to_be_empty()
    page.evaluate("window.stop()")  # cuts the connection
    expect(page.get_by_role("status")).to_have_text("Broken off")
    page.fill("#length", "8")
    (message,) = ask_and_see_request(page, "Why?")["messages"]
    assert parts(message) == ["image_url", "Why?"]
    page.get_by_role("button", name="Retry").click()
    expect(page.locator("dl:visible")).to_have_count(2)
    expect(page.locator(".question")).to_have_text(["Why?", "What?"])


def test_the_news_that_the_server_is_stopping_goes_when_it_is_back(page, tiny_files):
    with in_process(tiny_files(), "--context-size", "131072") as server:
        open_page(page, server, CAT)
        page.fill("#length", "100000")
        page.click("#ask")
        expect(page.locator(".answer")).not_to_be_empty()
        server.process.terminate()
        expect(page.get_by_role("alert")).to_have_text("The server is stopping.")
    with in_process(tiny_files(), "--port", str(server.port)):
        expect(page.get_by_role("alert")).to_be_hidden()
        page.fill("#length", "8")
        page.get_by_role("button", name="Retry").click()
        expect(page.locator("dl")).to_be_visible()
        assert (page.locator("article").count(), tray(page).count()) == (1, 0)


@pytest.mark.parametrize("typed", ["", "And th"])
def test_stop_before_the_first_word_keeps_the_question_apart_from_the_next(page, server, typed):
    open_page(page, server, CAT)
    release = hold(page, "**/completions")
    page.fill("#question", "What?")
    page.click("#ask")
    expect(page.get_by_role("status")).to_have_text("Looking…")
    page.keyboard.type(typed)
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="Retry")).to_be_visible()
    page.keyboard.type("en?")
    assert (page.input_value("#question"), page.text_content(".question")) == (f"{typed}en?", "What?")
    release()
    assert list(map(parts, ask_and_see_request(page, None)["messages"])) == [["image_url", f"{typed}en?"]]


def test_earlier_turns_are_blamed_only_when_they_are_the_cause(page, serve):
    photo = ("photo.png", png(noise(0, 60, 40)))
    open_page(page, serve(max_pixels=6400, max_images=8))
    for _ in range(2):
        attach(page, photo)
        ask(page, "What?")
    attach(page, ("long.pdf", numbered(9)))
    expect(page.get_by_role("alert")).to_contain_text("long.pdf was not added. The request holds 9")
    assert "conversation" not in page.get_by_role("alert").text_content()

    attach(page, photo)
    page.fill("#question", "And this?")
    page.click("#ask")
    expect(page.get_by_role("alert")).to_contain_text("The earlier turns leave no room")
    page.get_by_role("button", name="New conversation").click()
    expect(ask(page).locator(".asked")).to_contain_text("photo.png")

    page.fill("#question", "x" * 9000)
    page.click("#ask")
    expect(page.get_by_role("alert")).to_contain_text("no room to answer")
    assert "conversation" not in page.get_by_role("alert").text_content()


def test_a_refusal_outlasts_a_good_file_and_a_reconnection(page, server):
    open_page(page, server, ("notes.png", b"Buy milk."))
    page.route("**/*", lambda route: route.abort())
    page.evaluate(GIVE_FILE, ["drop", encoded(CAT.read_bytes())])
    expect(page.get_by_role("alert")).to_contain_text("a.png was not added. The server cannot be reached")
    expect(page.locator("#model")).to_have_text("Not connected")
    page.unroute("**/*")
    expect(page.locator("#model")).to_contain_text("tokens of context")
    attach(page, COFFEE)
    expect(tray(page)).to_have_count(1)
    expect(page.get_by_role("alert")).to_have_text(re.compile("^notes.png was not.*a.png was not", re.DOTALL))
    page.evaluate(GIVE_FILE, ["drop", encoded(CAT.read_bytes())])
    expect(page.get_by_role("alert")).to_have_text("notes.png was not added. It is not a picture or a PDF.")


def test_it_shows_that_a_file_is_being_checked_or_that_the_server_is_slow(page, server):
    open_page(page, server)
    for pattern, act, notice in [
        (
            "**/preview",
            lambda: page.evaluate(GIVE_FILE, ["drop", encoded(CAT.read_bytes())]),
            "Checking a.png…",
        ),
        ("**/models", lambda: page.click("#ask"), "Waiting for the server…"),
    ]:
        release = hold(page, pattern)
        act()
        expect(page.get_by_role("status")).to_have_text(notice)
        release()
        expect(page.get_by_text(notice)).to_be_hidden()
    expect(page.locator("dl")).to_be_visible()


def test_focus_moves_on_from_a_control_that_goes_away(page, serve):
    open_page(page, serve(api_key="sesame"))
    page.get_by_label("API key").fill("sesame")
    page.keyboard.press("Enter")
    expect(page.locator("#question")).to_be_focused()
    attach(page, CAT, COFFEE)
    expect(tray(page)).to_have_count(2)
    page.get_by_role("button", name="Remove cat.png").press("Enter")
    expect(page.get_by_role("button", name="Remove coffee.png")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Add pictures or PDFs")).to_be_focused()


@pytest.fixture
def phone(page, serve, scripted, twin):
    """A small phone, with every setting on the page."""
    page.set_viewport_size({"width": 375, "height": 553})
    page.goto(serve({"thinker": scripted(), "plain": twin}).url)
    page.get_by_label("Reason first").check()
    return page


def test_a_phones_controls_are_large_enough_for_a_finger(phone):
    attach(phone, CAT)
    ask(phone)
    attach(phone, COFFEE)
    expect(tray(phone)).to_have_count(1)
    controls = phone.locator(":is(button, select, textarea, summary, label, #length):visible").all()
    assert len(controls) > 12
    assert min(min(box["width"], box["height"]) for box in (one.bounding_box() for one in controls)) >= 44
    assert phone.evaluate("document.documentElement.scrollWidth") == 375


def test_on_a_phone_the_webcams_answer_is_in_view(phone):
    phone.get_by_role("button", name="Start the webcam").click()
    expect(phone.locator(".answer")).to_have_text("It is<|box|> wet")
    for part in (".answer", "#video", "#webcam"):
        expect(phone.locator(part)).to_be_in_viewport(ratio=0.99)


def test_stopping_the_webcam_in_an_answer_goes_back_to_the_last_whole_one(page, serve, load_tiny):
    model = load_tiny(context_size=131072)
    open_page(page, serve(model))
    page.get_by_role("button", name="Start the webcam").click()
    expect(page.locator("dl")).to_be_visible()
    page.fill("#length", "100000")
    wait_until(lambda: len(page.text_content(".answer")) > 200)
    page.click("#stop")
    turn = page.locator("article")
    expect(turn.get_by_role("status")).to_have_text("Stopped")
    whole = model.generate(
        page.text_content(".question"), turn.locator("img").get_attribute("src"), max_tokens=8
    )
    assert (page.text_content(".answer"), figure(turn, "Answer tokens")) == (whole.text, 8)
