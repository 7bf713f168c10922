"""The outlier score."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score
from support import make_blobs

from coteach import LabelAuditor
from coteach.auditing.config import DEFAULT_CONFIG
from coteach.auditing.index import FeatureIndex
from coteach.auditing.outlier_fitting import fit_outlier_model

THRESHOLD = DEFAULT_CONFIG.outlier_threshold
BASIS = np.random.default_rng(1).normal(size=(12, 64))
CENTRES = np.random.default_rng(2).normal(0, 1.5, (8, 12))


def draw_rows(labels, seed=0):
    """Return rows near a subspace of 12 dimensions, as the embeddings of one domain are."""
    random = np.random.default_rng(seed)
    latent = CENTRES[labels] + random.normal(size=(len(labels), 12))
    return latent @ BASIS + random.normal(0, 2, (len(labels), 64))


def draw_cluster(count, seed=3):
    """Return a tight cluster outside that subspace."""
    random = np.random.default_rng(seed)
    return random.normal(0, 6, 64) + random.normal(0, 2, (count, 64))


def fit_model(features, labels, groups=None, class_count=8):
    """Return the scaling, the model and the scores, for an audit that accepts every label."""
    index, posterior = FeatureIndex.build(features), np.eye(class_count)[labels]
    groups = np.arange(len(labels)) if groups is None else groups
    return index.scaling, *fit_outlier_model(
        index, labels, posterior, labels, groups, DEFAULT_CONFIG
    )


def test_a_cluster_of_outliers_is_outlying_and_a_rare_class_is_not():
    random = np.random.default_rng(0)
    basis = random.normal(size=(12, 64))
    features, labels, _ = make_blobs(1000, 4, width=12)
    outliers, rare = (random.normal(0, 4, 64) + random.normal(0, 1, (n, 64)) for n in (50, 15))
    features = np.concatenate([features @ basis + random.normal(0, 1, (1000, 64)), outliers, rare])
    labels = np.r_[labels, random.integers(4, size=50), [4] * 15]
    scores = LabelAuditor().fit(features, labels).outlier_score_
    assert average_precision_score(np.r_[[0] * 1000, [1] * 50, [0] * 15], scores) > 0.9
    assert (scores[1000:1050] > THRESHOLD).mean() > 0.9 and (scores[-15:] < THRESHOLD).all()


def test_a_rare_class_of_many_kinds_is_not_outlying():
    random = np.random.default_rng(0)
    basis = random.normal(size=(6, 64))
    good = random.normal(size=(900, 6)) @ basis + random.normal(0, 0.3, (900, 64))
    defects = good[:45] + random.normal(0, 1, (45, 64)) * random.uniform(1, 2, (45, 1))
    labels = np.r_[[0] * 855, np.arange(45) % 3 + 1]
    fitted = LabelAuditor().fit(np.r_[good[45:], defects], labels)
    assert (fitted.outlier_score_[-45:] > THRESHOLD).mean() < 0.1
    new_defects = good[45:145] + random.normal(0, 1.5, (100, 64))
    assert (
        fitted.score_samples(new_defects, np.arange(100) % 3 + 1).outlier_score > THRESHOLD
    ).mean() < 0.1


@pytest.mark.parametrize("count", [1, 4, 12, 30])
@pytest.mark.parametrize("label_count", [1, 5])
def test_a_foreign_cluster_is_flagged_whatever_its_labels(count, label_count):
    labels = np.arange(300) % 5
    features = np.r_[draw_rows(labels), draw_cluster(count)]
    *_, scores = fit_model(features, np.r_[labels, np.arange(count) % label_count])
    assert (scores[300:] > THRESHOLD).all() and (scores[:300] > THRESHOLD).mean() < 0.03


def test_foreign_rows_with_the_label_of_a_rare_class_are_flagged_and_the_class_is_not():
    labels = np.arange(300) % 5
    features = np.r_[draw_rows(labels), draw_cluster(20, seed=4), draw_cluster(6)]
    *_, scores = fit_model(features, np.r_[labels, [5] * 26])
    assert (scores[300:320] < THRESHOLD).all() and (scores[320:] > THRESHOLD).all()


def test_many_copies_of_a_placeholder_are_flagged():
    labels = np.arange(300) % 5
    features = np.r_[draw_rows(labels), draw_cluster(1).repeat(100, 0)]
    *_, scores = fit_model(features, np.r_[labels, [0] * 100], np.arange(400).clip(max=300))
    assert (scores[300:] > THRESHOLD).all()


def test_new_rows_are_marked_at_the_false_alarm_rate_and_an_unseen_class_more_often():
    labels, new_labels = np.arange(1000) % 5, np.arange(4000) % 8
    scaling, model, _ = fit_model(draw_rows(labels), labels)
    scaled = scaling.transform(draw_rows(new_labels, seed=1))
    predicted = model.metric.measure(scaled, np.arange(4000))[1]
    novelty, is_unseen = model.compute_novelty(scaled, predicted), new_labels >= 5
    is_marked = novelty > model.novelty_threshold
    assert is_marked[~is_unseen].mean() == pytest.approx(DEFAULT_CONFIG.false_alarm_rate, abs=0.012)
    assert is_marked[is_unseen].mean() > 0.3


def test_doubt_raises_the_novelty_of_rows_between_two_classes():
    labels = np.arange(400) % 5
    features = draw_rows(labels)
    scaling, model, _ = fit_model(features, labels)
    usual = draw_rows(labels, seed=1)
    between = usual + (CENTRES[(labels + 1) % 5] - CENTRES[labels]) @ BASIS / 2
    scaled, is_between = scaling.transform(np.r_[usual, between]), np.arange(800) >= 400
    predicted = model.metric.measure(scaled, np.arange(800))[1]
    doubts = model.compute_novelty(scaled, predicted) - model.compute_scores(scaled, predicted)
    assert roc_auc_score(is_between, doubts) > 0.75


def test_outliers_that_are_a_fifth_of_the_rows_do_not_inflate_the_spread():
    labels = np.arange(500) % 5
    features = np.r_[draw_rows(labels[:400]), *(draw_cluster(10, seed) for seed in range(10, 20))]
    scores = fit_model(features, labels)[2]
    assert (scores[400:] > THRESHOLD).mean() > 0.95 and scores[:400].std() > 0.8


def test_new_rows_of_a_rare_class_are_not_marked_as_a_whole():
    labels = np.r_[np.arange(600) % 5, [5] * 8]
    scaling, model, _ = fit_model(draw_rows(labels), labels)
    rare_labels = np.full(200, 5)
    novelty = model.compute_novelty(scaling.transform(draw_rows(rare_labels, 1)), rare_labels)
    assert (novelty > model.novelty_threshold).mean() < 0.1


def test_the_order_of_rows_and_classes_changes_no_score():
    random, labels = np.random.default_rng(0), np.r_[np.arange(300) % 5, [0] * 12]
    features, groups = np.r_[draw_rows(labels[:300]), draw_cluster(12)], np.arange(312) // 2
    _, expected_model, expected = fit_model(features, labels, groups)
    rows, classes = random.permutation(312), random.permutation(8)
    _, model, scores = fit_model(features[rows], classes[labels[rows]], 155 - groups[rows])
    assert scores == pytest.approx(expected[rows], abs=1e-3)
    assert model.novelty_threshold == pytest.approx(expected_model.novelty_threshold, abs=1e-3)
