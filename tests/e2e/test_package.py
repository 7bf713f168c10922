"""The package as users get it, and the manual as they follow it. These download weights."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from support import write_class_directories

from coteach import Settings
from coteach.methods import METHODS

UV = [sys.executable, "-m", "uv"]
ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_command(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}\n{done.stderr}"
    return done.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo(origin, tmp_path):
    source = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        run_command(*UV, "build", "--wheel", "--out-dir", tmp_path, ROOT)
        (source,) = tmp_path.glob("*.whl")
    target = ["--python", sys.executable, "--target", tmp_path / "site"]
    run_command(*UV, "pip", "install", "--no-deps", *target, source)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    assert run_command(
        sys.executable, "-c", "import coteach; print(coteach.__file__)", **outside
    ).startswith(str(tmp_path))
    assert (tmp_path / "site/coteach/review/static/review.js").exists()
    printed = run_command(tmp_path / "site/bin/coteach", "demo", **outside)
    plain, ours = map(float, re.findall(r"([\d.]+)%", printed))
    found, planted = map(int, re.search(r"Found (\d+) of the (\d+)", printed).groups())
    assert ours > plain + 5 and found > 0.9 * planted


def test_the_manuals_commands_and_snippets_run(tmp_path):
    """Every `sh` and `python` block, in order. Blocks that need a GPU or a person are `console`."""
    write_class_directories(tmp_path / "photos", 12, classes=["cat", "dog", "fox"])
    write_class_directories(tmp_path / "test", 2, 0, ["cat", "dog", "fox"], first_seed=99)
    shutil.copytree(tmp_path / "test/cat", tmp_path / "new")
    shutil.copy(tmp_path / "new/0-0.png", tmp_path / "a.jpg")
    (tmp_path / "fixes.csv").write_text("image,label\ndog/0-0.png,cat\n")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    pages = [
        ROOT / "docs/getting-started.md",
        *(page for page in PAGES if page.name != "getting-started.md"),
    ]
    blocks = [
        block
        for page in pages
        for block in re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.S)
    ]
    assert len(blocks) >= 8
    for language, code in blocks:
        shell = ["bash", "-ec"] if language == "sh" else [sys.executable, "-c"]
        run_command(*shell, code, cwd=tmp_path, env=os.environ | {"PATH": path})


def test_the_reference_is_complete_and_links_hold():
    reference = (ROOT / "docs/settings.md").read_text()
    assert [field.name for field in fields(Settings) if f"`{field.name}`" not in reference] == []
    assert [
        name for name in METHODS if f"`{name}`" not in (ROOT / "docs/method.md").read_text()
    ] == []
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"[^\d]\]\((?!http)([^)#]+)", page.read_text())
    ]
    assert [link for page, link in links if not (page.parent / link).exists()] == []
