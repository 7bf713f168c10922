"""The commands, run in the test's process."""

import csv
import io
import json
import re
import shutil

import huggingface_hub.constants
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from PIL import Image
from support import (
    format_flags,
    have_same_weights,
    read_rows,
    run_cli,
    save_image,
    write_class_directories,
    write_table,
)
from support.training import SHORT_SCHEDULE

import coteach


@pytest.fixture
def quick(tiny):
    return tiny | SHORT_SCHEDULE


def test_cli_end_to_end(photos, planted, clean_photos, tiny, finished_run, tmp_path, monkeypatch):
    data = shutil.copytree(photos, tmp_path / "photos")
    trained = run_cli("train", "photos", *format_flags(tiny), cwd=tmp_path)
    assert "coteach review runs/photos" in trained.stdout and "has not seen them" in trained.stdout
    assert sorted(data.rglob("*")) == sorted(
        data / p.relative_to(photos) for p in photos.rglob("*")
    )
    run = shutil.move(tmp_path / "runs/photos", tmp_path / "moved")
    shutil.rmtree(data)
    assert have_same_weights(run, finished_run)
    assert (run / "labels.csv").read_text() == (finished_run / "labels.csv").read_text()

    rows = read_rows(run / "labels.csv")
    assert list(rows[0])[:5] == ["image", "label", "suggested", "p_wrong", "suspect"]
    assert {row["image"] for row in rows if row["suspect"] == "true"} == planted
    assert [float(r["p_wrong"]) for r in rows] == sorted(
        (float(r["p_wrong"]) for r in rows), reverse=True
    )
    assert json.loads((run / "run.json").read_text())["format_version"] == 3
    assert {"loss", "training_accuracy", "k_star", "kept"} <= set(
        pd.read_json(run / "metrics.jsonl", lines=True)
    )

    monkeypatch.setenv("COTEACH_CACHE", str(tmp_path / "empty"))
    result = json.loads(run_cli("evaluate", run, clean_photos, "--json").stdout)
    assert (result["accuracy"], result["balanced_accuracy"], result["count"]) == (1, 1, 30)
    assert result["per_class"]["red"] == {"count": 10, "accuracy": 1, "precision": 1}

    red, blue = clean_photos / "red/0-1.png", clean_photos / "blue/2-1.png"
    table = write_table(tmp_path / "t.csv", [[red], ["gone.png"], [red]], ["image"])
    printed = list(
        csv.reader(io.StringIO(run_cli("predict", run, blue, table, clean_photos / "green").stdout))
    )
    assert printed[0] == ["image", "label", "confidence", "out_of_distribution"]
    assert printed[1][0] == str(blue)
    assert [row[1] for row in printed[1:]] == ["blue", "red", "", "red", *["green"] * 10]
    assert re.fullmatch(r"[01]\.\d{4}", printed[1][2])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train nowhere", "nowhere does not exist"),
        ("train one", "only one class"),
        ("train t.csv --label-column lable", "no column 'lable'"),
        ("train t2.csv", "set --label-column to one of"),
        ("train two --sede 1", "--seed"),
        ("train two --seed x", "--seed must be an integer"),
        ("train two --method nested-coteach", "did you mean 'nested-coteaching'"),
        ("train two --config bad.toml", "did you mean 'forget_rate'"),
        ("train two --recipe clothing1m", "for 14 classes"),
        ("train two --noise gaussian", "symmetric:0.4"),
        ("train two --out two/run", "into the data"),
        ("train two", "connect to the network once, or pass --backbone"),
        ("train vast.csv", "limit of 2 GiB"),
        ("predict two two", "not a run directory"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(arguments, message, tmp_path, monkeypatch):
    write_class_directories(tmp_path / "one", 2, classes=["red"])
    write_class_directories(tmp_path / "two", 3)
    write_table(tmp_path / "t.csv", [("one/red/0-0.png", "a")])
    write_table(tmp_path / "t2.csv", [("one/red/0-0.png", "a", "b")], ["image", "label", "class"])
    (tmp_path / "bad.toml").write_text("forget_rat = 0.2")
    with (tmp_path / "vast.csv").open("wb") as file:
        file.truncate(2**32)
    monkeypatch.setenv("COTEACH_CACHE", str(tmp_path / "cache"))
    for name, value in {"HF_HUB_OFFLINE": True, "HF_HUB_CACHE": str(tmp_path / "hub")}.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv(name, str(value))  # for any background conversion
    done = run_cli(*arguments.split(), ok=False, cwd=tmp_path)
    assert done.stderr.count("error:") == 1 and message in done.stderr.splitlines()[-1]
    assert not done.stdout and not (tmp_path / "runs").exists()


def test_corrections_are_trusted_carried_along_and_need_no_new_features(
    photos, planted, quick, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    first = coteach.train(photos, **quick)
    kept, fixed, dropped = sorted(planted)[:3]
    typed = f"My fixes\r\nImage;Label;Action\r\n{kept};BLUE;\r\n{fixed[5:-4]}; green;\r\n"
    typed += f"{dropped};;drop\r\nnope.png;red;\r\n"
    (tmp_path / "typed.csv").write_text(typed, encoding="utf-8-sig")
    second = coteach.train(photos, corrections="typed.csv", **quick)
    assert "1 correction matched no image, or several: 'nope.png'" in second.summary()
    third = coteach.train(photos, **quick)
    assert [run.directory.name for run in (first, second, third)] == [
        "photos",
        "photos-2",
        "photos-3",
    ]
    for run in (second, third):
        rows = {row.image: row for row in run.labels}
        assert (rows[kept].label, rows[fixed].label) == ("blue", "green")
        assert not rows[kept].suspect and rows[kept].p_wrong < 1e-6
        assert read_rows(run.directory / "skipped.csv") == [
            {"image": dropped, "reason": "dropped in review"}
        ]
        assert run.record.metrics.features_computed == 0


def test_a_finished_run_is_replaced_only_on_request_and_keeps_its_corrections(run, photos, quick):
    text = write_table(run / "corrections.csv", [("red/0-1.png", "blue")]).read_text()
    with pytest.raises(coteach.CoteachError, match="overwrite=True"):
        coteach.train(photos, run, **quick)
    with pytest.raises(coteach.CoteachError, match="unknown backbone"):
        coteach.train(photos, run, overwrite=True, backbone="nothing")
    assert coteach.load(run).suspects
    assert (
        coteach.train(photos, run, overwrite=True, method="ce", audit=False, **quick).noise_rate
        is None
    )
    assert (run / "corrections.csv").read_text() == text and not (run / "labels.csv").exists()


def test_relabel_directories(run, photos, planted, tmp_path):
    fixed, dropped = sorted(planted)[:2]
    write_table(
        run / "corrections.csv",
        [(fixed, "../Green", ""), (dropped, "", "drop")],
        ["image", "label", "action"],
    )
    run_cli("relabel", run, "--out", tmp_path / "links")
    assert (tmp_path / "links/_.._Green" / fixed[5:]).resolve() == photos / fixed
    assert len(list((tmp_path / "links").glob("*/*"))) == 119 == len(list(photos.glob("*/*"))) - 1
    run_cli("relabel", run, "--out", tmp_path / "copies", "--threshold", "0.5", "--copy")
    assert {
        path.name[0] for path in (tmp_path / "copies/red").iterdir() if not path.is_symlink()
    } == {"0"}
    sources = [row["label_source"] for row in read_rows(tmp_path / "copies/changes.csv")]
    assert (sources.count("reviewed"), sources.count("model-labelled")) == (2, 22)
    assert "already exists" in run_cli("relabel", run, "--out", photos, ok=False).stderr


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_relabel_a_table_keeps_its_other_columns(photos, quick, tmp_path, suffix):
    paths = sorted(photos.glob("*/*"))
    frame = pd.DataFrame(
        {"note": "a;b", "path": map(str, paths), "class": [p.parent.name for p in paths]}
    )
    table, out = tmp_path / f"t{suffix}", tmp_path / f"new{suffix}"
    frame.to_csv(table, sep=";", index=False) if suffix == ".csv" else frame.to_json(
        table, orient="records", lines=True
    )
    run = coteach.train(table, tmp_path / "run", **quick)
    write_table(run.directory / "corrections.csv", [(paths[0], "green")])
    run.relabel(out)
    new = pd.read_csv(out, sep=";") if suffix == ".csv" else pd.read_json(out, lines=True)
    frame.loc[0, "class"] = "green"
    assert new.to_dict("list") == frame.assign(label_source=["reviewed"] + ["given"] * 119).to_dict(
        "list"
    )


@pytest.mark.parametrize("is_finetuned", [False, True])
def test_the_export_needs_onnx_runtime_alone_at_any_batch_size(
    is_finetuned, run, photos, finetune, tmp_path
):
    directory = (
        coteach.train(photos, tmp_path / "tuned", **finetune | {"epochs": 1}).directory
        if is_finetuned
        else run
    )
    run_cli("export", directory, "--out", tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["preprocessing"]) == {"size": 32, "short_edge": None}
    predictions = coteach.load(directory).predict(photos)
    (probabilities,) = session.run(
        None, {"pixels": np.stack([Image.open(p.image) for p in predictions])}
    )
    assert [json.loads(metadata["classes"])[c] for c in probabilities.argmax(1)] == [
        p.label for p in predictions
    ]
    np.testing.assert_allclose(probabilities.max(1), [p.confidence for p in predictions], atol=1e-4)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.usefixtures("empty_feature_cache")
def test_a_model_trained_in_one_precision_predicts_in_another(
    photos, clean_photos, tiny, tmp_path, precision
):
    run = coteach.train(photos, tmp_path / "run", precision=precision, **tiny | {"epochs": 6})
    assert (
        run.record.settings["precision"] == precision
        and run.record.metrics.features_computed == 120
    )
    assert run.evaluate(clean_photos)["accuracy"] == 1


def test_compare_shares_stage_1_resumes_and_keeps_noise_out_of_the_test(
    clean_photos, tiny, tmp_path
):
    write_class_directories(tmp_path / "photos", per_class=150, wrong_every=0)
    varied = [
        "--vary",
        "method=nested,nested-coteaching",
        "--vary",
        "forget-rate=0.1,0.3",
        "--seeds",
        2,
    ]
    command = [
        "compare",
        tmp_path / "photos",
        "--test",
        clean_photos,
        *varied,
        "--noise",
        "symmetric:0.3",
        "--out",
        tmp_path / "c",
        *format_flags(tiny | {"epochs": 4, "batch_size": 64, "learning_rate": 0.01}),
    ]
    printed = run_cli(*command).stdout
    rows = read_rows(tmp_path / "c/results.csv")
    assert len(rows) == 4 and float(rows[-1]["accuracy_mean"]) > 0.85 and printed.count("±") == 16
    assert Image.open(tmp_path / "c/results.png").width > 500
    firsts = {
        path.read_text().splitlines()[0] for path in tmp_path.glob("c/cells/*/*/metrics.jsonl")
    }
    assert len(firsts) == 2  # One for each seed, down to the time that it took.
    assert (
        max(
            json.loads(path.read_text())["validation"]
            for path in tmp_path.glob("c/cells/*/*/result.json")
        )
        < 1
    )
    assert run_cli(*command).stdout == printed


def test_compare_holds_out_its_own_test_and_searches(photos, tiny, tmp_path):
    result = coteach.compare(
        photos,
        {"method": ["ce"]},
        seeds=1,
        search={"learning_rate": [1e-9, 0.01]},
        out=tmp_path,
        **tiny | {"epochs": 4},
    )
    assert result.cells[0].searched == {"learning_rate": 0.01} and "wrong ones included" in str(
        result
    )


def test_stale_corrections_do_not_come_back(photos, quick, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def train_and_read_corrections():
        run = coteach.train(photos, method="ce", **quick)
        return {row["image"]: row["label"] for row in read_rows(run.directory / "corrections.csv")}

    first = coteach.train(photos, **quick).directory / "corrections.csv"
    write_table(first, [("red/0-1.png", "blue"), ("red/0-2.png", "blue")])
    assert len(train_and_read_corrections()) == 2
    write_table(tmp_path / "runs/photos-2/corrections.csv", [("red/0-1.png", "green")])
    assert train_and_read_corrections() == {"red/0-1.png": "green"}
    write_table(first, [("red/0-1.png", "blue"), ("red/0-3.png", "red")])
    assert train_and_read_corrections() == {"red/0-1.png": "green", "red/0-3.png": "red"}
    shutil.rmtree(first.parent)
    assert train_and_read_corrections() == {"red/0-1.png": "green", "red/0-3.png": "red"}
    with pytest.raises(coteach.CoteachError, match="needs out"):
        coteach.train(photos, overwrite=True, **quick)


def test_an_overridden_decision_stays_on_record(run, photos, quick, tmp_path):
    write_table(
        run / "corrections.csv", [("red/0-1.png", "blue", "sure")], ["image", "label", "note"]
    )
    other = write_table(tmp_path / "other.csv", [("red/0-1.png", "green")])
    coteach.train(photos, run, overwrite=True, corrections=other, **quick)
    (row,) = read_rows(run / "corrections.csv")
    assert (row["label"], row["earlier_label"], row["note"]) == ("green", "blue", "sure")
    (run / "corrections.csv").write_bytes("image,label\na.png,café".encode("cp1252"))
    assert "save it as CSV UTF-8" in run_cli("review", run, ok=False).stderr


def test_corrections_may_empty_a_class(quick, tmp_path):
    write_class_directories(tmp_path / "data/train", 8, 0)
    write_class_directories(tmp_path / "data/test", 2, 0, first_seed=50)
    fixes = write_table(tmp_path / "c.csv", [(f"train/blue/2-{n}.png", "green") for n in range(8)])
    run = coteach.train(tmp_path / "data", tmp_path / "run", corrections=fixes, **quick)
    assert (run.classes, run.record.data.unseen_classes) == (["green", "red"], ["blue"])


@pytest.mark.parametrize("clean", [False, True])
def test_injected_noise_reaches_the_held_out_labels_unless_they_are_kept_clean(
    clean, tiny, tmp_path
):
    write_class_directories(tmp_path / "data", 60, 0)
    more = {
        "method": "ce",
        "noise": "symmetric:0.3",
        "validation_share": 0.3,
        "clean_validation": clean,
    }
    run = coteach.train(tmp_path / "data", tmp_path / "run", **tiny, **more)
    assert (run.record.metrics.validation_accuracy > 0.87) == clean


def test_easy_data_gets_confident_predictions(run, clean_photos):
    assert min(p.confidence for p in coteach.load(run).predict(clean_photos.glob("*/*"))) > 0.6


def test_typos_in_typed_corrections_never_become_classes(run, photos, tmp_path):
    def apply_correction(*row):
        write_table(run / "corrections.csv", [row], ["image", "label", "action"])
        return coteach.load(run).relabel(tmp_path / "out")

    with pytest.raises(coteach.CoteachError, match="did you mean 'green'"):
        apply_correction("red/0-1.png", "gren", "")
    with pytest.raises(coteach.CoteachError, match="unknown action"):
        apply_correction("red/0-1.png", "", "delete")
    assert apply_correction(photos / "red/0-1.png", "Drop", "")["dropped"] == 1


def test_classes_that_cannot_be_told_apart_are_reported_and_not_flagged(quick, tmp_path):
    for number in range(80):
        save_image(
            tmp_path / "alike" / ("rare" if number < 12 else "usual") / f"{number}.png", 0, number
        )
    trained = run_cli("train", "alike", *format_flags(quick), cwd=tmp_path)
    run = tmp_path / "runs/alike"
    assert "No label could be judged" in trained.stdout and not coteach.load(run).suspects
    assert "No label could be judged" in (run / "report.html").read_text()
