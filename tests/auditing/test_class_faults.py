"""Faults of whole classes."""

import json

import numpy as np
import pytest
from support import CLASSES, make_blobs, save_image

import coteach
from coteach import ClassFault, LabelAuditor
from coteach.auditing.class_faults import compute_z_score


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
