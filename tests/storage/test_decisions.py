"""A decision follows its image, through every way in which data and runs change."""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
from support import (
    format_flags,
    read_rows,
    run_cli,
    save_image,
    write_class_directories,
    write_table,
)
from support.tables import write_hugging_face_table

import coteach
from coteach.review.session import Session

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1"


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_class_directories(tmp_path / "data", per_class=12)
    return tmp_path / "data"


@pytest.fixture
def train(tiny):
    def train_quickly(data, out=None, **options):
        return coteach.train(data, out, **tiny, epochs=2, stage2_epochs=1, **options)

    return train_quickly


def decide(run, choices, sample_size=0):
    """As the page does it. A choice is a class, "drop" or "withdraw"."""
    session = Session(run.directory, run.findings, sample_size)
    session.file.add_newer_decisions()
    for image, choice in choices.items():
        (row,) = run.findings.find_rows([image])
        session.save_decisions(
            [(row, run.classes.index(choice) if choice in run.classes else choice)]
        )


def get_reviewed(run):
    """The reviewed labels that the run trained with, and "" for each image that it dropped."""
    flags = run.findings["reviewed"]
    dropped = [
        r["image"] for r in read_rows(run.directory / "skipped.csv") if "review" in r["reason"]
    ]
    return {
        r.image: r.label for r, flag in zip(run.labels, flags, strict=True) if flag
    } | dict.fromkeys(dropped, "")


def list_rows(data):
    return [(f"data/{p.parent.name}/{p.name}", p.parent.name) for p in sorted(data.glob("*/*"))]


def test_renumbered_and_moved_files(data, train):
    run = train(data)
    decide(run, {"green/0-5.png": "red", "red/0-6.png": "drop"})
    (data / "green/0-0.png").unlink()
    (data / "green/0-5.png").rename(data / "green/0-0.png")
    (data / "green/0-10.png").rename(data / "green/0-5.png")
    expected = {"green/0-0.png": "red", "red/0-6.png": ""}
    moved = data.rename("elsewhere")
    second = train(moved, "other/place")
    assert get_reviewed(second) == expected and "Carried 2 review decisions" in second.summary()
    passed_on = shutil.copy(run.directory / "corrections.csv", "mail.csv")
    assert get_reviewed(train(moved, history=False, corrections=passed_on)) == expected
    assert get_reviewed(train(moved, history=False)) == {}


def test_rows_removed_from_parquet(tmp_path, data, train):
    import pyarrow.parquet as pq

    table = write_hugging_face_table(tmp_path / "t.parquet")
    decide(train(table), {"t.parquet#1": "green"})
    pq.write_table(pq.read_table(table).slice(1), table)
    assert get_reviewed(train(table)) == {"t.parquet#0": "green"}


def test_overwriting_with_other_data_applies_nothing_and_loses_nothing(data, train, tmp_path):
    run = train(data, "run")
    write_table(run.directory / "corrections.csv", [("red/0-1.png", "blue")])
    write_class_directories(tmp_path / "other", per_class=12, first_seed=500)
    for _ in range(2):
        assert get_reviewed(train("other", "run", overwrite=True)) == {}
    assert len(read_rows("run/corrections.csv")) == 1
    assert get_reviewed(train(data, "run", overwrite=True)) == {"red/0-1.png": "blue"}


def test_a_longer_table_a_frame_and_an_absent_image(data, train, tmp_path):
    rows = list_rows(data)
    name = rows[3][0]
    decide(train(write_table(tmp_path / "week1.csv", rows[:30])), {name: "red"})
    assert get_reviewed(train(write_table(tmp_path / "week2.csv", rows[4:]))) == {}
    assert get_reviewed(train(pd.DataFrame(rows, columns=["image", "class"]))) == {name: "red"}


def test_the_newest_decision_wins(data, train):
    first = train(data)
    decide(first, {"red/0-1.png": "blue"})
    stale = shutil.copy(first.directory / "corrections.csv", "stale.csv")
    fixed = train(data, "far/fixed")
    decide(first, {"red/0-1.png": "green"})
    decide(fixed, {"red/0-2.png": "blue"})
    expected = {"red/0-1.png": "green", "red/0-2.png": "blue"}
    assert get_reviewed(train(data, corrections=stale)) == expected

    path = fixed.directory / "corrections.csv"
    path.write_text(path.read_text().replace("red/0-2.png,blue", "red/0-2.png,green"))
    assert get_reviewed(train(data, "third")) == expected | {"red/0-2.png": "green"}


def test_a_repeated_command_does_not_undo_a_later_review(data, train, tmp_path):
    fixes = write_table(tmp_path / "fixes.csv", [("red/0-1.png", "blue"), ("red/0-2.png", "blue")])
    decide(train(data, corrections=fixes), {"red/0-1.png": "green"})
    (data / "red/0-2.png").rename(data / "red/new.png")
    (data / "red/0-3.png").rename(data / "red/0-2.png")
    assert get_reviewed(train(data, corrections=fixes)) == {
        "red/0-1.png": "green",
        "red/new.png": "blue",
    }


def test_a_row_copied_by_hand_means_the_name_typed_in_it(data, train):
    run = train(data)
    decide(run, {"red/0-1.png": "blue"})
    path = run.directory / "corrections.csv"
    path.write_text(
        path.read_text() + path.read_text().splitlines()[1].replace("0-1.png", "0-2.png")
    )
    assert get_reviewed(train(data)) == {"red/0-1.png": "blue", "red/0-2.png": "blue"}


def test_a_deleted_run_or_cache_withdraws_nothing(data, train, tmp_path, monkeypatch):
    run = train(data)
    decide(run, {"red/0-1.png": "blue"})
    shutil.rmtree(run.directory)
    assert get_reviewed(train(data)) == {"red/0-1.png": "blue"}
    monkeypatch.setenv("COTEACH_HISTORY", str(tmp_path / "new-machine.sqlite"))
    assert get_reviewed(train(data)) == {"red/0-1.png": "blue"}


def test_no_class_appears_that_nobody_asked_for(data, train, tmp_path):
    codes = {"red": "001", "green": "002", "blue": "003"}
    rows = [
        (name, codes[label], ["001", "big"][n % 2])
        for n, (name, label) in enumerate(list_rows(data))
    ]
    table = write_table(tmp_path / "t.csv", rows, ["image", "label", "size"])
    run = train(table)
    decide(run, {"data/blue/2-1.png": "001", "data/blue/2-2.png": "002"})
    other = train(table, label_column="size", corrections=run.directory / "corrections.csv")
    assert other.classes == ["001", "big"] and not get_reviewed(other)
    assert "Left out 2 decisions" in other.summary()

    path = run.directory / "corrections.csv"
    path.write_text(path.read_text().replace(",00", ","))
    assert train(table).classes == ["001", "002", "003"]
    write_table(table, [(name, label.replace("001", "scarlet")) for name, label, _ in rows])
    renamed = train(table)
    assert renamed.classes == ["002", "003", "scarlet"]
    assert get_reviewed(renamed) == {"data/blue/2-1.png": "scarlet", "data/blue/2-2.png": "002"}


def test_a_class_that_was_asked_for_is_carried(data, train):
    train(data, corrections={"red/0-1.png": "pink"})
    assert get_reviewed(train(data)) == {"red/0-1.png": "pink"}


@pytest.mark.parametrize("is_copied", [False, True])
def test_only_the_edited_rows_of_labels_csv_count(data, train, is_copied):
    path = train(data).directory / "labels.csv"
    path.write_text(path.read_text().replace("red/0-1.png,red", "red/0-1.png,blue"))
    second = train(data, corrections=shutil.copy(path, "copy.csv") if is_copied else path)
    assert get_reviewed(second) == {"red/0-1.png": "blue"} and second.noise_rate > 0.1


@pytest.mark.parametrize("out", ["cleaned", "cleaned.csv"])
def test_relabel_never_replaces_a_persons_label(photos, tiny, tmp_path, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    data = shutil.copytree(photos, tmp_path / "data")
    prefix = "data/" if out.endswith(".csv") else ""
    source = write_table(tmp_path / "t.csv", list_rows(data)) if prefix else data
    run = coteach.train(source, "first", **tiny)
    decide(run, {f"{prefix}green/0-0.png": "green"})
    run.relabel(out)
    monkeypatch.setenv("COTEACH_HISTORY", str(tmp_path / "colleague.sqlite"))
    second = coteach.train(out, "far/second", **tiny)
    assert get_reviewed(second) == {f"{prefix}green/0-0.png": "green"}
    if prefix:
        Path(out).write_text(Path(out).read_text().replace("0-5.png,green", "0-5.png,blue"))
    else:
        Path(out, "green/0-5.png").rename(Path(out, "blue/0-5.png"))
    assert second.relabel(f"again-{out}", threshold=0.5)["model-labelled"] == 22
    if prefix:
        labels = {Path(row["image"]).name: row["label"] for row in read_rows(f"again-{out}")}
    else:
        labels = {path.name: path.parent.name for path in Path(f"again-{out}").glob("*/*")}
    assert [labels[f"0-{n}.png"] for n in (0, 5, 10)] == ["green", "blue", "red"]


def test_a_label_edited_in_the_data_outranks_an_older_decision(data, train):
    decide(train(data), {"green/0-0.png": "red"})
    (data / "green/0-0.png").rename(data / "blue/0-0.png")
    assert {row.image: row.label for row in train(data).labels}["blue/0-0.png"] == "blue"


def test_a_spot_check_keeps_its_sample_after_retraining(data, tiny):
    run = coteach.train(data, **tiny)
    sample = Session(run.directory, run.findings, 20).sample_rows
    names = [run.findings.get_cell("image", row) for row in sample]
    true = {name: ["red", "green", "blue"][int(Path(name).name[0])] for name in names}
    decide(run, true | dict.fromkeys(names[:2], "drop"), 20)
    wrong_count = 2 + sum(not name.startswith(true[name]) for name in names[2:])
    retrained = coteach.train(data, **tiny)
    for check in (run.spot_check(), retrained.spot_check()):
        assert (check.images, check.noise_rate.estimate) == (20, wrong_count / 20)
        assert check.accuracy.estimate == 0.9
    session = Session(retrained.directory, retrained.findings, 20)
    assert len(session.sample.find_pending(session.sample_rows)) == 0


def test_copies_share_a_label_and_are_dropped_one_at_a_time(data, train):
    save_image(data / "blue/copy.png", 0, 0)
    save_image(data / "red/spare.png", 0, 1)
    run = train(data)
    decide(run, {"green/0-0.png": "red", "red/spare.png": "drop"})
    assert get_reviewed(train(data)) == {
        "green/0-0.png": "red",
        "blue/copy.png": "red",
        "red/spare.png": "",
    }
    run.relabel("cleaned")
    assert Path("cleaned/red/copy.png").exists()
    (data / "red/spare.png").unlink()
    assert "red/0-1.png" not in get_reviewed(train(data))


@pytest.mark.parametrize(
    "name", ["labels.csv", "report.html", "model.onnx", "metrics.jsonl", "run.json"]
)
def test_only_a_run_is_overwritten(data, train, name):
    Path(name).write_text("{}")
    with pytest.raises(coteach.CoteachError, match=f"is not a run, yet holds {name}"):
        train(data, ".", overwrite=True)
    assert Path(name).read_text() == "{}"


def test_a_loaded_run_survives_chdir_and_notices_being_overwritten(data, train, tmp_path):
    run = train(data, "run")
    os.chdir(data)
    assert run.predict("red/0-1.png")[0].label
    (data / "red").rename(data / "a")
    train(data, tmp_path / "run", overwrite=True)
    for use in (lambda: run.labels, run.module, lambda: run.relabel(tmp_path / "out")):
        with pytest.raises(coteach.CoteachError, match="overwritten by another run"):
            use()


def test_a_tilde_is_expanded_in_every_path(data, tiny, tmp_path):
    write_table(tmp_path / "t.csv", [(Path(name).name, label) for name, label in list_rows(data)])
    write_table(tmp_path / "c.csv", [("0-1.png", "blue")])
    (tmp_path / "s.toml").write_text("epochs = 2")
    shutil.copy(tiny["backbone"], tmp_path)
    (empty := tmp_path / "empty").mkdir()
    options = {"cwd": empty, "env": os.environ | {"HOME": str(tmp_path)}}
    flags = format_flags(tiny | {"backbone": "~/test_vit.safetensors", "image_directory": "~/data"})
    run_cli(
        "train",
        "~/t.csv",
        "--out=~/run",
        "--corrections=~/c.csv",
        "--config=~/s.toml",
        *flags,
        **options,
    )
    run_cli("export", "~/run", "--out=~/m.onnx", **options)
    run_cli("relabel", "~/run", "--out=~/new.csv", **options)
    assert (tmp_path / "m.onnx").exists() and (tmp_path / "new.csv").exists()
    assert list(empty.iterdir()) == []


def test_a_rewrite_keeps_every_row(data, train):
    save_image(data / "red/a\rb.png", 0, 99)
    run = train(data)
    typed = [
        ("red/0-1.png", "", "", "ask"),
        ("red/0-2.png", "blue", "drop", ""),
        ("typo.png", "red", "", ""),
    ]
    write_table(run.directory / "corrections.csv", typed, ["image", "label", "action", "note"])
    decide(run, {"red/a\rb.png": "green"})
    decide(run, {"red/0-3.png": "blue"})
    rows = read_rows(run.directory / "corrections.csv")
    assert [(row["image"], row["label"], row["note"]) for row in rows] == [
        *((image, label, note) for image, label, _, note in typed),
        ("red/a\rb.png", "green", ""),
        ("red/0-3.png", "blue", ""),
    ]
    assert get_reviewed(train(data)) == {
        "red/0-2.png": "",
        "red/a\rb.png": "green",
        "red/0-3.png": "blue",
    }


def test_a_frame_as_corrections(data, train):
    frame = pd.DataFrame({"image": ["red/0-1.png", "red/0-2.png"], "label": ["blue", None]})
    assert get_reviewed(train(data, corrections=frame)) == {"red/0-1.png": "blue"}


def test_a_mistake_in_an_unrelated_run_stops_nothing(data, train, tmp_path):
    write_table(train(data).directory / "corrections.csv", [("red/0-1.png", "gren")])
    write_class_directories(tmp_path / "other", per_class=5, first_seed=500)
    train("other")
    with pytest.raises(coteach.CoteachError, match="runs/data: .*did you mean 'green'"):
        train(data)


@pytest.mark.parametrize("change", ["none", "moved", "renumbered"])
def test_format_1_decisions_are_migrated(data, train, change):
    directory = shutil.copytree(FORMAT_1 / "frozen", "runs/data")
    record = json.loads(Path(directory, "run.json").read_text())
    record["data"]["path"] = str(data) + ("-gone" if change == "moved" else "")
    Path(directory, "run.json").write_text(json.dumps(record))
    expected = {"green/0-0.png": "red", "red/0-1.png": "red", "blue/1-5.png": ""}
    if change == "renumbered":
        os.utime(Path(directory, "run.json"), (1e9, 1e9))
        (data / "green/0-5.png").replace(data / "green/0-0.png")
        expected = {}
    run = train(data, corrections=Path(directory, "corrections.csv") if not expected else None)
    assert get_reviewed(run) == expected
    assert len(run.record.data.unmatched_corrections) == 3 - len(expected)
    assert coteach.load(directory).spot_check().images == 2


@pytest.mark.usefixtures("empty_feature_cache")
def test_a_second_run_reads_no_image_and_notices_a_changed_one(data, train):
    time.sleep(0.05)  # A file that has only just been written is never indexed.
    train(data, audit=False, method="ce")
    opened = []
    sys.addaudithook(
        lambda event, args: event == "open" and str(data) in str(args[0]) and opened.append(args[0])
    )
    train(data, audit=False, method="ce")
    assert opened == []
    status = (data / "red/0-1.png").stat()
    save_image(data / "red/0-1.png", 0, 77)
    os.utime(data / "red/0-1.png", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert train(data, audit=False, method="ce").record.metrics.features_computed == 1


def test_renumbered_classes(data, train, tmp_path):
    def write_numbered(first):
        rows = [(name, first + ["red", "green", "blue"].index(c)) for name, c in list_rows(data)]
        return write_table(tmp_path / "t.csv", rows)

    decide(train(write_numbered(1)), {"data/green/0-0.png": "1"})
    assert get_reviewed(train(write_numbered(0))) == {"data/green/0-0.png": "0"}


def test_another_task_with_the_same_class_names(data, train, tmp_path):
    rows = list_rows(data)
    decide(train(write_table(tmp_path / "a.csv", rows)), {"data/green/0-0.png": "red"})
    other = [(name, ["green", "red"][n % 2]) for n, (name, _) in enumerate(rows)]
    assert get_reviewed(train(write_table(tmp_path / "b.csv", other, ["image", "border"]))) == {}


@pytest.mark.parametrize("kind", ["dict", "moved data", "reformatted time"])
def test_old_corrections_passed_again_lose_to_a_later_review(data, train, tmp_path, kind):
    fixes = {"red/0-1.png": "blue"}
    fixes = fixes if kind == "dict" else write_table(tmp_path / "f.csv", fixes.items())
    run = train(data, corrections=fixes)
    if kind == "reformatted time":
        fixes = tmp_path / "excel.csv"
        pd.read_csv(run.directory / "corrections.csv").assign(decided_at="01/07/2027 14:00").to_csv(
            fixes, index=False
        )
    decide(run, {"red/0-1.png": "green"})
    assert get_reviewed(
        train(data.rename("moved") if kind == "moved data" else data, corrections=fixes)
    ) == {"red/0-1.png": "green"}


def test_deleting_or_undoing_withdraws_no_other_runs_decision(data, train):
    first, second = train(data), train(data)
    decide(first, {"red/0-1.png": "blue"})
    decide(second, {"red/0-1.png": "green"})
    write_table(first.directory / "corrections.csv", [])
    session = Session(second.directory, second.findings)
    decide(first, {"red/0-2.png": "blue"})
    (row,) = second.findings.find_rows(["red/0-2.png"])
    session.store.revert_step(session.save_decisions([(row, second.classes.index("green"))]).step)
    assert get_reviewed(train(data)) == {"red/0-1.png": "green", "red/0-2.png": "blue"}


def test_a_label_typed_over_a_reviewed_one_in_relabelled_data_stands(data, train, tmp_path):
    run = train(write_table(tmp_path / "t.csv", list_rows(data)))
    decide(run, {"data/green/0-0.png": "red"})
    run.relabel(path := tmp_path / "new.csv")
    path.write_text(path.read_text().replace("0-0.png,red", "0-0.png,green"))
    assert get_reviewed(train(path)) == {"data/green/0-0.png": "green"}


def test_an_unedited_copy_of_labels_csv_reverts_nothing(data, train, tmp_path):
    table = write_table(tmp_path / "t.csv", list_rows(data))
    copy = shutil.copy(train(table).directory / "labels.csv", "copy.csv")
    table.write_text(table.read_text().replace("0-0.png,green", "0-0.png,red"))
    assert get_reviewed(train(table, corrections=copy)) == {}


def test_an_image_whose_copies_were_all_dropped_stays_dropped(data, train):
    save_image(data / "red/spare.png", 0, 1)
    decide(train(data), {"red/0-1.png": "drop", "red/spare.png": "drop"})
    (data / "red/spare.png").unlink()
    (data / "red/0-1.png").rename(data / "red/other.png")
    assert get_reviewed(train(data)) == {"red/other.png": ""}


def test_evaluate_applies_the_decisions_that_train_did(data, train, tmp_path):
    shutil.copytree(data, "splits/train")
    write_class_directories(tmp_path / "splits/test", 4, 0, first_seed=99)
    run = train("splits", corrections={"test/red/0-0.png": "blue", "test/red/0-1.png": "drop"})
    result = run.evaluate("splits")
    assert result["count"] == 11 and result["accuracy"] == run.record.metrics.test_accuracy < 1
