"""The detection of wrong labels, by kind of noise."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.datasets import load_digits, make_circles
from sklearn.metrics import average_precision_score, f1_score
from sklearn.preprocessing import normalize
from support import make_blobs

from coteach import LabelAuditor
from coteach.auditing.config import AuditConfig
from coteach.auditing.posterior import MAX_DEPENDENT_CLASSES
from coteach.data.noise import inject_noise

FEW_LANDMARKS = AuditConfig(landmark_count=256)  # It halves the time on thousands of rows.


@pytest.mark.parametrize("classes", [2, 10])
def test_p_wrong_is_a_probability(classes):
    features, labels, true = make_blobs(3000, classes, wrong=0.25, spread=0.7)
    result, wrong = LabelAuditor(FEW_LANDMARKS).fit(features, labels), labels != true
    assert result.noise_rate_ == pytest.approx(wrong.mean(), abs=0.03)
    bins = np.minimum((10 * result.p_wrong_).astype(int), 9)
    assert np.abs(np.bincount(bins, result.p_wrong_ - wrong)).sum() / len(wrong) < 0.03
    # The Bayes-optimal flags, from the true class means and noise rate.
    means = np.stack([features[true == c].mean(0) for c in range(classes)])
    posterior = softmax(features @ means.T - (means**2).sum(1) / 2, 1)
    posterior *= np.where(np.eye(classes)[labels], 0.75, 0.25 / (classes - 1))
    optimal = posterior[np.arange(3000), labels] < posterior.sum(1) / 2
    assert f1_score(wrong, result.suspect_) > f1_score(wrong, optimal) - 0.015
    assert (result.suggested_ != labels)[result.suspect_].all()


def test_each_class_gets_its_own_noise_estimate():
    features, _, true = make_blobs(1500, 3, wrong=0)
    labels = np.where((true == 0) & (np.arange(1500) % 5 < 2), 1, true)
    p_wrong = LabelAuditor(FEW_LANDMARKS).fit(features, labels).p_wrong_
    assert [p_wrong[labels == c].mean() for c in range(3)] == pytest.approx(
        [0, 200 / 700, 0], abs=0.03
    )


def test_instance_dependent_noise_is_told_from_uniform_noise():
    features, uniform, true = make_blobs(6000, 4, wrong=0.25, spread=0.8)
    centres = np.stack([features[true == c].mean(0) for c in range(4)])
    scores = 0.15 * (features @ centres.T - (centres**2).sum(1) / 2) - 0.5 * np.eye(4)[true]
    dependent = (scores + np.random.default_rng(0).gumbel(size=scores.shape)).argmax(1)
    result = LabelAuditor(FEW_LANDMARKS).fit(features, dependent)
    assert result.is_instance_dependent_
    assert not LabelAuditor(FEW_LANDMARKS).fit(features, uniform).is_instance_dependent_
    assert result.noise_rate_ == pytest.approx((dependent != true).mean(), abs=0.03)
    assert f1_score(dependent != true, result.suspect_) > 0.9


def test_mistakes_towards_the_nearest_other_digit_are_found():
    pixels, true = (part[:1300] for part in load_digits(return_X_y=True))
    centred = normalize(pixels - pixels.mean(0))
    similarity = centred @ np.stack([centred[true == c].mean(0) for c in range(10)]).T
    others = similarity - 9 * np.eye(10)[true]
    closeness = (others.max(1) - similarity[np.arange(1300), true]).argsort().argsort() / 1300
    wrong = np.random.default_rng(1).random(1300) < 0.1 + 0.35 * closeness
    labels = np.where(wrong, others.argmax(1), true)
    model = LabelAuditor(seed=2).fit(pixels, labels)
    assert f1_score(wrong, model.p_wrong_ > 0.5) > 0.85


def test_many_small_classes_whose_mistakes_go_to_their_lookalikes():
    random, true = np.random.default_rng(0), np.arange(1000) % 40
    families, own = random.normal(0, 0.8, (10, 64)), random.normal(0, 0.5, (40, 64))
    features = families[true // 4] + own[true] + random.normal(size=(1000, 64))
    similar_classes = true // 4 * 4 + (true + random.integers(1, 4, 1000)) % 4
    labels = np.where(random.random(1000) < 0.3, similar_classes, true)
    result = LabelAuditor().fit(features, labels)
    assert result.noise_rate_ == pytest.approx((labels != true).mean(), abs=0.05)
    assert f1_score(labels != true, result.suspect_) > 0.85


def test_very_noisy_labels_on_uneven_classes_are_not_explained_away():
    features, _, true = make_blobs(6000, 10, spread=0.8)
    keep = np.arange(6000) < 6000 // (1 + true)
    labels = inject_noise(true[keep], "abcdefghij", "symmetric:0.6", 0)
    assert LabelAuditor(FEW_LANDMARKS).fit(features[keep], labels).noise_rate_ == pytest.approx(
        0.6, abs=0.06
    )


def test_too_many_classes_for_the_dependent_hypothesis():
    class_count = MAX_DEPENDENT_CLASSES + 1
    features, labels, true = make_blobs(6 * class_count, class_count, wrong=0.1, width=48)
    auditor = LabelAuditor(FEW_LANDMARKS).fit(features, labels)
    assert f1_score(labels != true, auditor.suspect_) > 0.8


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("shape", ["rings", "xor", "two tiny classes"])
def test_a_classifier_that_is_useless_on_the_data_does_not_overrule_the_others(shape, seed):
    random = np.random.default_rng(seed)
    if shape == "rings":
        features, labels = make_circles(400, noise=0.05, factor=0.6, random_state=seed)
    elif shape == "xor":
        corners = random.choice([-6, 6], (400, 2))
        features, labels = corners + random.normal(size=(400, 2)), (corners.prod(1) > 0) * 1
    else:
        labels = np.repeat([0, 1, 2], [490, 5, 5])
        features = random.normal(0, 0.6, (3, 128))[labels] + random.normal(size=(500, 128))
    result = LabelAuditor().fit(features, labels)
    assert not result.suspect_.any() and result.noise_rate_ < 0.01


@pytest.mark.parametrize("sizes", [[50] * 10, [10] * 50, [450, 50]])
def test_uninformative_features_flag_nothing_and_report_chance_accuracy(sizes):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    result = LabelAuditor().fit(np.random.default_rng(0).normal(size=(500, 384)), labels)
    assert not result.informed_ and not result.suspect_.any()
    assert (
        (result.predicted_ == labels).mean() == result.held_out_accuracy_ < max(sizes) / 500 + 0.03
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["constant", "wide noise", "clusters"])
def test_features_without_signal_flag_nothing(kind, seed):
    random = np.random.default_rng(seed)
    features, labels = np.ones((300, 70)), np.arange(300) % 3
    if kind == "wide noise":
        features, labels = random.normal(size=(200, 256)), np.arange(200) % 40
    elif kind == "clusters":
        features = random.normal(size=(20, 64)).repeat(15, 0) + random.normal(0, 0.1, (300, 64))
        labels = (np.arange(20) % 2).repeat(15)
    assert not LabelAuditor().fit(features, labels).suspect_.any()


def test_refits_correct_heavy_noise_in_separable_classes():
    features, _, true = make_blobs(1500, 4, wrong=0, spread=0.2, width=256, seed=1)
    labels = np.where(np.random.default_rng(1).random(1500) < 0.4, (true + 1) % 4, true)
    assert (LabelAuditor().fit(features, labels).posterior_.argmax(1) != true).mean() < 0.02


def test_refits_do_not_explain_away_the_noise_on_few_rows_of_many_columns():
    features, labels, true = make_blobs(300, 10, wrong=0.4, spread=0.26, width=384)
    refitted = LabelAuditor().fit(features, labels)
    first = LabelAuditor(AuditConfig(refit_count=0)).fit(features, labels)
    assert refitted.noise_rate_ > 0.8 * first.noise_rate_
    assert refitted.held_out_accuracy_ == first.held_out_accuracy_ < (labels == true).mean()


@pytest.mark.parametrize(("classes", "rows"), [(2, 40), (3, 90), (5, 150)])
def test_plain_mistakes_among_a_few_dozen_images_are_flagged(classes, rows):
    features, labels, true = make_blobs(rows, classes, wrong=0.15, spread=0.4, width=384)
    assert f1_score(labels != true, LabelAuditor().fit(features, labels).suspect_) > 0.9
    assert not LabelAuditor().fit(features, true).suspect_.any()


def test_flags_hardly_depend_on_the_seed():
    features, labels, _ = make_blobs(1000, 14, wrong=0.08, spread=0.35, width=64)
    config = AuditConfig(landmark_count=512)  # The seed only selects the landmarks.
    flags = np.array(
        [LabelAuditor(config, seed).fit(features, labels).suspect_ for seed in range(3)]
    )
    assert flags.all(0).sum() > 0.85 * flags.any(0).sum() > 50


@pytest.mark.parametrize("seed", range(2))
def test_overlapping_grades_are_not_noise_and_far_mistakes_come_first(seed):
    random = np.random.default_rng(seed)
    features = random.normal(size=(2500, 64))
    severity = 0.8 * features[:, :4].sum(1) / 2 + 0.6 * random.normal(size=2500)
    true = np.digitize(severity, np.quantile(severity, [0.25, 0.45, 0.7, 0.88]))
    moved = ((np.abs(true[:, None] - np.arange(5)) > 1) * random.random((2500, 5))).argmax(1)
    is_wrong = random.random(2500) < 0.05
    fitted = LabelAuditor(FEW_LANDMARKS).fit(features, labels := np.where(is_wrong, moved, true))
    assert average_precision_score(is_wrong, fitted.p_wrong_) > 0.3
    for grade in range(5):
        assert fitted.suspect_[(true == grade) & ~is_wrong].mean() < 0.25
    assert (fitted.posterior_.argmax(1) == labels).mean() > 0.9
    assert fitted.noise_interval_.low < 0.05 < fitted.noise_interval_.high
    assert fitted.class_reliability_.max() < 0.5


@pytest.mark.parametrize("draw", range(8))
def test_mistakes_are_found_beside_a_rare_class_in_every_draw(draw):
    random, true = np.random.default_rng(draw), np.repeat([0, 1], [400, 10])
    features = random.normal(0, 0.7, (2, 128))[true] + random.normal(size=(410, 128))
    is_wrong = random.random(410) < 0.1
    assert f1_score(is_wrong, LabelAuditor().fit(features, true ^ is_wrong).suspect_) > 0.75


@pytest.mark.parametrize("draw", range(6))
def test_a_dominant_label_forms_no_scenes_and_survives_reviews_of_a_rare_one(draw):
    random, true = np.random.default_rng(draw), np.repeat([0, 1], [400, 10])
    features = random.normal(0, 0.3, (2, 128))[true] + random.normal(size=(410, 128))
    is_wrong = random.random(410) < 0.1
    fitted = LabelAuditor().fit(features, labels := true ^ is_wrong)
    assert len(set(fitted.groups_)) == 410
    fitted.update({row: true[row] for row in np.flatnonzero(labels == 1).tolist()})
    assert fitted.noise_rate_ == pytest.approx(is_wrong.mean(), rel=1 / 3)


def test_classes_of_one_two_and_five_rows_together_flag_no_right_label():
    for seed in range(4):
        features, labels, _ = make_blobs(300, 3, wrong=0.3, width=64, seed=seed)
        random, small = np.random.default_rng(seed + 9), np.repeat([0, 1, 2], [1, 2, 5])
        rare = random.normal(0, 1.5, (3, 64))[small] + random.normal(size=(8, 64))
        fitted = LabelAuditor().fit(np.r_[features, rare], np.r_[labels, small + 3])
        assert not fitted.suspect_[-8:].any()


def test_mistakes_are_found_in_classes_of_ten_rows():
    features, labels, true = make_blobs(400, 40, wrong=0.3, spread=0.5, width=384)
    fitted = LabelAuditor().fit(features, labels)
    assert f1_score(labels != true, fitted.suspect_) > 0.85
    assert fitted.noise_interval_.low < (labels != true).mean() < fitted.noise_interval_.high
