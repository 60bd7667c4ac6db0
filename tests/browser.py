"""A headless browser for the tests of pages. A test module imports the fixture `browser`."""

import os
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import Error, sync_playwright

NAMES = ("chromium-headless-shell", "chromium", "chromium-browser")  # the first takes far less CPU
INSTALL = [sys.executable, "-m", "playwright", "install", "--only-shell", "chromium"]


@pytest.fixture(scope="module")
def browser():
    """For one module only: while Playwright runs, no other event loop can on this thread."""
    with sync_playwright() as playwright:
        yield launch(playwright.chromium)


def launch(chromium):
    """Chromium from PATH, Google Chrome, or Playwright's own, which is fetched if there is no other."""
    on_path = [{"executable_path": path} for path in map(shutil.which, NAMES) if path]
    for options in (*on_path, {"channel": "chrome"}, {}):
        try:
            return chromium.launch(**options)
        except Error:
            pass
    subprocess.run(INSTALL, stdin=subprocess.DEVNULL)
    try:
        return chromium.launch()
    except Error as error:
        cause = error.message.partition("\n")[0]
    give_up = pytest.fail if os.environ.get("MLX_DGEMMA_REQUIRE_BROWSER") else pytest.skip
    give_up(f"It needs a browser, and none could be fetched and started. Install Chrome or Chromium. ({cause})")
