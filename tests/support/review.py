"""Runs and servers for the tests of the review page."""

import contextlib
import functools
import json
import shutil
import subprocess
import sys
import urllib.request
from types import SimpleNamespace
from unittest import mock

import pytest

import coteach
from coteach.auditing.auditor import LabelAuditor
from coteach.auditing.config import AuditConfig
from coteach.data.safe_csv import unescape_formula
from coteach.review.server import ReviewServer
from coteach.review.session import Session
from support import (
    COTEACH,
    make_image,
    read_rows,
    run_cli,
    save_image,
    wait_until,
    write_class_directories,
)

NAMES = ["<script>alert(1)<b>", "=1+1", "plain"]
PREFIX = "Animalia, Chordata, Aves, Passeriformes, "
FINCH, WREN, HEBREW, CAFE = f"{PREFIX}finch", f"{PREFIX}wren", "חתול", "Cafe\u0301"


class Client:
    """Calls the API at `address` as the page does."""

    def get(self, name):
        return json.load(urllib.request.urlopen(f"{self.address}api/{name}"))

    def post(self, name, **body):
        address = f"{self.address}api/{self.get('overview')['run']}/{name}"
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(address, json.dumps(body).encode(), headers)
        return json.load(urllib.request.urlopen(request))


class Server(Client):
    """`coteach review` in a new process, for signals and the environment."""

    def __init__(self, run, *flags, **options):
        command = [*COTEACH, "review", run, "--port=0", *(flags or ["--no-browser"])]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)
        self.address = self.process.stdout.readline().split()[-1]

    def stop(self):
        with self.process:
            self.process.kill()


class ThreadServer(Client):
    """The same server in the test's process."""

    def __init__(self, run, spot_check_size=0):
        server = ReviewServer(Session(run, coteach.load(run).findings, spot_check_size), port=0)
        self.address, self.stop = server.url, server.stop


class DeferredRetraining:
    """Replaces a retraining's process with an idle one, and leaves its command to the test."""

    def __init__(self):
        self.arguments, self.process, self.error = [], None, ""

    def start_process(self, command, **options):
        self.arguments = command[command.index("coteach") + 1 :]
        # It exits when its input ends. Any input becomes its error message, with status 1.
        script = "import sys; sys.exit(sys.stdin.read() or 0)"
        options |= {"stdin": subprocess.PIPE}
        self.process = subprocess.Popen([sys.executable, "-S", "-c", script], **options)
        return self.process

    def run_command(self, ok=True):
        """Run the server's command in this process."""
        wait_until(lambda: self.process)
        result = run_cli(*self.arguments, ok=ok)
        self.error = "" if ok else result.stderr

    def end_process(self):
        """End the idle process as the command ended."""
        with self.process.stdin as stdin:
            stdin.write(self.error)


def read_decisions(run):
    """Returns each decided image's label, or "" if it was dropped."""
    rows = read_rows(path) if (path := run / "corrections.csv").exists() else []
    return {unescape_formula(row["image"]): unescape_formula(row["label"]) for row in rows}


def create_trained_run(root, tiny):
    """It has 24 wrong labels, an unlabelled image, a conflicting copy, a leak and a large image."""
    write_class_directories(root / "photos/train", classes=NAMES)
    write_class_directories(root / "photos/test", 4, 0, NAMES, first_seed=500)
    save_image(root / "photos/train/loose.png", 2, 555)
    save_image(root / "photos/train/plain/twin.png", 0, 1)
    save_image(root / "photos/test/plain/leak.png", 2, 1)
    make_image(2, 777, (2400, 1500)).save(root / "photos/train/plain/2-large.jpg")
    # An untrained backbone's features have heavy tails, and an outlier gets no suggestion.
    auditor_type = functools.partial(LabelAuditor, AuditConfig(outlier_threshold=5))
    with mock.patch("coteach.pipeline.audit.LabelAuditor", auditor_type):
        coteach.train(root / "photos", root / "run", **tiny, epochs=2, stage2_epochs=1)


def create_class_audit(root, tiny):
    """It has two indistinguishable classes, and a block of 14 images with the same wrong label."""
    for seed in range(40):
        save_image(root / f"data/{FINCH}/{seed}.png", 0, seed)
        save_image(root / f"data/{WREN}/{seed}.png", 0, 100 + seed)
        save_image(root / f"data/{HEBREW}/{seed}.png", 1, seed)
        save_image(root / f"data/{CAFE}/{seed}.png", 2, seed)
        save_image(root / f"data/T-Shirt/{seed}.png", 3, seed)
    for seed in range(14):
        save_image(root / f"data/{HEBREW}/block-{seed}.png", 2, 200 + seed)
    coteach.audit(root / "data", root / "run", **tiny)


def copy_run(create_run, tiny, tmp_path_factory, destination):
    """Each conftest.py that imported a session fixture would build its own run."""
    root = tmp_path_factory.getbasetemp() / create_run.__name__
    if not root.exists():
        root.mkdir()
        with contextlib.chdir(root):  # Otherwise every copy would share this test's project.
            create_run(root, tiny)
    return shutil.copytree(root / "run", destination)


@pytest.fixture
def review_run(tiny, tmp_path_factory, tmp_path):
    return copy_run(create_trained_run, tiny, tmp_path_factory, tmp_path / "run")


@pytest.fixture
def class_run(tiny, tmp_path_factory, tmp_path):
    return copy_run(create_class_audit, tiny, tmp_path_factory, tmp_path / "audit")


@pytest.fixture
def start_server():
    servers = []

    def start(run, *arguments, server_type=ThreadServer, **options):
        servers.append(server_type(run, *arguments, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


@pytest.fixture
def server(review_run, start_server):
    return start_server(review_run)


@pytest.fixture
def deferred_retraining(monkeypatch):
    retraining = DeferredRetraining()
    module = SimpleNamespace(**vars(subprocess) | {"Popen": retraining.start_process})
    monkeypatch.setattr("coteach.review.retraining.subprocess", module)
    return retraining
