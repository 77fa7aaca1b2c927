import os

import pytest
from playwright.sync_api import expect

from benchmarks.browser import chromium, find_chromium
from tests.support.fleet import PATIENCE_S

expect.set_options(timeout=1000 * PATIENCE_S)


# Playwright holds this thread's event loop, so it must be gone before another file's async tests.
@pytest.fixture(scope="module")
def browser():
    if not find_chromium():
        assert not os.environ.get("CI"), "CI must test the playground in a browser"
        pytest.skip("no chromium on PATH")
    with chromium() as browser:
        yield browser


@pytest.fixture
def new_page(browser):
    """Opens pages that must not throw, break their policy or call another origin."""
    pages, faults, urls = [], [], []

    def note(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    def new_page(**options):
        pages.append(page := browser.new_page(**options))
        page.set_default_timeout(1000 * PATIENCE_S)
        page.on("pageerror", faults.append)
        page.on("console", note)
        page.on("request", lambda request: urls.append(request.url))
        return page

    yield new_page
    for page in pages:
        page.close()
    assert not faults
    assert len({url.split("/")[2] for url in urls}) == 1
