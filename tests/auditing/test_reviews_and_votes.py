"""The evidence that reviews and several votes add to the posterior."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score
from support import make_blobs

from coteach import LabelAuditor
from coteach.auditing.config import AuditConfig
from coteach.data.noise import inject_noise


def test_votes_that_disagree_raise_p_wrong():
    features, _, true = make_blobs(900, 3, spread=0.4)
    cast = np.stack([inject_noise(true, "abc", "symmetric:0.3", seed) for seed in range(3)], 1)
    majority = np.array([np.bincount(votes).argmax() for votes in cast])
    votes = dict(enumerate(cast.tolist()))
    voted, plain = (
        LabelAuditor().fit(features, majority, votes=votes),
        LabelAuditor().fit(features, majority),
    )
    unanimous, wrong = (cast == majority[:, None]).all(1), majority != true
    # These votes are independent given the true class. The default halves their log-likelihood,
    # because people's are not.
    independent = LabelAuditor(AuditConfig(annotator_vote_weight=1)).fit(
        features, majority, votes=votes
    )
    for auditor, min_ratio in ((independent, 2.5), (voted, 2)):
        assert auditor.p_wrong_[~unanimous].mean() > min_ratio * auditor.p_wrong_[unanimous].mean()
    assert average_precision_score(wrong, voted.p_wrong_) > average_precision_score(
        wrong, plain.p_wrong_
    )


def test_reviewed_labels_are_certain_and_the_unlabelled_get_a_suggestion():
    features, labels, true = make_blobs()
    labels[:3], labels[-30:] = (true[:3] + 1) % 3, -1
    result = LabelAuditor().fit(features, labels, trusted=np.arange(300) < 3)
    assert result.p_wrong_[:3].max() < 1e-6 and np.isnan(result.p_wrong_[-30:]).all()
    assert (result.suggested_[-30:] == true[-30:]).all() and not result.suspect_[-30:].any()


@settings(max_examples=20)
@given(st.integers(0, 999), st.integers(2, 6), st.integers(6, 80), st.sampled_from([0, 1, 30]))
def test_any_mix_of_reviewed_and_unlabelled_rows_gives_probabilities(seed, classes, rows, spread):
    random = np.random.default_rng(seed)
    features, original, _ = make_blobs(rows, classes, wrong=random.random(), spread=spread)
    original[random.random(rows) < random.random()] = -1
    trusted = (random.random(rows) < random.random() ** 2) | (np.arange(rows) < classes)
    labels = np.where(trusted, np.arange(rows) % classes, original)
    with np.errstate(divide="raise", invalid="raise", over="raise"):
        result = LabelAuditor().fit(features, labels, trusted=trusted, original_labels=original)
    assert result.posterior_.sum(1) == pytest.approx(1, abs=1e-4) and result.posterior_.min() >= 0
    assert result.p_wrong_[trusted].max() < 1e-6
    assert np.isnan(result.p_wrong_).tolist() == (labels < 0).tolist()


def make_hard_case(noise_rate):
    """Classes that overlap, and mistakes on the images nearest to a second class."""
    features, _, true = make_blobs(3000, 5, spread=0.2, width=64)
    centres = np.stack([features[true == c].mean(0) for c in range(5)])
    scores = features @ centres.T
    others = scores - 99 * np.eye(5)[true]
    closeness = others.max(1) - scores[np.arange(3000), true]
    closeness += np.random.default_rng(0).gumbel(0, 3, 3000)
    is_wrong = closeness > np.quantile(closeness, 1 - noise_rate)
    return features, np.where(is_wrong, others.argmax(1), true), true


@pytest.mark.parametrize("noise_rate", [0, 0.08])
def test_overlap_widens_the_interval_and_reviews_settle_it(noise_rate):
    features, labels, true = make_hard_case(noise_rate)
    config = AuditConfig(landmark_count=256)
    fitted = LabelAuditor(config).fit(features, labels)
    before, p_wrong = fitted.noise_interval_, fitted.p_wrong_
    assert before.high > 0.02 and (noise_rate or before.low == 0)
    rows = [*np.argsort(-p_wrong)[:50].tolist(), *range(200)]
    after = fitted.update({row: true[row] for row in rows}).noise_interval_
    assert after.estimate == pytest.approx(noise_rate, rel=1 / 3, abs=0.003)
    assert (fitted.p_wrong_[rows] == (labels != true)[rows]).all()
    assert (fitted.suggested_[rows] == true[rows]).all()
    assert (fitted.update(dict.fromkeys(rows)).p_wrong_ == p_wrong).all()

    trusted = np.isin(np.arange(3000), rows)
    reviewed = np.where(trusted, true, labels)
    refitted = LabelAuditor(config).fit(features, reviewed, trusted=trusted, original_labels=labels)
    assert refitted.noise_rate_ == pytest.approx((reviewed != true).mean(), rel=1 / 3, abs=0.003)


def test_a_few_reviews_hardly_move_the_interval():
    features, labels, true = make_blobs(600, 4, wrong=0.1, spread=0.3, width=64)
    fitted = LabelAuditor().fit(features, labels)
    before, order = fitted.noise_interval_, np.argsort(fitted.p_wrong_).tolist()
    for rows in (order[:1], order[-10:], order[::60]):
        after = fitted.update({row: true[row] for row in rows}).noise_interval_
        assert after == pytest.approx(before, abs=0.015)
        fitted.update(dict.fromkeys(rows))
