"""Detection data: each box a sample, and the same format written back."""

import io
import json

import numpy as np
import pytest
from PIL import Image
from support import CLASSES, DATA, needs_data
from support.boxes import FORMATS, write_scenes

import coteach
from coteach.data.images import make_thumbnail
from coteach.review.session import DROP, Session


def read_files(root):
    files = (path for path in root.rglob("*") if path.is_file() and path.name != "changes.csv")
    return {path.relative_to(root): path.read_bytes() for path in files}


@pytest.mark.parametrize("form", FORMATS)
def test_wrong_classes_are_found_and_nothing_else_changes(form, tiny, tmp_path):
    noisy, clean = (
        write_scenes(tmp_path / name, form, name == "noisy") for name in ("noisy", "clean")
    )
    run = coteach.audit(noisy, tmp_path / "run", **tiny)
    directory = FORMATS[form][1]
    assert {row.image for row in run.suspects} == {
        f"{directory}/{n}.png#box2" for n in range(0, 30, 4)
    }
    run.relabel(tmp_path / "same")
    assert read_files(tmp_path / "same") == read_files(noisy)
    assert run.relabel(tmp_path / "fixed", threshold=0.5)["model-labelled"] == 8
    assert read_files(tmp_path / "fixed") == read_files(clean)

    (row,) = run.findings.find_rows([f"{directory}/1.png#box1"])
    Session(run.directory, run.findings).save_decisions([(int(row), DROP)])
    run.relabel(tmp_path / "dropped")
    assert (
        coteach.inspect(tmp_path / "dropped")["classes"]["green"]["train"]
        == coteach.inspect(noisy)["classes"]["green"]["train"] - 1
    )
    assert coteach.inspect(tmp_path / "dropped")["used"] == 89


def test_a_box_is_shown_in_its_image_and_trained_on_as_a_crop(tiny, tmp_path):
    path = write_scenes(tmp_path / "data", "coco", False) / "annotations/instances.json"
    run = coteach.train(path, tmp_path / "run", **tiny)
    assert run.evaluate(path)["accuracy"] == 1 and run.to_dataset()[0][0].size == (32, 32)
    row = next(row for row, found in enumerate(run.labels) if found.image.endswith("#box2"))
    shown = np.asarray(Image.open(io.BytesIO(make_thumbnail(run.findings.get_source(row), 720))))
    assert shown.shape == (64, 128, 3) and shown[15, 60, :2].min() > shown[15, 60, 2] + 40


def test_boxes_that_cannot_be_used_are_skipped_with_the_reason(tmp_path):
    path = write_scenes(tmp_path / "data", "coco", False) / "annotations/instances.json"
    content = json.loads(path.read_text())
    content["annotations"][0]["bbox"], content["annotations"][1]["iscrowd"] = [500, 5, 9, 9], 1
    path.write_text(json.dumps(content))
    (tmp_path / "data/images/5.png").unlink()
    reasons = [item["reason"] for item in coteach.inspect(path)["skipped"]]
    assert sorted(reasons) == ["a crowd, not one object", "an empty box", *["file not found"] * 3]


@needs_data
def test_a_real_voc_download_has_its_splits():
    result = coteach.inspect(DATA / "cells")
    assert list(result["classes"]) == ["Platelets", "RBC", "WBC"] and len(result["splits"]) == 3


def test_the_splits_that_a_format_declares_are_kept(tmp_path):
    voc, yolo = (write_scenes(tmp_path / form, form, False) for form in ("voc", "yolo"))
    (voc / "ImageSets/Main").mkdir(parents=True)
    for name in ("Validation", "trainval", "red_train"):
        (voc / f"ImageSets/Main/{name}.txt").write_text("1\n2\n")
    (yolo / "held.txt").write_text(f"./images/1.png\n{yolo}/images/2.png\n")
    (yolo / "data.yaml").write_text(f"names: {CLASSES}\nval: held.txt\n")
    assert [coteach.inspect(root)["splits"] for root in (voc, yolo)] == [
        {"train": 84, "val": 6}
    ] * 2


def test_a_yolo_configuration_is_followed_and_then_names_the_new_data(tiny, tmp_path):
    root = write_scenes(tmp_path / "data", "yolo", True)
    (tmp_path / "my.yaml").write_text(
        f"path: {root}\ntrain: {root}/images\nnames: [no, yes, maybe]\n"
    )
    run = coteach.audit(tmp_path / "my.yaml", tmp_path / "run", **tiny)
    assert run.classes == ["no", "yes", "maybe"]
    run.relabel(tmp_path / "out", threshold=0.5)
    assert (tmp_path / "out/my.yaml").read_text().startswith(f"train: {tmp_path}/out/images\n")
    with pytest.raises(coteach.CoteachError, match="into background"):
        run.relabel(tmp_path / "other", drop_leaks=True)
