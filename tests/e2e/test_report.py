"""`report.html` in a real browser, for each kind of run."""

import io
import json
import re
import shutil
import signal
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from playwright.sync_api import expect
from pypdf import PdfReader
from support import COTEACH, make_blobs, save_image, write_class_directories, write_table
from support.boxes import write_scenes
from support.browser import find_axe_violations

import coteach
from coteach.report.page import render_report
from coteach.storage.record import ClassFaultRecord, Leaks

CAT, DOG = "חתול", "كلب"
NAMES = [CAT, DOG, "<i>" + "long_name_" * 8]
PHONE, LAPTOP = {"width": 390, "height": 664}, {"width": 1280, "height": 600}
KINDS = ["trained", "annotated", "uninformed", "batch", "unlabelled", "boxes", "many_classes"]


@pytest.fixture(scope="module")
def page(chromium):
    with chromium.new_page() as page:
        yield page


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny):
    root = tmp_path_factory.mktemp("report")
    runs, data = {}, root / "data"

    def add_audit(kind, data, **options):
        runs[kind] = coteach.audit(data, root / kind, **options)

    # The test split has 12 wrong labels under CAT, an unseen class, a leak and a conflict.
    write_class_directories(data / "train", classes=NAMES)
    write_class_directories(data / "test", 12, 0, NAMES, first_seed=500)
    for seed in range(12):
        save_image(data / f"test/{CAT}/wrong{seed}.png", 2, 900 + seed)
    save_image(data / "test/unseen/a.png", 0, 950)
    save_image(data / f"test/{DOG}/leak.png", 1, 1)
    save_image(data / f"train/{DOG}/twin.png", 0, 1)
    runs["trained"] = coteach.train(data, root / "trained", epochs=3, **tiny)

    write_class_directories(root / "new", 12, 4, NAMES[:2], first_seed=700)
    add_audit("batch", root / "new", reference_run=runs["trained"])
    rows = [(save_image(root / f"loose/{n}.png", n % 3, 800 + n), "") for n in range(6)]
    add_audit("unlabelled", write_table(root / "loose.csv", rows), reference_run=runs["trained"])
    add_audit("boxes", write_scenes(root / "scenes", "coco", is_noisy=True), **tiny)

    features, labels, true = make_blobs(150)
    votes = [
        (f"item{n}", NAMES[label], annotator)
        for annotator, column in (("שרה", labels), ("second", true), ("third", labels))
        for n, label in enumerate(column)
    ]
    table = write_table(root / "votes.csv", votes, ["id", "verdict", "annotator"])
    add_audit("annotated", table, features=np.tile(features, (3, 1)))
    shuffled = np.random.default_rng(0).permutation(labels)
    add_audit("uninformed", shuffled, features=features)
    features, labels, _ = make_blobs(500, 25, width=32)
    add_audit("many_classes", labels, features=features)
    return runs


def open_report(page, run, viewport=LAPTOP):
    page.set_viewport_size(viewport)
    page.emulate_media(media="null", color_scheme="light")
    page.goto((run.directory / "report.html").as_uri())


def open_variant(page, run, metrics, audit):
    """The report of `run` with other values in its record, which saves training for each."""
    record = replace(
        run.record,
        metrics=replace(run.record.metrics, **metrics),
        audit=replace(run.record.audit, **audit),
    )
    page.goto("about:blank")
    page.set_content(render_report(Path("run"), record, run.findings, [], []))


def get_text(page, selector):
    return " ".join(page.locator(selector).inner_text().split())


def read_class_table(page):
    header, *rows = page.locator("#classes tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    )
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows if row != header}


def assert_first_screen_fits(page):
    for viewport in (PHONE, LAPTOP):
        page.set_viewport_size(viewport)
        for selector in ("#noise", "#accuracy", "#next"):
            expect(page.locator(selector)).to_be_in_viewport(ratio=1)
        assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]


def assert_accessible(page):
    assert find_axe_violations(page) == []


@pytest.mark.parametrize("kind", KINDS)
def test_the_answers_fit_the_first_screen(page, runs, kind):
    open_report(page, runs[kind])
    assert_first_screen_fits(page)
    assert page.locator("#next li").count()


@pytest.mark.parametrize(("kind", "scheme"), [("trained", "dark"), ("annotated", "light")])
def test_axe_finds_no_violation(page, runs, kind, scheme):
    open_report(page, runs[kind], PHONE)
    page.emulate_media(color_scheme=scheme)
    assert_accessible(page)


@pytest.mark.parametrize("kind", ["trained", "annotated", "batch", "boxes", "many_classes"])
def test_the_terminal_the_report_and_run_json_agree(page, runs, kind):
    run = runs[kind]
    open_report(page, run)
    record, terminal = json.loads((run.directory / "run.json").read_text()), run.summary()
    audit, rows = record["audit"], read_class_table(page).values()
    noise_rate, count = f"{audit['noise_rate']:.1%}", audit["suspects"]
    assert f"About {noise_rate} " in terminal and f"; {count} images flagged" in terminal
    assert re.search(f" {noise_rate} of .* {count} flagged", get_text(page, "#noise"))
    assert sum(int(row["Suspects"]) for row in rows) == count > 0
    assert sum(int(row["Images"]) for row in rows) == record["data"]["images"]["train"]
    assert terminal.splitlines()[0] in get_text(page, "h1")
    assert f"Review {len(run.suspects)} suspects" in get_text(page, "#next")
    assert get_text(page, "#suspects .total") == str(len(run.suspects))

    score = record["metrics"]["score"] if record["metrics"] else audit["held_out_score"]
    assert audit["held_out_score"]["accuracy"] == pytest.approx(audit["held_out_accuracy"])
    for figure in (f"{score['accuracy']:.1%}", f"{score['balanced_accuracy']:.1%}"):
        assert figure in terminal and figure in get_text(page, "#accuracy")
    assert {row["Class"]: row["Accuracy"] for row in rows} == {
        name: f"{entry['accuracy']:.0%}" for name, entry in score["per_class"].items()
    }


def test_counts_over_several_splits_say_so(page, runs):
    run = runs["trained"]
    open_report(page, run)
    frame, terminal = run.to_frame(), run.summary()
    assert f"Over all splits: {frame.suspect.sum()} suspects." in terminal
    leak_count = frame.leak[frame.split != "train"].sum()
    assert f"in duplicates.csv: {leak_count} images." in terminal
    assert get_text(page, "#leaks .total") == str(leak_count)
    assert page.locator("#leaks figure").count() == leak_count > 0
    assert run.record.audit.finding_counts["leaks"] == run.record.audit.leaked_images == leak_count


def test_accuracy_is_that_of_test_images_without_leaks(page, runs):
    open_report(page, runs["trained"])
    frame = runs["trained"].to_frame().query("split == 'test' and not leak")
    is_correct = ~frame.image.str.contains("wrong")
    recalls, count = is_correct.groupby(frame.label).mean(), len(frame) + 1  # with the unseen image
    text = get_text(page, "#accuracy")
    assert f"{is_correct.sum() / count:.1%} on {count} test images without leaks 95% inter" in text
    assert f"{recalls.sum() / 4:.1%} as a mean of the classes" in text
    assert get_text(page, "#accuracy .worst") == f"unseen 0% {CAT} {recalls[CAT]:.0%}"
    assert read_class_table(page)["unseen"]["Wrong"] == "–"
    assert "Wrong labels count as misses" in get_text(page, "#accuracy")
    assert "ccuracy" not in get_text(page, "#training")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("val split", r"on \d+ val images"),
        ("held-out labels", "12.3% on images kept out of training"),
    ],
)
def test_without_a_test_split_the_validation_accuracy_leads(page, runs, source, expected):
    metrics = {"test_accuracy": None, "validated_on": source, "validation_accuracy": 0.123}
    open_variant(page, runs["trained"], metrics, {})
    assert re.search(expected, get_text(page, "#accuracy"))


def test_caveats_and_class_faults_reach_the_first_screen(page, runs):
    run = runs["trained"]
    audit = {
        "held_out_accuracy": 0.4,
        "splits": {"test": replace(run.record.audit.splits["test"], has_drifted=True)},
        "class_faults": [ClassFaultRecord("same", CAT, DOG, 75)],
    }
    open_variant(page, run, {"leaks": Leaks(49, 0, None), "score": None}, audit)
    assert re.search("weak.*test images differ.*Every test image", get_text(page, "#warnings"))
    assert "Model accuracy" not in get_text(page, "#accuracy")
    assert "merge 1 pair" in get_text(page, "#next")
    assert page.locator("#class-faults bdi").all_text_contents() == [CAT, DOG] * 2
    assert_first_screen_fits(page)


def test_the_noisiest_classes_come_first(page, runs):
    run = runs["many_classes"]
    open_report(page, run)
    rates = run.to_frame().groupby("label").p_wrong.mean().sort_values(ascending=False)
    assert list(read_class_table(page)) == list(rates.index)
    expected = " ".join(f"{name} {rate:.0%}" for name, rate in rates.iloc[:3].items())
    assert get_text(page, "#noise .worst") == expected


@pytest.mark.parametrize("kind", ["uninformed", "unlabelled"])
def test_no_noise_figure_is_shown_if_no_label_was_judged(page, runs, kind):
    open_report(page, runs[kind])
    assert not re.search(r"\d", get_text(page, "#noise"))
    for text in (get_text(page, "main"), runs[kind].summary()):
        assert not re.search("Wrong|look wrong|likely wrong|[Ss]uspect", text)


def test_a_run_without_images_suggests_no_review_command(page, runs):
    open_report(page, runs["annotated"])
    assert "labels.csv" in get_text(page, "#next") and not page.locator("#next code").count()
    assert "Least accurate annotator: שרה" in get_text(page, "#noise")


def test_right_to_left_names_keep_their_order(page, runs):
    open_report(page, runs["trained"])
    caption = page.locator("#suspects figcaption", has_text=f"{DOG} → {CAT}").first
    given, arrow, suggested = (
        caption.locator(selector).bounding_box()["x"]
        for selector in (".given", ".arrow", ".suggested")
    )
    assert given < arrow < suggested
    assert NAMES[2] in read_class_table(page)


def test_print_keeps_each_caption_with_its_image(page, runs):
    open_report(page, runs["trained"])
    sheets = PdfReader(io.BytesIO(page.pdf(format="A4"))).pages
    caption_counts = ["".join(sheet.extract_text().split()).count(".png") for sheet in sheets]
    image_counts = [sheet.get_contents().get_data().count(b" Do\n") for sheet in sheets]
    assert caption_counts == image_counts and np.count_nonzero(image_counts) > 1
    assert sum(image_counts) == page.locator("img").count()


def test_print_includes_the_collapsed_classes(page, runs):
    open_report(page, runs["many_classes"])
    last_row = page.locator("#classes details tr").last
    expect(last_row).to_be_hidden()
    text = " ".join(sheet.extract_text() for sheet in PdfReader(io.BytesIO(page.pdf())).pages)
    assert " ".join(last_row.locator("td").all_text_contents()) in " ".join(text.split())


def test_a_spot_check_reaches_the_report_and_the_next_runs(page, runs, tiny, tmp_path):
    # A copy of the shared run would save to the shared run's project.
    run = coteach.train(runs["trained"].record.data.path, tmp_path / "run", epochs=3, **tiny)
    command = [*COTEACH, "review", run.directory, "--no-browser", "--port=0", "--spot-check=3"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    try:
        page.goto(process.stdout.readline().split()[-1])
        rows = [(f"train/{CAT}/0-{n}.png", label, "spot-check") for n, label in enumerate(NAMES, 2)]
        write_table(run.directory / "corrections.csv", rows, ["image", "label", "source"])
        process.send_signal(signal.SIGINT)
        terminal = process.communicate(timeout=120)[0]
    finally:
        process.kill()
    open_report(page, run)
    figures = re.findall(r"[\d.]+%", get_text(page, "#spot-check"))
    assert len(figures) == 8 and sorted(figures) == sorted(re.findall(r"[\d.]+%", terminal))
    assert "3 random images" in get_text(page, "#spot-check")
    assert "--spot-check" not in get_text(page, "#next")
    assert_first_screen_fits(page)
    assert_accessible(page)
    for create_run in (coteach.audit, partial(coteach.train, method="ce", epochs=1)):
        open_report(page, create_run(run.record.data.path, run.directory, overwrite=True, **tiny))
        assert "3 random images" in get_text(page, "#spot-check")


def test_updating_an_earlier_releases_report_changes_only_the_spot_check(page, tmp_path):
    fixture = Path(__file__).parents[1] / "fixtures/format-1/frozen"
    run = coteach.load(shutil.copytree(fixture, tmp_path / "run"))
    report, original = run.directory / "report.html", "<h1>Label report</h1>\n<p>Findings</p>"
    report.write_text(original)
    run.update_report()
    run.update_report()
    open_report(page, run)
    assert "2 random images" in get_text(page, "#spot-check")
    (run.directory / "corrections.csv").unlink()
    run.update_report()
    assert report.read_text() == original
