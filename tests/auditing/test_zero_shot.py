"""Class embeddings as evidence, with a weight that the labels decide."""

import numpy as np
import pytest
from sklearn.metrics import f1_score

import coteach

CLASS_COUNT, WIDTH = 6, 512


def make_data(seed, row_count=180):
    """Features, their classes, and embeddings that point roughly at those."""
    random = np.random.default_rng(seed)
    means, true = random.normal(size=(CLASS_COUNT, WIDTH)), np.arange(row_count) % CLASS_COUNT
    features = 0.7 * means[true] + random.normal(size=(row_count, WIDTH)) + 2
    embeddings = means + 0.7 * random.normal(size=means.shape)
    return features.astype(np.float32), true, embeddings, random


@pytest.mark.parametrize("seed", range(2))
def test_a_mistake_in_most_of_a_class_is_found_and_named(seed):
    features, true, embeddings, random = make_data(seed)
    labels = true.copy()
    labels[np.flatnonzero(true == 0)[:25]] = 1
    alone = coteach.LabelAuditor().fit(features, labels)
    named = coteach.LabelAuditor().fit(features, labels, class_embeddings=embeddings)
    scores = [f1_score(labels != true, auditor.suspect_) for auditor in (named, alone)]
    assert scores[0] > 0.85 > scores[1]
    assert [fault[:3] for fault in named.class_faults_] == [("block", 1, 0)]


@pytest.mark.parametrize("seed", range(2))
def test_unrelated_embeddings_change_nothing(seed):
    features, true, embeddings, random = make_data(seed)
    labels = np.where(random.random(len(true)) < 0.2, (true + 1) % CLASS_COUNT, true)
    unrelated = random.normal(size=embeddings.shape)
    auditor = coteach.LabelAuditor().fit(features, labels, class_embeddings=unrelated)
    assert auditor.get_zero_shot_classifier() is None and not auditor.name_matches_
    assert np.array_equal(auditor.p_wrong_, coteach.LabelAuditor().fit(features, labels).p_wrong_)


def test_swapped_names_are_reported_and_a_class_without_a_name_keeps_its_labels(tmp_path):
    features, true, embeddings, _ = make_data(0)
    embeddings = embeddings[[1, 0, 2, 3, 4, 5]] * (np.arange(CLASS_COUNT) < 5)[:, None]
    labels = np.array(list("abcdef"))[true]
    auditor = coteach.LabelAuditor().fit(features, labels, class_embeddings=embeddings)
    assert auditor.name_matches_ == {"a": "b", "b": "a"} and auditor.suspect_.sum() <= 2
    auditor.save(tmp_path / "auditor.npz")
    loaded = coteach.LabelAuditor.load(tmp_path / "auditor.npz")
    assert loaded.name_matches_ == auditor.name_matches_
    scores = [a.score_samples(features[:20], labels[:20]).p_wrong for a in (auditor, loaded)]
    assert np.array_equal(*scores)


def test_embeddings_of_the_wrong_shape_are_refused():
    features, true, embeddings, _ = make_data(0, 30)
    with pytest.raises(coteach.CoteachError, match=r"class_embeddings must have the shape \(6, 5"):
        coteach.LabelAuditor().fit(features, true, class_embeddings=embeddings[:5])
