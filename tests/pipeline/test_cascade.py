"""A large backbone for the images that the small one leaves in doubt."""

import shutil

import numpy as np
import pytest
from PIL import Image
from support import make_blobs, read_rows
from support.backbones import load_shallow_weights, save_shallow_backbone
from support.exports import assert_outputs_agree

import coteach
from coteach.auditing.index import FeatureIndex
from coteach.config import settings
from coteach.config.budget import BUDGETS, Budget
from coteach.features.cascade.fitting import fit_gate, fit_imputation, select_examples
from coteach.storage.plan import read_plan

TRAINING_COUNT = 1000


def write_images(root, seeds, hard_every=5):
    """The class is in the red and the blue channel, but in a hard image in the blue alone."""
    for seed in seeds:
        random, label = np.random.default_rng(seed), seed % 2
        pixels = random.integers(60, size=(32, 32, 3)) + random.integers(30, size=3)
        is_hard = hard_every and seed % hard_every == 0
        pixels += [80 if is_hard else 160 * label, 80, 160 * label]
        (root / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(root / f"{label}/{seed}.png")


@pytest.fixture(scope="module")
def backbones(tiny, tmp_path_factory):
    """One that is blind to blue, and one that is not."""
    weights = load_shallow_weights(tiny, 2)
    weights["patch_embed.proj.weight"][:, 2] = 0
    return save_shallow_backbone(tmp_path_factory.mktemp("blind"), weights, 2), tiny["backbone"]


@pytest.fixture(scope="module", autouse=True)
def candidates(backbones):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(settings.QUALITIES, "default", (backbones[0], 32))
        patch.setitem(BUDGETS, "default", Budget(backbones[1], 32, 1.3 * TRAINING_COUNT))
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("cascade") / "data"
    write_images(root / "train", range(TRAINING_COUNT))
    write_images(root / "test", range(TRAINING_COUNT, TRAINING_COUNT + 300))
    shutil.copy(root / "train/0/10.png", root / "test/0/leak.png")
    return root


@pytest.fixture(scope="module")
def run(data, candidates):
    return coteach.train(data, data.with_name("run"), epochs=4)


def test_the_uncertain_images_get_the_large_backbone(run, data, backbones, tmp_path):
    assert run.record.cascade == backbones[1] and run.record.cascade_share == 0.29
    assert f"{backbones[1]} on the most uncertain 29%" in run.summary()
    plain = coteach.train(data, tmp_path / "plain", cascade="none", epochs=4)
    assert plain.record.cascade is None
    assert run.record.metrics.test_accuracy > 0.98 > 0.93 > plain.record.metrics.test_accuracy
    assert run.evaluate(data)["accuracy"] == run.record.metrics.test_accuracy
    assert run.record.metrics.leaks.count == plain.record.metrics.leaks.count == 1


def test_imputed_columns_have_no_part_in_outliers_or_copies():
    small, labels, _ = make_blobs(600, wrong=0, width=64)
    small[1], labels[1] = small[0] + 0.01, labels[0]
    large = np.eye(3)[labels].repeat(40, 1)
    large[::5] += np.random.default_rng(0).normal(0, 0.3, (120, 120))  # the measured rows

    def audit_features(features, measured_width=None):
        index = FeatureIndex.build(features, measured_width=measured_width)
        return coteach.LabelAuditor().fit(index, labels)

    expected, joined = audit_features(small), np.hstack([small, large])
    assert audit_features(joined).outlier_score_[::5].mean() > 3
    actual = audit_features(joined, 64)
    assert np.abs(actual.outlier_score_ - expected.outlier_score_).mean() < 0.3
    assert actual.groups_[0] == actual.groups_[1] and len(set(actual.groups_)) == 599


def test_predict_the_export_and_the_module_agree(run, data, tmp_path):
    module, counts = run.module(), []
    module[0].large.register_forward_hook(lambda _, inputs, __: counts.append(len(inputs[0])))
    image_count = assert_outputs_agree(run, module, data / "test/0", tmp_path / "model.onnx")
    assert 0.2 < sum(counts) / image_count < 0.4


def test_a_retrain_and_the_resolved_settings_keep_the_cascade(run, data, tmp_path):
    corrections = {f"train/0/{seed}.png": "1" for seed in range(12, 52, 2)}
    again = coteach.audit(data, tmp_path / "again", corrections=corrections, history=False)
    names = "backbone", "image_size", "readouts", "cascade", "cascade_share"
    resolved = {name: run.record.settings[name] for name in names}
    repeated = coteach.audit(data, tmp_path / "repeated", **resolved)
    assert again.record.audit.reviewed == len(corrections)
    expected, *others = (read_plan(r.directory, r.record).cascade for r in (run, again, repeated))
    for cascade in others:
        assert cascade.gate.min_margin == expected.gate.min_margin
        assert np.array_equal(cascade.imputation.weights, expected.imputation.weights)


def test_a_batch_is_judged_through_the_reference_runs_cascade(run, tmp_path):
    write_images(tmp_path / "batch", range(5000, 5060))
    misfiled = {f"1/{seed}.png" for seed in (5000, 5010, 5020)}  # hard images
    for name in misfiled:
        (tmp_path / "batch/0" / name[2:]).rename(tmp_path / "batch" / name)
    batch = coteach.audit(tmp_path / "batch", tmp_path / "audit", reference_run=run)
    ranked = read_rows(batch.directory / "labels.csv")
    assert {row["image"] for row in ranked[:3]} == misfiled


def test_the_cascade_stops_early_where_the_small_backbone_suffices(tmp_path, caplog, monkeypatch):
    write_images(tmp_path / "data", range(200), hard_every=0)
    monkeypatch.setitem(BUDGETS, "default", BUDGETS["default"]._replace(min_image_count=360))
    caplog.set_level("INFO", "coteach")
    assert coteach.audit(tmp_path / "data", tmp_path / "run").record.cascade_share == 0.1
    assert "A first estimate: about 0% of the labels look wrong" in caplog.text


def test_the_imputation_has_examples_of_every_class():
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(60), np.arange(60) + 1))
    counts = np.bincount(labels[select_examples(labels)])
    assert counts.sum() == 200 and counts[:3].tolist() == [1, 2, 3] and set(counts[3:]) == {3, 4}


@pytest.mark.parametrize("seed", range(3))
def test_the_gate_takes_the_boundary_and_imputation_recovers_a_linear_map(seed):
    random = np.random.default_rng(seed)
    labels, features = random.integers(2, size=2000), random.normal(size=(2000, 64))
    features[:, :8] += 0.7 * labels[:, None]
    distances = np.abs(features[:, :8].mean(1) - 0.35)
    stored = (features * random.uniform(0.1, 10, 64) + 5).astype(np.float16)
    is_uncertain = fit_gate(stored, labels, 0.2).find_uncertain(stored)
    assert is_uncertain.mean() == pytest.approx(0.2, abs=0.005)
    assert distances[is_uncertain].mean() < distances.mean() / 3
    large = features @ random.normal(size=(64, 5)) + 30
    imputed = fit_imputation(stored[:1000], large[:1000]).apply(stored[1000:])
    assert np.abs(imputed - large[1000:]).mean() < 0.2 * large.std()
