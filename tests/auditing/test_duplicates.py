"""Copies, scenes and groups, whose rows are no evidence for each other's labels."""

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.metrics import f1_score
from support import CLASSES, make_blobs, read_rows, run_cli, save_image

import coteach
from coteach import LabelAuditor
from coteach.auditing.config import AuditConfig
from coteach.auditing.duplicates import CopyGraph, merge_groups
from coteach.auditing.index import FeatureIndex
from coteach.auditing.neighbours import find_neighbours


@pytest.mark.parametrize("jitter", [0.02, 0.7])
def test_images_that_share_a_wrong_label_cannot_confirm_each_other(jitter):
    """Close copies are found by themselves; looser sets need their group."""
    features, labels, true = make_blobs(600, 3, wrong=0.1)
    copies = np.repeat(features[:10], 8, 0) + np.random.default_rng(0).normal(0, jitter, (80, 16))
    labels = np.r_[labels[10:], np.repeat((true[:10] + 1) % 3, 8)]
    groups = np.r_[np.arange(10, 600), np.repeat(np.arange(10), 8)] if jitter > 0.1 else None
    assert (
        LabelAuditor()
        .fit(np.concatenate([features[10:], copies]), labels, groups)
        .suspect_[-80:]
        .mean()
        > 0.95
    )


@pytest.mark.parametrize("shares", [[0.5, 0.5], [0.85, 0.15], [0.05] * 20])
def test_copies_across_groups_do_not_chain_them_all_into_one(shares):
    features, labels, true = make_blobs(450, 3, wrong=0.2)
    features[-60:], labels[-60:], true[-60:] = features[:60], labels[:60], true[:60]
    groups = np.random.default_rng(0).choice(len(shares), 450, p=shares)
    model = LabelAuditor().fit(features, labels, groups)
    assert f1_score(labels != true, model.p_wrong_ > 0.5) > 0.9


def test_a_copy_joins_two_small_groups():
    groups, duplicates = np.arange(100) // 2, np.r_[2, 1:100]
    assert merge_groups(groups, duplicates)[:6].tolist() == [0, 0, 0, 0, 1, 1]


def test_the_index_finds_most_true_neighbours_and_every_copy():
    features = make_blobs(8000, 40)[0]
    features[-100:] = features[:100]
    indexed, exact = find_neighbours(features), find_neighbours(features, max_exact_rows=8000)
    assert (indexed.rows[:, :, None] == exact.rows[:, None]).any(2).mean() > 0.9
    sets = CopyGraph.build(features, indexed).find_copies(np.arange(8000) % 40)
    assert (sets[-100:] == sets[:100]).all()


def make_clips(frame_count, drift, jitter, clip_count=90):
    """Random walks from each clip's first frame. A fifth of the clips are mislabelled."""
    random = np.random.default_rng(0)
    starts, labels, true = make_blobs(clip_count, 3, spread=0.8, width=128)
    steps = random.normal(size=(2, clip_count, frame_count, 128))
    frames = starts[:, None] + drift * steps[0].cumsum(1) + jitter * steps[1]
    clips = np.arange(clip_count).repeat(frame_count)
    return frames.reshape(-1, 128), labels[clips], true[clips], clips


@pytest.mark.parametrize(
    ("frame_count", "drift", "jitter"), [(3, 0, 0.5), (25, 0.15, 0.6), (40, 0.02, 0.1)]
)
def test_copies_and_frames_need_no_group_column(frame_count, drift, jitter):
    features, labels, true, clips = make_clips(frame_count, drift, jitter)
    detected, grouped = (
        LabelAuditor(AuditConfig(landmark_count=256)).fit(features, labels, groups)
        for groups in (None, clips)
    )
    assert f1_score(labels != true, grouped.suspect_) > 0.9
    assert (
        f1_score(labels != true, detected.suspect_)
        > f1_score(labels != true, grouped.suspect_) - 0.05
    )
    assert (detected.outlier_score_ > 3.5).mean() < 0.02


def test_bursts_that_outnumber_their_classes_photos_need_no_group_column():
    features, labels, true = make_blobs(248, 8, wrong=0, spread=0.7, width=256)
    labels[:4] = (true[:4] + 1) % 8
    sources = np.r_[np.arange(8).repeat(30), 8:248]
    jitter = np.random.default_rng(1).normal(0, 0.3, (480, 256)) * (sources < 8)[:, None]
    fitted = LabelAuditor().fit(features[sources] + jitter, labels[sources])
    assert f1_score((labels != true)[sources], fitted.suspect_) > 0.95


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


@pytest.mark.parametrize("width", [1, 3])
def test_chance_neighbours_in_few_dimensions_are_not_copies(width):
    config = AuditConfig(landmark_count=64)
    labels = np.arange(2000) % 2
    noise = np.random.default_rng(0).normal(size=(2000, width))
    assert LabelAuditor(config).fit(4 * labels[:, None] + noise, labels).suspect_.mean() < 0.03
    assert not LabelAuditor(config).fit(noise, labels).suspect_.any()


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
    run = coteach.train(tmp_path / "data", tmp_path / "run", epochs=1, **tiny)
    assert [name.split("/")[-1][:5] for name in list_leaks(run)] == ["0_jpg"] * 3


def test_a_group_pattern_finds_leaks_in_training_and_in_evaluation(tiny, tmp_path):
    write_views(tmp_path / "data", lambda kind, subject, n: f"patient{kind}{subject}_view{n}.png")
    run = coteach.train(
        tmp_path / "data", tmp_path / "run", group_pattern=r"patient(\d+)", epochs=1, **tiny
    )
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
