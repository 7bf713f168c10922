"""The review page in a stock Firefox, which Playwright cannot drive."""

import shutil

import pytest
from selenium.webdriver import ActionChains, Firefox, FirefoxOptions, FirefoxService, Keys
from support import wait_until
from support.browser import VIEWPORTS
from support.review import read_decisions

FIREFOX = shutil.which("firefox") or shutil.which("firefox-esr")
DRIVER = shutil.which("geckodriver")

MISSING = [name for name, path in (("firefox", FIREFOX), ("geckodriver", DRIVER)) if not path]

pytestmark = pytest.mark.skipif(bool(MISSING), reason=f"not on PATH: {', '.join(MISSING)}")


@pytest.fixture
def firefox():
    options = FirefoxOptions()
    options.binary_location = FIREFOX
    options.add_argument("--headless")
    with Firefox(options, FirefoxService(DRIVER)) as driver:
        yield driver


def test_deciding_zooming_and_the_history_work(firefox, review_run, start_server):
    def find_all(selector):
        return firefox.find_elements("css selector", selector)

    def wait_for(selector):
        wait_until(lambda: find_all(selector))

    def press_keys(*keys):
        for key in keys:
            wait_for("main[aria-busy=false][data-exposure=seen]")
            ActionChains(firefox).send_keys(key).perform()
        wait_for("main[aria-busy=false]")

    firefox.get(f"{start_server(review_run).address}#queue=all")
    press_keys("a", "d", "c", f"plain{Keys.ENTER}", "k", "u")
    expected = read_decisions(review_run)
    assert list(expected.values())[1:] == ["", "plain"]
    press_keys("z")
    wait_until(lambda: "% of 32 × 32" in find_all("#zoom-scale")[0].text)
    press_keys(Keys.ESCAPE, "g")

    shown = set(expected)
    for width, height in VIEWPORTS:
        firefox.set_window_size(width, height)
        margin = height - firefox.execute_script("return innerHeight")
        firefox.set_window_size(width, height + margin)
        firefox.refresh()
        press_keys(Keys.ARROW_RIGHT, "d")
        tiles = [tile.get_attribute("title") for tile in find_all(".mark")]
        shown |= set(tiles)
        press_keys(Keys.ENTER)
        assert read_decisions(review_run).keys() == shown
        assert read_decisions(review_run)[tiles[1]] == ""

    find_all("[data-view=history]")[0].click()
    wait_until(lambda: find_all("#history-count")[0].text == f"{len(shown)} decisions")
