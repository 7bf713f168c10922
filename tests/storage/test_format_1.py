"""What released versions stored must open, and the names that reach the disk must not drift."""

import hashlib
import json
import shutil
from dataclasses import make_dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors
import torch
from support import read_rows, write_table

import coteach
from coteach.data.dataset import build_dataset
from coteach.data.images import Preprocessing
from coteach.data.listing import ReadOptions
from coteach.data.readers import read_listing
from coteach.features.cache import format_feature_key
from coteach.methods import METHODS
from coteach.storage.identity import build_identity, compute_data_digest, describe_difference
from coteach.storage.reading import parse_record
from coteach.training import checkpoints
from coteach.training.sampling import derive_seed

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1"
INTERRUPTED = json.loads((FORMAT_1 / "interrupted.json").read_text())


def read_losses(directory):
    return pd.read_json(directory / "metrics.jsonl", lines=True)["loss"].tolist()


@pytest.mark.parametrize("name", ["frozen", "finetuned"])
def test_a_format_1_run_predicts_as_it_did(name, clean_photos, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(tiny["backbone"]).parent)  # The frozen run names its weights file.
    run = coteach.load(shutil.copytree(FORMAT_1 / name, tmp_path / "run"))
    expected = read_rows(FORMAT_1 / f"{name}.csv")
    paths = [clean_photos / row["image"] for row in expected]
    labels = [row["label"] for row in expected]
    confidences = pytest.approx([float(row["confidence"]) for row in expected], abs=0.02)

    predictions = run.predict(paths)
    assert [p.label for p in predictions] == labels
    assert [p.confidence for p in predictions] == confidences
    assert len(run.labels) == 36 and run.spot_check().images == 2
    assert run.export(tmp_path / "m.onnx").exists()

    pixels = torch.from_numpy(np.stack([run.preprocessing(path.read_bytes()) for path in paths]))
    best = run.module()(pixels).max(1)
    assert [run.classes[index] for index in best.indices] == labels
    assert best.values.tolist() == confidences


def test_a_format_1_checkpoint_resumes(photos, tmp_path):
    directory = shutil.copytree(FORMAT_1 / "interrupted", tmp_path / "run")
    identity_path = directory / "unfinished/settings.json"
    identity_path.write_text(
        json.dumps(json.loads(identity_path.read_text()) | {"data": str(photos)})
    )
    earlier_lines = (directory / "metrics.jsonl").read_text()
    coteach.train(photos, directory, **INTERRUPTED["settings"])
    assert (directory / "metrics.jsonl").read_text().startswith(earlier_lines)  # timings included
    assert read_losses(directory) == pytest.approx(INTERRUPTED["losses"], rel=1e-4)


def test_a_format_1_stage_1_file_is_reused(photos, tmp_path):
    coteach.train(photos, tmp_path, stage1=FORMAT_1 / "interrupted", **INTERRUPTED["settings"])
    first_lines = [
        (directory / "metrics.jsonl").read_text().splitlines()[0]
        for directory in (tmp_path, FORMAT_1 / "interrupted")
    ]
    assert first_lines[0] == first_lines[1]
    assert read_losses(tmp_path) == pytest.approx(INTERRUPTED["losses"], rel=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_the_migration_derives_the_spec_that_a_new_run_stores(method):
    stored = json.loads((FORMAT_1 / "frozen/run.json").read_text())
    stored["settings"]["method"] = method
    spec = parse_record(json.dumps(stored).encode(), Path("run.json")).model
    assert (spec.network_count, spec.regulariser) == (
        METHODS[method].network_count,
        METHODS[method].regulariser,
    )


def test_keys_and_seeds_are_those_of_format_1(run):
    identity = json.dumps(build_identity(coteach.Settings(), "digest"))
    assert hashlib.sha256(identity.encode()).hexdigest()[:12] == "56b53cffbfaa"
    assert (
        format_feature_key("abc", Preprocessing(196), "int8")
        == "2 abc Preprocessing(size=196, short_edge=None) int8"
    )
    assert derive_seed(0, "weights", 1) == 4282668770
    old, new = (json.loads((d / "run.json").read_text()) for d in (FORMAT_1 / "frozen", run))
    for section in ("preprocessing", "settings", "data", "audit", "metrics"):
        assert old[section].keys() <= new[section].keys()
    for name in ("labels.csv", "duplicates.csv", "skipped.csv"):
        old, new = ((d / name).read_text().splitlines()[0] for d in (FORMAT_1 / "frozen", run))
        assert new == old + ",split,ambiguous,confidence,priority" * (name == "labels.csv")
    old, new = (
        safetensors.safe_open(d / "model.safetensors", "pt") for d in (FORMAT_1 / "frozen", run)
    )
    assert old.keys() == new.keys()


def test_a_new_setting_invalidates_a_checkpoint_only_when_it_is_set():
    extended = make_dataclass(
        "Extended",
        [("new", int, 5)],
        bases=(coteach.Settings,),
        frozen=True,
        namespace={"__post_init__": lambda _: None},
    )
    stored, changed = build_identity(coteach.Settings(), ""), build_identity(extended(new=6), "")
    assert describe_difference(stored, build_identity(extended(), "")) == ""
    assert "new was None" in describe_difference(stored, changed)
    assert "new was 6" in describe_difference(changed, stored)


def test_a_format_1_checkpoint_resumes_in_the_order_of_its_table(photos, tmp_path):
    paths = sorted(photos.glob("*/*"), reverse=True)
    table = write_table(tmp_path / "t.csv", [(path, path.parent.name) for path in paths])
    directory = shutil.copytree(FORMAT_1 / "interrupted", tmp_path / "run")
    identity_path, checkpoint = (
        directory / "unfinished/settings.json",
        directory / "unfinished/checkpoint.safetensors",
    )
    identity_path.write_text(
        json.dumps(json.loads(identity_path.read_text()) | {"data": str(table)})
    )
    groups, metadata = checkpoints.load_tensors(checkpoint)
    metadata["identity"]["data"] = compute_data_digest(
        build_dataset(read_listing(table, ReadOptions()), {}), None
    )
    checkpoints.save_tensors(checkpoint, groups, metadata)
    earlier_lines = (directory / "metrics.jsonl").read_text()
    coteach.train(table, directory, **INTERRUPTED["settings"])
    assert (directory / "metrics.jsonl").read_text().startswith(earlier_lines)
