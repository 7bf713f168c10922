"""The audit on what users bring: copies, rare classes, overlap, and faults of whole classes."""

import json

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.metrics import average_precision_score, f1_score
from support import CLASSES, make_blobs, read_rows, run_cli, save_image

import coteach
from coteach import ClassFault, LabelAuditor
from coteach.auditing.index import FeatureIndex


def make_clips(frame_count, drift, jitter, clip_count=90):
    """Random walks from each clip's first frame. A fifth of the clips are mislabelled."""
    random = np.random.default_rng(0)
    starts, labels, true = make_blobs(clip_count, 3, spread=0.8, width=128)
    steps = random.normal(size=(2, clip_count, frame_count, 128))
    frames = starts[:, None] + drift * steps[0].cumsum(1) + jitter * steps[1]
    clips = np.arange(clip_count).repeat(frame_count)
    return frames.reshape(-1, 128), labels[clips], true[clips], clips


@pytest.mark.parametrize(
    ("frame_count", "drift", "jitter"), [(3, 0, 0.5), (25, 0.15, 0.6), (60, 0.02, 0.1)]
)
def test_copies_and_frames_need_no_group_column(frame_count, drift, jitter):
    features, labels, true, clips = make_clips(frame_count, drift, jitter)
    found, told = (LabelAuditor().fit(features, labels, groups) for groups in (None, clips))
    assert f1_score(labels != true, told.suspect_) > 0.9
    assert f1_score(labels != true, found.suspect_) > f1_score(labels != true, told.suspect_) - 0.05
    assert (found.outlier_score_ > 3.5).mean() < 0.02


def test_frames_are_leaks_when_a_split_divides_their_clip_and_not_otherwise():
    features, labels, _, clips = make_clips(25, 0.15, 0.6)
    sets = FeatureIndex.build(features).copies.find_reported_sets(labels)
    by_frame, by_clip = np.arange(len(clips)) % 5 == 0, clips % 5 == 0
    assert np.isin(sets[by_frame], sets[~by_frame]).mean() > 0.95
    assert np.isin(sets[by_clip], sets[~by_clip]).mean() < 0.02


@pytest.mark.parametrize("step", [1, 2])
def test_styles_within_a_class_are_not_taken_for_scenes(step):
    pixels, labels = (part[::step] for part in load_digits(return_X_y=True))
    sets = FeatureIndex.build(pixels).copies.find_reported_sets(labels)
    assert (np.bincount(sets)[sets] > 1).mean() < 0.15
    assert LabelAuditor().fit(pixels, labels).suspect_.mean() < 0.01


def test_small_tight_classes_are_not_taken_for_copies():
    features, labels, true = make_blobs(600, 100, wrong=0.05, spread=2, width=256)
    fitted = LabelAuditor().fit(features, labels)
    assert np.bincount(fitted.groups_).max() <= 2
    assert f1_score(labels != true, fitted.suspect_) > 0.85


@pytest.mark.parametrize("jitter", [0, 0.2])
def test_one_photo_with_two_labels_has_a_suspect_even_between_classes(jitter):
    features, labels, _ = make_blobs(900, 3, wrong=0, spread=0.4, width=64)
    photos = (features[0:60:3] + features[1:60:3]) / 2 + np.random.default_rng(1).normal(
        0, 0.7, (20, 64)
    )
    copies = photos + np.random.default_rng(0).normal(0, jitter, photos.shape)
    fitted = LabelAuditor().fit(np.r_[features, photos, copies], np.r_[labels, [0] * 20, [1] * 20])
    assert (fitted.p_wrong_[-40:-20] + fitted.p_wrong_[-20:] > 0.99).all()
    assert (fitted.suspect_[-40:-20] | fitted.suspect_[-20:]).all()


def test_close_images_of_different_classes_are_not_conflicts():
    parts = np.random.default_rng(0).normal(size=(200, 64))
    defects = parts + np.random.default_rng(1).normal(0, 0.3, 64)
    parts[:, 0], defects[:, 0] = 0, 1
    assert not LabelAuditor().fit(np.r_[parts, defects], np.arange(400) // 200).suspect_.any()


@pytest.mark.parametrize("draw", range(8))
def test_no_draw_switches_the_audit_off_beside_a_rare_class(draw):
    random, true = np.random.default_rng(draw), np.repeat([0, 1], [400, 10])
    features = random.normal(0, 0.7, (2, 128))[true] + random.normal(size=(410, 128))
    is_wrong = random.random(410) < 0.1
    assert f1_score(is_wrong, LabelAuditor().fit(features, true ^ is_wrong).suspect_) > 0.75


@pytest.mark.parametrize("draw", range(6))
def test_a_dominant_label_forms_no_scenes_and_survives_reviews_of_a_rare_one(draw):
    random, true = np.random.default_rng(draw), np.repeat([0, 1], [400, 10])
    features = random.normal(0, 0.3, (2, 128))[true] + random.normal(size=(410, 128))
    is_wrong = random.random(410) < 0.1
    fitted = LabelAuditor().fit(features, labels := true ^ is_wrong)
    assert len(set(fitted.groups_)) == 410
    fitted.update({row: true[row] for row in np.flatnonzero(labels == 1).tolist()})
    assert fitted.noise_rate_ == pytest.approx(is_wrong.mean(), rel=1 / 3)


def test_flags_hardly_depend_on_the_seed():
    features, labels, _ = make_blobs(2000, 28, wrong=0.08, spread=0.35, width=64)
    flags = np.array([LabelAuditor(seed=seed).fit(features, labels).suspect_ for seed in range(3)])
    assert flags.all(0).sum() > 0.85 * flags.any(0).sum() > 50


@pytest.mark.parametrize("seed", range(3))
def test_overlapping_grades_are_not_noise_and_far_mistakes_come_first(seed):
    random = np.random.default_rng(seed)
    features = random.normal(size=(2500, 64))
    severity = 0.8 * features[:, :4].sum(1) / 2 + 0.6 * random.normal(size=2500)
    true = np.digitize(severity, np.quantile(severity, [0.25, 0.45, 0.7, 0.88]))
    moved = ((np.abs(true[:, None] - np.arange(5)) > 1) * random.random((2500, 5))).argmax(1)
    is_wrong = random.random(2500) < 0.05
    fitted = LabelAuditor().fit(features, labels := np.where(is_wrong, moved, true))
    assert average_precision_score(is_wrong, fitted.p_wrong_) > 0.3
    for grade in range(5):
        assert fitted.suspect_[(true == grade) & ~is_wrong].mean() < 0.25
    assert (fitted.posterior_.argmax(1) == labels).mean() > 0.9
    assert fitted.noise_interval_.low < 0.05 < fitted.noise_interval_.high
    assert fitted.class_reliability_.max() < 0.5


def test_a_rare_class_of_many_kinds_is_not_outlying():
    random = np.random.default_rng(0)
    basis = random.normal(size=(6, 64))
    good = random.normal(size=(900, 6)) @ basis + random.normal(0, 0.3, (900, 64))
    defects = good[:45] + random.normal(0, 1, (45, 64)) * random.uniform(1, 2, (45, 1))
    labels = np.r_[[0] * 855, np.arange(45) % 3 + 1]
    fitted = LabelAuditor().fit(np.r_[good[45:], defects], labels)
    assert (fitted.outlier_score_[-45:] > 3.5).mean() < 0.1
    new_defects = good[45:145] + random.normal(0, 1.5, (100, 64))
    assert (
        fitted.score_samples(new_defects, np.arange(100) % 3 + 1).outlier_score > 3.5
    ).mean() < 0.1


def test_a_misfiled_block_is_named():
    features, labels, true = make_blobs(720, 4, wrong=0, spread=0.6, width=64)
    labels[np.flatnonzero(true == 2)[:70]] = 0
    faults = LabelAuditor().fit(features, labels).class_faults_
    assert faults == [ClassFault("block", 0, 2, pytest.approx(70, abs=3))]


def test_two_names_for_one_class_are_reported_and_never_rewritten(tiny, tmp_path):
    for kind, name in enumerate([*CLASSES, "red"]):
        for number in range(25 if kind == 3 else 50):
            directory = tmp_path / "data" / ("<b>crimson" if kind == 3 else name)
            save_image(directory / f"{number}.png", kind % 3, 100 * kind + number)
    run = coteach.train(tmp_path / "data", tmp_path / "run", **tiny)
    assert not run.suspects and "rename '<b>crimson' to 'red'" in run.summary()
    fault = {"kind": "same", "label": "<b>crimson", "other": "red", "count": 75}
    assert json.loads((run.directory / "run.json").read_text())["audit"]["class_faults"] == [fault]
    assert "cannot tell &#39;<bdi>&lt;b&gt;crimson" in (run.directory / "report.html").read_text()
    assert run.relabel(tmp_path / "out", threshold=0.3)["model-labelled"] == 0


def write_views(root, name_view):
    """Unlike images as views of one subject. In test, subject 0 is known and subject 7 is not."""
    for kind, label in enumerate(CLASSES):
        for number in range(22):
            split = "test" if number in (0, 21) else "train"
            name = name_view(kind, number // 3, number)
            save_image(root / split / label / name, kind, number + (number == 21) * 40)


def list_leaks(run):
    rows = read_rows(run.directory / "duplicates.csv")
    leaks = [row for row in rows if row["leak"] == "true" and row["split"] == "test"]
    return [row["image"] for row in leaks]


def test_roboflows_names_are_groups_within_a_class(tiny, tmp_path):
    write_views(tmp_path / "data", lambda _, subject, n: f"{subject}_jpg.rf.{n:032x}.png")
    save_image(tmp_path / "data/train/red/8_jpg.rf.0123456789abcdef.png", 0, 98)
    save_image(tmp_path / "data/test/blue/8_jpg.rf.fedcba9876543210.png", 2, 99)
    run = coteach.train(tmp_path / "data", tmp_path / "run", **tiny)
    assert [name.split("/")[-1][:5] for name in list_leaks(run)] == ["0_jpg"] * 3


def test_a_group_pattern_finds_leaks_in_training_and_in_evaluation(tiny, tmp_path):
    write_views(tmp_path / "data", lambda kind, subject, n: f"patient{kind}{subject}_view{n}.png")
    run = coteach.train(tmp_path / "data", tmp_path / "run", group_pattern=r"patient(\d+)", **tiny)
    assert len(list_leaks(run)) == 3 and all("view0" in name for name in list_leaks(run))
    save_image(tmp_path / "new/red/patient01_later.png", 0, 500)
    save_image(tmp_path / "new/blue/someone.png", 2, 501)
    assert run.evaluate(tmp_path / "new")["leaks"] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--group-pattern", "(a"], "--group-pattern is not a regular expression"),
        (["--group-pattern", "xyz"], "matches no image name"),
        (["--group-pattern", "a", "--group-column", "b"], "not both"),
    ],
)
def test_a_bad_group_pattern_is_named(flags, message, photos):
    assert message in run_cli("inspect", photos, *flags, ok=False).stderr
