"""`coteach audit`, and the audit of held-out splits and of new batches."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.model_selection import cross_val_predict
from support import (
    CLASSES,
    format_flags,
    have_same_weights,
    make_blobs,
    make_image,
    read_rows,
    run_cli,
    save_image,
    write_class_directories,
    write_table,
)

import coteach
from coteach import CoteachError, LabelAuditor
from coteach.review.session import Session

FEATURES, LABELS, TRUE = make_blobs(600, 3, wrong=0.15, spread=0.5, width=64)
NAMES = np.array(["Zebra", "apple", "mango"])  # scikit-learn's order, which is not ours


def list_suspects(run, split="train"):
    return {row.image for row in run.suspects if row.split == split}


def review_image(run, image, label):
    (row,) = run.findings.find_rows([image])
    Session(run.directory, run.findings).save_decisions([(int(row), run.classes.index(label))])


def test_an_audit_finds_what_training_does_and_can_be_reviewed(
    photos, tiny, finished_run, tmp_path
):
    run = coteach.audit(photos, tmp_path / "run", **tiny)
    assert run.labels == coteach.load(finished_run).labels
    assert run.summary().startswith("Audited 120 images") and "review" in run.summary()
    assert "Training" not in (run.directory / "report.html").read_text()
    first = run.suspects[0]
    review_image(run, first.image, first.suggested)
    assert run.relabel(tmp_path / "out")["reviewed"] == 1
    for call in (lambda: run.predict(photos), lambda: run.evaluate(photos), run.export, run.module):
        with pytest.raises(CoteachError, match="has no model"):
            call()


def test_with_a_converted_backbone_it_never_imports_torch(photos, tiny, finished_run, tmp_path):
    save_image(tmp_path / "new/red/a.png", 0, 777)
    script = (
        "import sys, coteach\n"
        f"run = coteach.audit({str(photos)!r}, 'a', **{tiny!r})\n"
        "coteach.audit('new', 'b', reference_run=run)\n"
        "assert 'torch' not in sys.modules or coteach.config.runtime._has_gpu_driver()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)


def test_an_audit_replaces_a_trained_run_whole(photos, tiny, run):
    coteach.audit(photos, run, overwrite=True, **tiny)
    assert not list(run.glob("model.*"))


@pytest.fixture
def with_test_split(tmp_path):
    write_class_directories(tmp_path / "data/train", 30, 0)
    planted = write_class_directories(tmp_path / "data/test", 10, 5, first_seed=500)
    return tmp_path / "data", {f"test/{name}" for name in planted}


def test_test_labels_are_audited_and_reviewed_but_never_trained_on(with_test_split, tiny, tmp_path):
    (data, planted), tiny = with_test_split, tiny | {"epochs": 6}
    run = coteach.train(data, tmp_path / "run", **tiny)
    assert list_suspects(run, "test") == planted and not list_suspects(run)
    assert {row["split"] for row in read_rows(run.directory / "labels.csv")} == {"train", "test"}
    assert run.relabel(tmp_path / "out", threshold=0.5)["model-labelled"] == 0
    for image in planted:
        review_image(run, image, CLASSES[int(image.split("/")[-1][0])])
    again = coteach.train(data, tmp_path / "again", **tiny)
    assert have_same_weights(run.directory, again.directory) and not again.suspects
    assert "6 reviewed test labels; on the labels as given it is 80.0%" in again.summary()
    result = again.evaluate(data)
    assert (result["accuracy"], result["accuracy_on_given_labels"]) == (1, 0.8)


def test_the_gate_has_its_own_exit_status(with_test_split, tiny, tmp_path):
    data, _ = with_test_split
    shutil.copy(data / "train/red/0-1.png", data / "test/red/leak.png")
    command = "audit", data, *format_flags(tiny), "--json", "--out", tmp_path / "run", "--overwrite"
    passed = json.loads(run_cli(*command, "--max-noise-rate=0.4", "--max-leak-count=5").stdout)
    assert passed["violations"] == [] and passed["splits"]["test"]["suspects"] == 6
    failed = run_cli(*command, "--max-noise-rate=0.1", "--max-leak-count=0", ok=False)
    assert failed.returncode == 3 and len(json.loads(failed.stdout)["violations"]) == 2
    assert run_cli(*command, "--max-noise-rate=5", ok=False).returncode == 2


def test_an_audit_that_judges_nothing_fails_the_gate(tmp_path):
    run = coteach.audit(
        LABELS, tmp_path / "run", features=FEATURES[::-1][np.argsort(TRUE, kind="stable")]
    )
    assert run.check() == [] and "unknown" in run.check(max_noise_rate=0.5)[0]


def test_a_batch_is_judged_by_the_reference_run(photos, finished_run, tmp_path):
    planted = write_class_directories(batch := tmp_path / "batch", 10, 4, first_seed=700)
    shutil.copy(photos / "red/0-1.png", batch / "red/again.png")
    Image.open(photos / "blue/2-1.png").resize((33, 33)).save(batch / "blue/resized.png")
    save_image(batch / "yellow/a.png", 3)
    printed = run_cli(
        "audit", batch, "--reference-run", finished_run, "--out", tmp_path / "run"
    ).stdout
    run = coteach.load(tmp_path / "run")
    assert list_suspects(run) == planted and "not judged: 'yellow'" in printed
    known = {
        row["image"]: row["known_image"] for row in read_rows(run.directory / "duplicates.csv")
    }
    assert known.items() >= {("red/again.png", "red/0-1.png"), ("blue/resized.png", "blue/2-1.png")}
    assert run.check(max_leak_count=1) and not run.record.audit.splits["train"].has_drifted
    counts = run.relabel(tmp_path / "out", threshold=0.6, drop_leaks=True)
    assert counts["model-labelled"] >= len(planted) - 2 and counts["dropped"] >= 2
    with pytest.raises(CoteachError, match="was itself judged by"):
        coteach.audit(batch, tmp_path / "other", reference_run=run)
    with pytest.raises(CoteachError, match="would replace the reference run"):
        coteach.audit(batch, finished_run, reference_run=finished_run, overwrite=True)


def test_a_batch_may_have_one_image_or_no_labels(finished_run, tmp_path):
    save_image(tmp_path / "one/red/a.png", 2, 900)
    (row,) = coteach.audit(tmp_path / "one", tmp_path / "a", reference_run=finished_run).suspects
    (other,) = coteach.audit(
        tmp_path / "one/red", tmp_path / "b", reference_run=finished_run
    ).labels
    assert row.suggested == other.suggested == "blue"
    assert (
        coteach.load(tmp_path / "a").relabel(tmp_path / "out", threshold=0.5)["model-labelled"] == 1
    )
    assert "unknown" in coteach.load(tmp_path / "b").check(max_noise_rate=0.5)[0]


def test_a_clean_reference_still_finds_a_noisy_batch():
    scores = (
        LabelAuditor().fit(FEATURES[:560], TRUE[:560]).score_samples(FEATURES[560:], LABELS[560:])
    )
    assert f1_score((LABELS != TRUE)[560:], scores.suspect) > 0.85


def write_frame(directory, labels, **columns):
    """Real images, for features that are made up."""
    names = [save_image(directory / f"{n}.png", 0, n).name for n in range(len(labels))]
    pd.DataFrame({"image": names, "label": labels, **columns}).to_csv(
        directory / "t.csv", index=False
    )
    return directory / "t.csv"


def test_no_suggestion_is_applied_to_a_block_from_another_source(tmp_path):
    basis = np.random.default_rng(0).normal(size=(8, 64))
    features, _, true = make_blobs(640, 3, width=8)
    features = features @ basis + np.random.default_rng(1).normal(0, 0.5, (640, 64))
    labels = true.copy()
    labels[:10], labels[-10:] = (true[:10] + 1) % 3, (true[-10:] + 1) % 3
    features[-40:] += np.random.default_rng(2).normal(0, 0.45, (40, 64)) + np.random.default_rng(
        3
    ).normal(0, 3, 64)
    run = coteach.audit(write_frame(tmp_path / "data", labels), tmp_path / "run", features=features)
    assert "In a group unlike the rest" in run.summary()
    run.relabel(tmp_path / "out.csv", threshold=0.5)
    changed = np.flatnonzero(pd.read_csv(tmp_path / "out.csv")["label_source"] == "model-labelled")
    assert len(changed) >= 8 and changed.max() < 600

    reference = coteach.audit(labels[:600], tmp_path / "reference", features=features[:600])
    batch = coteach.audit(
        labels[600:], tmp_path / "batch", reference_run=reference, features=features[600:]
    )
    assert "The new images differ from the training ones" in batch.summary()


@pytest.mark.parametrize("form", ["npy", "columns", "lists by name"])
def test_a_users_features_in_each_form(form, tmp_path):
    table, path = write_frame(tmp_path / "data", NAMES[LABELS]), tmp_path / "features.parquet"
    if form == "npy":
        np.save(path := path.with_suffix(".npy"), FEATURES)
    elif form == "columns":
        pd.DataFrame(FEATURES).rename(columns=str).to_parquet(path)
    else:
        pd.DataFrame({"image": [f"{n}.png" for n in range(600)], "e": list(FEATURES)})[
            ::-1
        ].to_parquet(path)
    run_cli("audit", table, "--features", path, "--out", tmp_path / "run")
    flagged = list_suspects(coteach.load(tmp_path / "run"))
    assert f1_score(LABELS != TRUE, [f"{n}.png" in flagged for n in range(600)]) > 0.93
    assert "data:image/jpeg" in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize("labels", [NAMES[LABELS], 5 * LABELS + 2, pd.Series(LABELS)])
def test_a_users_probabilities_need_no_images(labels, tmp_path):
    probabilities = cross_val_predict(
        LogisticRegression(alpha=100), FEATURES, labels, method="predict_proba"
    )
    run = coteach.audit(labels, tmp_path / "run", probabilities=probabilities)
    frame = run.to_frame()
    flags = frame.set_index(frame["image"].str.split("#").str[-1].astype(int))[
        "suspect"
    ].sort_index()
    assert f1_score(LABELS != TRUE, flags) > 0.9
    assert run.relabel(tmp_path / "out.parquet", threshold=0.5)["model-labelled"] > 60
    with pytest.raises(CoteachError, match="without images"):
        run.review()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"features": FEATURES[:9]}, "features has 9 rows, and .* has 600"),
        ({"features": "missing.npy"}, "cannot read missing.npy"),
        ({"features": "features.csv"}, "must be a .npy or Parquet file"),
        ({"probabilities": np.ones((600, 2)) / 2}, "has 2 columns, for 3 classes"),
        ({"probabilities": FEATURES[:, :3]}, "sum to 1"),
    ],
)
def test_arrays_that_do_not_fit_are_refused_and_leave_nothing(arrays, message, tmp_path):
    with pytest.raises(CoteachError, match=message):
        coteach.audit(NAMES[LABELS], tmp_path / "run", **arrays)
    assert not (tmp_path / "run").exists()


def test_annotators_are_ranked_and_the_careful_one_outweighs_two_careless(tmp_path):
    features, _, true = make_blobs(900, 3, spread=0.15, width=64)
    random, rates = np.random.default_rng(0), {"=careful": 0.03, "hasty": 0.4, "biased": 0.5}
    votes, accuracies = [], {}
    for name, rate in rates.items():
        wrong = np.zeros(900, int) if name == "biased" else (true + random.integers(1, 3, 900)) % 3
        labels = np.where(random.random(900) < rate, wrong, true)
        accuracies[name] = (labels == true).mean()
        votes += [(f"item{n}", NAMES[label], name) for n, label in enumerate(labels)]
    table = write_table(tmp_path / "votes.csv", votes, ["id", "verdict", "annotator"])
    run = coteach.audit(table, tmp_path / "run", features=np.tile(features, (3, 1)))
    hasty, biased, careful = run.record.audit.annotators
    assert [hasty.name, biased.name, careful.name] == ["hasty", "biased", "=careful"]
    assert all(
        a.interval[0] - 0.01 < accuracies[a.name] < a.interval[1] + 0.01
        for a in (hasty, biased, careful)
    )
    assert {label for _, label, _ in biased.confusions[:2]} == {"Zebra"}
    assert read_rows(run.directory / "annotators.csv")[2]["annotator"] == "'=careful"
    rows = run.to_frame().set_index("image").loc[[f"item{n}" for n in range(900)]]
    errors = [(rows[column] != NAMES[true]).mean() for column in ("suggested", "label")]
    assert errors[0] < errors[1] / 3 and "Annotator 'hasty'" in run.summary()


def test_relabel_keeps_one_of_each_set_and_the_test_split_whole(with_test_split, tiny, tmp_path):
    data, _ = with_test_split
    for number in range(2):
        shutil.copy(data / "train/red/0-1.png", data / f"train/red/copy{number}.png")
    shutil.copy(data / "test/blue/2-1.png", data / "train/blue/leak.png")
    run = coteach.audit(data, tmp_path / "run", **tiny)

    def list_dropped(name, *flags):
        run_cli("relabel", run.directory, "--out", tmp_path / name, *flags)
        return {
            row["original_image"]: row["label_source"]
            for row in read_rows(tmp_path / name / "changes.csv")
        }

    copies = {"train/red/0-1.png", "train/red/copy0.png", "train/red/copy1.png"}
    leaks, both = list_dropped("a", "--drop-leaks"), list_dropped("b", "--drop-duplicates")
    assert leaks["train/blue/leak.png"] == "leak" and not copies & set(leaks)
    assert len(copies - set(both)) == 1 and all(name.startswith("train/") for name in leaks)
    (kept,) = copies - set(both)
    (data / kept).unlink()
    assert len(copies - set(list_dropped("c", "--drop-duplicates")) - {kept}) == 1


def test_suspects_go_to_label_studio_and_its_answers_come_back(photos, tiny, run, tmp_path):
    run_cli("tasks", run, "--out", tmp_path / "tasks.json")
    tasks, loaded = json.loads((tmp_path / "tasks.json").read_text()), coteach.load(run)
    assert [task["data"]["coteach_image"] for task in tasks] == [
        row.image for row in loaded.suspects
    ]
    assert '<Choice value="red"' in (tmp_path / "tasks.xml").read_text()
    for task in tasks[:3]:
        task["annotations"] = [{"completed_by": 1, "result": task["predictions"][0]["result"]}]
    tasks[1]["annotations"][0]["result"][0]["value"]["choices"] = ["drop"]
    tasks[2]["annotations"][0]["was_cancelled"] = True
    (tmp_path / "export.json").write_text(json.dumps(tasks))
    again = coteach.audit(photos, tmp_path / "again", corrections=tmp_path / "export.json", **tiny)
    rows = read_rows(again.directory / "corrections.csv")
    assert [(row["image"], row["label"], row["action"]) for row in rows] == [
        (loaded.suspects[0].image, loaded.suspects[0].suggested, "label"),
        (loaded.suspects[1].image, "", "drop"),
    ]
    assert "base64" not in (again.directory / "corrections.csv").read_text()


@pytest.mark.parametrize("form", ["json", "json-min", "csv", "cvat"])
def test_the_exports_of_labelling_tools_are_read(form, tmp_path):
    items = [
        (save_image(tmp_path / f"images/{n}.png", n % 2, n).name, CLASSES[n % 2]) for n in range(6)
    ]
    uploads = [(f"/data/upload/1/0123abcd-{name}", label) for name, label in items]
    flat = [
        {"image": url, "id": n, "choice": label, "annotator": 1, "lead_time": 2.5}
        for n, (url, label) in enumerate(uploads)
    ]
    path = tmp_path / f"export.{ {'csv': 'csv', 'cvat': 'xml'}.get(form, 'json') }"
    if form == "json":
        tasks = [
            {
                "id": n,
                "data": {"picture": url},
                "annotations": [
                    {
                        "completed_by": {"id": 1},
                        "result": [{"type": "choices", "value": {"choices": [label]}}],
                    }
                ],
            }
            for n, (url, label) in enumerate(uploads)
        ]
        path.write_text(json.dumps(tasks))
    elif form == "cvat":
        images = "".join(
            f'<image name="{n}" subset="default"><tag label="{c}"/></image>' for n, c in items
        )
        path.write_text(f"<annotations><version>1.1</version>{images}</annotations>")
    else:
        path.write_text(
            json.dumps(flat) if form == "json-min" else pd.DataFrame(flat).to_csv(index=False)
        )
    assert coteach.inspect(path)["classes"] == {"green": {"train": 3}, "red": {"train": 3}}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.xml",
            '<annotations><image name="a.png">'
            '<tag label="x"/><tag label="y"/></image></annotations>',
            "several labels",
        ),
        (
            "a.json",
            '[{"data": {"image": "a.png"}, '
            '"annotations": [{"result": [{"value": {"choices": ["x", "y"]}}]}]}]',
            "several labels",
        ),
        (
            "a.json",
            '[{"data": {"image": "a.png"}, "annotations": [7]}]',
            "not a valid Label Studio",
        ),
        ("a.json", '{"bbox": 1, "categories": 2}', "not valid COCO"),
        ("a.json", "[1", "is not JSON"),
        ("a.xml", "<annotations>", "is not XML"),
    ],
)
def test_a_bad_export_is_refused(name, content, message, tmp_path):
    make_image(0, 0).save(tmp_path / "a.png")
    (tmp_path / name).write_text(content)
    with pytest.raises(CoteachError, match=message):
        coteach.inspect(tmp_path / name, multi_label=False)


def test_unnamed_rows_are_known_by_their_values(tmp_path):
    first = coteach.audit(
        LABELS, tmp_path / "a", features=FEATURES, corrections={"frame.parquet#1": "drop"}
    )
    other = coteach.audit(LABELS, tmp_path / "b", features=2 * FEATURES)
    assert (len(first.labels), len(other.labels)) == (599, 600)


def test_columns_of_probabilities_are_never_permuted(tmp_path):
    values = cross_val_predict(
        LogisticRegression(alpha=100), FEATURES, LABELS, method="predict_proba"
    )
    named = pd.DataFrame(values, columns=[f"p_{name}" for name in NAMES]).iloc[:, ::-1]
    for number, given in enumerate((values, named)):
        run = coteach.audit(
            NAMES[LABELS], tmp_path / str(number), probabilities=given, class_order=NAMES[::-1]
        )
        assert run.noise_rate == pytest.approx(0.15, abs=0.04)
    with pytest.raises(CoteachError, match="no column for 'mango'"):
        coteach.audit(
            NAMES[LABELS], tmp_path / "c", probabilities=named.rename(columns={"p_mango": "x"})
        )
