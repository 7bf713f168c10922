"""What every method in the registry must do."""

import json

import numpy as np
import pytest
import torch
from support import have_same_weights
from support.training import train_with_interruptions

import coteach
from coteach.methods import METHODS

pytestmark = pytest.mark.parametrize("method", METHODS)

FROZEN = {"audit": False, "epochs": 8}
FINETUNE = {"epochs": 8}


@pytest.fixture(scope="module")
def min_accuracy(photos, clean_photos, tiny, finetune, tmp_path_factory):
    """By mode. A method may get at most two more of the 30 test images wrong than `ce` does."""
    modes = {"frozen": tiny | FROZEN, "finetune": finetune | FINETUNE}
    accuracies = {
        mode: coteach.train(
            photos, tmp_path_factory.mktemp("ce"), **settings | {"method": "ce"}
        ).evaluate(clean_photos)["accuracy"]
        for mode, settings in modes.items()
    }
    assert min(accuracies.values()) >= 0.95
    return {mode: accuracy - 2.5 / 30 for mode, accuracy in accuracies.items()}


def test_on_frozen_features(
    method, min_accuracy, photos, clean_photos, tiny, tmp_path, monkeypatch
):
    settings = tiny | FROZEN | {"method": method}
    run = coteach.train(photos, tmp_path / "a", **settings)
    assert coteach.load(tmp_path / "a").evaluate(clean_photos)["accuracy"] >= min_accuracy["frozen"]
    assert have_same_weights(
        run.directory,
        train_with_interruptions(photos, tmp_path / "b", settings, monkeypatch, 5).directory,
    )
    assert not have_same_weights(
        run.directory, coteach.train(photos, tmp_path / "c", seed=1, **settings).directory
    )
    lines = [(tmp_path / name / "metrics.jsonl").read_text().splitlines() for name in "ab"]
    assert [json.loads(line)["loss"] for line in lines[0]] == [
        json.loads(line)["loss"] for line in lines[1]
    ]

    pixels = np.stack(
        [run.preprocessing(path.read_bytes()) for path in sorted(clean_photos.glob("*/*"))]
    )
    in_torch = run.module()(torch.from_numpy(pixels)).argmax(1).tolist()
    agree = [
        run.classes[c] == p.label for c, p in zip(in_torch, run.predict(clean_photos), strict=True)
    ]
    assert np.mean(agree) > 0.95


def test_fine_tuning(
    method, min_accuracy, photos, clean_photos, tiny, finetune, tmp_path, monkeypatch
):
    # Only a pretrained backbone can audit, and `auto` needs the audit.
    backbone = tiny | {"pretrained": True} if method == "auto" else {}
    settings = finetune | backbone | FINETUNE | {"method": method}
    run = coteach.train(photos, tmp_path / "a", **settings)
    assert run.record.graph_sha256
    assert run.evaluate(clean_photos)["accuracy"] >= min_accuracy["finetune"]
    assert have_same_weights(
        run.directory,
        train_with_interruptions(photos, tmp_path / "b", settings, monkeypatch, 7).directory,
    )
