"""The chat page, in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from .served import serving

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    """Chromium from PATH, or else Google Chrome wherever it is installed."""
    path = shutil.which("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, channel=None if path else "chrome")


@pytest.fixture(scope="module")
def server(pair, tmp_path_factory):
    with serving(pair.folder, tmp_path_factory.mktemp("page") / "log", key="secret") as started:
        yield started


@pytest.fixture
def page(browser, server):
    page, addresses, errors = browser.new_page(), [], []
    page.on("request", lambda request: addresses.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
    page.goto(server.url)
    page.get_by_label("API key").fill("secret")
    yield page
    page.close()
    assert errors == [] and all(address.startswith(server.url) for address in addresses)


def say(page, text):
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/v1/chat/completions") as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def test_a_conversation_in_which_output_stays_text(page):
    markup = "<img src=x onerror=alert(1)><b>世</b>"
    page.get_by_label("Think").check()
    assert say(page, first := f"SAY <|channel>thought\n<i>hm\n<channel|>{markup} END")["enable_thinking"]
    expect(page.locator(".note")).to_contain_text("steps")
    assert [page.locator(name).text_content() for name in (".user", ".thought", ".text")] == [first, "<i>hm", markup]
    assert page.locator("main img, main b, main i").count() == 0
    assert [message["content"] for message in say(page, "SAY Yes END")["messages"]] == [first, markup, "SAY Yes END"]
    expect(page.locator(".text").last).to_have_text("Yes")
    page.get_by_role("button", name="New chat").click()
    assert len(say(page, "SAY No END")["messages"]) == 1


def test_the_canvas_is_shown_as_it_denoises_and_stop_ends_the_request(page, server):
    say(page, question := "HOLD SAY <b>x</b>noise END")
    expect(page.locator(".draft .accepted")).to_have_text("<b>x</b>")
    expect(page.locator(".draft .noisy")).to_have_text("noise")
    expect(page.locator("#status")).to_contain_text("8 of 16 settled")
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_label("Message")).to_have_value(question)
    server.until_idle()


def test_an_error_is_shown_and_the_question_is_kept(page):
    say(page, "FAIL")
    expect(page.get_by_role("alert")).to_contain_text("NaN")
    expect(page.get_by_label("Message")).to_have_value("FAIL")
    expect(page.locator("article")).to_have_count(0)
