"""Runs that release 0.4.0 stored: a cascade, adapted blocks, an audit and a checkpoint."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support.stored import FORMAT_2, copy_format_2_project

import coteach
from coteach.auditing.archive import read_archive, write_archive
from coteach.features.cascade.model import Cascade

EXPECTED = json.loads((FORMAT_2 / "expected.json").read_text())


@pytest.fixture
def project(tiny, tmp_path, monkeypatch):
    root = copy_format_2_project(tmp_path / "project", tiny)
    monkeypatch.chdir(root)
    cascade = read_archive(path := root / "runs/cascade/cascade.npz", Cascade)
    write_archive(path, replace(cascade, backbone=tiny["backbone"]))
    return root


@pytest.mark.parametrize("name", ["cascade", "adapted"])
def test_a_run_predicts_as_it_did(name, project):
    run, expected = coteach.load(f"runs/{name}"), EXPECTED[name]["predictions"]
    assert (bool(run.record.cascade), run.record.is_adapted) == (
        name == "cascade",
        name == "adapted",
    )
    labels, confidences = map(list, zip(*expected.values(), strict=True))
    predictions = run.predict(list(expected))
    assert [p.label for p in predictions] == labels
    assert [p.confidence for p in predictions] == pytest.approx(confidences, abs=0.02)
    assert len(run.labels) == 48 and run.export("model.onnx").exists()

    pixels = np.stack([run.preprocessing(Path(path).read_bytes()) for path in expected])
    best = run.module()(torch.from_numpy(pixels)).max(1)
    assert [run.classes[index] for index in best.indices] == labels
    assert best.values.tolist() == pytest.approx(confidences, abs=0.05)


@pytest.mark.parametrize("name", ["cascade", "adapted", "audit"])
def test_a_run_scores_a_new_batch_as_it_did(name, project):
    batch = coteach.audit("new", "batch", reference_run=f"runs/{name}", history=False)
    actual = {row.image: row.p_wrong for row in batch.labels}
    assert actual == pytest.approx(EXPECTED[name]["p_wrong"], abs=0.01)


def test_a_checkpoint_resumes(project):
    path = project / "runs/interrupted/metrics.jsonl"
    earlier_lines = path.read_text()
    coteach.train("photos", path.parent, **EXPECTED["interrupted"]["settings"])
    assert path.read_text().startswith(earlier_lines)  # timings included
    losses = pd.read_json(path, lines=True)["loss"].tolist()
    assert losses == pytest.approx(EXPECTED["interrupted"]["losses"], rel=1e-3)
