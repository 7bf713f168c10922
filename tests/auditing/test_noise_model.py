"""Properties of the likelihood and the posterior, and gradients against finite differences."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from coteach.auditing import calibration, em, transition
from coteach.auditing.arrays import join_by_label, split_by_label
from coteach.auditing.noise_model import NoiseModel, fit_noise_model


def assert_gradient_is_correct(function, point, step, tolerance):
    differences = [
        (function(point + offset)[0] - function(point - offset)[0]) / (2 * step)
        for offset in step * np.eye(len(point))
    ]
    assert np.abs(differences).max() > 20 * tolerance
    assert function(point)[1] == pytest.approx(differences, abs=tolerance)


def make_noise_model(instance_dependence):
    """Fifty images, each under all four labels."""
    random, labels = np.random.default_rng(0), np.arange(200) % 4
    pred_probs = np.repeat(random.dirichlet(np.ones(4), 50), 4, 0).astype(np.float32)
    posterior = random.dirichlet(np.ones(4), 200).astype(np.float32)
    start = NoiseModel(*[np.empty(0)] * 3, instance_dependence, 0.2)
    model = fit_noise_model(start, posterior, pred_probs, labels)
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


def test_counts_are_shrunk_towards_the_prior_mean_that_explains_them():
    random, means = np.random.default_rng(0), np.array([[[0.7, 0.2, 0.1]], [[0.1, 0.2, 0.7]]])
    alike = random.multinomial(20, means[0, 0], 30)
    assert transition.shrink_counts(alike, means.repeat(30, 1)) == pytest.approx(
        means[0].repeat(30, 0), abs=0.05
    )
    distinct = 200 * np.eye(3)[np.arange(30) % 3]
    assert transition.shrink_counts(distinct, means.repeat(30, 1)) == pytest.approx(
        distinct / 200, abs=0.02
    )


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
