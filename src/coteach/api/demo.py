"""The main job on the handwritten digits that scikit-learn ships, with planted mistakes."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from coteach import progress
from coteach.api.train import train
from coteach.cache import get_cache_root
from coteach.data.noise import inject_noise
from coteach.files import write_atomically
from coteach.report.summary import format_command, shorten_path

NOISE = "asymmetric:0.35"
TEST_SHARE = 0.25
IMAGE_SIZE = 112  # plenty for digits of 8 pixels


def run_demo(out: str | Path | None = None) -> str:
    """Train plainly and with the default method, and return the comparison as text."""
    directory = get_cache_root() / "demo" / "digits"
    planted = write_digits(directory)
    # The small backbone as it is, so that the demo is quick and downloads no other.
    run = train(directory, out, image_size=IMAGE_SIZE, cascade="none", history=False)
    with tempfile.TemporaryDirectory() as temporary_path, progress.suppress_messages():
        plain = train(
            directory,
            Path(temporary_path, "plain"),
            image_size=IMAGE_SIZE,
            cascade="none",
            method="ce",
            audit=False,
            history=False,
        )
    flagged = {row.image for row in run.suspects if row.split == "train"}
    plain_metrics, metrics = plain.record.metrics, run.record.metrics
    assert plain_metrics and metrics
    return "\n".join(
        [
            f"Handwritten digits: {len(planted)} of {run.record.data.images['train']:,} training "
            "labels were made wrong on purpose.",
            "",
            "Accuracy on clean test images",
            f"  plain training  {plain_metrics.test_accuracy:.1%}",
            f"  coteach         {metrics.test_accuracy:.1%}",
            "",
            f"Found {len(flagged & planted)} of the {len(planted)} planted mistakes, "
            f"with {len(flagged - planted)} false alarms.",
            "",
            f"See the report: {shorten_path(run.directory) / 'report.html'}",
            f"Fix the labels: {format_command('review', run.directory)}",
        ]
    )


def write_digits(directory: Path) -> set[str]:
    """Write class directories with splits, and return the images that are in the wrong one."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    names = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    is_test = np.random.default_rng(0).random(len(digits.target)) < TEST_SHARE
    labels = np.where(is_test, digits.target, inject_noise(digits.target, names, NOISE, seed=0))
    planted = set()
    for number, (pixels, label) in enumerate(zip(digits.images, labels, strict=True)):
        name = f"{'test' if is_test[number] else 'train'}/{names[label]}/{number:04}.png"
        if not (directory / name).exists():
            image = Image.fromarray((255 - pixels * 255 / 16).astype(np.uint8))
            with write_atomically(directory / name) as temporary_path:
                image.resize((64, 64), Image.Resampling.BICUBIC).save(temporary_path, "PNG")
        if label != digits.target[number]:
            planted.add(name)
    return planted
