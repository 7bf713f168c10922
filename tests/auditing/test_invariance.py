"""The results do not depend on the names or the order of files and classes."""

import numpy as np
import pytest
from support import CLASSES, make_blobs, make_image, save_image

import coteach
from coteach import LabelAuditor
from coteach.auditing.config import AuditConfig


def test_the_audit_ignores_the_order_of_rows_and_classes():
    features, labels, _ = make_blobs(500, 5, spread=0.3, width=64)
    rows, config = np.random.default_rng(0).permutation(500), AuditConfig(landmark_count=128)
    first = LabelAuditor(config).fit(features, labels)
    second = LabelAuditor(config).fit(features[rows], labels[rows], classes=[3, 0, 4, 2, 1])
    assert second.p_wrong_ == pytest.approx(first.p_wrong_[rows], abs=1e-3)
    assert (second.suggested_ == first.suggested_[rows]).all()
    assert second.noise_interval_ == pytest.approx(first.noise_interval_, abs=1e-4)


def test_renamed_files_and_classes_give_the_same_findings_and_predictions(tiny, tmp_path):
    def train_with_names(name, class_names, numbers):
        images = [f"{class_names[(n + (n % 7 == 0)) % 3]}/{numbers[n]}.png" for n in range(90)]
        for number, image in enumerate(images):
            save_image(tmp_path / name / image, number % 3, number)
        settings = {"epochs": 1, "precision": "float32", "class_names": False}
        run = coteach.train(tmp_path / name, tmp_path / f"{name}-run", **tiny | settings)
        findings = [{row.image: row for row in run.labels}[image] for image in images]
        predictions = run.predict([make_image(n % 3, 500 + n) for n in range(9)])
        classes = [row.suggested for row in findings] + [row.label for row in predictions]
        return (
            [class_names.index(name) if name else None for name in classes],
            [row.p_wrong for row in findings] + [row.confidence for row in predictions],
        )

    classes, probabilities = train_with_names("first", list(CLASSES), range(90))
    renamed = train_with_names("second", ["a", "c", "b"], np.random.default_rng(0).permutation(90))
    assert renamed[0] == classes
    assert renamed[1] == pytest.approx(probabilities, abs=1e-3)
