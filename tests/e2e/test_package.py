"""The package as users get it, and the manual as they follow it, both on the tiny backbone."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from support import run_cli, write_class_directories

from coteach import Settings, __version__
from coteach.config.budget import BUDGETS
from coteach.config.plan import make_plan
from coteach.config.settings import QUALITIES
from coteach.methods import METHODS
from coteach.training import fit

UV = [sys.executable, "-m", "uv"]
ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_command(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}\n{done.stderr}"
    return done.stdout


def install_package(source, directory):
    """Returns the options that run a command on the installed copy, outside the repository."""
    if os.name != "posix":
        pytest.skip("needs the POSIX layout of installed scripts")
    site = directory / "site"
    run_command(
        *UV, "pip", "install", "--no-deps", "--python", sys.executable, "--target", site, source
    )
    options = {"cwd": directory, "env": os.environ | {"PYTHONPATH": str(site)}}
    location = run_command(
        sys.executable, "-c", "import coteach; print(coteach.__file__)", **options
    )
    assert Path(location.strip()).is_relative_to(site)
    assert (site / "coteach/review/static/review.js").exists()
    assert __version__ in run_command(site / "bin/coteach", "--version", **options)
    return options


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_a_copy_installed_from_git_inspects_images(photos, tmp_path):
    options = install_package(f"git+{ROOT.as_uri()}", tmp_path)
    assert "120 found" in run_command(tmp_path / "site/bin/coteach", "inspect", photos, **options)


def test_an_installed_wheel_runs_the_demo(tiny, tmp_path):
    run_command(*UV, "build", "--wheel", "--out-dir", tmp_path, ROOT)
    options = install_package(*tmp_path.glob("*.whl"), tmp_path)
    script = f"""
import coteach.api.demo, coteach.cli, coteach.config.settings, sklearn.datasets
digits = sklearn.datasets.load_digits()
digits.images, digits.target = digits.images[:700], digits.target[:700]
sklearn.datasets.load_digits = lambda: digits
coteach.config.settings.QUALITIES["default"] = {tiny["backbone"]!r}, {tiny["image_size"]}
coteach.api.demo.IMAGE_SIZE = {tiny["image_size"]}
coteach.cli.main()
"""
    printed = run_command(sys.executable, "-c", script, "demo", **options)
    plain_accuracy, accuracy = map(float, re.findall(r"([\d.]+)%", printed))
    found, planted = map(int, re.search(r"Found (\d+) of the (\d+)", printed).groups())
    assert accuracy > plain_accuracy + 5 and found > 0.9 * planted


def make_short_plan(settings, defaults, *arguments):
    return make_plan(settings, defaults._replace(epochs=2, min_steps=0), *arguments)


def test_the_manuals_commands_and_snippets_run(tiny, tmp_path, monkeypatch):
    """Every `sh` and `python` block, in order. Blocks that need a GPU or a person are `console`."""
    write_class_directories(tmp_path / "photos", 12, classes=["cat", "dog", "fox"])
    write_class_directories(tmp_path / "test", 2, 0, ["cat", "dog", "fox"], first_seed=99)
    shutil.copytree(tmp_path / "test/cat", tmp_path / "new")
    shutil.copy(tmp_path / "new/0-0.png", tmp_path / "a.jpg")
    (tmp_path / "fixes.csv").write_text("image,label\ndog/0-0.png,cat\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(QUALITIES, "default", (tiny["backbone"], tiny["image_size"]))
    monkeypatch.delitem(BUDGETS, "default")
    monkeypatch.setattr(fit, "make_plan", make_short_plan)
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
        if language == "python":
            exec(code, {"__name__": "__main__"})
            continue
        for line in code.replace("\\\n", " ").splitlines():
            program, *arguments = shlex.split(line, comments=True)
            assert program == "coteach", line
            run_cli(*arguments)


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
