"""`CoTeachingClassifier`."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import make_blobs

from coteach import CoteachError, CoTeachingClassifier


@parametrize_with_checks(
    [CoTeachingClassifier(epochs=1, learning_rate=0.02, channels=32)],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": "batches are drawn by row, as in SGD"
    },
)
def test_the_estimator_conforms(estimator, check):
    check(estimator)


def test_the_estimator_in_a_pipeline_and_a_search_with_text_labels():
    features, labels, true = make_blobs()
    names, frame = np.array(["a", "b", "c"]), pd.DataFrame(features)
    pipeline = make_pipeline(StandardScaler(), CoTeachingClassifier(epochs=1))
    search = GridSearchCV(pipeline, {"coteachingclassifier__sigma": [20, 100]}, cv=2).fit(
        frame, names[labels]
    )
    model = search.best_estimator_[-1]
    assert (
        search.score(frame, names[true]) > 0.97 and (model.suggested_ == names[true]).mean() > 0.97
    )
    assert model.noise_rate_ == pytest.approx((labels != true).mean(), abs=0.03)


def test_clean_labels_get_few_flags_and_plain_accuracy_even_where_classes_overlap():
    features, labels, _ = make_blobs(2000, 5, wrong=0, spread=0.45)
    result, baseline = (
        CoTeachingClassifier(m, epochs=2).fit(features[:1000], labels[:1000])
        for m in ("auto", "ce")
    )
    assert (result.p_wrong_ > 0.5).mean() < 0.02
    scores = [model.score(features[1000:], labels[1000:]) for model in (result, baseline)]
    assert 0.95 > scores[0] >= scores[1] - 0.01


@pytest.mark.parametrize(("size", "epochs"), [(1, None), (2, 3), (5, 3)])
def test_a_tiny_class_is_neither_flagged_nor_ignored(size, epochs):
    features, labels, _ = make_blobs(600, 3, wrong=0.3, width=64)
    random = np.random.default_rng(1)
    rare = random.normal(0, 1.5, 64) + random.normal(size=(size, 64))
    model = CoTeachingClassifier(epochs=epochs).fit(
        np.concatenate([features, rare]), np.r_[labels, [3] * size]
    )
    assert (model.p_wrong_[-size:] < 0.5).all() and (model.predict(rare) == 3).all()


@pytest.mark.parametrize("width", [8, 80])
@pytest.mark.parametrize(
    "anomaly", ["timestamps", "a huge constant", "a missing row", "cells", "cells and timestamps"]
)
def test_extreme_values_do_not_dominate_the_other_rows_and_columns(anomaly, width):
    features, labels, true = make_blobs(900, 3, wrong=0.1, width=width)
    features, random = features.astype(float), np.random.default_rng(0)
    if anomaly == "timestamps":
        features[:, 0] = 1.7e9 + random.uniform(0, 3600, 900)
    elif anomaly == "a huge constant":
        features[:, 0] = 1e12 + random.uniform(0, 1e5, 900)
    elif anomaly == "a missing row":
        features[0] = -9999
    else:
        features[random.random(features.shape) < 0.1 / width] = -9999
    if anomaly == "cells and timestamps":
        features[:, :2] = 1.7e9 + random.uniform(0, 3600, (900, 2))
    model = CoTeachingClassifier(epochs=None if "cells" in anomaly else 2).fit(features, labels)
    is_complete = (features != -9999).all(1)
    assert f1_score((labels != true)[is_complete], model.p_wrong_[is_complete] > 0.5) > 0.9
    assert model.score(features[is_complete], true[is_complete]) > 0.97


def test_a_single_group_is_refused():
    with pytest.raises(CoteachError, match="groups has one value"):
        CoTeachingClassifier().fit(*make_blobs()[:2], groups=["same"] * 300)
