"""Splits, the spot check's interval, and injected noise."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coteach.auditing.folds import assign_folds, select_holdout
from coteach.auditing.spot_check import compute_wilson_interval
from coteach.data.noise import inject_noise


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


def test_noise_is_injected_at_its_rate_and_between_the_standard_pairs():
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
