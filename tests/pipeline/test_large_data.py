"""The paths that large data takes, with their limits lowered."""

import numpy as np
import pytest
from sklearn.metrics import f1_score
from sklearn.neighbors import NearestNeighbors
from support import have_same_weights, make_blobs, save_image, write_class_directories

import coteach
from coteach import LabelAuditor
from coteach.auditing import fitting, matrix
from coteach.auditing.neighbours import find_neighbours
from coteach.features import extraction


@pytest.fixture
def low_limits(monkeypatch):
    monkeypatch.setattr(fitting, "MAX_FITTED_ROWS", 1000)
    monkeypatch.setattr(matrix, "MAX_STORED_CELLS", 0)


@pytest.mark.parametrize(("row_count", "width"), [(5, 3), (700, 3), (700, 80)])
def test_neighbours_match_scikit_learns(row_count, width):
    features = np.random.default_rng(0).standard_normal((row_count, width), np.float32)
    count, found = min(row_count, 16), find_neighbours(features)
    distances, _ = NearestNeighbors(n_neighbors=count).fit(features).kneighbors(features)
    assert found.distances[:, :count] == pytest.approx(distances**2 / (2 * width), abs=2e-4)
    assert (found.rows[:, 0] == np.arange(row_count)).all()
    assert np.isinf(found.distances[:, count:]).all()


@pytest.mark.parametrize("source", ["features", "probabilities"])
def test_rows_outside_the_fitted_sample_are_judged_as_well(source, low_limits):
    features, labels, true = make_blobs(4000, 5, wrong=0.2, spread=0.5, width=128)
    is_wrong, labels[::50] = labels != true, -1
    probabilities = np.eye(5)[true] * 0.75 + 0.05 if source == "probabilities" else None
    fitted = LabelAuditor().fit(features, labels, probabilities=probabilities)
    is_other = ~fitting.select_fitted_rows(labels, fitted.groups_, 5, 0) & (labels >= 0)
    assert is_other.sum() > 2500
    assert f1_score(is_wrong[is_other], fitted.suspect_[is_other]) > 0.97
    is_match = (fitted.held_out_predicted_ == labels)[labels >= 0]
    assert fitted.held_out_accuracy_ == is_match.mean() == pytest.approx(0.8, abs=0.05)
    assert fitted.noise_interval_.low < is_wrong[labels >= 0].mean() < fitted.noise_interval_.high
    assert (fitted.suggested_[::50] == true[::50]).mean() > 0.95


def test_copies_outside_the_sample_leak_no_label_to_each_other(low_limits):
    features, labels, true = make_blobs(1000, 4, wrong=0.2, spread=0.4, width=128)
    noise = np.random.default_rng(0).normal(0, 0.05, (4000, 128))
    fitted = LabelAuditor().fit(features.repeat(4, 0) + noise, labels.repeat(4))
    assert len(set(fitted.groups_)) == 1000
    assert f1_score((labels != true).repeat(4), fitted.suspect_) > 0.93
    copy_of = fitted.score_samples(features).copy_of
    assert (copy_of >= 0).sum() > 150 and (copy_of // 4 == np.arange(1000))[copy_of >= 0].all()


@pytest.mark.parametrize("group_size", [1, 7, 2500])
def test_the_sample_has_whole_groups_and_every_rare_row(group_size, low_limits):
    labels = np.random.default_rng(1).choice(3, 20_000, p=[0.9, 0.098, 0.002])
    groups = np.arange(20_000) // group_size
    is_fitted = fitting.select_fitted_rows(labels, groups, 3, 0)
    assert not set(groups[is_fitted]) & set(groups[~is_fitted])
    assert is_fitted[labels == 2].all()
    assert group_size > 1 or is_fitted.sum() == pytest.approx(1000, rel=0.1)


def test_mapped_features_give_the_same_run(tmp_path, tiny, monkeypatch):
    root, tiny = tmp_path / "photos", tiny | {"epochs": 2}
    write_class_directories(root / "train", per_class=20)
    write_class_directories(root / "val", per_class=3, wrong_every=0)
    truncated = save_image(root / "train/red/0-0-truncated.png", 0, 99)
    truncated.write_bytes(truncated.read_bytes()[:90])
    expected = coteach.train(root, tmp_path / "stored", **tiny)
    for module in (matrix, extraction):
        monkeypatch.setattr(module, "MAX_STORED_CELLS", 0)
    actual = coteach.train(root, tmp_path / "mapped", **tiny)
    assert len(actual.labels) == 69 and have_same_weights(actual.directory, expected.directory)
