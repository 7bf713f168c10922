"""Data sets laid out as they are published."""

import json
import re
import shlex

import openpyxl
import pytest
from PIL import Image
from support import make_image, run_cli, save_image, write_table
from support.tables import write_hugging_face_table

import coteach
from coteach.data.listing import ReadOptions
from coteach.data.readers import read_listing


@pytest.fixture(autouse=True)
def enter_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_images(root, pattern, count=6):
    """`pattern` may hold a number `n` and a class `c`. Returns (file name, class) pairs."""
    classes = [["oak", "elm"][n % 2] for n in range(count)]
    return [
        (save_image(root / pattern.format(n=n, c=c), n % 2, n).name, c)
        for n, c in enumerate(classes)
    ]


def count_images(data=".", **options):
    result = coteach.inspect(data, **options)
    assert result["refusal"] is None
    return sorted(result["classes"]), result["splits"]


@pytest.mark.parametrize(
    ("training", "other", "split"),
    [
        ("training_set/{c}", "test_set/{c}", "test"),
        ("train2017/{c}", "val2017/{c}", "val"),
        ("seg_train/seg_train/{c}", "seg_test/seg_test/{c}", "test"),
        ("archive/TrainImages/{c}", "archive/ValidImages/{c}", "val"),
        ("Train/Train/{c}", "Test/Test/{c}", "test"),
        ("train/{c}/images", "val/images", "val"),
        ("{c}/train", "{c}/test", "test"),
        ("trainset/{c}", "testset/{c}", "test"),
        ("training_data/{c}", "test/{c}", "test"),
        ("Training/{c}", "PublicTest/{c}", "test"),
        ("hands/{c}", "hands-test-set/{c}", "test"),
    ],
)
def test_split_directories(tmp_path, training, other, split):
    save_images(tmp_path, training + "/{n}.png")
    save_images(tmp_path, other + "/{n}.png", 4)
    assert count_images() == (["elm", "oak"], {"train": 6, split: 4})


def test_a_split_word_in_a_class_name(tmp_path):
    for name in ("train_station", "test_tube", ".22"):
        save_images(tmp_path, name + "/{n}.png", 2)
    assert count_images() == ([".22", "test_tube", "train_station"], {"train": 6})


@pytest.mark.parametrize(
    "names", [("train_images", "test_images"), ("images", "annotations"), ("train2017", "val2017")]
)
def test_top_directories_are_not_classes(tmp_path, names):
    for name in names:
        save_images(tmp_path, name + "/{n}.png")
    assert re.search("no class directories|no labelled", run_cli("inspect", ".", ok=False).stderr)


def test_a_refusal_prints_a_command_that_works(tmp_path):
    rows = save_images(tmp_path, "images/{c}_{n}.jpg")
    save_images(tmp_path, "annotations/trimaps/{c}_{n}.png")
    (tmp_path / "about.txt").write_text("Some trees\n")
    (tmp_path / "annotations/list.txt").write_text(
        "#Image CLASS ID\n" + "".join(f"{n[:-4]} {c} 1\n" for n, c in rows)
    )
    command = run_cli("inspect", ".", ok=False).stderr.partition("coteach train ")[2]
    assert json.loads(run_cli("inspect", "--json", *shlex.split(command)).stdout)["used"] == 6


def test_a_table_for_each_split(tmp_path):
    write_table(tmp_path / "train.csv", save_images(tmp_path, "train_images/{n}.png"))
    write_table(
        tmp_path / "test.csv",
        [[n] for n, _ in save_images(tmp_path, "test_images/{n}.png", 4)],
        ["image"],
    )
    write_table(tmp_path / "sample_submission.csv", [("0.png", "oak")])
    assert count_images() == (["elm", "oak"], {"train": 6, "test": 4})
    assert all(
        f"{row.split}_images" in row.source.path
        for row in read_listing(tmp_path, ReadOptions()).rows
    )


@pytest.mark.parametrize(
    ("training", "other", "split"),
    [
        ("cifar10-train", "cifar10-test", "test"),
        ("train0", "test0", "test"),
        ("train-00000-of-00001", "eval-00000-of-00001", "test"),
        ("default/train/0000", "default/validation/0000", "val"),
    ],
)
def test_shard_names(tmp_path, training, other, split):
    for name, count in ((training, 12), (other, 6)):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write_hugging_face_table(tmp_path / f"{name}.parquet", count)
    assert count_images()[1] == {"train": 12, split: 6}


@pytest.mark.parametrize("table", ["trainLabels.csv", "labels.csv"])
def test_a_missing_file_is_never_borrowed(tmp_path, table):
    rows = save_images(tmp_path, "train/{n}.png")
    save_images(tmp_path, "test/{n}.png", 9)
    (tmp_path / "train/2.png").unlink()
    listing = read_listing(
        write_table(tmp_path / table, [(n[:-4], c) for n, c in rows]), ReadOptions()
    )
    assert [row.problem or row.source.path.split("/")[-2] for row in listing.rows] == [
        *("train", "train", "file not found", "train", "train", "train")
    ]


def test_two_candidate_directories_need_the_setting(tmp_path):
    write_table(tmp_path / "t.csv", save_images(tmp_path, "small/{n}.png"))
    save_images(tmp_path, "large/{n}.png")
    assert "--image-directory" in run_cli("inspect", "t.csv", ok=False).stderr
    assert "6 used" in run_cli("inspect", "t.csv", "--image-directory", "large").stdout


@pytest.mark.parametrize(
    ("table", "directory", "cell"),
    [
        ("Set/t.csv", "Set/train", "Set/train/{}"),
        ("annotations/t.csv", "images", "{}"),
        ("t.csv", "photos", "/data/upload/1/3fa85f64-{}"),
        ("t.csv", "my photos", "/data/local-files/?d=my%20photos/{}"),
    ],
)
def test_paths_as_tools_write_them(tmp_path, table, directory, cell):
    rows = save_images(tmp_path, directory + "/{n}.png")
    (tmp_path / table).parent.mkdir(exist_ok=True)
    assert count_images(write_table(tmp_path / table, [(cell.format(n), c) for n, c in rows]))[
        1
    ] == {"train": 6}


def write_labels(directory, labels):
    names = [name for name, _ in save_images(directory, "{n}.png", 2 * len(labels))]
    return write_table(directory / "t.csv", zip(names, 2 * labels, strict=True))


@pytest.mark.parametrize(
    ("labels", "classes", "unlabelled"),
    [
        (["1", "1.0", "2", "2.5"], ["1", "2", "2.5"], 0),
        (["0.0", "1.0", "nan", "#DIV/0!"], ["0.0", "1.0"], 4),
        (["1", "1.000e+00", "１", "1e5"], ["1", "1e5"], 0),
        (["naan", "nan", "no_label", "_unlabeled"], ["naan", "nan"], 4),
        (['["fern"]', "fern", "['moss']", "[]"], ["fern", "moss"], 2),
        (
            ["speed limit 20", "speed limit 30", "stop"],
            ["speed limit 20", "speed limit 30", "stop"],
            0,
        ),
        (["orange", "juice", "orange juice"], ["juice", "orange", "orange juice"], 0),
        (list("AaBbCc"), list("ABCabc"), 0),
    ],
)
def test_what_a_cell_means(tmp_path, labels, classes, unlabelled):
    result = coteach.inspect(write_labels(tmp_path, labels))
    assert (sorted(result["classes"]), result["unlabelled"]) == (classes, unlabelled)


def test_case_can_be_kept_apart_on_request(tmp_path):
    table = write_labels(tmp_path, ["Polish", "polish", "other"])
    assert "3 classes" in run_cli("inspect", table, "--case-sensitive").stdout


@pytest.mark.parametrize("names", ["xmin ymin xmax ymax", "xtl ytl xbr ybr", "x_min y_min w h"])
def test_boxes_are_not_votes(tmp_path, names):
    rows = [(n, c, 0, 0, 9, 9) for n, c in 2 * save_images(tmp_path, "{n}.png")]
    with pytest.raises(coteach.CoteachError, match="boxes"):
        coteach.inspect(
            write_table(tmp_path / "t.csv", rows, ["filename", "class", *names.split()])
        )


def test_is_valid_is_a_split(tmp_path):
    rows = [(*row, n < 2) for n, row in enumerate(save_images(tmp_path, "{n}.png"))]
    table = write_table(tmp_path / "t.csv", rows, ["path", "tree", "is_valid"])
    assert count_images(table) == (["elm", "oak"], {"train": 4, "val": 2})


@pytest.mark.parametrize("name", ["t.csv", "t.txt", "t.xlsx"])
def test_tables_without_a_header(tmp_path, name):
    rows = save_images(tmp_path, "images/a {n}.png")
    if name == "t.xlsx":
        workbook = openpyxl.Workbook()
        for row in rows:
            workbook.active.append(row)
        workbook.save(name)
    else:
        (tmp_path / name).write_text(
            "".join((", " if name == "t.csv" else " ").join(row) + "\n" for row in rows)
        )
    assert count_images(name) == (["elm", "oak"], {"train": 6})


def test_a_workbook_with_a_title_and_merged_labels(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [
        ["Survey"],
        [],
        ["File", "Class"],
        *sorted(save_images(tmp_path, "{n}.png"), key=lambda r: r[1]),
    ]:
        workbook.active.append(row)
    workbook.active.merge_cells("B4:B6")
    workbook.save("t.xlsx")
    assert coteach.inspect("t.xlsx")["classes"] == {"elm": {"train": 3}, "oak": {"train": 3}}


def test_nothing_vanishes(tmp_path):
    save_images(tmp_path, "{c}/{n}.png")
    make_image(0, 50).save("oak/a.jpg")
    Image.new("L", (32, 32)).save("oak/a.png")
    make_image(0, 51).save("oak/b.tga")
    make_image(0, 52).save("oak/no-extension", "JPEG")
    save_image(tmp_path / "oak/.hidden/c.png")
    (tmp_path / "ash").symlink_to("unmounted")
    result = coteach.inspect(".")
    assert result["used"] == 8
    assert {item["image"]: item["reason"].split()[-1] for item in result["skipped"]} == {
        "ash": "link",
        "oak/.hidden/c.png": "hidden",
        "oak/a.png": "mask",
        "oak/b.tga": "supported",
    }


def test_two_splits_linked_to_one_directory_are_leaks(tmp_path, clean_photos, tiny):
    (tmp_path / "data").mkdir()
    for split in ("train", "val"):
        (tmp_path / "data" / split).symlink_to(clean_photos)
    assert (
        "Every val image has a copy"
        in coteach.train("data", method="ce", epochs=1, **tiny).summary()
    )


def test_a_wrapped_data_set_beside_its_test_images(tmp_path):
    for pattern in (
        "Leaves/Leaves/train/{c}/{n}.png",
        "Leaves/Leaves/valid/{c}/{n}.png",
        "test/test/{n}.png",
    ):
        save_images(tmp_path, pattern)
    assert count_images() == (["elm", "oak"], {"train": 6, "val": 6, "test": 6})


def test_variants_of_one_data_set_are_refused_with_both_readings(tmp_path):
    for name in ("colour/ash", "colour/yew", "colour/fir", "grey/ash", "grey/yew", "grey/fir"):
        save_images(tmp_path, name + "/{n}.png", 2)
    error = run_cli("inspect", ".", ok=False).stderr
    assert f"coteach train {tmp_path}/colour;" in error and "--class-depth 1" in error
    assert count_images(class_depth=1)[0] == ["colour", "grey"]
    assert count_images(class_depth=2)[0] == ["ash", "fir", "yew"]


def test_numbered_directories_are_classes_unless_a_table_disagrees(tmp_path):
    rows = [
        (save_image(tmp_path / f"part_{n // 6}/{n}.png", 0, n).stem, "ab"[n % 2]) for n in range(12)
    ]
    write_table(tmp_path / "metadata.csv", rows)
    assert "metadata.csv" in run_cli("inspect", ".", ok=False).stderr
    write_table(tmp_path / "metadata.csv", [(name, int(name) // 6) for name, _ in rows])
    assert count_images()[0] == ["part_0", "part_1"]


def test_a_directory_of_masks_is_skipped_and_a_class_called_mask_is_not(tmp_path):
    for name in ("mask", "no_mask"):
        save_images(tmp_path, name + "/images/{n}.png")
    (tmp_path / "no_mask/masks").mkdir()
    Image.new("L", (32, 32)).save("no_mask/masks/0.png")
    assert count_images() == (["mask", "no_mask"], {"train": 12})


@pytest.mark.parametrize(("table", "training_count"), [("train.csv", 0), ("labels.csv", 3)])
def test_training_labels_never_attach_to_test_images(tmp_path, table, training_count):
    save_images(tmp_path, "train/{n}.png", training_count)
    listing = read_listing(
        write_table(tmp_path / table, save_images(tmp_path, "test/{n}.png", 8)), ReadOptions()
    )
    assert listing.rows.problems.count("") == training_count


@pytest.mark.parametrize(
    ("column", "cells"),
    [("Usage", ["Training", "PublicTest"]), ("data set", ["train", "test"]), ("is_train", [1, 0])],
)
def test_split_columns(tmp_path, column, cells):
    rows = [(*row, cells[n // 4]) for n, row in enumerate(save_images(tmp_path, "{n}.png"))]
    assert count_images(write_table(tmp_path / "t.csv", rows, ["image", "label", column]))[1] == {
        "train": 4,
        "test": 2,
    }
