"""A full cache, a full GPU, and a device whose arithmetic is not that of the shipped model."""

import errno
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import save_image

import coteach
from coteach.features import frozen
from coteach.training import steps


def test_a_full_cache_stops_no_run(
    photos, tiny, finished_run, empty_feature_cache, monkeypatch, caplog
):
    write_bytes = Path.write_bytes

    def write_unless_in_cache(path, content):
        if path.is_relative_to(empty_feature_cache):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", write_unless_in_cache)
    assert coteach.audit(photos, **tiny).labels == coteach.load(finished_run).labels
    assert caplog.text.count("(No space left on device), so new features are not kept") == 1


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA error"), RuntimeError("MPS backend out of memory")]
)
def test_a_full_gpu_names_the_batch_size(error, photos, tiny, monkeypatch):
    def run_step(*_):
        raise error

    monkeypatch.setattr(steps.StepRunner, "run_step", run_step)
    with pytest.raises(coteach.CoteachError, match="out of memory; lower batch_size"):
        coteach.train(photos, **tiny)


def test_a_run_on_a_gpu_reports_the_accuracy_of_its_graph(tiny, tmp_path, monkeypatch):
    """torch on the CPU stands in for the GPU, whose float features differ from the int8 graph's."""
    load_backbone = frozen.load_frozen_backbone

    def load_for_gpu(*arguments, **options):
        backbone = load_backbone(*arguments, **options)
        return replace(
            backbone, runtime=replace(backbone.runtime, device="mps", precision="float32")
        )

    monkeypatch.setattr("coteach.features.extractor.load_frozen_backbone", load_for_gpu)
    monkeypatch.setattr("coteach.models.hardware.get_torch_device", lambda _: torch.device("cpu"))
    for n in range(400):  # The labels mean nothing, so many predictions are near a boundary.
        save_image(tmp_path / f"data/{'train' if n < 100 else 'test'}/{n % 4}/{n}.png", 0, n)
    run = coteach.train(tmp_path / "data", method="ce", audit=False, epochs=3, **tiny)
    result = run.evaluate(tmp_path / "data")
    assert {n: score.accuracy for n, score in run.record.metrics.score.per_class.items()} == {
        name: score["accuracy"] for name, score in result["per_class"].items()
    }
