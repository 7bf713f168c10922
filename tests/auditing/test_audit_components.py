"""The audit's classifiers against scikit-learn, and its gradients against finite differences."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn import discriminant_analysis, kernel_ridge, linear_model
from sklearn.metrics.pairwise import rbf_kernel
from support import make_blobs

from coteach.auditing import calibration, classifiers, em, ridge, transition
from coteach.auditing.arrays import join_by_label, split_by_label
from coteach.auditing.class_faults import compute_z_score
from coteach.auditing.config import AuditConfig
from coteach.auditing.index import FeatureIndex
from coteach.auditing.noise_model import NoiseModel, fit_noise_model

FEATURES, _, LABELS = make_blobs(400, 4, spread=0.5)
# Two large groups, groups of four, single rows, and unlabelled rows.
GROUPS = np.r_[np.arange(280) // 140, 2 + np.arange(60) // 4, 100 + np.arange(40), [-1] * 20]
TARGETS = np.eye(4, dtype="f")[LABELS] * (GROUPS >= 0)[:, None]


def assert_gradient_is_correct(function, point, step, tolerance):
    differences = [
        (function(point + offset)[0] - function(point - offset)[0]) / (2 * step)
        for offset in step * np.eye(len(point))
    ]
    assert np.abs(differences).max() > 20 * tolerance
    assert function(point)[1] == pytest.approx(differences, abs=tolerance)


@pytest.mark.parametrize("is_cached", [True, False])
@pytest.mark.parametrize("is_linear", [True, False])
def test_the_ridge_matches_scikit_learns_on_the_other_groups(is_linear, is_cached, monkeypatch):
    """With every row a landmark it is exact, for the kernel centred on the features' mean."""
    if not is_cached:
        monkeypatch.setattr(ridge, "MAX_CACHED_CELLS", 50_000)
    order = np.random.default_rng(0).permutation(400)
    features, groups, targets = FEATURES[order], GROUPS[order], TARGETS[order] - 0.25
    model = ridge.HeldOutRidge(features, groups, None if is_linear else features, 0.7)
    predicted, _ = model.fit_predict(targets)
    kernel = rbf_kernel(features.astype(float), gamma=1 / (2 * features.shape[1]))
    kernel += kernel.mean() - kernel.mean(0) - kernel.mean(1)[:, None]
    for group in (0, 1, 2, 16, 100, 139, -1):
        held, rest = groups == group, (groups != group) & (groups >= 0)
        if is_linear:
            centred = features - features.mean(0)
            reference = linear_model.Ridge(0.7, fit_intercept=False)
            expected = reference.fit(centred[rest], targets[rest]).predict(centred[held])
        else:
            reference = kernel_ridge.KernelRidge(0.7, kernel="precomputed")
            reference.fit(kernel[rest][:, rest], targets[rest])
            expected = reference.predict(kernel[held][:, rest])
        assert predicted[held] == pytest.approx(expected, abs=0.015)


def test_the_discriminant_matches_scikit_learns():
    features, _, labels = make_blobs(20_000, 4, spread=0.4)
    index, config = (
        FeatureIndex.build(features),
        AuditConfig(covariance_shrinkage=0, landmark_count=8),
    )
    scores = classifiers.FeatureClassifiers(index, np.arange(20_000), config, 0).fit_predict(
        np.eye(4, dtype="f")[labels]
    )
    reference = discriminant_analysis.LinearDiscriminantAnalysis().fit(features, labels)
    difference = softmax(scores.logits[1], 1) - reference.predict_proba(features)
    assert np.abs(difference).max() < 0.02


def test_the_classifiers_ignore_the_labels_of_a_rows_own_group():
    index, config = FeatureIndex.build(FEATURES), AuditConfig(residual_share=0)
    model, changed = classifiers.FeatureClassifiers(index, GROUPS, config, 0), TARGETS.copy()
    changed[280:284] = np.roll(changed[280:284], 1, axis=0)  # Class sizes stay the same.
    for before, after in zip(
        *(model.fit_predict(t).logits for t in (TARGETS, changed)), strict=True
    ):
        change = np.abs(softmax(after, 1) - softmax(before, 1))
        assert change[280:284].max() < change[284:].max() / 3


def test_the_z_score_of_shuffled_labels_is_standard_normal():
    random = np.random.default_rng(0)
    scores, labels = random.dirichlet([5, 1, 0.3], 500), random.choice(3, 500, p=[0.8, 0.15, 0.05])
    z_scores = [compute_z_score(scores, random.permutation(labels)) for _ in range(2000)]
    assert (np.mean(z_scores), np.std(z_scores)) == pytest.approx((0, 1), abs=0.07)


@given(st.lists(st.floats(0, 1, width=32), min_size=1, max_size=9))
def test_no_other_flags_have_a_better_expected_f1(p_wrong):
    p_wrong = np.array(p_wrong)
    subsets = (np.arange(1, 2 ** len(p_wrong))[:, None] >> np.arange(len(p_wrong))) & 1
    best = (2 * subsets @ p_wrong / (subsets.sum(1) + p_wrong.sum())).max()
    flags = calibration.select_suspects(p_wrong, 0)
    assert 2 * p_wrong[flags].sum() >= (best - 1e-6) * (flags.sum() + p_wrong.sum())


@given(st.integers(0, 99))
def test_a_posterior_survives_splitting_by_label(seed):
    random = np.random.default_rng(seed)
    posterior, labels = random.dirichlet([0.2] * 3, 20).astype("f"), random.integers(-1, 3, 20)
    log_odds, others = split_by_label(posterior, labels)
    assert join_by_label(expit(log_odds), others, labels) == pytest.approx(posterior, abs=1e-6)


def make_noise_model(instance_dependence):
    """Fifty images, each under all four labels."""
    random, labels = np.random.default_rng(0), np.arange(200) % 4
    pred_probs = np.repeat(random.dirichlet(np.ones(4), 50), 4, 0).astype(np.float32)
    posterior = random.dirichlet(np.ones(4), 200).astype(np.float32)
    start = NoiseModel(*[np.empty(0)] * 3, instance_dependence, 0.2)
    model = fit_noise_model(start, posterior, pred_probs, labels, AuditConfig())
    return model.evaluate(pred_probs, labels)


@pytest.mark.parametrize("instance_dependence", [0, 0.25, 0.6])
def test_the_likelihoods_of_an_images_possible_labels_sum_to_one(instance_dependence):
    likelihood, _ = make_noise_model(instance_dependence).compute_likelihood(0.3, 0.2)
    assert likelihood.reshape(50, 4, 4).sum(1) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("instance_dependence", [0, 0.25, 0.6])
def test_the_gradient_of_the_m_step(instance_dependence):
    random = np.random.default_rng(1)
    logits = random.normal(size=(4, 4, 200)).astype(np.float32)
    model = make_noise_model(instance_dependence)
    prior = em.WeightPrior(3, np.array([0.5, 0.25, 0.25]), 0.3, 0.05)
    assert_gradient_is_correct(
        lambda point: em.compute_penalised_nll(point, logits, model, prior),
        np.array([1, 0.7, 0.2, 0.4, -2, 1.5]),
        step=0.01,
        tolerance=1e-4,
    )


def test_the_gradient_of_the_dirichlet_likelihood():
    random = np.random.default_rng(0)
    prior, counts = (
        transition.DirichletPrior(*random.normal(size=(2, 5, 5))),
        random.gamma(2, 3, (5, 5)),
    )
    assert_gradient_is_correct(
        lambda point: prior.compute_nll(point, counts), np.array([0.4, 2]), 1e-5, 1e-5
    )
