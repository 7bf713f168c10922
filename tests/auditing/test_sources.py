"""The logit sources, and their models against scikit-learn's."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import discriminant_analysis, kernel_ridge, linear_model
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from support import make_blobs

from coteach import LabelAuditor
from coteach.auditing import fitted, fitting, ridge, sources
from coteach.auditing.config import AuditConfig
from coteach.auditing.feature_models import FeatureModels
from coteach.auditing.index import FeatureIndex

FEATURES, _, LABELS = make_blobs(400, 4, spread=0.5)
# Two large groups, groups of four, single rows, and unlabelled rows.
GROUPS = np.r_[np.arange(280) // 140, 2 + np.arange(60) // 4, 100 + np.arange(40), [-1] * 20]
TARGETS = np.eye(4, dtype="f")[LABELS] * (GROUPS >= 0)[:, None]


def fit_logits(index, groups, targets, config):
    """Return the held-out logits of the sources that read features."""
    class_count, models = targets.shape[1], FeatureModels(index, groups, config, 0)
    rows = sources.TrainingRows(models, None, groups, len(groups), class_count, False)
    listed = sources.list_sources(config, has_probabilities=False, is_ordered=False)
    return sources.fit_sources(listed, rows, sources.Targets.build(targets, groups >= 0))[0]


@pytest.mark.parametrize("is_cached", [True, False])
@pytest.mark.parametrize("is_linear", [True, False])
def test_the_ridge_matches_scikit_learns_on_the_other_groups(is_linear, is_cached, monkeypatch):
    """With every row a landmark it is exact."""
    if not is_cached:
        monkeypatch.setattr(ridge, "MAX_CACHED_CELLS", 50_000)
    order = np.random.default_rng(0).permutation(400)
    features, groups, targets = FEATURES[order], GROUPS[order], TARGETS[order]
    targets -= targets[groups >= 0].mean(0)
    model = ridge.HeldOutRidge(features, groups, None if is_linear else features, 0.7)
    predicted, _ = model.fit_predict(targets)
    kernel = rbf_kernel(features.astype(float), gamma=1 / (2 * features.shape[1]))
    values, vectors = np.linalg.eigh(kernel)
    inputs = features if is_linear else vectors * values.clip(0) ** 0.5
    for group in (0, 1, 2, 16, 100, 139, -1):
        held, rest = groups == group, (groups != group) & (groups >= 0)
        expected = linear_model.Ridge(0.7).fit(inputs[rest], targets[rest]).predict(inputs[held])
        assert predicted[held] == pytest.approx(expected, abs=0.015)


def test_the_discriminant_matches_scikit_learns():
    features, _, labels = make_blobs(20_000, 4, spread=0.4)
    index, config = (
        FeatureIndex.build(features),
        AuditConfig(covariance_shrinkage=0, landmark_count=8),
    )
    logits = fit_logits(index, np.arange(20_000), np.eye(4, dtype="f")[labels], config)
    reference = discriminant_analysis.LinearDiscriminantAnalysis().fit(features, labels)
    difference = softmax(logits[1], 1) - reference.predict_proba(features)
    assert np.abs(difference).max() < 0.02


def test_the_sources_ignore_the_labels_of_a_rows_own_group():
    index, config = FeatureIndex.build(FEATURES), AuditConfig(residual_share=0)
    changed = TARGETS.copy()
    changed[280:284] = np.roll(changed[280:284], 1, axis=0)  # Class sizes stay the same.
    for before, after in zip(
        *(fit_logits(index, GROUPS, t, config) for t in (TARGETS, changed)), strict=True
    ):
        change = np.abs(softmax(after, 1) - softmax(before, 1))
        assert change[280:284].max() < change[284:].max() / 3


def test_the_dual_ridge_matches_scikit_learns_on_the_other_folds():
    kernel, folds = ridge.compute_kernel(FEATURES, FEATURES), np.arange(400) % 5
    reference = kernel_ridge.KernelRidge(0.7, kernel="precomputed")
    expected = cross_val_predict(reference, kernel, TARGETS, cv=PredefinedSplit(folds))
    actual = ridge.predict_held_out_folds(kernel, TARGETS, folds, 0.7)
    assert actual == pytest.approx(expected, abs=1e-4)


class RarestClassSource(sources.LogitSource):
    """Stores the targets' class means. For new rows, it favours the rarest class alone."""

    name = "rarest_class"

    def fit_predict(self, rows, targets, fit):
        fit.coefficients["class_means"] = targets.class_means
        return sources.Output(fit.outputs["ridge"].logits)

    def predict(self, rows, fits):
        is_rarest = [np.arange(4) == fit.coefficients["class_means"].argmin() for fit in fits]
        shape = len(rows.features.scaled), 1
        return [sources.Output(np.tile(np.float32(1000) * mask, shape)) for mask in is_rarest]


def test_a_listed_source_is_weighted_stored_and_used_for_new_rows(monkeypatch, tmp_path):
    def list_sources(config, **options):
        return [*sources.list_sources(config, **options), RarestClassSource(config, 0.5)]

    for module in (fitting, fitted):
        monkeypatch.setattr(module, "list_sources", list_sources)
    is_kept = (LABELS != 2) | (np.arange(400) < 200)
    LabelAuditor().fit(FEATURES[is_kept], LABELS[is_kept]).save(tmp_path / "audit.npz")
    assert (LabelAuditor.load(tmp_path / "audit.npz").score_samples(FEATURES).predicted == 2).all()
