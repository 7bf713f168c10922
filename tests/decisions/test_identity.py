"""A decision follows its image, through every way in which data and runs change."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from support import (
    read_rows,
    save_image,
    write_class_directories,
    write_table,
)
from support.decisions import decide, get_reviewed, list_rows, open_session
from support.tables import write_hugging_face_table

import coteach


def test_renumbered_and_moved_files(data, audit):
    run = audit(data)
    decide(run, {"green/0-5.png": "red", "red/0-6.png": "drop"})
    (data / "green/0-0.png").unlink()
    (data / "green/0-5.png").rename(data / "green/0-0.png")
    (data / "green/0-10.png").rename(data / "green/0-5.png")
    expected = {"green/0-0.png": "red", "red/0-6.png": ""}
    moved = data.rename("elsewhere")
    second = audit(moved, "other/place")
    assert get_reviewed(moved) == expected
    assert (
        "Carried 2 review decisions into this run, from coteach-decisions.csv" in second.summary()
    )
    passed_on = shutil.copy(run.directory / "corrections.csv", "mail.csv")
    assert get_reviewed(moved, history=False, corrections=passed_on) == expected
    assert get_reviewed(moved, history=False) == {}


def test_rows_removed_from_parquet(tmp_path, data, audit):
    import pyarrow.parquet as pq

    table = write_hugging_face_table(tmp_path / "t.parquet")
    decide(audit(table), {"t.parquet#1": "green"})
    pq.write_table(pq.read_table(table).slice(1), table)
    assert get_reviewed(table) == {"t.parquet#0": "green"}


def test_overwriting_with_other_data_applies_nothing_and_loses_nothing(data, audit, tmp_path):
    run = audit(data, "run")
    write_table(run.directory / "corrections.csv", [("red/0-1.png", "blue")])
    write_class_directories(tmp_path / "other", per_class=12, first_seed=500)
    for _ in range(2):
        assert audit("other", "run", overwrite=True).record.data.decisions == 0
    assert len(read_rows("run/corrections.csv")) == 1
    assert audit(data, "run", overwrite=True).record.data.decisions == 1
    assert get_reviewed(data) == {"red/0-1.png": "blue"}


def test_a_longer_table_a_frame_and_an_absent_image(data, audit, tmp_path):
    rows = list_rows(data)
    name = rows[3][0]
    decide(audit(write_table(tmp_path / "week1.csv", rows[:30])), {name: "red"})
    assert get_reviewed(write_table(tmp_path / "week2.csv", rows[4:])) == {}
    assert get_reviewed(pd.DataFrame(rows, columns=["image", "class"])) == {name: "red"}


def test_the_newest_decision_wins(data, audit):
    first = audit(data)
    decide(first, {"red/0-1.png": "blue"})
    stale = shutil.copy(first.directory / "corrections.csv", "stale.csv")
    fixed = audit(data, "far/fixed")
    decide(first, {"red/0-1.png": "green"})
    decide(fixed, {"red/0-2.png": "blue"})
    expected = {"red/0-1.png": "green", "red/0-2.png": "blue"}
    assert get_reviewed(data, corrections=stale) == expected

    path = fixed.directory / "corrections.csv"
    path.write_text(path.read_text().replace("red/0-2.png,blue", "red/0-2.png,green"))
    assert get_reviewed(data) == expected | {"red/0-2.png": "green"}


def test_a_repeated_command_does_not_undo_a_later_review(data, audit, tmp_path):
    fixes = write_table(tmp_path / "fixes.csv", [("red/0-1.png", "blue"), ("red/0-2.png", "blue")])
    decide(audit(data, corrections=fixes), {"red/0-1.png": "green"})
    (data / "red/0-2.png").rename(data / "red/new.png")
    (data / "red/0-3.png").rename(data / "red/0-2.png")
    assert get_reviewed(data, corrections=fixes) == {
        "red/0-1.png": "green",
        "red/new.png": "blue",
    }


def test_a_row_copied_by_hand_means_the_name_typed_in_it(data, audit):
    run = audit(data)
    decide(run, {"red/0-1.png": "blue"})
    path = run.directory / "corrections.csv"
    path.write_text(
        path.read_text() + path.read_text().splitlines()[1].replace("0-1.png", "0-2.png")
    )
    assert get_reviewed(data) == {"red/0-1.png": "blue", "red/0-2.png": "blue"}


def test_no_class_appears_that_nobody_asked_for(data, audit, tmp_path):
    codes = {"red": "001", "green": "002", "blue": "003"}
    rows = [
        (name, codes[label], ["001", "big"][n % 2])
        for n, (name, label) in enumerate(list_rows(data))
    ]
    table = write_table(tmp_path / "t.csv", rows, ["image", "label", "size"])
    run = audit(table)
    decide(run, {"data/blue/2-1.png": "001", "data/blue/2-2.png": "002"})
    other = audit(table, label_column="size", corrections=run.directory / "corrections.csv")
    assert other.classes == ["001", "big"] and not other.record.data.decisions
    assert "2 made for another set of labels" in other.summary()

    path = run.directory / "corrections.csv"
    path.write_text(path.read_text().replace(",00", ","))
    assert audit(table).classes == ["001", "002", "003"]
    write_table(table, [(name, label.replace("001", "scarlet")) for name, label, _ in rows])
    renamed = audit(table)
    assert renamed.classes == ["002", "003", "scarlet"]
    assert get_reviewed(table) == {"data/blue/2-1.png": "scarlet", "data/blue/2-2.png": "002"}


def test_a_class_that_was_asked_for_is_carried(data, audit):
    audit(data, corrections={"red/0-1.png": "pink"})
    assert get_reviewed(data) == {"red/0-1.png": "pink"}


@pytest.mark.parametrize("is_copied", [False, True])
def test_only_the_edited_rows_of_labels_csv_count(data, audit, is_copied):
    path = audit(data).directory / "labels.csv"
    path.write_text(path.read_text().replace("red/0-1.png,red", "red/0-1.png,blue"))
    second = audit(data, corrections=shutil.copy(path, "copy.csv") if is_copied else path)
    assert get_reviewed(data) == {"red/0-1.png": "blue"} and second.noise_rate > 0.1


@pytest.mark.parametrize("out", ["cleaned", "cleaned.csv"])
def test_relabel_never_replaces_a_persons_label(photos, tiny, tmp_path, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    data = shutil.copytree(photos, tmp_path / "data")
    prefix = "data/" if out.endswith(".csv") else ""
    source = write_table(tmp_path / "t.csv", list_rows(data)) if prefix else data
    run = coteach.audit(source, "first", **tiny)
    decide(run, {f"{prefix}green/0-0.png": "green"})
    run.relabel(out)
    second = coteach.audit(out, "far/second", decisions="colleague.csv", **tiny)
    assert get_reviewed(out, decisions="colleague.csv") == {f"{prefix}green/0-0.png": "green"}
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


def test_a_label_edited_in_the_data_outranks_an_older_decision(data, audit):
    decide(audit(data), {"green/0-0.png": "red"})
    (data / "green/0-0.png").rename(data / "blue/0-0.png")
    assert {row.image: row.label for row in audit(data).labels}["blue/0-0.png"] == "blue"


def test_a_spot_check_keeps_its_sample_after_retraining(data, tiny):
    run = coteach.audit(data, **tiny)
    sample = open_session(run, 20).sample_rows
    names = [run.findings.get_cell("image", row) for row in sample]
    true = {name: ["red", "green", "blue"][int(Path(name).name[0])] for name in names}
    decide(run, true | dict.fromkeys(names[:2], "drop"), 20)
    wrong_count = 2 + sum(not name.startswith(true[name]) for name in names[2:])
    retrained = coteach.audit(data, **tiny)
    for scored in (run, retrained):
        check, predicted = scored.spot_check(), scored.to_frame().set_index("image")["predicted"]
        assert (check.images, check.noise_rate.estimate) == (20, wrong_count / 20)
        assert check.accuracy.estimate == sum(predicted[n] == true[n] for n in names[2:]) / 20
    session = open_session(retrained, 20)
    assert len(session.sample.find_pending(session.sample_rows)) == 0


def test_copies_share_a_label_and_are_dropped_one_at_a_time(data, audit):
    save_image(data / "blue/copy.png", 0, 0)
    save_image(data / "red/spare.png", 0, 1)
    run = audit(data)
    decide(run, {"green/0-0.png": "red", "red/spare.png": "drop"})
    assert get_reviewed(data) == {
        "green/0-0.png": "red",
        "blue/copy.png": "red",
        "red/spare.png": "",
    }
    run.relabel("cleaned")
    assert Path("cleaned/red/copy.png").exists()
    (data / "red/spare.png").unlink()
    assert "red/0-1.png" not in get_reviewed(data)


def test_a_rewrite_keeps_every_row(data, audit):
    save_image(data / "red/a\rb.png", 0, 99)
    run = audit(data)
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
    assert get_reviewed(data) == {
        "red/0-2.png": "",
        "red/a\rb.png": "green",
        "red/0-3.png": "blue",
    }


def test_a_frame_as_corrections(data, audit):
    frame = pd.DataFrame({"image": ["red/0-1.png", "red/0-2.png"], "label": ["blue", None]})
    assert get_reviewed(data, corrections=frame) == {"red/0-1.png": "blue"}


def test_a_mistake_in_an_unrelated_run_stops_nothing(data, audit, tmp_path):
    write_table(audit(data).directory / "corrections.csv", [("red/0-1.png", "gren")])
    write_class_directories(tmp_path / "other", per_class=5, first_seed=500)
    audit("other")
    with pytest.raises(coteach.CoteachError, match="runs/data: .*did you mean 'green'"):
        audit(data)


def test_renumbered_classes(data, audit, tmp_path):
    def write_numbered(first):
        rows = [(name, first + ["red", "green", "blue"].index(c)) for name, c in list_rows(data)]
        return write_table(tmp_path / "t.csv", rows)

    decide(audit(write_numbered(1)), {"data/green/0-0.png": "1"})
    assert get_reviewed(write_numbered(0)) == {"data/green/0-0.png": "0"}


def test_another_task_with_the_same_class_names(data, audit, tmp_path):
    rows = list_rows(data)
    decide(audit(write_table(tmp_path / "a.csv", rows)), {"data/green/0-0.png": "red"})
    other = [(name, ["green", "red"][n % 2]) for n, (name, _) in enumerate(rows)]
    assert get_reviewed(write_table(tmp_path / "b.csv", other, ["image", "border"])) == {}


@pytest.mark.parametrize("kind", ["dict", "moved data", "reformatted time"])
def test_old_corrections_passed_again_lose_to_a_later_review(data, audit, tmp_path, kind):
    fixes = {"red/0-1.png": "blue"}
    fixes = fixes if kind == "dict" else write_table(tmp_path / "f.csv", fixes.items())
    run = audit(data, corrections=fixes)
    if kind == "reformatted time":
        fixes = tmp_path / "excel.csv"
        pd.read_csv(run.directory / "corrections.csv").assign(decided_at="01/07/2027 14:00").to_csv(
            fixes, index=False
        )
    decide(run, {"red/0-1.png": "green"})
    data = data.rename("moved") if kind == "moved data" else data
    assert get_reviewed(data, fixes) == {"red/0-1.png": "green"}


def test_deleting_or_undoing_withdraws_no_other_runs_decision(data, audit):
    first, second = audit(data), audit(data)
    decide(first, {"red/0-1.png": "blue"})
    decide(second, {"red/0-1.png": "green"})
    write_table(first.directory / "corrections.csv", [])
    session = open_session(second)
    decide(first, {"red/0-2.png": "blue"})
    (row,) = second.findings.find_rows(["red/0-2.png"])
    session.store.revert_step(session.save_decisions([(row, second.classes.index("green"))]).step)
    assert get_reviewed(data) == {"red/0-1.png": "green", "red/0-2.png": "blue"}


def test_a_label_typed_over_a_reviewed_one_in_relabelled_data_stands(data, audit, tmp_path):
    run = audit(write_table(tmp_path / "t.csv", list_rows(data)))
    decide(run, {"data/green/0-0.png": "red"})
    run.relabel(path := tmp_path / "new.csv")
    path.write_text(path.read_text().replace("0-0.png,red", "0-0.png,green"))
    assert get_reviewed(path) == {"data/green/0-0.png": "green"}


def test_an_unedited_copy_of_labels_csv_reverts_nothing(data, audit, tmp_path):
    table = write_table(tmp_path / "t.csv", list_rows(data))
    copy = shutil.copy(audit(table).directory / "labels.csv", "copy.csv")
    table.write_text(table.read_text().replace("0-0.png,green", "0-0.png,red"))
    assert get_reviewed(table, corrections=copy) == {}


def test_an_image_whose_copies_were_all_dropped_stays_dropped(data, audit):
    save_image(data / "red/spare.png", 0, 1)
    decide(audit(data), {"red/0-1.png": "drop", "red/spare.png": "drop"})
    (data / "red/spare.png").unlink()
    (data / "red/0-1.png").rename(data / "red/other.png")
    assert get_reviewed(data) == {"red/other.png": ""}


def test_a_deleted_run_withdraws_nothing(data, audit):
    decide(run := audit(data), {"red/0-1.png": "blue"})
    shutil.rmtree(run.directory)
    assert get_reviewed(data) == {"red/0-1.png": "blue"}


def test_an_edited_table_is_followed_each_time_that_it_is_passed(data, tmp_path):
    for labels in (["blue", "blue"], ["green", "blue"], ["blue"], ["blue", "blue"]):
        rows = dict(zip(["red/0-1.png", "red/0-2.png"], labels, strict=False))
        assert get_reviewed(data, write_table(tmp_path / "fixes.csv", rows.items())) == rows


def test_evaluate_applies_the_decisions_that_train_did(data, tiny, tmp_path):
    shutil.copytree(data, "splits/train")
    write_class_directories(tmp_path / "splits/test", 4, 0, first_seed=99)
    run = coteach.train(
        "splits",
        **tiny,
        epochs=2,
        corrections={"test/red/0-0.png": "blue", "test/red/0-1.png": "drop"},
    )
    result = run.evaluate("splits")
    assert result["count"] == 11 and result["accuracy"] == run.record.metrics.test_accuracy < 1
