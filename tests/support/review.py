"""Fixtures for the review page: runs, the real command, and a page in a real browser."""

import json
import shutil
import subprocess
import urllib.request

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

import coteach
from coteach.data.safe_csv import unescape_formula
from support import COTEACH, make_image, read_rows, save_image, write_class_directories

NAMES = ["<script>alert(1)<b>", "=1+1", "plain"]
PREFIX = "Animalia, Chordata, Aves, Passeriformes, "
FINCH, WREN, HEBREW, CAFE = f"{PREFIX}finch", f"{PREFIX}wren", "חתול", "Cafe\u0301"
# Two laptops; half of one, side by side and as at 200% zoom; and a tablet.
VIEWPORTS = [(1280, 600), (1366, 680), (683, 680), (683, 340), (768, 1024)]
TIMEOUT_MS = 120_000

expect.set_options(timeout=TIMEOUT_MS)


class Server:
    """`coteach review`, and its API as the page calls it."""

    def __init__(self, run, *flags, **options):
        command = [*COTEACH, "review", run, "--port=0", *(flags or ["--no-browser"])]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)
        self.address = self.process.stdout.readline().split()[-1]

    def get(self, name):
        return json.load(urllib.request.urlopen(f"{self.address}api/{name}"))

    def post(self, name, **body):
        address = f"{self.address}api/{self.get('overview')['run']}/{name}"
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(address, json.dumps(body).encode(), headers)
        return json.load(urllib.request.urlopen(request))


def read_decisions(run):
    """The label, or "" for a drop, by image."""
    rows = read_rows(path) if (path := run / "corrections.csv").exists() else []
    return {unescape_formula(row["image"]): unescape_formula(row["label"]) for row in rows}


def wait_until_seen(page, levels=("glanced", "seen")):
    """Until the page takes a decision; a whole grid needs the level `seen`."""
    exposure = ", ".join(f"[data-exposure={level}]" for level in levels)
    page.wait_for_selector(f"main[aria-busy=false]:is({exposure})")


def wait_until_idle(page):
    page.wait_for_selector("main[aria-busy=false]")


def press_keys(page, *keys):
    for key in keys:
        wait_until_seen(page)
        page.keyboard.press(key)
    wait_until_idle(page)


def save_grid(page):
    wait_until_seen(page, ["seen"])
    page.keyboard.press("Enter")


def pick_option(page, text):
    page.fill("#picker-search", text)
    page.keyboard.press("Enter")
    expect(page.locator("#picker")).to_be_hidden()
    wait_until_idle(page)


def list_tiles(page):
    return page.locator(".mark").evaluate_all("tiles => tiles.map(tile => tile.title)")


@pytest.fixture(scope="session")
def trained_review_run(tmp_path_factory, tiny):
    """24 wrong labels, an unlabelled image, a conflicting copy, a leak and one large image."""
    root = tmp_path_factory.mktemp("review")
    write_class_directories(root / "photos/train", classes=NAMES)
    write_class_directories(root / "photos/test", 4, 0, NAMES, first_seed=500)
    save_image(root / "photos/train/loose.png", 2, 555)
    save_image(root / "photos/train/plain/twin.png", 0, 1)
    save_image(root / "photos/test/plain/leak.png", 2, 1)
    make_image(2, 777, (2400, 1500)).save(root / "photos/train/plain/2-large.jpg")
    return coteach.train(root / "photos", root / "run", **tiny, epochs=2, stage2_epochs=1).directory


@pytest.fixture(scope="session")
def audited_review_run(tmp_path_factory, tiny):
    """Two classes that are one, and a block of 14 images under the wrong label."""
    root = tmp_path_factory.mktemp("review-classes")
    for seed in range(40):
        save_image(root / f"data/{FINCH}/{seed}.png", 0, seed)
        save_image(root / f"data/{WREN}/{seed}.png", 0, 100 + seed)
        save_image(root / f"data/{HEBREW}/{seed}.png", 1, seed)
        save_image(root / f"data/{CAFE}/{seed}.png", 2, seed)
        save_image(root / f"data/T-Shirt/{seed}.png", 3, seed)
    for seed in range(14):
        save_image(root / f"data/{HEBREW}/block-{seed}.png", 2, 200 + seed)
    return coteach.audit(root / "data", root / "audit", **tiny).directory


@pytest.fixture
def review_run(trained_review_run, tmp_path):
    return shutil.copytree(trained_review_run, tmp_path / "run")


@pytest.fixture
def class_run(audited_review_run, tmp_path):
    return shutil.copytree(audited_review_run, tmp_path / "audit")


@pytest.fixture
def start_server():
    servers = []

    def start(run, *flags, **options):
        servers.append(Server(run, *flags, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.process.kill()
        server.process.wait()


@pytest.fixture(scope="module")
def review_browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def open_page(review_browser):
    """Opens a tab. A script error, an alert or a request to another host fails the test."""
    context, problems = review_browser.new_context(viewport={"width": 1366, "height": 680}), []
    context.set_default_timeout(TIMEOUT_MS)
    context.on("weberror", lambda error: problems.append(error.error))
    context.on("dialog", problems.append)
    context.on("request", lambda r: r.url.startswith("http://127.0.0.1") or problems.append(r.url))

    def open_tab(server, location=""):
        page = context.new_page()
        page.goto(f"{server.address}#{location}")
        wait_until_idle(page)
        return page

    yield open_tab
    context.close()
    assert not problems


@pytest.fixture
def server(review_run, start_server):
    return start_server(review_run)


def assert_accessible(page):
    violations = Axe().run(page).response["violations"]
    serious = [v for v in violations if v["impact"] in {"serious", "critical"}]
    assert [(violation["id"], violation["nodes"][0]["html"]) for violation in serious] == []
