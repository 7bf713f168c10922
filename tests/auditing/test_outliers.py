"""The outlier score."""

import numpy as np
from sklearn.metrics import average_precision_score
from support import make_blobs

from coteach import LabelAuditor
from coteach.auditing.config import AuditConfig


def test_a_cluster_of_outliers_is_outlying_and_a_rare_class_is_not():
    random = np.random.default_rng(0)
    basis = random.normal(size=(12, 64))
    features, labels, _ = make_blobs(1000, 4, width=12)
    outliers, rare = (random.normal(0, 4, 64) + random.normal(0, 1, (n, 64)) for n in (50, 15))
    features = np.concatenate([features @ basis + random.normal(0, 1, (1000, 64)), outliers, rare])
    labels = np.r_[labels, random.integers(4, size=50), [4] * 15]
    scores = LabelAuditor().fit(features, labels).outlier_score_
    threshold = AuditConfig().outlier_threshold
    assert average_precision_score(np.r_[[0] * 1000, [1] * 50, [0] * 15], scores) > 0.9
    assert (scores[1000:1050] > threshold).mean() > 0.9 and (scores[-15:] < threshold).all()


def test_a_rare_class_of_many_kinds_is_not_outlying():
    random = np.random.default_rng(0)
    basis = random.normal(size=(6, 64))
    good = random.normal(size=(900, 6)) @ basis + random.normal(0, 0.3, (900, 64))
    defects = good[:45] + random.normal(0, 1, (45, 64)) * random.uniform(1, 2, (45, 1))
    labels = np.r_[[0] * 855, np.arange(45) % 3 + 1]
    fitted = LabelAuditor().fit(np.r_[good[45:], defects], labels)
    assert (fitted.outlier_score_[-45:] > 3.5).mean() < 0.1
    new_defects = good[45:145] + random.normal(0, 1.5, (100, 64))
    assert (
        fitted.score_samples(new_defects, np.arange(100) % 3 + 1).outlier_score > 3.5
    ).mean() < 0.1
