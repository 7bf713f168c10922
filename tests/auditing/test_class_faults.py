"""Faults of whole classes."""

import json

import numpy as np
import pytest
from support import CLASSES, make_blobs, read_rows, save_image

import coteach
from coteach import ClassFault, LabelAuditor
from coteach.auditing.separability import compute_z_score


def test_the_z_score_of_shuffled_labels_is_standard_normal():
    random = np.random.default_rng(0)
    scores, labels = random.dirichlet([5, 1, 0.3], 500), random.choice(3, 500, p=[0.8, 0.15, 0.05])
    z_scores = [compute_z_score(scores, random.permutation(labels)) for _ in range(2000)]
    assert (np.mean(z_scores), np.std(z_scores)) == pytest.approx((0, 1), abs=0.07)


def test_a_misfiled_block_is_named():
    features, labels, true = make_blobs(720, 4, wrong=0, spread=0.6, width=64)
    labels[np.flatnonzero(true == 2)[:70]] = 0
    faults = LabelAuditor().fit(features, labels).class_faults_
    assert faults == [ClassFault("block", 0, 2, pytest.approx(70, abs=3))]


def test_shuffled_classes_have_an_unknown_rate_that_fails_the_gate(tmp_path):
    features, _, true = make_blobs(300, 3)
    labels = np.where(true < 2, np.random.default_rng(1).integers(0, 2, 300), true)
    run = coteach.audit(np.array(["a", "b", "c"])[labels], tmp_path / "run", features=features)
    low, high = run.record.audit.noise_interval
    assert low == 0 and (labels != true).mean() < high < 0.6 and not run.suspects
    assert "Are they one class?" in run.summary()
    (violation,) = run.check(max_noise_rate=0.05)
    assert "'a', 'b' could not be judged" in violation and not run.check(max_noise_rate=0.6)
    rows = read_rows(run.directory / "labels.csv")
    assert all((row["ambiguous"] == "true") == (row["label"] != "c") for row in rows)
    scores = run.load_auditor().score_samples(features, np.array(["a", "b", "c"])[labels])
    assert not scores.suspect.any()


def test_class_embeddings_tell_apart_classes_that_the_labels_do_not():
    random, true = np.random.default_rng(0), np.arange(180) % 3
    centres = random.normal(size=(3, 384))
    centres[1] = centres[0] + random.normal(0, 0.05, 384)
    features = centres[true] + random.normal(size=(180, 384))
    embeddings = centres + np.outer([10, -10, 0], centres[0] - centres[1])
    assert [fault.kind for fault in LabelAuditor().fit(features, true).class_faults_] == ["same"]
    assert not LabelAuditor().fit(features, true, class_embeddings=embeddings).class_faults_


def test_two_names_for_one_class_are_reported_and_never_rewritten(tiny, tmp_path):
    for kind, name in enumerate([*CLASSES, "red"]):
        for number in range(25 if kind == 3 else 50):
            directory = tmp_path / "data" / ("<b>crimson" if kind == 3 else name)
            save_image(directory / f"{number}.png", kind % 3, 100 * kind + number)
    run = coteach.train(tmp_path / "data", tmp_path / "run", epochs=1, **tiny)
    assert not run.suspects and "rename '<b>crimson' to 'red'" in run.summary()
    fault = {"kind": "same", "label": "<b>crimson", "other": "red", "count": 75}
    assert json.loads((run.directory / "run.json").read_text())["audit"]["class_faults"] == [fault]
    assert "cannot tell &#39;<bdi>&lt;b&gt;crimson" in (run.directory / "report.html").read_text()
    assert run.relabel(tmp_path / "out", threshold=0.3)["model-labelled"] == 0
