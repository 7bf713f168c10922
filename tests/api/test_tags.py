"""Several tags for each image, from the table to the exported model."""

import contextlib
import json
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from support import read_rows, run_cli, write_table
from support.tags import write_tagged_data, write_tagged_images
from support.training import MICRO_CNN

import coteach
from coteach import CoteachError
from coteach.decisions.editor import Choice
from coteach.review.session import Session

TAGS = ["blue", "green", "red"]


@pytest.fixture(scope="module")
def case(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("tags")
    true, wrong = write_tagged_data(root / "data")
    with contextlib.chdir(root):
        run = coteach.train(root / "data/labels.csv", root / "run", **tiny)
    return SimpleNamespace(
        root=root, table=root / "data/labels.csv", true=true, wrong=wrong, run=run
    )


def measure_accuracy(run, case):
    names = list(case.true)[160:]
    predictions = run.predict([case.root / "data" / name for name in names])
    return np.mean([set(p.tags) == case.true[n] for p, n in zip(predictions, names, strict=True)])


def test_the_audit_finds_missing_and_spurious_tags(case):
    rows = read_rows(case.run.directory / "tags.csv")
    assert {(r["image"], r["tag"]) for r in rows if r["suspect"] == "true"} == case.wrong
    assert all(row["given"] == "true" or row["suspect"] == "true" for row in rows)
    worst = {row["image"]: row["p_wrong"] for row in reversed(rows) if row["suspect"] == "true"}
    images = read_rows(case.run.directory / "labels.csv")
    assert len(images) == 200
    for row in images[: len(worst)]:
        assert row["p_wrong"] == worst[row["image"]]
        assert row["suggested"] == "; ".join(sorted(case.true[row["image"]]))
    audit = case.run.record.audit
    assert audit.noise_rate == pytest.approx(len(worst) / 160, abs=0.03)
    assert max(audit.tags, key=lambda tag: tag.missing).name == "red"
    report = (case.run.directory / "report.html").read_text()
    assert "Missing tags" in report
    assert "Mean average precision" in report
    assert case.run.check(max_noise_rate=0.01)
    assert not case.run.check(max_noise_rate=0.2)


def test_the_model_predicts_evaluates_and_exports_independent_tags(case, tmp_path):
    assert case.run.classes == TAGS
    assert measure_accuracy(case.run, case) >= 0.9
    evaluation = case.run.evaluate(case.table)
    assert evaluation["mean_average_precision"] > 0.97
    assert min(evaluation["per_tag"][tag]["f1"] for tag in TAGS) > 0.9
    assert "red" in run_cli("evaluate", case.run.directory, case.table).stdout
    image = case.root / "data/167.png"
    assert "blue; green; red" in run_cli("predict", case.run.directory, image).stdout
    session = onnxruntime.InferenceSession(case.run.export(tmp_path / "model.onnx"))
    assert "independent" in json.dumps(session.get_modelmeta().custom_metadata_map)
    (outputs,) = session.run(None, {session.get_inputs()[0].name: np.array([Image.open(image)])})[0]
    expected = case.run.predict([image], top_k=None)[0].probabilities
    assert outputs == pytest.approx([expected[tag] for tag in TAGS], abs=0.02)
    assert outputs.sum() > 2


def test_a_batch_is_judged_by_the_runs_auditor(case, tmp_path):
    true = write_tagged_images(tmp_path / "new", 24, 1000)
    Image.open(case.root / "data/7.png").save(tmp_path / "new/copy.bmp")
    rows = [
        (n, ";".join(tags - ({"blue"} if n == "1007.png" else set()))) for n, tags in true.items()
    ]
    table = write_table(tmp_path / "new/labels.csv", [*rows, ("copy.bmp", "red;green;blue")])
    batch = coteach.audit(table, tmp_path / "batch", reference_run=case.run.directory)
    assert [f.image for f in batch.findings.list_findings() if f.suspect] == ["1007.png"]
    assert batch.record.audit.leaked_images == 1


def test_decisions_settle_single_tags_and_reach_the_table_and_the_next_run(case, tiny, tmp_path):
    run = coteach.audit(case.table, tmp_path / "audit", **tiny)
    session = Session(run.directory, run.findings)
    session.save_choices([Choice("4.png", "label", "no green", tag="green")])
    session.save_choices([Choice("21.png", "label", "no red", tag="red")])
    with pytest.raises(CoteachError, match="not a value"):
        session.save_choices([Choice("21.png", "label", "red", tag="blue")])
    run.relabel(tmp_path / "cleaned.csv", threshold=0.5)
    written = {
        row["image"].split("/")[-1]: row["tags"] for row in read_rows(tmp_path / "cleaned.csv")
    }
    expected = case.true | {"21.png": {"blue"}}
    assert {name: set(filter(None, cell.split(";"))) for name, cell in written.items()} == expected
    again = coteach.audit(case.table, tmp_path / "again", **tiny)
    rows = read_rows(again.directory / "tags.csv")
    flagged = {(row["image"], row["tag"]) for row in rows if row["suspect"] == "true"}
    assert flagged == case.wrong - {("4.png", "green"), ("21.png", "red")}


def test_the_papers_method_and_a_student_learn_tags(case, tiny, tmp_path):
    frozen = coteach.train(case.table, tmp_path / "frozen", method="nested-coteaching", **tiny)
    assert measure_accuracy(frozen, case) >= 0.85
    settings = MICRO_CNN | {"pretrained": False, "image_size": 32, "batch_size": 16}
    student = case.run.distill(tmp_path / "student", epochs=12, learning_rate=0.03, **settings)
    assert student.evaluate(case.table)["mean_average_precision"] > 0.9
    assert student.record.distillation.count == 40


def test_fine_tuning_takes_tags(case, tiny, tmp_path):
    settings = MICRO_CNN | {"pretrained": False, "image_size": 32, "batch_size": 16, "epochs": 6}
    settings |= {"audit_backbone": tiny["backbone"], "audit_image_size": 32, "learning_rate": 0.03}
    run = coteach.train(
        case.table, tmp_path / "run", finetune=True, method="nested-coteaching", **settings
    )
    assert run.record.metrics.mean_average_precision > 0.8


def test_what_needs_one_class_refuses(case, tiny, tmp_path):
    with pytest.raises(CoteachError, match="tags"):
        coteach.train(case.table, tmp_path / "run", method="plain", **tiny)
    with pytest.raises(CoteachError, match="tags"):
        case.run.to_dataset()
