"""Decisions that earlier releases stored come into the project's log."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support import run_cli, write_class_directories, write_table
from support.decisions import get_reviewed, open_session, prepare
from support.stored import FORMAT_1, FORMAT_2, copy_format_2_project

import coteach
from coteach.cache import compute_digest

EXPECTED = json.loads((FORMAT_2 / "expected.json").read_text())["decided_labels"]


@pytest.fixture
def project(tiny, tmp_path, monkeypatch):
    root = copy_format_2_project(tmp_path / "project", tiny)
    monkeypatch.chdir(root)
    monkeypatch.setenv("COTEACH_HISTORY", str(root / "history.sqlite"))
    return root


def get_labels(run):
    return {row.image: row.label for row in run.labels}


@pytest.mark.parametrize("has_runs", [True, False])
def test_every_decision_of_format_2_comes_through(project, tiny, caplog, has_runs):
    if not has_runs:
        shutil.rmtree("runs")
    first = coteach.audit("photos", "first", **tiny)
    count = 1 if has_runs else 10
    assert first.record.data.decisions == 10 - count  # The history changes nothing by itself.
    assert f"holds {count} decisions" in caplog.text and "import-history first" in caplog.text
    assert f"Imported {count} decisions" in run_cli("import-history", "first").stdout
    caplog.clear()
    second = coteach.audit("photos", "second", **tiny)
    assert get_labels(second) == EXPECTED and "import-history" not in caplog.text
    assert second.spot_check().images == 3 and second.spot_check().noise_rate.estimate == 1 / 3
    assert Path("history.sqlite").read_bytes() == (FORMAT_2 / "history.sqlite").read_bytes()


def test_a_format_2_run_keeps_its_decisions_and_its_unfinished_spot_check(project):
    run = coteach.load("runs/audit")
    assert run.relabel("cleaned") == {
        "reviewed": 7,
        "model-labelled": 0,
        "dropped": 1,
        "renamed": 15,
    }
    assert run.spot_check().noise_rate.estimate == 1 / 3
    assert "stopped after 3 of 4 images" in open_session(run).sample.describe_interruption()


def test_corrections_that_format_2_had_read_do_not_undo_a_later_decision(project, tiny):
    shutil.rmtree("runs")
    coteach.audit("photos", "first", **tiny).import_history()
    assert get_reviewed("photos", {"green/0-10.png": "green"})["green/0-10.png"] == "green"
    assert get_reviewed("photos", {"green/0-10.png": "red"})["green/0-10.png"] == "green"


def test_a_decision_that_format_2_had_withdrawn_does_not_return_from_another_run(project):
    """The history holds the withdrawal of this row, which a run that was not opened would keep."""
    row = "red/0-2.png,blue,label,review,red,2027-01-10T07:19:03.691945+00:00,sha256:{},,,\n"
    digest = compute_digest(Path("photos/red/0-2.png").read_bytes()).hex()
    with open("runs/audit/corrections.csv", "a") as file:
        file.write(row.format(digest))
    reviewed = get_reviewed("photos")
    assert len(reviewed) == 8 and "red/0-2.png" not in reviewed


def test_an_earlier_run_stays_out_of_an_enclosing_project(project, monkeypatch):
    (project / ".git").mkdir()
    shutil.move("runs/audit", "audit")
    monkeypatch.chdir(project.parent)
    assert get_reviewed("project/photos") == {}


def test_the_history_offers_nothing_to_another_task(project, tiny, caplog):
    shutil.rmtree("runs")
    rows = [(path, "ab"[n % 2]) for n, path in enumerate(sorted(Path("photos").glob("*/*")))]
    run = coteach.audit(write_table(project / "other.csv", rows), "other", **tiny)
    assert "import-history" not in caplog.text and run.import_history() == 0


@pytest.mark.parametrize("change", ["none", "moved", "renumbered"])
def test_format_1_decisions_are_migrated(tmp_path, monkeypatch, change):
    monkeypatch.chdir(tmp_path)
    write_class_directories(data := tmp_path / "data", per_class=12)
    directory = shutil.copytree(FORMAT_1 / "frozen", "runs/data")
    record = json.loads(Path(directory, "run.json").read_text())
    record["data"]["path"] = str(data) + ("-gone" if change == "moved" else "")
    Path(directory, "run.json").write_text(json.dumps(record))
    expected = {"green/0-0.png": "red", "red/0-1.png": "red", "blue/1-5.png": ""}
    if change == "renumbered":
        os.utime(Path(directory, "run.json"), (1e9, 1e9))
        (data / "green/0-5.png").replace(data / "green/0-0.png")
        assert prepare(data).decisions.resolution.changed.keys() == expected.keys()
        expected = {}
    assert get_reviewed(data) == expected
    assert coteach.load(directory).spot_check().images == 2
