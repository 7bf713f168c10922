"""What differs on Windows, macOS and Apple's GPUs, as far as it can be checked on any system."""

import errno
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import save_image, write_table
from support.archiving import read_tree

import coteach
from coteach import files
from coteach.data.writers import directories
from coteach.shell import join_command
from coteach.training.optimizers import Optimizer


@pytest.fixture
def windows(monkeypatch):
    """Its rules for links and renames, without developer mode."""
    rename = os.replace

    def refuse_link(*_):
        raise OSError(errno.EINVAL, "A required privilege is not held by the client")

    def replace_file(source, target):
        if os.path.isdir(target):
            raise PermissionError(errno.EACCES, "Access is denied")
        rename(source, target)

    monkeypatch.setattr(files, "IS_WINDOWS", True)
    monkeypatch.setattr(directories, "IGNORES_CASE", True)
    monkeypatch.setattr(Path, "symlink_to", refuse_link)
    monkeypatch.setattr(os, "replace", replace_file)


def test_relabel_under_the_rules_of_windows(photos, tiny, tmp_path, windows):
    labels = ["a:b", "a?b", 'x*"<>|', "con", "NUL.txt", "etc."]
    names = sorted(read_tree(photos))[:6]
    corrections = dict(zip(names, labels, strict=True))
    run = coteach.audit(photos, tmp_path / "run", corrections=corrections, **tiny)
    (out := tmp_path / "clean").mkdir()
    run.relabel(out)
    expected = ["a_b", "a_b-2", "x_____", "_con", "_NUL.txt", "etc_"]
    for name, directory in zip(names, expected, strict=True):
        (path,) = (out / directory).iterdir()
        assert not path.is_symlink() and path.read_bytes() == (photos / name).read_bytes()
    assert len(read_tree(out)) == 121


def test_classes_that_differ_in_case_keep_separate_directories(tiny, tmp_path, windows):
    rows = [
        (save_image(tmp_path / f"data/{n}.png", n % 3, n).name, "Aab"[n % 3]) for n in range(12)
    ]
    write_table(tmp_path / "data/train.csv", rows)
    run = coteach.audit(tmp_path / "data", tmp_path / "run", case_sensitive=True, **tiny)
    run.relabel(tmp_path / "clean")
    assert sorted(path.name for path in (tmp_path / "clean").glob("*/")) == ["A", "a-2", "b"]


def test_printed_commands_suit_cmd(run, tmp_path, monkeypatch, windows):
    monkeypatch.chdir(tmp_path)
    assert 'coteach review "my run"' in coteach.load(run.rename(tmp_path / "my run")).summary()
    words = [r"C:\runs\a", "a&b", "C:\\my data\\", 'say "x"', "%PATH%", ""]
    assert join_command(words) == (r'C:\runs\a "a&b" "C:\my data\\" "say ""x""" ""^%"PATH"^%"" ""')


@pytest.mark.filterwarnings("ignore:.*GradScaler")
@pytest.mark.parametrize(
    ("device", "precision", "is_fused"),
    [("mps", "float16", False), ("mps", "float32", True), ("cpu", "float16", True)],
)
def test_adamw_is_not_fused_under_loss_scaling_on_mps(device, precision, is_fused):
    learner = SimpleNamespace(
        get_weights=lambda: {"weight": torch.nn.Parameter(torch.ones(1))},
        device=torch.device(device),
        precision=precision,
        is_static=False,
    )
    optimizer = Optimizer([learner], "adamw", SimpleNamespace(weight_decay=0))
    assert bool(optimizer.inner.defaults["fused"]) == is_fused
