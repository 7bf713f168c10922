"""The command line in a new interpreter: its imports, resource limits and output encoding."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from support import run_cli_process


@pytest.mark.parametrize(
    ("arguments", "status", "output"),
    [
        ("--help", 0, "Usage"),
        ("train --sede", 2, ""),
        ("train {photos} --seed=-1", 2, ""),
        ("predict {run} {photos}/red", 0, "image,label,confidence"),
        ("inspect {photos}", 0, "120 found"),
        ("export {run}", 0, "Wrote"),
    ],
)
def test_quick_commands_never_import_torch(arguments, status, output, run, photos, tmp_path):
    arguments = [word.format(run=run, photos=photos) for word in arguments.split()]
    command = [sys.executable, "-X", "importtime", "-m", "coteach", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == status and output in result.stdout
    imported = re.findall(r"\| +(\S+)$", result.stderr, re.M)
    assert "typer" in imported and "torch" not in imported


@pytest.mark.skipif(sys.platform != "linux", reason="needs the resource limits of Linux")
def test_too_many_rows_are_refused_under_a_cap_on_memory_and_processor_time(tmp_path):
    import resource

    (tmp_path / "t.csv").write_text("image,label\n" + "a.png,b\n" * 5_000_001)

    def limit_resources():
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

    assert (
        "limit of 5,000,000"
        in run_cli_process(
            "inspect", tmp_path / "t.csv", ok=False, preexec_fn=limit_resources
        ).stderr
    )


def test_results_are_utf8_whatever_the_locale(run, photos, tmp_path):
    shutil.copy(photos / "red/0-1.png", tmp_path / "猫.png")
    windows = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert "猫.png,red" in run_cli_process("predict", run, tmp_path / "猫.png", env=windows).stdout
