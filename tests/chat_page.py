"""The chat page, as a user drives it."""

import json

from playwright.sync_api import expect

CHAT = "**/v1/chat/completions"
KEY = "secret"


class ChatPage:
    def __init__(self, page):
        self.page = page
        self.box = page.get_by_role("textbox", name="Message")
        self.questions, self.replies = page.locator(".user .plain"), page.locator(".assistant .text")
        self.last = page.locator(".assistant").last
        self.notices, self.listed = page.locator("#notices"), page.locator("#conversations a")
        self.sent = []
        page.on("request", lambda request: request.method == "POST" and self.sent.append(request))

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def sending(self, action):
        """The body of the request that `action` causes."""
        with self.page.expect_request(CHAT) as sent:
            action()
        return sent.value.post_data_json

    def send(self, text):
        self.box.fill(text)
        return self.sending(lambda: self.box.press("Enter"))

    def say(self, text):
        body = self.send(text)
        self.until_ended()
        return body

    def until_ended(self):
        expect(self.button("Stop")).to_be_disabled()

    def reload(self):
        """Once what the page has begun to write is stored: a read waits for the writes before it."""
        self.stored("conversations")
        self.page.reload()
        expect(self.box).to_be_editable()

    def stored(self, store):
        return self.in_store(store, "store.getAll()")

    def in_store(self, store, request):
        return self.page.evaluate(f"""async () => {{
            const {{ resultOf, transact }} = await import("./page/data/database.js");
            return transact("readwrite", ({{ {store}: store }}) => resultOf({request}));
        }}""")

    def answer_once(self, *choices):
        """In the server's place, for replies that its scripted model would take long over, or cannot make."""
        events = [*(json.dumps({"choices": [choice]}) for choice in choices), "[DONE]"]
        self.fulfill_once(content_type="text/event-stream", body="".join(f"data: {each}\n\n" for each in events))

    def fulfill_once(self, **response):
        self.page.route(CHAT, lambda route: route.fulfill(**response), times=1)

    def downloaded(self, label):
        with self.page.expect_download() as download:
            self.button(label).last.click()
        return download.value.path()

    def import_file(self, content, name="saved.json"):
        self.page.locator("#import-files").set_input_files({"name": name, "mimeType": "", "buffer": content})
