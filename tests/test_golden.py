"""Recorded results, which a refactoring must not change.

After an intended change, record them again: `COTEACH_RECORD_GOLDEN=1 pytest tests/test_golden.py`.
"""

import json
import os
from pathlib import Path

import pandas as pd
import pytest
import safetensors

import coteach
from coteach.methods import METHODS

GOLDEN_PATH = Path(__file__).parent / "fixtures/golden.json"
RELATIVE_TOLERANCE = 2e-3  # Processors differ in rounding.


def assert_matches_golden(case, results):
    golden = json.loads(GOLDEN_PATH.read_text())
    if os.environ.get("COTEACH_RECORD_GOLDEN"):
        golden[case] = {name: float(f"{value:.6g}") for name, value in results.items()}
        GOLDEN_PATH.write_text(json.dumps(golden, indent=1) + "\n")
    assert results == pytest.approx(golden[case], rel=RELATIVE_TOLERANCE, abs=1e-5)


def summarise_training(directory):
    """The mean loss of each phase, and the norm of the weights."""
    metrics = pd.read_json(directory / "metrics.jsonl", lines=True)
    with safetensors.safe_open(directory / "model.safetensors", "pt") as file:
        names = [name for name in file.keys() if name.endswith("classifier.weight")]  # noqa: SIM118
        norms = {name: float(file.get_tensor(name).norm()) for name in names}
    return metrics.groupby("phase")["loss"].mean().to_dict() | norms


def test_the_default_run(photos, tiny, tmp_path):
    run = coteach.train(photos, tmp_path / "run", precision="float32", **tiny)
    audit = {"noise_rate": run.noise_rate, "suspect_count": len(run.suspects), "k_star": run.k_star}
    assert_matches_golden("default", summarise_training(tmp_path / "run") | audit)


@pytest.mark.parametrize("method", METHODS)
def test_each_method(method, photos, tiny, tmp_path):
    settings = {"method": method, "precision": "float32", "epochs": 6, "audit": False}
    coteach.train(photos, tmp_path / "run", **tiny, **settings)
    assert_matches_golden(method, summarise_training(tmp_path / "run"))


def test_fine_tuning(photos, finetune, tmp_path):
    coteach.train(photos, tmp_path / "run", **finetune | {"optimizer": "sgd", "epochs": 1})
    assert_matches_golden("fine-tuning", summarise_training(tmp_path / "run"))
