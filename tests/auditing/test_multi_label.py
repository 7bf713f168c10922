"""`MultiLabelAuditor`, on generated features."""

import numpy as np
import pytest
from scipy.special import expit

from coteach import CoteachError, MultiLabelAuditor
from coteach.auditing.index import FeatureIndex


def make_tags(seed, count=1200, spread=1.6):
    random = np.random.default_rng(seed)
    true = random.random((count, 6)) < np.linspace(0.1, 0.4, 6)
    features = true @ np.random.default_rng(0).standard_normal((6, 64))
    features += spread * random.standard_normal(features.shape)
    draws = random.random(true.shape)
    return features, true, np.where(true, draws > 0.25, draws < 0.02).astype(int)


@pytest.mark.parametrize("seed", range(2))
def test_it_finds_wrong_pairs_and_their_rates(seed):
    features, true, given = make_tags(seed)
    auditor, is_wrong = MultiLabelAuditor().fit(features, given), given != true
    assert (
        2 * (auditor.suspect_ & is_wrong).sum() / (auditor.suspect_.sum() + is_wrong.sum()) > 0.85
    )
    assert auditor.missing_rate_.mean() == pytest.approx(0.25, abs=0.04)
    assert auditor.spurious_rate_.mean() == pytest.approx(0.02, abs=0.01)
    assert auditor.p_wrong_.sum() == pytest.approx(is_wrong.sum(), rel=0.15)


@pytest.mark.parametrize("spread", [1.6, 6, 1000])
def test_clean_tags_are_left_alone_however_weak_the_features(spread):
    features, true, _ = make_tags(0, spread=spread)
    assert MultiLabelAuditor().fit(features, true).suspect_.any(1).mean() <= 0.02


def test_trusted_and_unknown_pairs_are_never_suspects():
    features, true, given = make_tags(0)
    trusted, values = np.zeros(given.shape, bool), given.astype(float)
    trusted[:50], values[50:100] = True, np.nan
    auditor = MultiLabelAuditor().fit(features, values, trusted=trusted)
    assert not auditor.p_wrong_[:100].any()
    assert ((auditor.posterior_ > 0.5) == true)[50:100].mean() > 0.95


def test_the_other_tags_are_evidence():
    features, true, given = make_tags(0, spread=1000)
    given = np.repeat(true[:, 5:], 5, 1).astype(int)
    given[:40, 0] = 1 - given[:40, 0]
    suspect = MultiLabelAuditor().fit(features, given).suspect_
    assert np.array_equal(np.argwhere(suspect), [[row, 0] for row in range(40)])


def test_a_saved_auditor_scores_new_rows(tmp_path):
    features, _, given = make_tags(0)
    MultiLabelAuditor().fit(features, given).save(tmp_path / "auditor.npz")
    new, true, new_given = make_tags(1, 300)
    new[0] = features[7]
    scores = MultiLabelAuditor.load(tmp_path / "auditor.npz").score_samples(new, new_given)
    assert (scores.suspect == (new_given != true)).mean() > 0.97
    assert scores.copy_of.tolist() == [7] + [-1] * 299


@pytest.mark.parametrize("tags", [[0, 1, 0], [[2, 0]] * 3, [["a"]] * 3, [[1, 0]] * 4])
def test_bad_tags_are_refused(tags):
    with pytest.raises(CoteachError):
        MultiLabelAuditor().fit(np.eye(3), tags)


def test_the_linear_model_gives_the_probabilities_of_an_untagged_image():
    features, _, given = make_tags(0)
    index = FeatureIndex.build(features.astype("f"))
    names = np.random.default_rng(0).standard_normal((6, 64))
    auditor = MultiLabelAuditor().fit(index, given, tag_embeddings=names)
    expected = auditor.score_samples(features[:20], np.full((20, 6), -1)).probabilities
    assert expit(auditor.build_linear_model().apply(index.scaled[:20])) == pytest.approx(
        expected, abs=0.01
    )
