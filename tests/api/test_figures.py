"""No printed figure flatters the model, and one model gives one answer."""

import re
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits
from support import CLASSES, make_image, run_cli, save_image, write_class_directories, write_table

import coteach
from coteach.report.summary import format_headline


@pytest.mark.parametrize("is_finetuned", [False, True])
def test_the_headline_leaves_out_leaks(tmp_path, tiny, finetune, is_finetuned):
    write_class_directories(tmp_path / "data/train", 20, 0)
    write_class_directories(tmp_path / "data/test", 4, 0)
    for seed in range(4):
        save_image(tmp_path / f"data/test/red/new{seed}.png", 2, 100 + seed)
    run = coteach.train(
        tmp_path / "data",
        tmp_path / "run",
        **(finetune | {"epochs": 12} if is_finetuned else tiny | {"epochs": 6}),
    )
    assert (
        "test split: 0.0%, on 4 images without leaks.\nWith the 12 leaks it is 75.0%"
        in run.summary()
    )
    printed = run_cli("evaluate", run.directory, tmp_path / "data").stdout
    assert printed.startswith("Accuracy 0.0%, on 4 images without leaks.") and "75.0%" in printed
    assert run_cli("evaluate", run.directory, tmp_path / "data/train").stdout.startswith(
        "The run trained on these"
    )


def test_a_group_in_training_and_test_is_a_leak(tmp_path, tiny):
    rows = [
        (
            save_image(tmp_path / f"{n}.png", n % 3, n).name,
            CLASSES[n % 3],
            n // 6,
            "test" if n > 110 else "train",
        )
        for n in range(120)
    ]
    table = write_table(tmp_path / "t.csv", rows, ["image", "label", "patient", "split"])
    run = coteach.train(table, tmp_path / "run", group_column="patient", epochs=2, **tiny)
    assert "on 6 images without leaks" in run.summary() and run.evaluate(table)["leaks"] == 3
    later = [(save_image(tmp_path / "new.png", 0, 999).name, "red", 0, "test")]
    assert (
        run.evaluate(write_table(table, later, ["image", "label", "patient", "split"]))["leaks"]
        == 1
    )


@pytest.mark.parametrize("precision", ["int8", "bfloat16", "float32"])
def test_train_and_evaluate_agree_on_hard_images(tmp_path, tiny, precision):
    for n in range(500):  # The labels mean nothing, so many predictions are near a boundary.
        save_image(tmp_path / f"data/{'train' if n < 100 else 'test'}/{n % 4}/{n}.png", 0, n)
    run = coteach.train(
        tmp_path / "data",
        tmp_path / "run",
        precision=precision,
        method="ce",
        audit=False,
        epochs=3,
        **tiny,
    )
    assert run.evaluate(tmp_path / "data")["accuracy"] == run.record.metrics.test_accuracy


def test_the_manuals_script_gives_the_probabilities_of_predict(run, tmp_path):
    manual = (Path(__file__).parents[2] / "docs/shipping.md").read_text()
    (script,) = (
        code for code in re.findall(r"```python\n(.*?)```", manual, re.S) if "onnxruntime" in code
    )
    noise = np.random.default_rng(0).integers(0, 256, (1500, 2000, 3), np.uint8)
    Image.blend(make_image(1, 0, (2000, 1500)), Image.fromarray(noise), 0.6).save(
        tmp_path / "a.jpg"
    )
    coteach.load(run).export(tmp_path / "model.onnx")
    printed = subprocess.check_output(
        [sys.executable, "-c", script + "print(probabilities.max())"], cwd=tmp_path, text=True
    )
    (prediction,) = coteach.load(run).predict(tmp_path / "a.jpg")
    assert float(printed.split()[-1]) == pytest.approx(prediction.confidence, abs=1e-6)


def test_a_weak_audit_says_so_first(run):
    record = coteach.load(run).record
    assert "too weak" not in " ".join(format_headline(record))
    audit = msgspec.structs.replace(record.audit, held_out_accuracy=0.47, noise_rate=0.256)
    first, second, third = format_headline(msgspec.structs.replace(record, audit=audit))
    assert "47.0%" in first and "too weak to trust" in second and "25.6%" in third


def test_a_large_offset_costs_the_estimator_nothing():
    X, y = load_digits(return_X_y=True)
    model = coteach.CoTeachingClassifier().fit(X[::2] + 1e9, y[::2])
    assert model.score(X[1::2] + 1e9, y[1::2]) > 0.95
