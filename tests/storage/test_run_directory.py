"""What a run may overwrite, and the paths that it is given."""

import os
import shutil
import sys
import time
from pathlib import Path

import pytest
from support import format_flags, run_cli, save_image, write_table
from support.decisions import list_rows

import coteach


@pytest.fixture
def train(tiny):
    def train_quickly(data, out=None, **options):
        return coteach.train(data, out, **tiny, epochs=2, stage2_epochs=1, **options)

    return train_quickly


@pytest.mark.parametrize(
    "name", ["labels.csv", "report.html", "model.onnx", "metrics.jsonl", "run.json"]
)
def test_only_a_run_is_overwritten(data, train, name):
    Path(name).write_text("{}")
    with pytest.raises(coteach.CoteachError, match=f"is not a run, yet holds {name}"):
        train(data, ".", overwrite=True)
    assert Path(name).read_text() == "{}"


def test_a_loaded_run_survives_chdir_and_notices_being_overwritten(data, train, tmp_path):
    run = train(data, "run")
    os.chdir(data)
    assert run.predict("red/0-1.png")[0].label
    (data / "red").rename(data / "a")
    train(data, tmp_path / "run", overwrite=True)
    for use in (lambda: run.labels, run.module, lambda: run.relabel(tmp_path / "out")):
        with pytest.raises(coteach.CoteachError, match="overwritten by another run"):
            use()


def test_a_tilde_is_expanded_in_every_path(data, tiny, tmp_path, monkeypatch):
    write_table(tmp_path / "t.csv", [(Path(name).name, label) for name, label in list_rows(data)])
    write_table(tmp_path / "c.csv", [("0-1.png", "blue")])
    (tmp_path / "s.toml").write_text("epochs = 2")
    shutil.copy(tiny["backbone"], tmp_path)
    (empty := tmp_path / "empty").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    options = {"cwd": empty}
    flags = format_flags(tiny | {"backbone": "~/test_vit.safetensors", "image_directory": "~/data"})
    run_cli(
        "train",
        "~/t.csv",
        "--out=~/run",
        "--corrections=~/c.csv",
        "--config=~/s.toml",
        "--decisions=~/decisions.csv",
        *flags,
        **options,
    )
    run_cli("export", "~/run", "--out=~/m.onnx", **options)
    run_cli("relabel", "~/run", "--out=~/new.csv", **options)
    assert (tmp_path / "m.onnx").exists() and (tmp_path / "new.csv").exists()
    assert "0-1.png,blue" in (tmp_path / "decisions.csv").read_text()
    assert list(empty.iterdir()) == []


@pytest.mark.usefixtures("empty_feature_cache")
def test_a_second_run_reads_no_image_and_notices_a_changed_one(data, train):
    time.sleep(0.05)  # A file that has only just been written is never indexed.
    train(data, audit=False, method="ce")
    opened = []
    sys.addaudithook(
        lambda event, args: event == "open" and str(data) in str(args[0]) and opened.append(args[0])
    )
    train(data, audit=False, method="ce")
    assert opened == []
    status = (data / "red/0-1.png").stat()
    save_image(data / "red/0-1.png", 0, 77)
    os.utime(data / "red/0-1.png", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert train(data, audit=False, method="ce").record.metrics.features_computed == 1
