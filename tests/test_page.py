"""The chat page, in a headless browser against the real server."""

import base64
import hashlib
import io
import json
import random
import re
import shlex
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect

from mlx_dgemma.cli.chat import storage

from .browser import browser  # noqa: F401
from .chat_page import CHAT, KEY, ChatPage
from .served import serving, until
from .test_server_protocols import WITHOUT_THINKING, post
from .written import EMPHASIZED, MARKED_UP, VERBATIM

expect.set_options(timeout=60_000)
EXPORTED = Path(__file__).parent / "samples/page-1.json"


@pytest.fixture(scope="module")
def server(pair, tmp_path_factory):
    flags = ("--think", "--batch-size", 1, "--max-queue", 1)
    with serving(pair.folder, tmp_path_factory.mktemp("page") / "log", *flags, key=KEY) as started:
        yield started


@pytest.fixture(scope="module")
def profile(browser, server):  # noqa: F811
    """One for all the tests, with a tab that they share: a new one costs as much as most tests do."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    context.faults = faults = []
    context.on("request", lambda request: server.url in request.url[:99] or faults.append(request.url))
    context.on("weberror", lambda error: faults.append(error.error.stack))
    context.on("console", lambda note: re.search("Content Security|Trusted", note.text) and faults.append(note.text))
    context.new_page()
    return context


@pytest.fixture
def open_tab(profile, server):
    """With empty storage. No tab may raise, break the page's policy, or ask another host for anything."""
    shared = profile.pages[0]

    def open_tab(address="", key=None, script=""):
        tab = ChatPage(profile.new_page() if address or script else shared)
        if script:
            tab.page.add_init_script(script)
        tab.page.set_viewport_size({"width": 860, "height": 600})
        tab.page.goto(address or server.url)
        if key:
            tab.page.get_by_label("API key").fill(key)
            expect(tab.page.locator("#limits")).not_to_be_empty()
        expect(tab.box).to_be_editable()
        return tab

    yield open_tab
    for page in profile.pages[1:]:
        page.close()
    shared.unroute_all()
    shared.goto("about:blank")
    profile.new_cdp_session(shared).send("Storage.clearDataForOrigin", {"origin": server.url, "storageTypes": "all"})
    faults, profile.faults[:] = list(profile.faults), []
    assert faults == []


@pytest.fixture
def chat(open_tab):
    return open_tab(key=KEY)


def contents(body):
    return [message["content"] for message in body["messages"]]


def picture(name="a.png", size=(30, 20), **options):
    content = io.BytesIO()
    kind = "JPEG" if name.endswith(".jpg") else "PNG"
    Image.new("RGB", size, "teal").save(content, kind, **options)
    return {"name": name, "mimeType": f"image/{kind.lower()}", "buffer": content.getvalue()}


def image_bytes(part):
    return base64.b64decode(part["image_url"]["url"].partition(",")[2])


def test_the_files_are_served_under_a_strict_policy_and_the_libraries_are_unmodified(server):
    policy = server.http.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy and "http" not in policy
    assert [server.http.get(path).status_code for path in ("/page/..%2f__init__.py", "/defaults")] == [404, 401]
    listed = files("mlx_dgemma.server.page").joinpath("static/vendor/README.md").read_text()
    rows = re.findall(r"`(\S+\.(?:mjs|css))`.* (\w{64}) ", listed)
    assert len(rows) == 4
    for name, digest in rows:
        assert hashlib.sha256(server.http.get(f"/page/vendor/{name}").content).hexdigest() == digest


def test_conversations_drafts_and_settings_outlast_a_reload(chat):
    page = chat.page
    chat.button("Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    chat.button("Done").click()
    chat.say("SAY One END")
    expect(chat.last).to_contain_text(re.compile(r"3 tokens · [\d,.]+ tokens/s · 2 passes"))
    assert contents(chat.say("SAY Two END")) == ["Be brief.", "SAY One END", "One", "SAY Two END"]
    chat.box.fill("half typed")
    chat.button("New chat").click()
    assert contents(chat.say("SAY Three END")) == ["Be brief.", "SAY Three END"]
    chat.button("Rename").click()
    page.get_by_label("Name", exact=True).fill("<b>Named</b>")
    page.keyboard.press("Enter")
    expect(chat.listed).to_have_text(["<b>Named</b>", "SAY One END"])
    page.get_by_label("Decoding").select_option("causal")

    chat.reload()
    expect(chat.replies).to_have_text(["Three"])
    page.get_by_label("Search conversations").fill("two")
    chat.listed.click()
    expect(chat.replies).to_have_text(["One", "Two"])
    expect(chat.box).to_have_value("half typed")
    chat.answer_once({"delta": {"content": "Four"}})
    body = chat.say("More")
    assert (body["decoding"], contents(body)[0]) == ("causal", "Be brief.")

    for choice, left in (("Cancel", 2), ("Delete", 1)):
        page.locator("header").get_by_label("Delete").click()
        page.get_by_role("dialog").get_by_role("button", name=choice).click()
        expect(chat.listed).to_have_count(left - 1)
        assert len(chat.stored("conversations")) == left
    expect(chat.questions).to_have_count(0)


def test_markdown_is_rendered_and_no_text_becomes_markup(chat):
    markup = "<img src=x onerror=alert(1)><script>alert(2)</script><b>世</b>"
    code = f"if a < b:\n    print('{markup}')"
    text = (
        f"{markup}\n\n**bold** [bad](javascript:alert(3)) ![leak](http://127.0.0.1:9/x.png) main.py\n\n"
        f"| a | b |\n|---|--:|\n| 1 | 2 |\n\n```python\n{code}\n```"
    )
    chat.answer_once({"delta": {"reasoning_content": markup, "content": text}})
    chat.say(f"**{markup}**")
    expect(chat.questions).to_have_text(f"**{markup}**")
    expect(chat.last.locator("details")).to_have_text(f"Thought{markup}")
    expect(chat.replies.locator("p").first).to_have_text(markup)
    assert chat.page.locator("#transcript").locator("img, script, b").count() == 0
    expect(chat.replies.locator("strong, a, td[align=right]")).to_have_text(["bold", "leak", "2"])
    expect(chat.replies.locator("a")).to_have_attribute("target", "_blank")
    expect(chat.replies.locator("pre code")).to_have_css("font-family", re.compile("monospace"))
    chat.button("Copy the code").click()
    expect(chat.button("Copied")).to_be_visible()
    assert chat.page.evaluate("navigator.clipboard.readText()") == code
    chat.page.evaluate("() => { window.board = navigator.clipboard; delete Navigator.prototype.clipboard }")
    chat.button("Copy the reply").click()  # as on plain HTTP
    assert chat.page.evaluate("board.readText()") == text

    arabic = "Python هي لغة برمجة سهلة."
    chat.answer_once({"delta": {"content": f"{arabic}\n\nThe word مرحبا means hello."}})
    chat.say(arabic)
    blocks = chat.page.locator(".user").last.locator(".plain div").or_(chat.replies.last.locator("p"))
    assert blocks.evaluate_all("all => all.map(each => getComputedStyle(each).direction)") == ["rtl", "rtl", "ltr"]


def test_a_reply_keeps_what_only_looks_like_markup(chat):
    rendered = """async (texts) => {
        const { markdownIn } = await import("./page/view/markdown.js");
        return texts.map((text) => {
            const holder = document.createElement("div");
            markdownIn(holder)(text);
            const emphasized = [...holder.querySelectorAll("em, strong, s")].map((each) => each.textContent);
            return { emphasized, text: holder.textContent };
        });
    }"""
    assert [each["text"] for each in chat.page.evaluate(rendered, VERBATIM)] == VERBATIM
    assert [each["emphasized"] for each in chat.page.evaluate(rendered, [*EMPHASIZED])] == [*EMPHASIZED.values()]
    for source, shown in zip(MARKED_UP, chat.page.evaluate(rendered, MARKED_UP), strict=True):
        assert re.findall(r"\w", shown["text"]) == re.findall(r"\w", source)
    pieces = [*"*_\\[]()<>|`$&#;!~-+x \n", "**", "$$", "\n\n", "- ", "> ", "|-|-|\n", "|y|y|\n", "```", "z"]
    choose = random.Random(0).choices
    mixed = ["".join(choose(pieces, k=20)) for _ in range(300)]
    for source, shown in zip(mixed, chat.page.evaluate(rendered, mixed), strict=True):
        assert re.findall("[xyz]", shown["text"]) == re.findall("[xyz]", source), source
    chat.answer_once({"delta": {"content": '2*3*4 in __init__.py\n\n1. a\n1. b\n7. [c](http://127.0.0.1:9 "Title")'}})
    chat.say("Hi")
    expect(chat.replies.locator("p")).to_have_text("2*3*4 in __init__.py")
    assert chat.replies.locator("li").evaluate_all("all => all.map(each => each.value)") == [1, 1, 7]
    expect(chat.replies.locator("a")).to_have_attribute("title", "Title")


def test_a_reply_keeps_its_spaces(chat):
    lines = "  if x:\n      y  =\t1\n z"
    chat.answer_once({"delta": {"content": f"{lines}\n\n- a   **b  c** `d  e`\n  f\n\n# g   h\n\n|i  j|\n|-|"}})
    chat.say("Hi")
    shown = [chat.replies.locator(tag).inner_text() for tag in ("p", "li", "h1", "th")]
    assert shown == [lines, "a   b  c d  e\nf", "g   h", "i  j"]


def test_tex_is_typeset_with_nothing_fetched_and_what_cannot_be_stays_as_written(chat):
    unread = r"$\nonesuch{x}$ $\href{http://127.0.0.1:9}{x}$ $\includegraphics{http://127.0.0.1:9}$ $\eqref{a}$ $5, $6"
    text = (
        r"\(x^2\), $a_1*b_2*c$, $50% \pmb{v}$, $f'\mathscr{L}$ and `$code$`",
        "$$\n\\frac{a}{b}\n- c\n$$",
        r"- \[ \sqrt{2} \]",
        "\\begin{align}\na &= 1 \\\\\nb &= 2\n\\end{align}",
        unread,
    )
    chat.answer_once({"delta": {"content": "\n\n".join(text)}})
    chat.say("Hi")
    formulas = chat.replies.locator("math")
    expect(formulas).to_have_count(7)
    expect(formulas.first.locator("msup")).to_have_text("x2")
    expect(formulas.nth(2)).to_contain_text(re.compile("50%."))
    expect(chat.replies.locator("math[display=block]")).to_have_text(["ab\u2212c", "2", "a=1b=2"])
    numerator, denominator = (each.bounding_box() for each in chat.replies.locator("mfrac > *").all())
    assert numerator["y"] < denominator["y"]
    expect(chat.replies.locator("code")).to_have_text("$code$")
    expect(chat.replies.locator("p").last).to_have_text(unread)


def test_a_refused_message_is_not_sent_again_and_its_cause_is_named(chat):
    error = chat.last.locator(".error")
    chat.say("x" * 24_000)
    expect(error).to_contain_text(re.compile(r"4,096.*\. This message takes the most room"))
    expect(chat.last).to_contain_text("does not see this message")
    assert storage.load(chat.downloaded("Export")).unanswered
    assert contents(chat.say("SAY Fine END")) == ["SAY Fine END"]
    expect(chat.replies.last).to_have_text("Fine")
    exported = chat.downloaded("Export")
    assert len(storage.load(exported).turns) == 2

    chat.import_file(exported.read_bytes())
    expect(chat.listed).to_have_count(2)
    expect(chat.questions).to_have_count(2)
    expect(chat.page.locator(".versions button")).to_have_count(0)
    chat.button("Settings").click()
    chat.page.get_by_label("System prompt").fill("y" * 24_000)
    chat.button("Done").click()
    chat.say("Short")
    expect(error).to_contain_text("The system prompt takes the most room: shorten it in Settings")


def test_an_image_that_the_server_cannot_read_is_named_when_new_and_noted_when_old(chat):
    """The page checks what is picked, so the damaged one comes by an import."""
    whole = picture()["buffer"]
    urls = [f"data:image/png;base64,{base64.b64encode(each).decode()}" for each in (whole, whole[:45])]
    parts = [*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": "Look"}]
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": "Teal"}]
    chat.import_file(json.dumps({"format": "mlx-dgemma-chat", "version": 1, "messages": messages}).encode())
    expect(chat.replies).to_have_text(["Teal"])
    chat.say("SAY Fine END")
    chat.reload()
    expect(chat.replies).to_have_text(["Teal", "Fine"])
    expect(chat.page.locator(".assistant .note")).to_have_text([re.compile("did not see every earlier image")])
    chat.button("Retry").first.click()
    refused = r"^Image 2 of this message was refused\. Cannot read it: .* Edit the message to remove it\.$"
    expect(chat.last.locator(".error")).to_have_text(re.compile(refused))


def test_a_template_that_cannot_think_is_named(chat, pair, folder):
    (folder / "chat_template.jinja").write_text(WITHOUT_THINKING)

    def answer_without_thinking(route):
        with ThreadPoolExecutor(1) as thread:  # this one has the browser's event loop
            reply = thread.submit(post, pair._replace(folder=folder), "/v1/chat/completions", route.request.post_data)
        route.fulfill(status=reply.result().status_code, json=reply.result().json())

    chat.page.route(CHAT, answer_without_thinking, times=1)
    assert chat.say("Hi")["enable_thinking"] is True
    expect(chat.last.locator(".error")).to_have_text(
        "This model's chat template cannot think. Turn off Think, and retry."
    )


def test_an_image_that_cannot_be_used_is_named_at_once(chat):
    photo = io.BytesIO()
    Image.radial_gradient("L").save(photo, "JPEG")
    half = {"name": "half.jpg", "mimeType": "image/jpeg", "buffer": photo.getvalue()[: photo.tell() // 2]}
    svg = b'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"><foreignObject width="9" height="9"/></svg>'
    chat.page.locator("#image-files").set_input_files(
        [half, {"name": "a.svg", "mimeType": "image/svg+xml", "buffer": svg}]
    )
    expect(chat.notices).to_contain_text(re.compile(r"half.jpg is cut off.*a.svg is an image that.*Save it as JPEG"))
    expect(chat.page.locator("#attachments img")).to_have_count(0)


def test_the_key_goes_into_its_own_box_and_enter_accepts_it(open_tab):
    chat = open_tab()
    key = chat.page.get_by_label("API key")
    expect(key).to_be_focused()
    chat.page.keyboard.type("no\n")
    expect(chat.notices).to_contain_text("is wrong")
    expect(key).to_have_js_property("selectionStart", 0)  # so that typing replaces it
    chat.page.keyboard.type(f"{KEY}\n")
    expect(chat.box).to_be_focused()
    expect(key).to_be_hidden()
    assert contents(chat.say("SAY In END")) == ["SAY In END"] and len(chat.sent) == 1


def test_nothing_moves_under_a_click_on_retry_when_the_key_is_accepted(chat):
    chat.answer_once({"delta": {"content": "Long\n\n" * 40}})
    chat.say("One")
    chat.fulfill_once(status=401)
    chat.say("SAY Two END")
    expect(chat.page.get_by_label("API key")).to_be_focused()
    retry = chat.last.get_by_role("button", name="Retry")
    expect(retry).to_be_in_viewport(ratio=0.9)
    place = retry.bounding_box()
    chat.page.get_by_label("API key").fill(KEY)
    expect(chat.notices).to_be_empty()
    chat.page.mouse.click(place["x"] + 9, place["y"] + place["height"] / 2, delay=50)
    expect(chat.replies.last).to_have_text("Two")


def test_images_stay_in_their_conversation_while_another_is_opened(chat):
    page, previews = chat.page, chat.page.locator("#attachments img")
    chat.say("SAY One END")
    page.evaluate("""() => {
        const [decode, gate] = [createImageBitmap, new Promise((resolve) => (window.goOn = resolve))];
        window.createImageBitmap = (file) => (file.name === "0.png" ? decode(file) : gate.then(() => decode(file)));
    }""")
    page.locator("#image-files").set_input_files([picture(f"{index}.png") for index in range(10)])
    expect(page.locator("#attaching")).to_have_text("Attaching images: 9 to go")
    expect(chat.button("Send")).to_be_disabled()
    chat.button("New chat").click()
    page.evaluate("goOn()")
    until(lambda: len(chat.stored("images")) == 10)
    assert (previews.count(), page.locator("#attaching").text_content()) == (0, "")
    chat.listed.click()
    expect(previews).to_have_count(10)
    expect(chat.button("Send")).to_be_enabled()


def test_a_dialog_acts_on_the_conversation_that_it_was_opened_for(chat):
    page = chat.page
    chat.say("SAY One END")
    chat.button("New chat").click()
    chat.say("SAY Two END")
    chat.button("Rename").click()
    page.go_back()
    expect(chat.replies).to_have_text(["One"])
    page.get_by_label("Name", exact=True).fill("Chosen")
    page.keyboard.press("Enter")
    expect(chat.listed).to_have_text(["Chosen", "SAY One END"])
    chat.button("Settings").click()
    page.go_forward()
    expect(page.get_by_label("System prompt")).to_be_hidden()
    chat.button("Delete").click()
    page.go_back()
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(chat.listed).to_have_text(["SAY One END"])
    expect(chat.replies).to_have_text(["One"])


def test_escape_stops_a_reply_from_anywhere_unless_it_closes_something(chat):
    chat.send("HOLD")
    for label in ("Settings", "Edit"):
        chat.button(label).click()
        chat.page.keyboard.press("Escape")
    expect(chat.last).to_contain_text("settled")
    chat.questions.click()
    chat.page.keyboard.press("Escape")
    expect(chat.last.locator(".note")).to_have_text("Stopped.")


def test_a_server_that_is_stuck_or_frozen_gets_a_hint(chat, server, tmp_path):
    later = "() => { const now = Date.now; Date.now = () => now() + 60_000 }"
    (gate := tmp_path / "gate").touch()
    chat.send(f"WAIT {gate} END SAY Back END")
    try:
        expect(chat.last).to_contain_text("Reading the prompt")  # the first step shares its pass
        until(gate.read_text)
        chat.page.evaluate(later)
        expect(chat.last.locator(".note")).to_contain_text("The model has made no progress for 6")
        server.process.send_signal(signal.SIGSTOP)
        hint = chat.last.get_by_text("The server has sent nothing for")
        until(lambda: chat.page.evaluate(later) or hint.count())
    finally:
        server.process.send_signal(signal.SIGCONT)
        gate.unlink()
    expect(chat.replies).to_have_text("Back")
    expect(chat.last.locator(".note")).to_have_count(0)


def test_retry_and_edit_keep_what_they_replace(chat):
    chat.say("SAY One END")
    chat.say("SAY Two END")
    chat.answer_once({"delta": {"content": "Again"}})
    assert contents(chat.sending(chat.button("Retry").last.click)) == ["SAY One END", "One", "SAY Two END"]
    expect(chat.replies).to_have_text(["One", "Again"])
    chat.until_ended()
    chat.button("Edit").first.click()
    chat.page.get_by_label("Edited text").fill("SAY Other END")
    assert contents(chat.sending(chat.button("Resend").click)) == ["SAY Other END"]
    expect(chat.last).to_contain_text("2 of 2")
    chat.button("Previous version").click()
    expect(chat.questions).to_have_text(["SAY One END", "SAY Two END"])
    expect(chat.replies).to_have_text(["One", "Again"])
    chat.button("Previous version").last.click()
    expect(chat.replies).to_have_text(["One", "Two"])


def test_images_are_picked_pasted_and_dropped(chat):
    page, small, exif = chat.page, picture(), Image.Exif()
    exif[0x0112] = 6  # a photo that is to be turned
    previews = page.locator("#attachments img")
    others = [
        picture("photo.jpg", (3000, 1500), exif=exif),
        {"name": "x.png", "mimeType": "image/png", "buffer": b"no"},
    ]
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Attach images").click()
    chooser.value.set_files([small, *others])
    expect(chat.notices).to_contain_text("x.png is not an image")
    chat.box.evaluate(
        """(box, bytes) => {
            const data = new DataTransfer();
            data.items.add(new File([new Uint8Array(bytes)], "b.png", { type: "image/png" }));
            box.dispatchEvent(new ClipboardEvent("paste", { clipboardData: data }));
            box.dispatchEvent(new DragEvent("drop", { dataTransfer: data, bubbles: true }));
        }""",
        list(small["buffer"]),
    )
    expect(previews).to_have_count(4)
    chat.button("Remove image 4").click()
    chat.reload()
    expect(previews.last).to_have_js_property("naturalWidth", 30)
    first, photo, _, text = contents(chat.say("SAY Teal END"))[0]
    assert image_bytes(first) == small["buffer"] and text == {"type": "text", "text": "SAY Teal END"}
    assert Image.open(io.BytesIO(image_bytes(photo))).size == (1414, 2828)
    expect(chat.replies).to_have_text("Teal")

    limits = {"model": "m", "max_images": 4, "max_pixels": 1e6, "max_body_bytes": 1000}
    page.route("**/defaults", lambda route: route.fulfill(json=limits))
    chat.reload()
    page.locator("#image-files").set_input_files([others[0], small, small])
    expect(chat.notices).to_contain_text(re.compile("photo.jpg has over 1 million pixels.*up to 4 images"))
    chat.button("Send").click()
    expect(chat.last).to_contain_text("larger than the 0.001 MB that the server takes")
    chat.button("Delete").click()
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    until(lambda: chat.stored("images") == [])


def test_the_key_is_asked_for_and_what_is_wrong_with_it_is_said(open_tab):
    chat = open_tab()
    key = chat.page.get_by_label("API key")
    expect(chat.notices).to_contain_text("needs its API key")
    key.fill("it\u2019s")
    expect(chat.notices).to_contain_text('a character that no key has: "\u2019"')
    key.fill("wrong")
    chat.box.fill("SAY Yes END")
    chat.box.press("Enter")
    expect(chat.last).to_contain_text("not sent")
    expect(chat.notices).to_contain_text("This API key is wrong")
    key.fill(KEY)
    expect(chat.notices).to_be_empty()
    chat.button("Retry").click()
    expect(chat.replies).to_have_text(["Yes"])
    expect(key).to_be_hidden()
    chat.button("Settings").click()
    chat.button("Forget the API key").click()
    chat.reload()
    expect(chat.notices).to_contain_text("needs its API key")


def test_the_think_box_shows_what_is_sent(chat, server):
    think = chat.page.get_by_label("Think")
    expect(think).to_be_checked()
    assert chat.say("SAY a END")["enable_thinking"] is True
    think.uncheck()
    until(lambda: chat.stored("conversations")[0]["thinking"] is False)  # leaving would abort the write
    chat.page.goto(f"{server.url}/health")
    chat.page.go_back()
    expect(chat.page.locator("#model")).not_to_have_text("mlx-dgemma")  # the server's default has come
    expect(think).not_to_be_checked()
    assert chat.say("SAY b END")["enable_thinking"] is False


def test_stop_keeps_the_question_and_the_thought(chat, server):
    chat.send(question := "HOLD SAY <b>x</b>noise END")
    expect(chat.last.locator(".accepted, .noisy")).to_have_text(["<b>x</b>", "noise"])
    expect(chat.last).to_contain_text("8 of 16 settled")
    chat.button("Stop").click()
    expect(chat.last.locator(".note")).to_have_text("Stopped.")
    server.until_idle()

    assert contents(chat.send(long := f"SAY <|channel>thought\n{'hm ' * 1000}END")) == [question, long]
    expect(chat.last.locator(".thought")).to_contain_text("hm hm")
    chat.box.press("Escape")
    chat.until_ended()
    chat.reload()
    expect(chat.page.locator(".note")).to_have_text(["Stopped.", "Stopped."])
    expect(chat.questions.first).to_have_text(question)
    expect(chat.last.locator("details")).to_contain_text("Thoughthm hm", use_inner_text=False)
    expect(chat.last.locator(".thought")).to_be_visible()


def test_a_double_click_sends_once_and_a_late_stop_sends_nothing(chat, tmp_path):
    (gate := tmp_path / "gate").touch()
    chat.box.fill(f"WAIT {gate} END SAY Whole END")
    chat.sending(chat.button("Send").dblclick)
    chat.box.fill("half typed")
    chat.box.press("Enter")
    chat.button("Stop").focus()
    place = chat.button("Stop").bounding_box()
    gate.unlink()
    expect(chat.last.locator(".statistics")).to_be_visible()
    chat.page.keyboard.press("Enter")
    chat.page.mouse.click(place["x"] + 9, place["y"] + 9)
    expect(chat.box).to_have_value("half typed")
    expect(chat.replies).to_have_text(["Whole"])
    assert len(chat.sent) == 1


def test_a_full_server_is_waited_for_while_other_conversations_go_on(chat, server):
    server.until_idle()
    chat.send("HOLD")
    expect(chat.last).to_contain_text("settled")
    for text in ("queued", "refused"):
        chat.button("New chat").click()
        chat.send(f"SAY {text} END")
        expect(chat.last).to_contain_text("Waiting")
    chat.listed.get_by_text("HOLD").click()
    expect(chat.last).to_contain_text("settled")
    chat.button("Stop").click()
    for text in ("queued", "refused"):
        chat.listed.get_by_text(text).click()
        expect(chat.replies).to_have_text(text)


def test_a_reply_that_went_badly_says_how(chat):
    chat.say("FAIL")
    expect(chat.last.locator(".error")).to_contain_text("NaN")
    for response, words in (
        ({"status": 502, "body": "<html>Bad Gateway</html>"}, "A proxy answered 502"),
        ({"content_type": "text/html", "body": "<html>Sign in</html>"}, "did not come from mlx-dgemma"),
    ):
        chat.fulfill_once(**response)
        chat.button("Retry").click()
        expect(chat.last.locator(".error")).to_contain_text(words)
    chat.answer_once({"finish_reason": "length", "denoising": {"converged": False}})
    chat.button("Retry").click()
    expect(chat.last.locator(".note")).to_contain_text(["said nothing", "did not converge", "Cut off"])
    expect(chat.questions).to_have_text(["FAIL"])


def test_the_first_format_opens_whole_and_the_terminal_opens_an_export(chat):
    saved = json.loads(EXPORTED.read_text(encoding="utf-8"))
    record = saved["page"]["conversation"]
    chat.in_store("conversations", f"store.put({json.dumps(record)}, '{record['id']}')")
    chat.reload()
    expect(chat.listed).to_have_text([record["title"]])

    chat.import_file(b"\xef\xbb\xbf" + EXPORTED.read_bytes().replace(b"\n", b"\r\n"))
    expect(chat.page.locator(".user img")).to_have_js_property("naturalWidth", 1)
    exported = chat.downloaded("Export")
    again = json.loads(exported.read_text(encoding="utf-8"))
    assert again["messages"] == saved["messages"] == storage.load(exported).messages
    assert [each["reply"] for each in again["page"]["conversation"]["exchanges"]] == [
        each["reply"] for each in record["exchanges"]
    ]

    del saved["page"]  # as /save writes it
    chat.import_file(json.dumps(saved).encode(), "From the terminal.json")
    expect(chat.page.locator("h1")).to_have_text("From the terminal")
    assert json.loads(chat.downloaded("Export").read_text(encoding="utf-8"))["messages"] == saved["messages"]
    remote = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/x.png"}}]}
    for content, words in (
        (json.dumps(saved)[:99], "cut off"),
        ("[]", "not a conversation"),
        (json.dumps(saved | {"version": 2}), "newer"),
        (json.dumps(saved | {"messages": [remote]}), "not a data URL"),
        (json.dumps(saved | {"page": {"conversation": record | {"last": 9}}}), "damaged"),
        (json.dumps(saved | {"thinking": "yes"}), "damaged"),
    ):
        chat.import_file(content.encode())
        expect(chat.notices).to_contain_text(words)
    expect(chat.listed).to_have_count(3)


def test_an_export_goes_through_the_terminal_and_back_with_its_versions_and_its_thinking(chat, tmp_path):
    chat.import_file(EXPORTED.read_bytes())
    expect(chat.replies).to_have_text(["Teal.", "Blaugrün."])
    loaded = storage.load(chat.downloaded("Export"))
    assert loaded.thinking
    changed = loaded.without_last_reply().with_reply("Türkis.", "").with_message("Thanks").with_reply("Welcome.", "")
    storage.save(replace(changed, system="Be long.", thinking=False), tmp_path / "back.json")

    chat.import_file((tmp_path / "back.json").read_bytes())
    expect(chat.replies).to_have_text(["Teal.", "Türkis.", "Welcome."])
    expect(chat.page.get_by_label("Think")).not_to_be_checked()
    expect(chat.page.locator("#shown-system")).to_contain_text("Be long.")
    expect(chat.page.locator(".user img")).to_have_js_property("naturalWidth", 1)
    for older in ("Blaugrün.", "Blau"):
        chat.button("Previous version").click()
        expect(chat.replies).to_have_text(["Teal.", older])


def test_records_that_cannot_be_read_are_reported_and_kept(chat):
    chat.say("SAY Fine END")
    bad = [{"version": 1, "exchanges": "precious"}, {"version": 2}]
    for index, record in enumerate(bad):
        chat.in_store("conversations", f"store.put({json.dumps(record)}, '!{index}')")
    chat.reload()
    expect(chat.notices).to_contain_text("cannot be opened: it is damaged. Nor can 1 more.")
    expect(chat.replies).to_have_text(["Fine"])
    assert json.loads(chat.downloaded("Download the data").read_text()) == bad == chat.stored("conversations")[:2]


WHOLE_LABEL = """(menu) => {
    const free = document.body.appendChild(menu.cloneNode(true));
    Object.assign(free.style, { position: "fixed", font: getComputedStyle(menu).font });
    const needed = free.offsetWidth;
    free.remove();
    return menu.offsetWidth >= needed;
}"""
FULL_STORES = """
window.full = true;
for (const [kind, name] of [[IDBObjectStore, "put"], [Storage, "setItem"]]) {
    const write = kind.prototype[name];
    kind.prototype[name] = function (...values) {
        if (window.full) throw new DOMException("", "QuotaExceededError");
        return write.apply(this, values);
    };
}
"""


def test_a_full_store_is_reported_and_filled_in_once_there_is_room(open_tab):
    chat = open_tab(key=KEY, script=FULL_STORES)
    chat.page.locator("#image-files").set_input_files(picture())
    expect(chat.button("Send")).to_be_enabled()
    chat.say("SAY Kept END")
    expect(chat.notices.locator("p")).to_contain_text(
        ["are typing are not saved", "are not saved: the browser's storage is full"]
    )
    exported = json.loads(chat.downloaded("Export").read_text())
    assert contents(exported)[1] == "Kept" and image_bytes(contents(exported)[0][0]) == picture()["buffer"]
    chat.page.evaluate("full = false")
    chat.say("SAY Room END")
    expect(chat.notices).to_be_empty()
    assert len(chat.stored("images")) == 1 and len(chat.stored("conversations")[0]["exchanges"]) == 2


def test_with_storage_blocked_the_page_says_so_and_works(open_tab):
    block = "Object.defineProperty(window, name, { get() { throw new DOMException('', 'SecurityError') } })"
    chat = open_tab(key=KEY, script=f"for (const name of ['indexedDB', 'localStorage']) {block}")
    expect(chat.notices).to_contain_text("cannot be read: the browser's storage is blocked")
    chat.say("SAY Still END")
    expect(chat.replies).to_have_text(["Still"])


def test_two_tabs_follow_each_other_and_overwrite_nothing(chat, open_tab):
    chat.say("SAY One END")
    other = open_tab(chat.page.url)
    expect(other.replies).to_have_text(["One"])
    chat.send("HOLD")
    expect(other.questions).to_have_count(2)
    other.answer_once({"delta": {"content": "Theirs"}})
    other.say("Meanwhile")
    until(lambda: "Theirs" in str(other.stored("conversations")))
    chat.button("Stop").click()
    expect(chat.notices).to_contain_text("kept as a copy")
    expect(other.listed).to_have_count(2)
    chat.reload()
    expect(chat.last).to_contain_text("Stopped.")
    assert sorted(len(each["exchanges"]) for each in chat.stored("conversations")) == [2, 3]


def test_two_tabs_lose_no_edit_and_no_draft(chat, open_tab, server):
    other = open_tab(server.url)
    for tab, text in ((chat, "mine"), (other, "theirs")):
        tab.box.press_sequentially(text)
    until(lambda: {"mine", "theirs"} <= set(chat.page.evaluate("Object.values(localStorage)")))
    for tab, text in ((chat, "mine"), (other, "theirs")):
        tab.reload()
        expect(tab.box).to_have_value(text)
    chat.say("SAY One END")
    chat.say("SAY Two END")
    expect(other.box).to_have_value("theirs")

    other.listed.click()
    chat.button("Edit").last.click()
    edited = chat.page.get_by_label("Edited text")
    edited.fill("SAY Edited END")
    expect(other.replies).to_have_text(["One", "Two"])
    other.say("SAY Three END")
    expect(chat.replies).to_have_text(["One", "Two", "Three"])
    other.sending(other.button("Retry").first.click)  # it now shows a version without the edited message
    other.until_ended()
    expect(chat.page.locator(".versions").first).to_have_text("1 of 2")
    expect(edited).to_have_value("SAY Edited END")
    expect(edited).to_be_focused()

    other.page.close()
    chat.button("New chat").click()
    expect(chat.box).to_have_value("theirs")


def test_a_rename_and_a_deletion_hold_while_another_tab_writes(chat, open_tab):
    chat.send("HOLD")
    other = open_tab(chat.page.url)
    other.button("Rename").click()
    other.page.get_by_label("Name", exact=True).fill("Named")
    other.page.keyboard.press("Enter")
    expect(chat.listed).to_have_text(["Named"])
    chat.button("Stop").click()
    expect(other.last).to_contain_text("Stopped.")
    assert [each["title"] for each in chat.stored("conversations")] == ["Named"]

    chat.send("HOLD again")
    chat.box.fill("half typed")
    expect(other.questions).to_have_count(2)
    other.button("Delete").click()
    other.page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(chat.notices).to_contain_text("Another tab deleted “Named”")
    expect(chat.box).to_have_value("HOLD again\n\nhalf typed")
    chat.reload()
    assert chat.stored("conversations") == [] and chat.listed.count() == other.listed.count() == 0


def test_a_decision_shows_bars_coverage_and_the_request_and_what_was_typed_outlasts_a_reload(chat, server):
    page, dialog = chat.page, chat.page.locator("#decisions")
    chat.button("Decisions").click()
    dialog.get_by_label("Text to decide about").fill("It's <b>late</b>")
    dialog.get_by_placeholder("Question").fill("Urgent?")
    for kind, lines in (("Choice", "<i>a</i>"), ("Score", "calm\n\n angry ")):
        chat.button("Add a question").click()
        dialog.get_by_label("Kind of question").last.select_option(label=kind)
        dialog.locator("fieldset textarea").last.fill(lines)
    chat.button("Decide").click()
    expect(dialog.get_by_role("alert")).to_have_text("Question 2 needs at least two different lines.")
    dialog.get_by_label("Options, one on each line").fill("<i>a</i>\n__proto__")
    chat.reload()
    chat.button("Decisions").click()
    chat.button("Decide").click()
    expect(dialog.locator(".bar > :first-child")).to_have_text(["Yes", "No", "<i>a</i>", "__proto__", "calm", "angry"])

    dialog.get_by_text("The request").click()
    chat.button("Copy as curl").click()
    expect(chat.button("Copied")).to_be_visible()
    _, url, *flags, body = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    assert json.loads(body)["state"] == "It's <b>late</b>" and KEY not in "".join(flags)
    first, *others = server.http.post(url, json=json.loads(body), headers={"x-api-key": KEY}).json()["answers"].values()
    shares = [first["noul"], 1 - first["noul"], *(share for each in others for share in each["probabilities"].values())]
    assert dialog.locator("progress").evaluate_all("all => all.map(each => each.value)") == pytest.approx(
        shares, abs=1e-3
    )
    expect(dialog.locator(".answer p").first).to_contain_text(f"Coverage {first['x_coverage']:.1%}: the model mostly")

    dialog.get_by_label("Text to decide about").fill("x" * 5000)
    expect(dialog.locator(".bar")).to_have_count(0)
    chat.button("Decide").click()
    expect(dialog.get_by_role("alert")).to_contain_text("context holds 4,096")


def test_the_page_says_when_experts_are_streamed(chat, server):
    expect(chat.page.locator("#streaming")).to_be_hidden()
    health = server.health()
    assert health["resident_experts"] == 1
    chat.page.route("**/health", lambda route: route.fulfill(json=health | {"resident_experts": 0.375}))
    chat.reload()
    expect(chat.page.get_by_text("Experts are streamed from disk, with 38% in memory")).to_be_visible()


def test_a_phone_and_a_keyboard_reach_everything(chat):
    page = chat.page
    page.set_viewport_size({"width": 320, "height": 600})
    assert page.get_by_label("Decoding").evaluate(WHOLE_LABEL)
    chat.answer_once({"delta": {"content": f"```\n{'x' * 200}\n```\n\n{'|wide' * 30}\n{'|-' * 30}\n\n{'word' * 400}"}})
    chat.say("y" * 200)
    assert page.evaluate("[document.body, scroller].every(each => each.scrollWidth <= innerWidth)")
    expect(chat.button("Retry")).to_be_in_viewport()
    page.keyboard.type("a")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("b")
    expect(chat.box).to_have_value("a\nb")
    reached = set()
    for _ in range(24):
        page.keyboard.press("Tab")
        reached.add(page.evaluate("document.activeElement.ariaLabel"))
    assert reached >= set(page.locator("button:visible").evaluate_all("all => all.map(each => each.ariaLabel)"))
    chat.button("Conversations").press("Enter")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")  # New chat
    expect(page.locator("#sidebar")).to_be_hidden()
    expect(chat.questions).to_have_count(0)
    expect(chat.box).to_be_focused()


def test_last_of_all_the_server_is_killed_in_the_middle_of_a_reply(chat, server):
    chat.send(f"SAY {'on and ' * 400}END")
    expect(chat.replies).to_contain_text("on and on")
    server.process.kill()
    expect(chat.last.locator(".error")).to_contain_text("The connection was lost")
    expect(chat.replies).to_contain_text("on and on")
    chat.button("Retry").click()
    expect(chat.last.locator(".error")).to_contain_text("The server cannot be reached")
