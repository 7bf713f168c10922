"""Finding images, choosing which to label next, and starting from class names alone."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import CLASSES, make_image, read_rows, run_cli, save_image, write_class_directories
from support.review import ThreadServer

import coteach
from coteach import CoteachError
from coteach.auditing.embedding import fit_embedder
from coteach.auditing.layout import compute_layout
from coteach.auditing.priority import compute_priorities
from coteach.data.sources import Source
from coteach.features import text
from coteach.features.extraction import extract_features
from coteach.features.frozen import load_frozen_backbone
from coteach.pipeline import class_names, search_index
from coteach.review.changes import compare_runs
from coteach.review.session import Session


def get_colour(name):
    return CLASSES[int(Path(name).name[0])]


@pytest.fixture
def colour_tower(tiny, clean_photos, monkeypatch):
    """Stands in for a trained text tower: a colour's name gives its images' direction."""
    backbone = load_frozen_backbone(tiny["backbone"], 32)
    paths = ((clean_photos / name).iterdir() for name in CLASSES)
    means = [
        extract_features([Source(str(p)) for p in ps], backbone).values.mean(0) for ps in paths
    ]
    vectors = dict(zip(CLASSES, np.array(means, "f") - np.mean(means, 0, "f"), strict=True))

    class Encoder:
        def __init__(self, _):
            pass

        def embed_text(self, prompt):
            return vectors[prompt.split()[-1]]

    for module in (class_names, search_index):
        monkeypatch.setattr(module, "has_text_tower", tiny["backbone"].__eq__)
    embed_text = Encoder("").embed_text
    monkeypatch.setattr(class_names, "embed_texts", lambda ts, _: np.stack([*map(embed_text, ts)]))
    monkeypatch.setattr(text, "TextEncoder", Encoder)
    return tiny | {"readouts": "output"}


def test_similar_images_are_found_by_name_or_by_content(finished_run, photos):
    run, name = coteach.load(finished_run), "red/0-1.png"
    matches = run.find_similar(name, 10)
    assert [get_colour(m.image) for m in matches] == ["red"] * 10 and name not in matches[0]
    assert [m.score for m in matches] == sorted((m.score for m in matches), reverse=True)
    first, *others = run.find_similar(photos / name, 4)
    assert (first.image, first.score) == (name, pytest.approx(1, abs=0.03))
    assert [m.image for m in others] == [m.image for m in matches[:3]]
    assert len(run.find_similar(make_image(1, 5000), 1000)) == 120
    for call, message in [
        (lambda: run.find_similar("absent.png"), "absent.png"),
        (lambda: run.find_similar(name, 0), "at least 1"),
        (lambda: run.search("red"), "needs SigLIP 2"),
    ]:
        with pytest.raises(CoteachError, match=message):
            call()


def test_a_run_without_an_index_finds_by_its_short_embeddings(run):
    (run / "search.npz").unlink()
    matches = coteach.load(run).find_similar("blue/2-1.png", 5)
    assert [get_colour(match.image) for match in matches] == ["blue"] * 5


def test_words_find_images_and_the_report_has_a_map(photos, colour_tower, monkeypatch):
    monkeypatch.setattr(search_index, "MIN_MAPPED_COUNT", 100)
    run = coteach.audit(photos, "run", **colour_tower)
    for colour in CLASSES:
        assert [get_colour(match.image) for match in run.search(colour, 30)] == [colour] * 30
    assert (run.directory / "report.html").read_text().count('alt="The map') == 2
    layout = run._finder.layout
    colours = np.array([get_colour(run.labels[row].image) for row in layout.rows])
    distances = np.linalg.norm(layout.points[:, None] - layout.points, axis=2)
    assert np.mean(colours[distances.argsort(1)[:, 1]] == colours) > 0.95


def test_rows_beyond_the_landmarks_lie_in_their_cluster(monkeypatch):
    monkeypatch.setattr("coteach.auditing.layout.MAX_LANDMARK_COUNT", 80)
    monkeypatch.setattr("coteach.auditing.layout.MAX_ROW_COUNT", 900)
    random, clusters = np.random.default_rng(0), np.arange(1000) % 4
    features = 3 * random.normal(size=(4, 20))[clusters] + random.normal(size=(1000, 20))
    layout = compute_layout(fit_embedder(features, 16).embed_features(features))
    centres = np.stack([layout.points[clusters[layout.rows] == c].mean(0) for c in range(4)])
    nearest = np.linalg.norm(layout.points[:, None] - centres, axis=2).argmin(1)
    assert len(set(layout.rows)) == 900 and (nearest == clusters[layout.rows]).all()


def test_a_batch_is_doubtful_and_holds_no_copies():
    """Row 0 has 20 copies, rows 20 to 24 are less doubtful, and the rest are certain."""
    vectors = 127 * np.eye(40, dtype=np.int8)[[0] * 20 + list(range(1, 21))]
    confidences = np.array([0.5] * 20 + [0.7] * 5 + [1] * 15)
    posterior = np.c_[confidences, 1 - confidences]
    order = np.argsort(-compute_priorities(vectors, posterior, vectors[:0]))
    assert order[:6].tolist() == [0, 20, 21, 22, 23, 24]
    assert np.argmax(compute_priorities(vectors, posterior, vectors[[0, 20]])) == 21


def test_a_directory_without_labels_starts_from_the_class_names(colour_tower):
    for seed in range(90):
        save_image(Path(f"pool/{seed % 3}-{seed}.png"), seed % 3, seed)
    assert "--classes" in run_cli("audit", "pool", ok=False).stderr
    run = coteach.audit("pool", "runs/first", classes=CLASSES, **colour_tower)
    rows = read_rows(run.directory / "labels.csv")
    assert np.mean([row["suggested"] == get_colour(row["image"]) for row in rows]) > 0.9
    assert {(row["label"], row["p_wrong"], row["suspect"]) for row in rows} == {("", "", "false")}
    priorities = [float(row["priority"]) for row in rows]
    assert priorities == sorted(set(priorities), reverse=True) and float(rows[0]["confidence"]) > 0
    assert "look wrong" not in run.summary() and "model-labelled" in run.summary()

    server = ThreadServer(run.directory)
    items = server.post("screen", queue="unlabelled", limit=60)["items"]
    names = [item["image"] for item in items]
    assert names == [row["image"] for row in rows[:60]]
    choices = [{"image": n, "action": "label", "label": get_colour(n)} for n in names]
    server.post("decisions", choices=choices)
    server.stop()
    run_cli("tasks", run.directory, "--out", "tasks.json", "--count", 5)
    tasks = json.loads(Path("tasks.json").read_text())
    assert [list(task["data"].values())[1:] for task in tasks] == [
        [r["image"], ""] for r in rows[60:65]
    ]

    again = coteach.train("pool", "runs/second", config=run.directory / "run.json", epochs=8)
    audit = again.record.audit
    assert (audit.reviewed, audit.unlabelled, audit.seeded) == (60, 30, 0)
    assert all(p.label == get_colour(p.image) for p in again.predict("pool"))


def test_retraining_is_compared_on_the_same_labels_and_keeps_dropped_thumbnails(tiny):
    write_class_directories(Path("data/train"), 15)
    write_class_directories(Path("data/test"), 5, 5, first_seed=700)
    old = coteach.train("data", "runs/old", epochs=8, **tiny)
    server = ThreadServer(old.directory)
    names = [row.image for row in old.labels if row.split == "test"]
    choices = [{"image": n, "action": "label", "label": get_colour(n)} for n in names]
    server.post("decisions", choices=[*choices, {"image": "train/red/0-1.png", "action": "drop"}])
    assert server.post("history", text="kept", limit=50)["total"] == 12
    for label, other in (("red", "warm"), ("warm", "red")):
        server.post("rename", label=label, other=other)
    assert sorted(server.get("overview")["classes"]) == sorted(CLASSES)
    server.stop()
    new = coteach.train("data", "runs/new", epochs=8, **tiny)
    assert old.record.metrics.score.accuracy < 0.85 < new.record.metrics.score.accuracy
    changes = compare_runs(*(run._open_session() for run in (old, new)))
    assert changes[-1][1:] == ("100.0%", "100.0%") and "test split" in changes[-1][0]
    shutil.rmtree(old.directory)
    session, server = Session(new.directory, new.findings), ThreadServer(new.directory)
    (entry,) = server.post("history", text="dropped", limit=5)["entries"]
    server.stop()
    assert session.get_source(entry["row"]).path.endswith("red/0-1.png")


def test_names_are_shown_as_typed_and_told_apart(tiny):
    prefix, persian = "Animalia, Chordata, Aves, Passeriformes, ", "می\u200cخواهم"
    write_class_directories(Path("data"), 15, classes=[f"{prefix}finch", f"{prefix}wren", persian])
    save_image(Path(f"data/{persian}\u3000x/0.png"))
    report = (coteach.audit("data", "run", **tiny).directory / "report.html").read_text()
    assert ">Ani…finch<" in report and ">Ani…wren<" in report
    error = run_cli("train", "data", "--class-weight", f"{persian}x:2", ok=False).stderr
    assert persian in error and "\\u" not in error
