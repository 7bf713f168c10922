"""The files, the summary and the gate of one run agree with each other."""

import json
import shutil

import numpy as np
import pytest
from support import make_blobs, read_rows, run_cli, save_image, write_class_directories, write_table
from support.decisions import audit_project, write_project

import coteach


def test_a_batch_accounts_for_every_image_and_copy(photos, finished_run, tmp_path):
    write_class_directories(batch := tmp_path / "batch", 5, 0, first_seed=700)
    shutil.copy(photos / "red/0-1.png", batch / "blue/relabelled.png")
    shutil.copy(
        photos / "green/0-0.png", batch / "red/mended.png"
    )  # It is planted in the reference.
    shutil.copy(photos / "red/0-2.png", batch / "red/same.png")
    shutil.copy(photos / "red/0-3.png", save_image(batch / "yellow/copy.png"))
    save_image(batch / "yellow/new.png", 3)
    command = "audit", batch, "--reference-run", finished_run, "--out", tmp_path / "run", "--json"
    result, run = json.loads(run_cli(*command).stdout), coteach.load(tmp_path / "run")

    assert [(row.image, row.suggested) for row in run.suspects] == [("blue/relabelled.png", "red")]
    copies = {row["image"]: row for row in read_rows(run.directory / "duplicates.csv")}
    conflicts = [copies[name]["conflict"] for name in ("blue/relabelled.png", "red/mended.png")]
    assert conflicts == ["true", "true"] and copies["red/same.png"]["conflict"] == "false"
    leak_count = sum(row["leak"] == "true" for row in copies.values())
    assert result["leaks"] == result["leaked_images"] == result["finding_counts"]["leaks"]
    assert result["leaks"] == leak_count >= 4
    skipped = {row["image"] for row in read_rows(run.directory / "skipped.csv")}
    assert skipped == {"yellow/copy.png", "yellow/new.png"}
    assert len(run.labels) == 18 and run.summary().startswith("Audited 18 images")


@pytest.mark.parametrize("seed", range(3))
def test_identical_files_with_different_labels_get_one_suggestion(seed, tmp_path):
    features, _, labels = make_blobs(120, wrong=0, width=64, spread=0.4, seed=seed)
    names = [save_image(tmp_path / f"{n}.png", 0, n).name for n in range(120)]
    for first in range(0, 30, 3):  # Each pair lies between its two classes.
        shutil.copy(tmp_path / names[first], tmp_path / names[first + 1])
        features[first : first + 2] = features[first : first + 2].mean(0)
    table = write_table(tmp_path / "t.csv", zip(names, labels, strict=True))
    rows = {row.image: row for row in coteach.audit(table, features=features).labels}
    for first in range(0, 30, 3):
        pair = rows[names[first]], rows[names[first + 1]]
        assert pair[0].suggested == pair[1].suggested
        assert [row.suspect for row in pair] == [row.label != row.suggested for row in pair]


@pytest.mark.parametrize("damage", ["empty", "missing"])
def test_the_gate_fails_if_many_images_cannot_be_read(damage, tmp_path):
    write_project(tmp_path, list(np.arange(90) % 3))
    for count, is_passed in ((2, True), (39, False)):
        for path in [tmp_path / f"images/{index:02}.png" for index in range(count)]:
            path.write_bytes(b"") if damage == "empty" else path.unlink(missing_ok=True)
        run = audit_project(tmp_path)
        expected = [] if is_passed else ["39 of 90 images could not be read"]
        for limit in ({"max_noise_rate": 0.5}, {"max_leak_count": 0}):
            assert [text.partition(",")[0] for text in run.check(**limit)] == expected


def test_the_training_fit_is_not_logged_as_validation_accuracy(finished_run, photos, tiny):
    held_out = coteach.train(photos, method="ce", epochs=1, audit=False, **tiny).directory
    for directory, expected in ((finished_run, "training"), (held_out, "validation")):
        lines = map(json.loads, (directory / "metrics.jsonl").read_text().splitlines())
        keys = {key for line in lines for key in line if key.endswith("accuracy")}
        assert keys == {f"{expected}_accuracy"}
