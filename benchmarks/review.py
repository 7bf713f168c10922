"""The review page: what re-ranking gains, its latency, retraining, kills and two tabs. Name parts
to run some."""

import contextlib
import hashlib
import os
import random
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from playwright.sync_api import Browser, Page, sync_playwright

import coteach
from benchmarks.audit_cases import CASES
from benchmarks.common import (
    COTEACH,
    DATA,
    Stopwatch,
    enter_scratch_project,
    print_table,
    time_process,
)
from benchmarks.kills import kill_review, read_labels, start_review
from benchmarks.on_features import Arrays
from coteach import progress
from coteach.auditing.embedding import fit_embedder
from coteach.auditing.reranking import EMBEDDING_WIDTH, Reranker
from coteach.cache import KEY_BYTES
from coteach.decisions.images import ImageIndex
from coteach.review.session import Session
from coteach.storage import schema
from coteach.storage.findings import Findings
from coteach.storage.images import RunImages

DECISION_COUNT, SCREEN_SIZE = 300, 12
LIGHT_NOISE = ["signs light", "clothing, 5%", "cifar10n 4,000, 5%", "cifar100 8,000, 4%"]
WEAK_FEATURES = [
    *(f"cifar10h person, {variant}" for variant in ("ResNet-18", "84 pixels", "JPEG 30")),
    *(f"cifar10n aggregate, {variant}" for variant in ("ResNet-18", "84 pixels", "JPEG 30")),
    "signs light, `output`",
]
READY = "main[aria-busy=false][data-exposure=seen]"
# Milliseconds from each key press to the first frame after the next image has been decoded.
RECORD_LATENCIES = """() => {
    window.latencies = [];
    let start;
    addEventListener("keydown", (event) => (start = event.timeStamp), true);
    new MutationObserver(([{ target }]) => {
        if (target.dataset.exposure !== "loaded") return;
        requestAnimationFrame(() => latencies.push(performance.now() - start));
    }).observe(document.querySelector("main"), { attributeFilter: ["data-exposure"] });
}"""


def misfile_clusters(data: Arrays, count: int = 10, size: int = 15) -> Arrays:
    """Each of `count` images, with its nearest ones of the same class, gets one wrong label."""
    rng, labels = np.random.default_rng(0), data.labels.copy()
    features = data.features.astype(np.float32)
    for row in rng.choice(len(labels), count, replace=False):
        members = np.flatnonzero(data.true_labels == data.true_labels[row])
        nearest = np.linalg.norm(features[members] - features[row], axis=1).argsort()[:size]
        class_count = labels.max() + 1
        labels[members[nearest]] = (
            data.true_labels[row] + rng.integers(1, class_count)
        ) % class_count
    return data._replace(labels=labels)


def simulate_review(data: Arrays) -> list[object]:
    """The answer key decides what is shown."""
    labels, is_wrong = data.labels, data.labels != data.true_labels
    p_wrong = coteach.LabelAuditor().fit(data.features, labels).p_wrong_
    reranker = Reranker(
        p_wrong, labels, fit_embedder(data.features, EMBEDDING_WIDTH).embed_features(data.features)
    )
    reviewed: dict[int, int] = {}
    while len(reviewed) < DECISION_COUNT:
        order = np.argsort(-reranker.log_odds, kind="stable")
        rows = order[~np.isin(order, list(reviewed))][:SCREEN_SIZE]
        reviewed |= zip(rows.tolist(), data.true_labels[rows].tolist(), strict=True)
        reranker.update(reviewed)
    fixed, reranked = (
        is_wrong.sum() - is_wrong[rows].sum()
        for rows in (np.argsort(-p_wrong, kind="stable")[:DECISION_COUNT], list(reviewed))
    )
    change = f"{reranked / fixed - 1:+.0%}" if fixed else ""
    return [is_wrong.sum(), fixed, reranked, change, max(is_wrong.sum() - DECISION_COUNT, 0)]


def measure_ranking(_: Path) -> None:
    cases = {name: CASES[name] for name in LIGHT_NOISE + WEAK_FEATURES}
    for name in ("signs clean", "clothing clean", "cifar10h clean, 84 pixels"):
        cases[f"{name}, 10 clusters misfiled"] = lambda n=name: misfile_clusters(CASES[n]())
    print_table(
        ["Case", "Wrong", "Left, fixed ranking", "Left, re-ranked", "Change", "Fewest possible"],
        ([name, *simulate_review(load())] for name, load in cases.items()),
    )


def copy_clothing_run(work_directory: Path, name: str) -> coteach.Run:
    """Each copy is in a project of its own, which becomes the working directory."""
    if not (original := work_directory / "original/run").exists():
        coteach.train(DATA / "clothing/train.csv", original, label_column="lookalike")
    run = coteach.load(shutil.copytree(original, work_directory / name / "run"))
    os.chdir(run.directory.parent)
    return run


@contextlib.contextmanager
def launch_browser() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


def enlarge_run(run: coteach.Run, row_count: int) -> Session:
    """The run's rows, repeated under new names and digests."""
    table = run.findings.table.take(np.arange(row_count) * len(run.findings) // row_count)
    names = [f"images/{row_count}-{number}.jpg" for number in range(row_count)]
    findings = Findings(table.set_column(0, "image", pa.array(names)), run.classes)
    findings.write(run.directory / schema.SAMPLES)
    digests = [hashlib.sha256(name.encode()).digest()[:KEY_BYTES] for name in names]
    index = ImageIndex(names, digests, findings.get_class_names("label"), [False] * row_count)
    RunImages(index, [True] * row_count, [""] * row_count).write(run.directory / schema.IMAGES)
    return Session(run.directory, findings)


def time_key_presses(page: Page, session: Session) -> list[object]:
    start_time = time.perf_counter()
    with start_review(session.directory) as (_, address):
        page.goto(f"{address}#view=queue")
        page.wait_for_selector("main[data-exposure]", timeout=120_000)
        first_screen = time.perf_counter() - start_time
        page.evaluate(RECORD_LATENCIES)
        for _press in range(60):
            page.wait_for_selector(
                "main[aria-busy=false]:is([data-exposure=glanced], [data-exposure=seen])"
            )
            page.keyboard.press(random.choice("aaakd"))
        page.wait_for_selector(READY)
        return [first_screen, *np.quantile(page.evaluate("latencies"), [0.5, 0.95])]


def measure_latency(work_directory: Path) -> None:
    def measure_rows() -> Iterator[list[object]]:
        for row_count, decided_count in ((50_000, 0), (500_000, 0), (500_000, 1000)):
            run = copy_clothing_run(work_directory, f"latency-{row_count}-{decided_count}")
            session = enlarge_run(run, row_count + decided_count)
            rows = range(0, 100 * decided_count, 100)
            session.save_decisions(
                [(row, max(session.findings["suggested"][row], 0)) for row in rows]
            )
            yield [f"{row_count:,}", decided_count, *time_key_presses(browser.new_page(), session)]

    with launch_browser() as browser:
        header = [
            "Rows",
            "Decided",
            "First screen, s",
            "Key to image, median ms",
            "95th percentile",
        ]
        print_table(header, measure_rows())


def measure_retraining(work_directory: Path) -> None:
    run, rows = copy_clothing_run(work_directory, "retrained"), []
    suggestions = run.findings["suggested"].clip(0)
    Session(run.directory, run.findings).save_decisions(list(enumerate(suggestions[:100])))
    command = [*COTEACH, "train", run.record.data.path, "--label-column=lookalike"]
    with launch_browser() as browser, start_review(run.directory) as (_, address):
        page = browser.new_page()
        for repeat in range(3):
            seconds = time_process(
                [*command, "--out", work_directory / f"command-{repeat}"]
            ).seconds
            page.goto("about:blank")
            page.goto(f"{address}#view=queue")
            page.wait_for_selector(READY)
            with Stopwatch() as watch:
                page.click("#retrain")
                page.wait_for_selector("#changes", timeout=600_000)
                page.wait_for_selector("main[data-exposure]")
            rows.append([seconds, watch.seconds, f"{watch.seconds / seconds:.2f}×"])
    print_table(["The command, s", "The page, to the new queue, s", "Ratio"], rows)


def measure_kills(work_directory: Path) -> None:
    run = copy_clothing_run(work_directory, "killed").directory
    losses = [kill_review(work_directory, run, 0) for _ in range(100)]
    print_table(
        ["Kills", "Decisions", "Kills that lost any"], [[100, len(read_labels(run)), sum(losses)]]
    )


class ExpectedLabels:
    """What the file must hold, from the requests alone: a tab replaces no decision that it has not
    seen, and undoes none that has changed since."""

    def __init__(self, labels: dict[str, str]) -> None:
        self.labels, self._steps = dict(labels), dict[int, dict[str, tuple[Any, Any]]]()

    def record_response(self, response: Any) -> None:
        endpoint, body = response.url.rsplit("/")[-1], response.request.post_data_json
        if endpoint == "decisions":
            changes = {
                c["image"]: c["label"] if c["action"] else None
                for c in body["choices"]
                if c["version"] or self.labels.get(c["image"], c["label"]) == c["label"]
            }
        elif endpoint == "revert":
            steps = self._steps[body["step"]].items()
            changes = {n: before for n, (before, after) in steps if self.labels.get(n) == after}
        else:
            return
        self._steps[response.json()["step"]] = {
            n: (self.labels.get(n), c) for n, c in changes.items()
        }
        self.labels = {n: c for n, c in (self.labels | changes).items() if c is not None}


def measure_tabs(work_directory: Path) -> None:
    run = copy_clothing_run(work_directory, "tabs").directory
    with launch_browser() as browser, start_review(run) as (_, address):
        expected, responses = ExpectedLabels(read_labels(run)), list[Any]()
        pages, conflict_count, mismatch_count = [browser.new_page(), browser.new_page()], 0, 0
        for page in pages:
            page.on("response", lambda response: responses.append(response))
            page.goto(f"{address}#view=queue")
        for _action in range(200):
            page = random.choice(pages)
            page.wait_for_selector(READY)
            page.keyboard.press(random.choice([*"aakdurg", "Enter", "Enter"]))
            page.wait_for_selector("main[aria-busy=false], #question[open]")
            if page.is_visible("#question"):
                conflict_count += 1
                page.get_by_label(random.choice(["Yours", "Saved elsewhere"])).first.check()
                page.click("#question-confirm")
                page.wait_for_selector("main[aria-busy=false]")
            while responses:
                expected.record_response(responses.pop(0))
            mismatch_count += read_labels(run) != expected.labels
    print_table(
        ["Key presses", "Decisions", "Conflicts shown", "Times that the file was wrong"],
        [[200, len(expected.labels), conflict_count, mismatch_count]],
    )


PARTS = [measure_ranking, measure_latency, measure_retraining, measure_tabs, measure_kills]

if __name__ == "__main__":
    random.seed(0)
    with enter_scratch_project() as work_directory, progress.suppress_messages():
        for part in PARTS:
            if part.__name__.removeprefix("measure_") in sys.argv or len(sys.argv) == 1:
                part(work_directory)
