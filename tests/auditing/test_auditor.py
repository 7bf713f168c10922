"""`LabelAuditor` as users call it."""

import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score
from sklearn.model_selection import cross_val_predict
from support import make_blobs

import coteach
from coteach import CoteachError, CoTeachingClassifier, LabelAuditor

FEATURES, LABELS, TRUE = make_blobs(1200, 4, wrong=0.15, spread=0.35, width=64)
NAMES, IS_WRONG = np.array(["ant", "bee", "cat", "dog"]), LABELS != TRUE


@pytest.fixture(scope="module")
def auditor():
    return LabelAuditor().fit(FEATURES[:900], NAMES[LABELS[:900]])


def test_it_never_imports_torch():
    script = (
        "import sys, numpy as np, coteach\n"
        "coteach.LabelAuditor().fit(np.random.rand(60, 4), np.arange(60) % 2)\n"
        "assert not {'torch', 'sklearn'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_new_rows_are_judged_as_well_as_fitted_ones(auditor):
    scores, is_wrong = auditor.score_samples(FEATURES[900:], NAMES[LABELS[900:]]), IS_WRONG[900:]
    assert f1_score(is_wrong, scores.suspect) > f1_score(IS_WRONG[:900], auditor.suspect_) - 0.05
    assert scores.p_wrong.mean() == pytest.approx(is_wrong.mean(), abs=0.03)
    assert (scores.suggested == NAMES[TRUE[900:]]).mean() > 0.95
    assert (scores.outlier_score < 3.5).mean() > 0.98


def test_new_rows_need_no_labels_and_one_row_is_enough(auditor):
    scores = auditor.score_samples(FEATURES[900:])
    assert np.isnan(scores.p_wrong).all() and not scores.suspect.any()
    assert (scores.predicted == NAMES[TRUE[900:]]).mean() > 0.9
    assert auditor.score_samples(FEATURES[900:901]).predicted[0] == scores.predicted[0]


def test_a_saved_auditor_gives_the_same_results_and_holds_no_pickle(auditor, tmp_path):
    auditor.save(tmp_path / "audit.npz")
    loaded = LabelAuditor.load(tmp_path / "audit.npz")
    assert (loaded.p_wrong_ == auditor.p_wrong_).all()
    assert loaded.noise_interval_ == auditor.noise_interval_
    both = (a.score_samples(FEATURES[900:], NAMES[LABELS[900:]]) for a in (auditor, loaded))
    assert all((ours == theirs).all() for ours, theirs in zip(*both, strict=True))
    with np.load(tmp_path / "audit.npz", allow_pickle=False) as arrays:
        assert all(arrays[name].dtype != object for name in arrays)


@pytest.mark.parametrize("damage", ["truncated", "flipped", "empty", "another zip"])
def test_a_damaged_file_is_named(damage, auditor, tmp_path):
    auditor.save(path := tmp_path / "audit.npz")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes({"truncated": content[:5000], "flipped": content}.get(damage, b""))
    if damage == "another zip":
        zipfile.ZipFile(path, "w").close()
    with pytest.raises(CoteachError, match=r"audit\.npz is damaged"):
        LabelAuditor.load(path)


def test_a_run_keeps_its_auditor_under_its_class_names(finished_run):
    run = coteach.load(finished_run)
    loaded = run.load_auditor()
    assert loaded.classes_.tolist() == run.classes
    assert loaded.noise_rate_ == run.noise_rate and loaded.suspect_.sum() == len(run.suspects) > 0
    low, high = run.record.audit.noise_interval
    assert low < 0.2 < high and f"to {np.ceil(1000 * high) / 10}%)" in run.summary()


def test_a_users_probabilities_rank_no_worse_than_by_self_confidence(tmp_path):
    model = LogisticRegression(alpha=100)
    probabilities = cross_val_predict(model, FEATURES, LABELS, method="predict_proba")
    fitted = LabelAuditor().fit(None, LABELS, probabilities=probabilities)
    baseline = average_precision_score(IS_WRONG, -probabilities[np.arange(1200), LABELS])
    assert average_precision_score(IS_WRONG, fitted.p_wrong_) > baseline - 0.003
    assert fitted.noise_rate_ == pytest.approx(IS_WRONG.mean(), abs=0.04)
    fitted.save(tmp_path / "audit.npz")
    loaded = LabelAuditor.load(tmp_path / "audit.npz")
    scores = loaded.score_samples(None, LABELS, probabilities=probabilities)
    assert scores.p_wrong == pytest.approx(fitted.p_wrong_, abs=1e-4)


@pytest.mark.parametrize(
    "convert",
    [
        lambda labels: [None if c < 0 else NAMES[c] for c in labels],
        lambda labels: np.where(labels < 0, np.nan, 10.0 * labels),
        lambda labels: np.where(labels < 0, "", NAMES[labels]),
        lambda labels: pd.Series(pd.Categorical.from_codes(labels, NAMES), index=range(9, 309)),
        lambda labels: pd.array([None if c < 0 else c for c in labels.tolist()], "Int64"),
    ],
)
def test_every_spelling_of_labels_gives_one_result(convert):
    labels = np.where(np.arange(300) % 10, LABELS[:300], -1)
    expected = LabelAuditor().fit(FEATURES[:300], labels).p_wrong_
    actual = LabelAuditor().fit(pd.DataFrame(FEATURES[:300]), convert(labels)).p_wrong_
    assert actual == pytest.approx(expected, abs=1e-4, nan_ok=True)


def test_minus_one_is_a_class_to_the_estimator_and_when_it_is_named():
    labels = np.where(LABELS[:300] % 2, 1, -1)
    named = LabelAuditor().fit(FEATURES[:300], labels, classes=[-1, 1])
    model = CoTeachingClassifier(epochs=1).fit(FEATURES[:300], labels)
    assert named.suspect_.any() and (model.suspect_ == named.suspect_).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"features": FEATURES[:5]}, r"features must have the shape \(1200, columns\)"),
        ({"features": None}, "features must"),
        ({"features": FEATURES * np.nan}, "NaN or infinite"),
        ({"features": [["a"]] * 1200}, "matrix of numbers"),
        ({"labels": [0] * 1200}, "fewer than two classes"),
        ({"labels": [0, "a"] * 600}, "mixes text and numbers"),
        ({"labels": np.eye(4)[LABELS]}, "one dimension"),
        ({"classes": [0, 1, 2]}, "not classes: '3'"),
        ({"trusted": [True]}, "trusted has 1 values"),
        ({"votes": {9: [0, 7]}}, "votes must map"),
        ({"groups": [1, 2]}, "groups has 2 values for 1200 rows"),
        ({"probabilities": np.ones((1200, 3)) / 3}, r"shape \(1200, 4\)"),
        ({"probabilities": np.ones((1200, 4))}, "sum to 1"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(CoteachError, match=message):
        LabelAuditor().fit(**{"features": FEATURES, "labels": LABELS} | arguments)


def test_bad_calls_after_fitting_are_named(auditor):
    for call, message in [
        (lambda: LabelAuditor().score_samples(FEATURES), "not fitted"),
        (lambda: auditor.score_samples(FEATURES[:, :9]), r"shape \(rows, 64\)"),
        (lambda: auditor.score_samples(FEATURES[:1], ["eel"]), "not classes: 'eel'"),
        (lambda: auditor.update({900: "ant"}), "from 0 to 899"),
    ]:
        with pytest.raises(CoteachError, match=message):
            call()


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
    fitted = LabelAuditor().fit(features, labels)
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
    refitted = LabelAuditor().fit(features, reviewed, trusted=trusted, original_labels=labels)
    assert refitted.noise_rate_ == pytest.approx((reviewed != true).mean(), rel=1 / 3, abs=0.003)


@pytest.mark.parametrize("width", [1, 3])
def test_chance_neighbours_in_few_dimensions_are_not_copies(width):
    labels = np.arange(2000) % 2
    noise = np.random.default_rng(0).normal(size=(2000, width))
    assert LabelAuditor().fit(4 * labels[:, None] + noise, labels).suspect_.mean() < 0.03
    assert not LabelAuditor().fit(noise, labels).suspect_.any()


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


def test_a_large_offset_changes_nothing():
    expected, shifted = LabelAuditor().fit(FEATURES, LABELS), FEATURES.astype(float) + 1.7e9
    actual = LabelAuditor().fit(shifted, LABELS)
    assert actual.p_wrong_ == pytest.approx(expected.p_wrong_, abs=0.02)
    assert (actual.score_samples(shifted).predicted == TRUE).mean() > 0.9


def test_lists_of_numpy_scalars_are_values():
    fitted = LabelAuditor().fit(FEATURES, list(LABELS), list(np.arange(1200) // 10))
    assert len(set(fitted.groups_)) <= 120
    with pytest.raises(CoteachError, match="not classes"):
        fitted.update({0: np.int64(99)})


def test_later_reviews_never_overturn_earlier_ones():
    fitted = LabelAuditor().fit(FEATURES, TRUE, trusted=np.arange(1200) < 100)
    fitted.update({row: (TRUE[row] + row % 2) % 4 for row in range(100, 160)})
    assert not fitted.p_wrong_[:100].any() and fitted.noise_interval_.high > 0.2


@pytest.mark.parametrize("fix_count", [1, 2, 5, 40])
def test_a_list_of_only_mistakes_discredits_no_other_label(fix_count):
    before = LabelAuditor().fit(FEATURES, LABELS)
    is_fixed = np.isin(np.arange(1200), np.argsort(before.p_wrong_)[:fix_count])
    fixed = np.where(is_fixed, (LABELS + 1) % 4, LABELS)
    after = LabelAuditor().fit(FEATURES, fixed, trusted=is_fixed, original_labels=LABELS)
    assert after.noise_rate_ == pytest.approx(before.noise_rate_, abs=0.02)
    assert (after.suggested_ == before.suggested_)[~is_fixed].mean() > 0.98
