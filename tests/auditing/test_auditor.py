"""The interface of `LabelAuditor`: its arguments, new rows, reviews and stored files."""

import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score
from sklearn.model_selection import cross_val_predict
from support import make_blobs

import coteach
from coteach import CoteachError, CoTeachingClassifier, LabelAuditor
from coteach.auditing.archive import read_archive
from coteach.auditing.fitted import FittedAudit

FEATURES, LABELS, TRUE = make_blobs(1200, 4, wrong=0.15, spread=0.35, width=64)
NAMES, IS_WRONG = np.array(["ant", "bee", "cat", "dog"]), LABELS != TRUE


@pytest.fixture(scope="module")
def auditor():
    return LabelAuditor().fit(FEATURES[:900], NAMES[LABELS[:900]])


@pytest.fixture(scope="module")
def partly_labelled():
    """Integer labels with −1 for a tenth of the rows, and their `p_wrong_`."""
    labels = np.where(np.arange(300) % 10, LABELS[:300], -1)
    return labels, LabelAuditor().fit(FEATURES[:300], labels).p_wrong_


def test_the_auditor_imports_neither_torch_nor_scikit_learn():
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


def test_a_saved_auditor_gives_the_same_results(auditor, tmp_path):
    auditor.save(tmp_path / "audit.npz")
    loaded = LabelAuditor.load(tmp_path / "audit.npz")
    assert (loaded.p_wrong_ == auditor.p_wrong_).all()
    assert loaded.noise_interval_ == auditor.noise_interval_
    both = (a.score_samples(FEATURES[900:], NAMES[LABELS[900:]]) for a in (auditor, loaded))
    assert all((expected == actual).all() for expected, actual in zip(*both, strict=True))


def test_a_pickled_member_is_never_loaded(auditor, tmp_path):
    auditor.save(path := tmp_path / "audit.npz")
    with np.load(path) as file:
        arrays = dict(file)
    np.savez(path, **arrays | {"array_1": arrays["array_1"].astype(object)})
    with pytest.raises(CoteachError, match="is damaged: Object arrays cannot be loaded"):
        LabelAuditor.load(path)


def test_classes_that_would_need_a_pickle_are_not_saved(auditor, tmp_path):
    renamed = auditor.rename_classes([Path(name) for name in NAMES])
    with pytest.raises(CoteachError, match="only numbers and text can be saved"):
        renamed.save(tmp_path / "audit.npz")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["features", "ordered", "probabilities"])
def test_an_auditor_that_release_0_4_stored_gives_its_recorded_scores(name):
    directory = Path(__file__).parents[1] / "fixtures/auditors"
    auditor = LabelAuditor.load(directory / f"{name}.npz")
    with np.load(directory / "expected.npz") as file:
        expected = dict(file)
    probabilities = expected["probabilities"] if name == "probabilities" else None
    scores = auditor.score_samples(
        expected["features"], expected["labels"], probabilities=probabilities
    )
    assert auditor.p_wrong_ == pytest.approx(expected[f"{name}_fitted_p_wrong"], abs=1e-6)
    assert scores.posterior == pytest.approx(expected[f"{name}_posterior"], abs=1e-4)
    assert scores.outlier_score == pytest.approx(expected[f"{name}_outlier_score"], abs=1e-4)


def test_an_auditor_that_release_0_4_stored_with_merged_classes_gives_its_recorded_scores():
    directory = Path(__file__).parents[1] / "fixtures/auditors"
    auditor = LabelAuditor.load(directory / "merged.npz")
    with np.load(directory / "merged_expected.npz") as expected:
        scores = auditor.score_samples(expected["features"], expected["labels"])
        assert scores.posterior == pytest.approx(expected["posterior"], abs=1e-4)
    assert auditor.class_faults_ == [("same", 3, 0, 40)]


def test_the_evidence_weight_is_read_from_its_stored_key(tmp_path):
    with np.load(Path(__file__).parents[1] / "fixtures/auditors/features.npz") as file:
        arrays = dict(file)
    structure = arrays["structure"].tobytes().replace(b'"credence":1.0', b'"credence":0.5')
    np.savez(
        path := tmp_path / "audit.npz", **arrays | {"structure": np.frombuffer(structure, np.uint8)}
    )
    assert read_archive(path, FittedAudit).model.pooling.evidence_weight == 0.5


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
def test_every_encoding_of_labels_gives_one_result(convert, partly_labelled):
    labels, expected = partly_labelled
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


def test_a_large_offset_changes_nothing(auditor):
    shifted = FEATURES.astype(float) + 1.7e9
    actual = LabelAuditor().fit(shifted[:900], LABELS[:900])
    assert actual.p_wrong_ == pytest.approx(auditor.p_wrong_, abs=0.02)
    assert (actual.score_samples(shifted).predicted == TRUE).mean() > 0.9


def test_lists_of_numpy_scalars_are_values():
    fitted = LabelAuditor().fit(FEATURES[:100], list(LABELS[:100]), list(np.arange(100) // 10))
    assert len(set(fitted.groups_)) <= 10
    with pytest.raises(CoteachError, match="not classes"):
        fitted.update({0: np.int64(99)})


def test_later_reviews_never_overturn_earlier_ones():
    fitted = LabelAuditor().fit(FEATURES[:400], TRUE[:400], trusted=np.arange(400) < 100)
    fitted.update({row: (TRUE[row] + row % 2) % 4 for row in range(100, 160)})
    assert not fitted.p_wrong_[:100].any() and fitted.noise_interval_.high > 0.2


@pytest.mark.parametrize("fix_count", [1, 2, 5, 30])
def test_a_list_of_only_mistakes_discredits_no_other_label(fix_count, auditor):
    features, labels = FEATURES[:900], NAMES[LABELS[:900]]
    is_fixed = np.isin(np.arange(900), np.argsort(auditor.p_wrong_)[:fix_count])
    fixed = np.where(is_fixed, NAMES[(LABELS[:900] + 1) % 4], labels)
    after = LabelAuditor().fit(features, fixed, trusted=is_fixed, original_labels=labels)
    assert after.noise_rate_ == pytest.approx(auditor.noise_rate_, abs=0.02)
    assert (after.suggested_ == auditor.suggested_)[~is_fixed].mean() > 0.98
