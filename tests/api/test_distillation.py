"""A student, and the exports of a student and of a cascade."""

import contextlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image
from support import (
    CLASSES,
    format_flags,
    have_same_weights,
    make_image,
    run_cli,
    write_class_directories,
)
from support.runtimes import RUNTIMES
from support.training import MICRO_CNN, call_with_interruptions

import coteach
from coteach import CoteachError
from coteach.config.runtime import Runtime
from coteach.exporters import timm_directory

STUDENT = {"backbone": "test_resnet", "pretrained": False, "image_size": 32, "batch_size": 16}
STUDENT |= {"epochs": 8, "validation_share": 0.3, "precision": "float32"}
MICRO = STUDENT | MICRO_CNN | {"epochs": 4, "learning_rate": 0.03}
WITHOUT_COTEACH = """
import json, sys
sys.modules["coteach"] = None
import numpy as np, timm, torch
from PIL import Image

pixels, results = np.load("pixels.npy"), {}
for name in ("student.pt2", "cascade.pt2"):
    files = {"metadata.json": ""}
    module = torch.export.load(name, extra_files=files).module()
    assert module(torch.from_numpy(pixels[:1])).shape == (1, 3)
    classes = json.loads(files["metadata.json"])["classes"]
    results[name] = module(torch.from_numpy(pixels)).tolist(), classes
model = timm.create_model("local-dir:student-timm", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
logits = model(torch.stack([transform(Image.fromarray(image)) for image in pixels]))
results["timm"] = logits.softmax(1).tolist(), model.pretrained_cfg["label_names"]
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return tmp_path_factory.mktemp("students")


@pytest.fixture(scope="module")
def student(finished_run, project):
    with contextlib.chdir(project):
        run_cli("distill", finished_run, "--out", "student", *format_flags(STUDENT))
        return coteach.load("student")


@pytest.fixture(scope="module")
def cascade(few_photos, tiny, project):
    with contextlib.chdir(project):
        settings = tiny | {"cascade": tiny["backbone"], "cascade_share": 0.5, "epochs": 5}
        return coteach.train(few_photos, "cascade", readouts="output", **settings)


@pytest.fixture(scope="module")
def pixels(clean_photos):
    return np.stack([Image.open(path) for path in sorted(clean_photos.glob("*/*"))[::3]])


def predict_probabilities(run, pixels):
    predictions = run.predict(pixels, top_k=None)
    return np.array([[p.probabilities[name] for name in run.classes] for p in predictions])


def test_a_student_learns_the_posterior_and_is_a_run_like_any_other(
    student, finished_run, clean_photos, planted
):
    teacher = coteach.load(finished_run)
    assert student.suspects == teacher.suspects and student.record.metrics.features_computed == 0
    assert student.record.audit.features == teacher.record.audit.features
    result = student.evaluate(clean_photos, against=teacher)
    assert result["accuracy"] >= 0.9 and result["difference"]["count"] == 30
    paths = [Path(student.record.data.path, name) for name in planted]
    assert (
        np.mean([p.label == CLASSES[int(Path(p.image).name[0])] for p in student.predict(paths)])
        > 0.9
    )
    # Label smoothing alone would hold the confidence under 0.94.
    assert np.median([p.confidence for p in student.predict(clean_photos)]) > 0.94


def test_the_summary_compares_on_held_out_images_without_a_test_split(student):
    comparison, summary = student.record.distillation, student.summary()
    assert (comparison.split, comparison.count) == ("train", pytest.approx(36, abs=3))
    assert comparison.student.accuracy == pytest.approx(student.record.metrics.validation_accuracy)
    low, high = comparison.difference_interval
    assert low < comparison.student.accuracy - comparison.teacher.accuracy < high
    exported = student.export().stat().st_size / 1e6
    assert comparison.student.megabytes == pytest.approx(exported, rel=0.15)
    assert comparison.student.milliseconds > 0 and comparison.teacher.milliseconds > 0
    assert f"{comparison.teacher.accuracy:.1%}" in summary and "held-out images" in summary


def test_a_student_marks_foreign_images_in_every_engine(student, clean_photos, monkeypatch):
    noise = np.random.default_rng(0).integers(0, 2, (5, 32, 32, 1), np.uint8).repeat(3, 3) * 255
    assert all(p.out_of_distribution for p in student.predict(noise))
    predictions = student.predict(clean_photos)
    assert np.mean([p.out_of_distribution for p in predictions]) < 0.2
    session = onnxruntime.InferenceSession(student.export(out_of_distribution=True))
    assert session.run(["out_of_distribution"], {"pixels": noise})[0].all()
    predictor = (other := coteach.load(student.directory))._predictor
    monkeypatch.setattr(predictor, "get_engine", lambda *_: predictor._load_module(Runtime()))
    expected = [p.outlier_score for p in predictions]
    assert [p.outlier_score for p in other.predict(clean_photos)] == pytest.approx(
        expected, abs=0.05
    )


def test_later_decisions_and_unlabelled_images_reach_the_student(data, tiny):
    write_class_directories(Path("splits/train"), 12)
    write_class_directories(Path("splits/test"), 5, 0, first_seed=500)
    teacher = coteach.train("splits", "runs/first", epochs=8, **tiny)
    Path("runs/first/corrections.csv").write_text(
        "image,label,renamed_class\ntrain/red/0-1.png,warm,red\ntrain/red/0-2.png,drop,\n"
    )
    shutil.copytree("splits/test/red", "pool")  # Test images are never trained on.
    Path("pool/damaged.png").write_text("junk")
    for seed in range(21):
        make_image(seed % 3, 900 + seed).save(f"pool/new-{seed}.png")
    run = teacher.distill(unlabelled="pool", **MICRO)
    comparison = run.record.distillation
    assert run.directory.name == "first-student" and "warm" in run.classes
    assert run.record.data.images["train"] == 35
    assert (comparison.split, comparison.unlabelled_count) == ("test", 21)
    assert comparison.count == run.record.metrics.score.count >= 14
    assert comparison.teacher.accuracy == teacher.record.metrics.score.accuracy
    assert comparison.student.accuracy == run.record.metrics.score.accuracy
    plain = teacher.distill(**MICRO)
    assert plain.directory.name == "first-student-2"
    assert not have_same_weights(plain.directory, run.directory)
    repeated = coteach.train("splits", config=plain.directory / "run.json")
    assert have_same_weights(plain.directory, repeated.directory)


def test_a_student_resumes_with_the_epochs_that_its_time_limit_gave(finished_run, monkeypatch):
    from coteach.training import deadline

    teacher, step_seconds = coteach.load(finished_run), iter([1, 1, 1e6])
    monkeypatch.setattr(deadline, "_time_step", lambda *_: next(step_seconds))
    settings = MICRO | {"time_limit": 2610, "epochs": None}  # The other steps take 2,084.
    expected = teacher.distill("whole", **settings)
    resumed = call_with_interruptions(lambda: teacher.distill("resumed", **settings), 3)
    assert expected.record.settings["epochs"] == 3
    assert have_same_weights(expected.directory, resumed.directory)
    monkeypatch.undo()
    with pytest.raises(CoteachError, match="needs at least .* over time_limit"):
        teacher.distill("short", **MICRO | {"time_limit": 1, "image_size": 8, "batch_size": 2})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["distill", "--out", "RUN"], "would replace the teacher"),
        (["distill", "--unlabelled", "absent"], "absent"),
        (["export", "--precision", "int8"], "is for a student"),
        (["export", "--format", "timm"], "is for a student"),
        (["export", "--format", "torch", "--out", "a.onnx"], "ends in .pt2"),
        (["export", "--format", "torch", "--precision", "int8"], "for the format onnx"),
    ],
)
def test_an_impossible_request_is_refused(finished_run, arguments, message):
    command, *flags = (finished_run if word == "RUN" else word for word in arguments)
    assert message in run_cli(command, finished_run, *flags, ok=False).stderr
    assert not list(Path().iterdir())


@pytest.fixture(scope="module")
def onnx_files(student, cascade, project):
    """Each file, with its run and its tolerance."""
    released = coteach.load(
        shutil.copytree(
            Path(__file__).parents[1] / "fixtures/format-2/runs/cascade", project / "old"
        )
    )
    cases = [(student, "auto", 1e-3), (student, "int8", 0.1), (released, "auto", 0.05)]
    cases += [(cascade, "auto", 0.05), (cascade, "float32", 0.05)]
    return {
        run.export(project / f"{run.directory.name}-{precision}.onnx", precision=precision): (
            run,
            tolerance,
        )
        for run, precision, tolerance in cases
    }


@pytest.mark.parametrize("run_files", RUNTIMES)
def test_onnx_exports_agree_with_predict_in_each_runtime(run_files, onnx_files, pixels):
    outputs = run_files(onnx_files, pixels)
    for (path, (run, tolerance)), actual in zip(onnx_files.items(), outputs, strict=True):
        assert np.abs(actual - predict_probabilities(run, pixels)).mean() < tolerance, path


def test_onnx_exports_have_old_versions_standard_operators_and_a_card(onnx_files, project):
    models = {path.stem: onnx.load(path) for path in onnx_files}
    for model in models.values():
        onnx.checker.check_model(model)
        (opset,) = model.opset_import
        assert opset.version <= 18 and model.ir_version <= 8
    contents = {name: model.SerializeToString() for name, model in models.items()}
    assert b"MatMulInteger" in contents["cascade-auto"] and b"If" in contents["cascade-float32"]
    assert not any(n in contents["cascade-float32"] for n in (b"MatMulInteger", b"DynamicQuantize"))
    assert len(contents["student-int8"]) < 0.5 * len(contents["student-auto"])
    card = (project / "student-int8.onnx.md").read_text()
    assert card == models["student-int8"].doc_string and str(project.parent) not in card
    assert all(text in card for text in (*CLASSES, "32×32", "95% interval", "another precision"))


def test_torch_and_timm_exports_run_without_coteach(student, cascade, pixels):
    np.save("pixels.npy", pixels)
    for run, kind in ((student, "torch"), (cascade, "torch"), (student, "timm")):
        run_cli("export", run.directory, "--format", kind)
    results = json.loads(subprocess.check_output([sys.executable, "-c", WITHOUT_COTEACH]))
    for name, (actual, classes) in results.items():
        run, tolerance = (cascade, 0.05) if name.startswith("cascade") else (student, 1e-4)
        assert np.abs(actual - predict_probabilities(run, pixels)).mean() < tolerance, name
        assert classes == run.classes
    assert Path("student-timm/README.md").read_text().startswith("---\nlibrary_name: timm")
    assert (
        "already exists" in run_cli("export", student.directory, "--format=timm", ok=False).stderr
    )


def test_an_export_that_disagrees_with_predict_is_not_written(student, monkeypatch):
    compute = timm_directory.compute_probabilities
    monkeypatch.setattr(timm_directory, "compute_probabilities", lambda *a: compute(*a)[:, ::-1])
    with pytest.raises(CoteachError, match="does not agree with predict"):
        student.export(format="timm")
    assert not list(Path().iterdir())


def test_a_card_credits_the_source_and_the_licence():
    from coteach.config.settings import MOBILENETV4_SMALL
    from coteach.models.weights import describe_source

    assert describe_source(MOBILENETV4_SMALL).endswith("in1k, under the licence apache-2.0")
    assert "cc-by-nc-4.0" in describe_source("convnextv2_atto.fcmae_ft_in1k")
