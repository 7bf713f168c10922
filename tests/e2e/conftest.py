import shutil

import pytest
from playwright.sync_api import sync_playwright
from support.browser import TIMEOUT_MS, wait_until_idle
from support.review import (  # noqa: F401
    class_run,
    deferred_retraining,
    review_run,
    server,
    start_server,
)


@pytest.fixture(scope="session")
def chromium():
    # The headless shell has no user interface to draw. With no path, Playwright uses its own.
    path = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])
        yield browser
        browser.close()


@pytest.fixture
def open_page(chromium):
    """Opens a review tab. A script error, an alert or a request to another host fails the test."""
    context, problems = chromium.new_context(viewport={"width": 1366, "height": 680}), []
    context.clock.install(time=0)
    context.set_default_timeout(TIMEOUT_MS)
    context.on("weberror", lambda error: problems.append(error.error))
    context.on("dialog", problems.append)
    context.on("request", lambda r: r.url.startswith("http://127.0.0.1") or problems.append(r.url))

    def open_tab(client, location="view=queue"):
        page = context.new_page()
        page.goto(f"{client.address}#{location}")
        wait_until_idle(page)
        return page

    yield open_tab
    context.close()
    assert not problems
