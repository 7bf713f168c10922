import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.datasets import load_digits, make_circles
from sklearn.metrics import average_precision_score, f1_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, normalize
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import make_blobs

from coteach import CoTeachingClassifier
from coteach.auditing.auditor import LabelAuditor
from coteach.auditing.config import AuditConfig
from coteach.auditing.duplicates import CopyGraph, merge_groups
from coteach.auditing.folds import assign_folds, select_holdout
from coteach.auditing.neighbours import find_neighbours
from coteach.auditing.scaling import fit_scaling
from coteach.auditing.spot_check import compute_wilson_interval
from coteach.data.noise import inject_noise
from coteach.errors import CoteachError
from coteach.models.network import Scaler


def fit_auditor(features, labels, groups=None, config=AuditConfig(), **options):  # noqa: B008
    return LabelAuditor(config).fit(features, labels, groups=groups, **options)


@pytest.mark.parametrize("classes", [2, 10])
def test_p_wrong_is_a_probability(classes):
    features, labels, true = make_blobs(3000, classes, wrong=0.25, spread=0.7)
    result, wrong = fit_auditor(features, labels), labels != true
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


def test_clean_labels_get_few_flags_and_plain_accuracy_even_where_classes_overlap():
    features, labels, _ = make_blobs(2000, 5, wrong=0, spread=0.45)
    ours, plain = (
        CoTeachingClassifier(m).fit(features[:1000], labels[:1000]) for m in ("auto", "ce")
    )
    assert (ours.p_wrong_ > 0.5).mean() < 0.02
    scores = [model.score(features[1000:], labels[1000:]) for model in (ours, plain)]
    assert 0.95 > scores[0] >= scores[1] - 0.01


def test_each_class_gets_its_own_noise_estimate():
    features, _, true = make_blobs(1500, 3, wrong=0)
    labels = np.where((true == 0) & (np.arange(1500) % 5 < 2), 1, true)
    p_wrong = fit_auditor(features, labels).p_wrong_
    assert [p_wrong[labels == c].mean() for c in range(3)] == pytest.approx(
        [0, 200 / 700, 0], abs=0.03
    )


def test_mistakes_that_follow_the_image_are_recognised_and_even_ones_are_not():
    features, even, true = make_blobs(6000, 4, wrong=0.25, spread=0.8)
    centres = np.stack([features[true == c].mean(0) for c in range(4)])
    scores = 0.15 * (features @ centres.T - (centres**2).sum(1) / 2) - 0.5 * np.eye(4)[true]
    dependent = (scores + np.random.default_rng(0).gumbel(size=scores.shape)).argmax(1)
    result = fit_auditor(features, dependent)
    assert result.is_instance_dependent_ and not fit_auditor(features, even).is_instance_dependent_
    assert result.noise_rate_ == pytest.approx((dependent != true).mean(), abs=0.03)
    assert f1_score(dependent != true, result.suspect_) > 0.9


@pytest.mark.parametrize("seed", range(4))
def test_mistakes_towards_the_nearest_other_digit_are_found_whatever_the_folds(seed):
    pixels, true = (part[:1300] for part in load_digits(return_X_y=True))
    centred = normalize(pixels - pixels.mean(0))
    similarity = centred @ np.stack([centred[true == c].mean(0) for c in range(10)]).T
    others = similarity - 9 * np.eye(10)[true]
    closeness = (others.max(1) - similarity[np.arange(1300), true]).argsort().argsort() / 1300
    wrong = np.random.default_rng(1).random(1300) < 0.1 + 0.35 * closeness
    labels = np.where(wrong, others.argmax(1), true)
    model = CoTeachingClassifier(epochs=1, random_state=seed + 2).fit(pixels, labels)
    assert f1_score(wrong, model.p_wrong_ > 0.5) > 0.85


def test_many_small_classes_whose_mistakes_go_to_their_lookalikes():
    random, true = np.random.default_rng(0), np.arange(3000) % 100
    families, own = random.normal(0, 0.8, (25, 64)), random.normal(0, 0.5, (100, 64))
    features = families[true // 4] + own[true] + random.normal(size=(3000, 64))
    similar_classes = true // 4 * 4 + (true + random.integers(1, 4, 3000)) % 4
    labels = np.where(random.random(3000) < 0.3, similar_classes, true)
    result = fit_auditor(features, labels)
    assert result.noise_rate_ == pytest.approx((labels != true).mean(), abs=0.05)
    assert f1_score(labels != true, result.suspect_) > 0.85


def test_very_noisy_labels_on_uneven_classes_are_not_explained_away():
    features, _, true = make_blobs(6000, 10, spread=0.8)
    keep = np.arange(6000) < 6000 // (1 + true)
    labels = inject_noise(true[keep], "abcdefghij", "symmetric:0.6", 0)
    assert fit_auditor(features[keep], labels).noise_rate_ == pytest.approx(0.6, abs=0.06)


@pytest.mark.parametrize("size", [1, 2, 5])
def test_a_tiny_class_is_neither_flagged_nor_ignored(size):
    features, labels, _ = make_blobs(600, 3, wrong=0.3, width=64)
    random = np.random.default_rng(1)
    rare = random.normal(0, 1.5, 64) + random.normal(size=(size, 64))
    model = CoTeachingClassifier().fit(np.concatenate([features, rare]), np.r_[labels, [3] * size])
    assert (model.p_wrong_[-size:] < 0.5).all() and (model.predict(rare) == 3).all()


def test_a_thousand_classes():
    features, labels, true = make_blobs(8000, 1000, wrong=0.1, width=48)
    assert f1_score(labels != true, fit_auditor(features, labels).suspect_) > 0.8


@pytest.mark.parametrize("jitter", [0.02, 0.7])
def test_images_that_share_a_wrong_label_cannot_confirm_each_other(jitter):
    """Close copies are found by themselves; looser sets need their group."""
    features, labels, true = make_blobs(600, 3, wrong=0.1)
    copies = np.repeat(features[:10], 8, 0) + np.random.default_rng(0).normal(0, jitter, (80, 16))
    labels = np.r_[labels[10:], np.repeat((true[:10] + 1) % 3, 8)]
    groups = np.r_[np.arange(10, 600), np.repeat(np.arange(10), 8)] if jitter > 0.1 else None
    assert (
        fit_auditor(np.concatenate([features[10:], copies]), labels, groups).suspect_[-80:].mean()
        > 0.95
    )


@pytest.mark.parametrize("shares", [[0.5, 0.5], [0.85, 0.15], [0.05] * 20])
def test_copies_across_groups_do_not_chain_them_all_into_one(shares):
    features, labels, true = make_blobs(900, 3, wrong=0.2)
    features[-60:], labels[-60:], true[-60:] = features[:60], labels[:60], true[:60]
    groups = np.random.default_rng(0).choice(len(shares), 900, p=shares)
    model = CoTeachingClassifier(epochs=1).fit(features, labels, groups)
    assert f1_score(labels != true, model.p_wrong_ > 0.5) > 0.9


def test_a_copy_joins_two_small_groups():
    groups, duplicates = np.arange(100) // 2, np.r_[2, 1:100]
    assert merge_groups(groups, duplicates)[:6].tolist() == [0, 0, 0, 0, 1, 1]


def test_a_single_group_is_refused():
    with pytest.raises(CoteachError, match="groups has one value"):
        CoTeachingClassifier().fit(*make_blobs()[:2], groups=["same"] * 300)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("shape", ["rings", "xor", "two tiny classes"])
def test_a_classifier_that_is_useless_on_the_data_does_not_overrule_the_others(shape, seed):
    random = np.random.default_rng(seed)
    if shape == "rings":
        features, labels = make_circles(800, noise=0.05, factor=0.6, random_state=seed)
    elif shape == "xor":
        corners = random.choice([-6, 6], (800, 2))
        features, labels = corners + random.normal(size=(800, 2)), (corners.prod(1) > 0) * 1
    else:
        labels = np.repeat([0, 1, 2], [990, 5, 5])
        features = random.normal(0, 0.6, (3, 128))[labels] + random.normal(size=(1000, 128))
    result = fit_auditor(features, labels)
    assert not result.suspect_.any() and result.noise_rate_ < 0.01


@pytest.mark.parametrize("sizes", [[100] * 10, [20] * 50, [900, 100]])
def test_features_that_say_nothing_flag_nothing_and_claim_no_accuracy(sizes):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    result = fit_auditor(np.random.default_rng(0).normal(size=(1000, 384)), labels)
    assert not result.informed_ and not result.suspect_.any()
    assert (
        (result.predicted_ == labels).mean() == result.held_out_accuracy_ < max(sizes) / 1000 + 0.03
    )


def test_refits_continue_until_heavy_noise_in_separable_classes_is_corrected():
    features, _, true = make_blobs(1500, 4, wrong=0, spread=0.2, width=256, seed=1)
    labels = np.where(np.random.default_rng(1).random(1500) < 0.4, (true + 1) % 4, true)
    unconverged = fit_auditor(features, labels, config=AuditConfig(extra_refit_count=0))
    assert (unconverged.posterior_.argmax(1) != true).mean() > 0.03
    assert (fit_auditor(features, labels).posterior_.argmax(1) != true).mean() < 0.02


def test_refits_do_not_explain_away_the_noise_on_few_rows_of_many_columns():
    features, labels, true = make_blobs(300, 10, wrong=0.4, spread=0.26, width=384)
    refitted = fit_auditor(features, labels)
    first = fit_auditor(features, labels, config=AuditConfig(refit_count=0))
    assert refitted.noise_rate_ > 0.8 * first.noise_rate_
    assert refitted.held_out_accuracy_ == first.held_out_accuracy_ < (labels == true).mean()


@pytest.mark.parametrize(("classes", "rows"), [(2, 40), (3, 90), (5, 150)])
def test_plain_mistakes_among_a_few_dozen_images_are_flagged(classes, rows):
    features, labels, true = make_blobs(rows, classes, wrong=0.15, spread=0.4, width=384)
    assert f1_score(labels != true, fit_auditor(features, labels).suspect_) > 0.9
    assert not fit_auditor(features, true).suspect_.any()


@pytest.mark.parametrize("width", [8, 80])
@pytest.mark.parametrize("anomaly", ["timestamps", "a huge constant", "a missing row", "cells"])
def test_odd_values_do_not_dominate_the_other_rows_and_columns(anomaly, width):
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
    model = CoTeachingClassifier().fit(features, labels)
    whole = (features != -9999).all(1)
    assert f1_score((labels != true)[whole], model.p_wrong_[whole] > 0.5) > 0.9
    assert model.score(features[whole], true[whole]) > 0.97


def test_an_embeddings_rare_large_values_do_not_dominate_their_rows():
    features = np.exp(4 * np.random.default_rng(0).normal(size=(500, 64)).clip(max=2))
    assert fit_scaling(features).deviation == pytest.approx(features.std(0), rel=1e-5)


def test_votes_that_disagree_raise_p_wrong():
    features, _, true = make_blobs(900, 3, spread=0.4)
    cast = np.stack([inject_noise(true, "abc", "symmetric:0.3", seed) for seed in range(3)], 1)
    majority = np.array([np.bincount(votes).argmax() for votes in cast])
    votes = dict(enumerate(cast.tolist()))
    voted, plain = fit_auditor(features, majority, votes=votes), fit_auditor(features, majority)
    unanimous, wrong = (cast == majority[:, None]).all(1), majority != true
    # These votes are independent given the true class. The default halves their log-likelihood,
    # because people's are not.
    independent = fit_auditor(
        features, majority, config=AuditConfig(annotator_vote_weight=1), votes=votes
    )
    for auditor, min_ratio in ((independent, 2.5), (voted, 2)):
        assert auditor.p_wrong_[~unanimous].mean() > min_ratio * auditor.p_wrong_[unanimous].mean()
    assert average_precision_score(wrong, voted.p_wrong_) > average_precision_score(
        wrong, plain.p_wrong_
    )


def test_reviewed_labels_are_certain_and_the_unlabelled_get_a_suggestion():
    features, labels, true = make_blobs()
    labels[:3], labels[-30:] = (true[:3] + 1) % 3, -1
    result = fit_auditor(features, labels, trusted=np.arange(300) < 3)
    assert result.p_wrong_[:3].max() < 1e-6 and np.isnan(result.p_wrong_[-30:]).all()
    assert (result.suggested_[-30:] == true[-30:]).all() and not result.suspect_[-30:].any()


def test_a_crowd_of_outliers_is_outlying_and_a_rare_class_is_not():
    random = np.random.default_rng(0)
    basis = random.normal(size=(12, 64))
    features, labels, _ = make_blobs(1000, 4, width=12)
    outliers, rare = (random.normal(0, 4, 64) + random.normal(0, 1, (n, 64)) for n in (50, 15))
    features = np.concatenate([features @ basis + random.normal(0, 1, (1000, 64)), outliers, rare])
    labels = np.r_[labels, random.integers(4, size=50), [4] * 15]
    scores = fit_auditor(features, labels).outlier_score_
    threshold = AuditConfig().outlier_threshold
    assert average_precision_score(np.r_[[0] * 1000, [1] * 50, [0] * 15], scores) > 0.9
    assert (scores[1000:1050] > threshold).mean() > 0.9 and (scores[-15:] < threshold).all()


def test_the_index_finds_most_true_neighbours_and_every_copy():
    features = make_blobs(8000, 40)[0]
    features[-100:] = features[:100]
    indexed, exact = find_neighbours(features), find_neighbours(features, max_exact_rows=8000)
    assert (indexed.rows[:, :, None] == exact.rows[:, None]).any(2).mean() > 0.9
    sets = CopyGraph.build(features, indexed).find_copies(np.arange(8000) % 40)
    assert (sets[-100:] == sets[:100]).all()


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 30)), min_size=1, max_size=150),
    st.integers(0, 9),
)
def test_no_group_straddles_a_split_and_no_class_is_emptied(pairs, seed):
    labels, groups = np.array(pairs).T
    held = select_holdout(labels, groups, 0.3, seed)
    for split in (held, assign_folds(labels, groups, 5, seed)):
        assert all(len(set(split[groups == group])) == 1 for group in groups)
    assert set(labels[~held]) == set(labels)


@pytest.mark.parametrize("share", [0.05, 0.4, 0.9])
def test_the_spot_checks_interval_covers_the_truth(share):
    intervals = [
        compute_wilson_interval(hits, 100)
        for hits in np.random.default_rng(0).binomial(100, share, 3000)
    ]
    assert 0.93 < np.mean([i.low <= share <= i.high for i in intervals]) < 0.98


def test_injected_noise():
    names = [
        "airplane",
        "automobile",
        "bird",
        "cat",
        "deer",
        "dog",
        "frog",
        "horse",
        "ship",
        "truck",
    ]
    labels = np.arange(20_000) % 10
    assert (inject_noise(labels, names, "symmetric:0.4", 0) != labels).mean() == pytest.approx(
        0.4, abs=0.01
    )
    assert (inject_noise(labels, names, "symmetric:1", 0) != labels).all()
    assert inject_noise(labels, names, "asymmetric:1", 0)[:10].tolist() == [
        0,
        1,
        0,
        5,
        7,
        3,
        6,
        7,
        8,
        1,
    ]


@parametrize_with_checks(
    [CoTeachingClassifier(epochs=8)],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": "batches are drawn by row, as in SGD"
    },
)
def test_the_estimator_conforms(estimator, check):
    check(estimator)


def test_the_estimator_in_a_pipeline_and_a_search_with_text_labels():
    features, labels, true = make_blobs()
    names, frame = np.array(["a", "b", "c"]), pd.DataFrame(features)
    pipeline = make_pipeline(StandardScaler(), CoTeachingClassifier())
    search = GridSearchCV(pipeline, {"coteachingclassifier__sigma": [20, 100]}, cv=2).fit(
        frame, names[labels]
    )
    model = search.best_estimator_[-1]
    assert (
        search.score(frame, names[true]) > 0.97 and (model.suggested_ == names[true]).mean() > 0.97
    )
    assert model.noise_rate_ == pytest.approx((labels != true).mean(), abs=0.03)


@pytest.mark.parametrize("width", [8, 80])
def test_the_model_scales_features_as_the_audit_does(width):
    features = make_blobs(width=width)[0] * np.arange(width) + 5
    scaling = fit_scaling(features)
    in_model = Scaler(scaling)(torch.from_numpy(features).float()).numpy()
    assert in_model == pytest.approx(scaling.transform(features), abs=1e-5)


@given(st.integers(0, 999), st.integers(2, 6), st.integers(6, 80), st.sampled_from([0, 1, 30]))
def test_any_mix_of_reviewed_and_unlabelled_rows_gives_probabilities(seed, classes, rows, spread):
    random = np.random.default_rng(seed)
    features, original, _ = make_blobs(rows, classes, wrong=random.random(), spread=spread)
    original[random.random(rows) < random.random()] = -1
    trusted = (random.random(rows) < random.random() ** 2) | (np.arange(rows) < classes)
    labels = np.where(trusted, np.arange(rows) % classes, original)
    with np.errstate(divide="raise", invalid="raise", over="raise"):
        result = fit_auditor(features, labels, trusted=trusted, original_labels=original)
    assert result.posterior_.sum(1) == pytest.approx(1, abs=1e-4) and result.posterior_.min() >= 0
    assert result.p_wrong_[trusted].max() < 1e-6
    assert np.isnan(result.p_wrong_).tolist() == (labels < 0).tolist()


def test_scaling_reads_every_finite_float16_exactly():
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    values = values[np.isfinite(values)].reshape(-1, 64)
    scaling = fit_scaling(values)
    assert np.array_equal(scaling.transform(values), scaling.transform(values.astype(np.float32)))
