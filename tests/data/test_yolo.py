"""YOLO data: pairing, lists and columns by Ultralytics' rules, and self-contained output."""

import shutil

import pytest
from support.archiving import read_tree, write_archive
from support.boxes import read_boxes, write_files

from coteach import CoteachError
from coteach.data.listing import ReadOptions
from coteach.data.writers import write_dataset
from coteach.data.writers.changes import Change
from coteach.pipeline.read import read_data

BOX, REGION, NAMES = "0.5 0.5 0.5 0.25", (0.25, 0.375, 0.75, 0.625), "names: [no, yes]\n"
FILES = {
    **dict.fromkeys(["images/a/1.png", "images/b/1.png", "images/rejected/1.png", "depth/a/1.png"]),
    **dict.fromkeys(["labels/a/1.txt", "labels/rejected/1.txt", "labels_old/a/1.txt"], f"0 {BOX}"),
    "labels/b/1.txt": f"1 {BOX}",
}
LISTS = "train: lists/a.txt\nval: lists/b.txt"


@pytest.mark.parametrize("is_directory_passed", [False, True])
@pytest.mark.parametrize(
    ("name", "text", "prefix"),
    [
        ("data.yaml", "train: images/a\nval: [images/b]\ntest:", ""),
        ("data.yaml", "train: ../images/a\nvalidation: ../images/b", ""),
        ("data.yaml", "path: {root}\ntrain: {root}/images/a\nval: images/b/1.png", ""),
        ("data.yaml", "path: /content/x\ntrain: /content/x/images/a\nval: images/b", ""),
        ("data.yaml", "path: set\ntrain: images/a\nval: images/b", ""),
        ("cfg/x.yml", "path: ..\ntrain: images/a\nval: images/b", ""),
        ("cfg/x.yml", "path: {root}\ntrain: images/a\nval: images/b", ""),
        ("cfg/x.yml", "train: ../images/a\nval: ../images/b", ""),
        *(
            ("data.yaml", LISTS, prefix)
            for prefix in ("./../", "{root}/", "", "set/", "data/", "/content/x/", "C:\\x\\")
        ),
        ("cfg/x.yml", "train: ../lists/a.txt\nval: ../lists/b.txt", "{root}/"),
    ],
)
def test_the_configuration_decides_and_the_output_is_self_contained(
    name, text, prefix, is_directory_passed, tmp_path
):
    root, out = tmp_path / "set", tmp_path / "clean set"
    lists = {f"lists/{d}.txt": f"{prefix.format(root=root)}images/{d}/1.png\r\n" for d in "ab"}
    write_files(root, FILES | lists | {name: f"{text.format(root=root)}\n{NAMES}"})
    path = root if is_directory_passed else root / name
    boxes = read_boxes(path)
    assert list(boxes.values()) == [("no", "train", REGION), ("yes", "val", REGION)]
    changes = {next(iter(boxes)): Change("yes", "reviewed")}
    write_dataset(read_data(path, ReadOptions()), ReadOptions(), changes, out, True)
    assert not any(str(root).encode() in content for content in read_tree(out).values())
    for _ in ("with the original", "without it"):
        rows = read_data(next(out.rglob("*.y*ml")), ReadOptions()).rows
        assert (rows.labels, rows.splits) == (["yes", "yes"], ["train", "val"])
        assert all(source.path.startswith(str(out)) for source in rows.sources)
        shutil.rmtree(root, ignore_errors=True)


def test_a_configuration_outside_the_data_moves_into_the_output(tmp_path):
    root = write_files(tmp_path / "set", FILES)
    path = write_files(tmp_path, {"my.yaml": f"path: {root}\ntrain: {root}/images/a\n{NAMES}"})
    listing = read_data(path / "my.yaml", ReadOptions())
    write_dataset(listing, ReadOptions(), {}, tmp_path / "out", False)
    assert (tmp_path / "out/my.yaml").read_text() == f"train: {tmp_path}/out/images/a\n{NAMES}"


def test_without_a_configuration_only_paired_label_files_count(tmp_path):
    assert list(read_boxes(write_files(tmp_path, FILES))) == [
        f"images/{directory}/1.png#box1" for directory in ("a", "b", "rejected")
    ]
    write_files(tmp_path, {"valid.txt": "data/images/b/1.png"})
    assert [split for _, split, _ in read_boxes(tmp_path).values()] == ["train", "val", "train"]


@pytest.mark.parametrize(
    ("configuration", "values"),
    [
        ("nc: 1\ntrain: .", BOX),
        (NAMES, f"{BOX} 0.93"),
        (NAMES, "0.25 0.375 0.75 0.375 0.5 0.625"),
        (f"{NAMES}kpt_shape: [2, 3]", f"{BOX} 0.5 0.5 2 0 0 0"),
        (f"{NAMES}kpt_shape: [1, 2]", f"{BOX} 0.5 0.5"),
    ],
)
def test_extra_columns_do_not_move_the_box(configuration, values, tmp_path):
    write_files(tmp_path, {"data.yaml": configuration, "1.png": None, "1.txt": f"0 {values}"})
    assert read_boxes(tmp_path / "data.yaml")["1.png#box1"][2] == REGION


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a/1.txt": f"0 {BOX} 0.5 0.5 2 0.6 0.5 1"}, "neither a box nor a polygon"),
        ({"a/1.txt": "0 0.1 0.1 0.9 0.1 0.5 0.5 0.93"}, "neither a box nor a polygon"),
        ({"a/1.txt": f"0 {BOX} 0.5 0.5 0.6 0.5"}, "may be a polygon or a box with keypoints"),
        ({"a/1.txt": f"0 {BOX} 1 1", "data.yaml": f"{NAMES}kpt_shape: [2, 3]"}, "requires 11"),
        ({"a/1.txt": f"0 {BOX}\n0.5 {BOX}"}, "line 2 of .*1.txt is not a class id"),
        ({"a/1.txt": f"2 {BOX}", "data.yaml": NAMES}, "class id 2, which is not in .*data.yaml"),
        ({"a/1.txt": "", "boxes/1.txt": f"0 {BOX}", "a/2.png": None, "a/1.jpg": None}, "of both"),
        ({"data.yaml": f"nc: 3\n{NAMES}"}, "`nc: 3`, but 2 entries"),
        ({"data.yaml": "names:\n  0: a\n  0: b"}, "'0' twice, in lines 2 and 3"),
        ({"data.yaml": f"train: a\nval: gone\n{NAMES}"}, "'gone' for val, which does not exist"),
        ({"data.yaml": NAMES, "classes.txt": "yes\nno"}, "'no' in .*data.yaml but 'yes' in .*txt"),
        ({"data.yaml": NAMES, "old.yaml": "names: [x]"}, "data.yaml and .*old.yaml differ"),
        (
            {"classes.txt": "x\ny", "a/classes.txt": "y"},
            "'x' in .*classes.txt but 'y' in .*a/class",
        ),
    ],
)
def test_ambiguous_and_contradictory_files_are_refused(files, message, tmp_path):
    with pytest.raises(CoteachError, match=message):
        read_boxes(write_files(tmp_path, {"a/1.png": None, "a/1.txt": f"0 {BOX}"} | files))


def test_label_files_that_the_rule_does_not_pair_are_refused(tmp_path):
    with pytest.raises(CoteachError, match=r"labels/NAME.txt.*not boxes/1.txt"):
        read_boxes(write_files(tmp_path, {"photos/1.png": None, "boxes/1.txt": f"0 {BOX}"}))


def test_pixel_coordinates_are_skipped_with_the_reason(tmp_path):
    write_files(tmp_path, {"1.png": None, "1.txt": "0 1 1 20 20"})
    assert "not fractions" in read_boxes(tmp_path)["1.png#box1"][2]


@pytest.mark.parametrize("name", ["shards", "shards/set.tar"])
def test_a_flat_tar_with_label_files_is_yolo(name, tmp_path):
    files = {"1.png": None, "1.txt": f"0 {BOX}", "2.png": None, "2.txt": f"1 {BOX}"}
    write_archive(tmp_path / "shards/set.tar", read_tree(write_files(tmp_path / "set", files)))
    listing = read_data(tmp_path / name, ReadOptions())
    assert (listing.layout, listing.rows.labels) == ("YOLO boxes", ["0", "1"])
    changes = {listing.rows.names[0]: Change("1", "reviewed")}
    write_dataset(listing, ReadOptions(), changes, tmp_path / "out", False)
    assert read_data(tmp_path / "out", ReadOptions()).rows.labels == ["1", "1"]
