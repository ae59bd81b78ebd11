"""Headless Chromium, and fixtures that fail a test if the page logs an error or calls another origin."""

import contextlib
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright
from world import ROOT

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
PATIENCE_MS = 20_000


@contextlib.contextmanager
def launch():
    if not shutil.which("chromium"):
        subprocess.run([ROOT / "scripts/install", "debian", "chromium", "fonts-dejavu-core"], check=True)
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)


class Visit:
    """One tab. `expected` holds parts of the console errors that the test causes on purpose."""

    def __init__(self, browser, **options):
        self.page = browser.new_page(**options)
        self.page.set_default_timeout(PATIENCE_MS)
        self.origin, self.requests, self.errors, self.expected = None, [], [], []
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.page.on("dialog", lambda dialog: (self.errors.append(f"a script opened {dialog.type}"), dialog.dismiss()))
        # Chromium reports a breach of the content security policy here too.
        self.page.on("console", lambda line: line.type == "error" and self.errors.append(line.text))

    def open(self, sidecar, route=""):
        self.origin = sidecar.admin
        self.page.goto(f"{sidecar.admin}/#/{route}")
        return self.page

    def search(self, message_id):
        self.page.get_by_role("searchbox").fill(message_id)
        self.page.keyboard.press("Enter")

    def press(self, name):
        """Clicks the one button in the view whose name starts like this."""
        self.page.locator(f'main button[aria-label^="{name}"]').click()

    def answer(self, question, button):
        self.page.get_by_role("dialog", name=question).get_by_role("button", name=button).click()

    def expect_result(self, text):
        expect(self.page.get_by_role("status")).to_contain_text(text)

    def finish(self):
        self.page.context.close()
        assert [url for url in self.requests if not url.startswith(f"{self.origin}/")] == []
        assert [error for error in self.errors if not any(part in error for part in self.expected)] == []


# Not for the whole session: Playwright keeps an event loop running, which would stop other tests from starting one.
@pytest.fixture(scope="module")
def chromium():
    with launch() as browser:
        yield browser


@pytest.fixture
def visit(chromium, world):
    """It takes `world` so that the tab is closed before the sidecar ends."""
    made = Visit(chromium)
    yield made
    made.finish()
