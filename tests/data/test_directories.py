import struct
import tempfile
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_image, read_rows, save_image, write_class_directories

import coteach
from coteach.config import limits
from coteach.data.images import decode_image
from coteach.data.listing import ReadOptions
from coteach.data.readers import read_listing
from coteach.data.sources import read_bytes


def save_and_inspect(root, *names):
    for number, name in enumerate(names):
        save_image(root / name, seed=number)
    return coteach.inspect(root)


@pytest.mark.parametrize("val", ["val", "Valid", "VALIDATION"])
def test_splits_come_from_directory_names_only(tmp_path, val):
    result = save_and_inspect(
        tmp_path, "Train/a/test.png", "Train/b/1.png", f"{val}/b/train_1.png", "TEST/a/2.png"
    )
    assert result["classes"] == {
        "a": {"train": 1, "val": 0, "test": 1},
        "b": {"train": 1, "val": 1, "test": 0},
    }


def test_a_class_may_be_called_train(tmp_path):
    assert list(save_and_inspect(tmp_path, "bus/1.png", "car/1.png", "train/1.png")["classes"]) == [
        "bus",
        "car",
        "train",
    ]


def test_metadata_file_is_neither_image_nor_class(tmp_path):
    ignored_names = [
        ".DS_Store",
        "a/._x.jpg",
        "__MACOSX/a/x.png",
        "a/.ipynb_checkpoints/x.png",
        "a/Thumbs.db",
        "x.cache",
    ]
    (tmp_path / "README.txt").write_text("notes")
    result = save_and_inspect(tmp_path, "a/1.png", "b/1.png", *ignored_names)
    assert (result["found"], list(result["classes"])) == (2, ["a", "b"])


def test_wrappers_subdirectories_and_links_are_found_once(tmp_path):
    root = tmp_path / "data"
    save_and_inspect(root, "zip/a/deep/er/1.png", "zip/b/1.png")
    save_image(tmp_path / "elsewhere/2.png")
    for link, target in {
        "a/loop": root / "zip",
        "a/up": tmp_path,
        "b/twin.png": "1.png",
        "b/self": "self",
        "c": tmp_path / "elsewhere",
    }.items():
        (root / "zip" / link).symlink_to(target)
    assert coteach.inspect(root)["classes"] == {name: {"train": 1} for name in "abc"}


def test_spellings_of_a_class_are_one_class(tmp_path):
    composed, decomposed = (unicodedata.normalize(form, "café, 猫") for form in ("NFC", "NFD"))
    result = save_and_inspect(
        tmp_path,
        f"train/{composed}/1.png",
        f"train/{composed}/2.png",
        f"test/{decomposed}/1.png",
        "train/b/1.png",
    )
    assert result["classes"][composed] == {"train": 2, "test": 1} and len(result["classes"]) == 2


def test_a_file_name_in_another_encoding(tmp_path, tiny):
    write_class_directories(tmp_path / "photos", per_class=5)
    save_image(tmp_path / "photos/red/caf\udce9.png")
    run = coteach.audit(tmp_path / "photos", tmp_path / "run", **tiny)
    assert sum("caf" in row.image for row in run.labels) == 1


def test_unseen_classes_duplicates_and_leaks_are_reported(tmp_path, tiny):
    root = tmp_path / "photos"
    write_class_directories(root / "train", per_class=20, wrong_every=0)
    save_image(root / "train/blue/twin.png", 0, 1)
    save_image(root / "test/green/leak.png", 1, 2)
    save_image(root / "test/yellow/new.png", 3, 0)
    (root / "test/red").mkdir()
    run = coteach.train(root, tmp_path / "run", method="ce", **tiny)
    result = run.evaluate(root)
    assert (result["accuracy"], result["count"], result["unseen_classes"]) == (0.5, 2, ["yellow"])
    assert run.record.metrics.test_accuracy == 0.5 and "'yellow'" in run.summary()
    rows = read_rows(run.directory / "duplicates.csv")
    assert {"train/blue/twin.png", "train/red/0-1.png"} <= {
        r["image"] for r in rows if r["conflict"] == "true"
    }
    assert {"test/green/leak.png", "train/green/1-2.png"} <= {
        r["image"] for r in rows if r["leak"] == "true"
    }
    page = (run.directory / "report.html").read_text()
    assert "Leaks</h2>" in page and "Near-duplicates with different labels</h2>" in page


def test_test_labels_influence_nothing(tmp_path, tiny):
    weights = []
    for name, classes in (("a", ["red", "green"]), ("b", ["green", "red"])):
        write_class_directories(tmp_path / name / "train", per_class=12)
        write_class_directories(
            tmp_path / name / "test", per_class=4, classes=classes, first_seed=99
        )
        run = coteach.train(
            tmp_path / name,
            tmp_path / f"run-{name}",
            method="nested-coteaching",
            epochs=2,
            stage2_epochs=2,
            **tiny,
        )
        weights.append((run.directory / "model.safetensors").read_bytes())
    assert weights[0] == weights[1]


def test_limits(tmp_path, monkeypatch):
    with pytest.raises(coteach.CoteachError, match="32 directories deep"):
        save_and_inspect(tmp_path / "deep", "a/1.png", "b/" * 40 + "1.png")
    monkeypatch.setattr(limits, "MAX_CLASSES", 2)
    assert (
        "limit of 2"
        in save_and_inspect(tmp_path / "wide", "a/1.png", "b/1.png", "c/1.png")["refusal"]
    )
    monkeypatch.setattr(limits, "MAX_ROWS", 2)
    with pytest.raises(coteach.CoteachError, match="limit of 2 images"):
        coteach.inspect(tmp_path / "wide")


@given(
    st.dictionaries(
        st.tuples(st.sampled_from("abc"), st.text("xyz é,", min_size=1, max_size=4)),
        st.integers(0, 2),
        min_size=1,
    )
)
def test_found_is_used_plus_skipped(files):
    with tempfile.TemporaryDirectory() as directory:
        for (label, name), state in files.items():
            path = save_image(Path(directory, label, f"{name}.png"))
            path.write_bytes([path.read_bytes(), b"", b"junk"][state])
        result = coteach.inspect(directory)
    assert result["found"] == len(files) == result["used"] + len(result["skipped"])
    assert result["used"] == list(files.values()).count(0)


@pytest.mark.parametrize("lists", ["", "annotations"])
def test_clothing1m_lists(tmp_path, lists):
    keys = [f"images/{n}/a,{n}.jpg" for n in range(6)]
    for key in keys:
        save_image(tmp_path / key)
    texts = {
        "category_names_eng.txt": ["T-Shirt", "Down Coat"],
        "noisy_label_kv.txt": [f"{key} {n % 2}" for n, key in enumerate(keys[:4])],
        "clean_label_kv.txt": [f"{key} 0" for key in keys[3:]],
        "noisy_train_key_list.txt": keys[:3],
        "clean_val_key_list.txt": keys[3:4],
        "clean_test_key_list.txt": keys[4:5],
        "clean_train_key_list.txt": keys[5:],
    }
    (tmp_path / lists).mkdir(exist_ok=True)
    for name, lines in texts.items():
        (tmp_path / lists / name).write_text("\n".join(lines) + "\n")
    assert coteach.inspect(tmp_path)["classes"] == {
        "T-Shirt": {"train": 2, "val": 1, "test": 1},
        "Down Coat": {"train": 1, "val": 0, "test": 0},
    }


def test_clothing1m_directories_never_train_on_the_clean_images(tmp_path):
    names = [
        "noisy_train/0/a.png",
        "noisy_train/1/a.png",
        "clean_val/0/a.png",
        "clean_test/1/a.png",
        "clean_train/0/a.png",
    ]
    assert save_and_inspect(tmp_path, *names)["splits"] == {"train": 2, "val": 1, "test": 1}


def test_animal10n_in_both_layouts(tmp_path, tiny):
    for split, file, count in (
        ("training", "data_batch_1.bin", 30),
        ("testing", "test_batch.bin", 6),
    ):
        records = b""
        for number in range(count):
            save_image(
                tmp_path / f"flat/{split}/{number % 3 * 4}_img_{number}.jpg", number % 3, number
            )
            planes = np.asarray(make_image(number % 3, number, (64, 64))).transpose(2, 0, 1)
            records += struct.pack(">II", number, number % 3 * 4) + planes.tobytes()
        (tmp_path / "binary").mkdir(exist_ok=True)
        (tmp_path / "binary" / file).write_bytes(records)
    expected = {name: {"train": 10, "test": 2} for name in ("cat", "cheetah", "hamster")}
    assert (
        coteach.inspect(tmp_path / "flat")["classes"]
        == coteach.inspect(tmp_path / "binary")["classes"]
        == expected
    )
    source = read_listing(tmp_path / "binary", ReadOptions()).rows[1].source
    assert (
        decode_image(read_bytes(source), 64, source.raw_side).tobytes()
        == make_image(1, 1, (64, 64)).tobytes()
    )
    run = coteach.train(tmp_path / "binary", tmp_path / "run", method="ce", **tiny)
    assert (
        run.evaluate(tmp_path / "flat/testing")["accuracy"]
        == run.evaluate(tmp_path / "binary/test_batch.bin")["accuracy"]
        == 1
    )
    (tmp_path / "binary/test_batch.bin").write_bytes(records[:-1])
    with pytest.raises(coteach.CoteachError, match="12,296 bytes"):
        coteach.inspect(tmp_path / "binary")
