"""Operates the review page and the report in Playwright."""

from axe_playwright_python.base import AXE_SCRIPT
from playwright.sync_api import expect

# Two laptops; half of one, side by side and at 200% zoom; and a tablet.
VIEWPORTS = [(1280, 600), (1366, 680), (683, 680), (683, 340), (768, 1024)]
TIMEOUT_MS = 120_000
# The time for which the page must have shown an image, and a grid, before it accepts a decision.
EXPOSURE_MS = {"glanced": 250, "seen": 600}

expect.set_options(timeout=TIMEOUT_MS)


def wait_until_idle(page, selector=""):
    page.locator(f"main[aria-busy=false]{selector}").wait_for(state="attached")


def wait_until_seen(page, level="glanced"):
    """Wait for the images, and advance the clock until the page accepts a decision."""
    wait_until_idle(page, "[data-exposure]")
    page.clock.fast_forward(EXPOSURE_MS[level])
    wait_until_idle(page, f":is([data-exposure={level}], [data-exposure=seen])")


def press_keys(page, *keys):
    for key in keys:
        wait_until_seen(page)
        page.keyboard.press(key)
    wait_until_idle(page)


def save_grid(page):
    wait_until_seen(page, "seen")
    page.keyboard.press("Enter")


def pick_option(page, text):
    page.fill("#picker-search", text)
    page.keyboard.press("Enter")
    expect(page.locator("#picker")).to_be_hidden()
    wait_until_idle(page)


def list_tiles(page):
    return page.locator(".mark").evaluate_all("tiles => tiles.map(tile => tile.title)")


def find_axe_violations(page):
    """Returns (rule, impact, the first element's HTML) for each accessibility violation."""
    if not page.evaluate("'axe' in window"):
        page.evaluate(AXE_SCRIPT)
    return page.evaluate(
        """async () => (await axe.run({resultTypes: ["violations"]})).violations
             .map(({id, impact, nodes}) => [id, impact, nodes[0].html])"""
    )


def assert_accessible(page):
    serious = [v for v in find_axe_violations(page) if v[1] in {"serious", "critical"}]
    assert not serious, serious
