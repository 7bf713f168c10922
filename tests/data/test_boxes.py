"""Detection data: each box a sample, and the same format written back."""

import io
import json

import numpy as np
import pytest
from PIL import ExifTags, Image
from pycocotools.coco import COCO
from support import CLASSES, DATA, needs_data
from support.boxes import FORMATS, format_coco, format_voc, read_boxes, write_files, write_scenes

import coteach
from coteach.data.images import decode_region, make_thumbnail
from coteach.data.listing import ReadOptions
from coteach.data.writers import write_dataset
from coteach.data.writers.changes import Change
from coteach.pipeline.read import read_data


def read_files(root):
    files = (path for path in root.rglob("*") if path.is_file() and path.name != "changes.csv")
    return {path.relative_to(root): path.read_bytes() for path in files}


def test_wrong_classes_are_found_and_nothing_else_changes(tiny, tmp_path):
    noisy, clean = (write_scenes(tmp_path / n, "yolo", n == "noisy") for n in ("noisy", "clean"))
    run = coteach.audit(noisy, tmp_path / "run", **tiny)
    assert {row.image for row in run.suspects} == {f"images/{n}.png#box2" for n in range(0, 30, 4)}
    assert run.relabel(tmp_path / "fixed", threshold=0.5)["model-labelled"] == 8
    assert read_files(tmp_path / "fixed") == read_files(clean)
    with pytest.raises(coteach.CoteachError, match="into background"):
        run.relabel(tmp_path / "other", drop_leaks=True)


@pytest.mark.parametrize("form", FORMATS)
def test_only_the_bytes_of_changed_classes_differ(form, tmp_path):
    noisy, clean = (write_scenes(tmp_path / n, form, n == "noisy") for n in ("noisy", "clean"))
    listing = read_data(noisy, ReadOptions())
    changes = {name: Change(box[0], "reviewed") for name, box in read_boxes(clean).items()}
    for name, applied, expected in (("same", {}, noisy), ("fixed", changes, clean)):
        write_dataset(listing, ReadOptions(), applied, tmp_path / name, False)
        assert read_files(tmp_path / name) == read_files(expected)


def test_a_box_is_shown_in_its_image_and_trained_on_as_a_crop(tiny, tmp_path):
    path = write_scenes(tmp_path / "data", "coco", False) / "annotations/instances.json"
    run = coteach.train(path, tmp_path / "run", method="ce", **tiny)
    assert run.evaluate(path)["accuracy"] == 1 and run.to_dataset()[0][0].size == (32, 32)
    row = next(row for row, found in enumerate(run.labels) if found.image.endswith("#box2"))
    shown = np.asarray(Image.open(io.BytesIO(make_thumbnail(run.findings.get_source(row), 720))))
    assert shown.shape == (64, 128, 3) and shown[15, 60, :2].min() > shown[15, 60, 2] + 40


def test_boxes_that_cannot_be_used_are_skipped_with_the_reason(tmp_path):
    path = write_scenes(tmp_path / "data", "coco", False) / "annotations/instances.json"
    content = json.loads(path.read_text())
    content["annotations"][0]["bbox"], content["annotations"][1]["iscrowd"] = [500, 5, 9, 9], 1
    path.write_text(json.dumps(content))
    (tmp_path / "data/images/5.png").unlink()
    reasons = [item["reason"] for item in coteach.inspect(path)["skipped"]]
    assert sorted(reasons) == ["a crowd, not one object", "an empty box", *["file not found"] * 3]


@needs_data
def test_a_real_voc_download_has_its_splits():
    result = coteach.inspect(DATA / "cells")
    assert list(result["classes"]) == ["Platelets", "RBC", "WBC"] and len(result["splits"]) == 3


def test_the_splits_that_a_format_declares_are_kept(tmp_path):
    voc, yolo = (write_scenes(tmp_path / form, form, False) for form in ("voc", "yolo"))
    (voc / "ImageSets/Main").mkdir(parents=True)
    for name in ("Validation", "trainval", "red_train"):
        (voc / f"ImageSets/Main/{name}.txt").write_text("1\n2\n")
    (yolo / "held.txt").write_text(f"./images/1.png\n{yolo}/images/2.png\n")
    (yolo / "data.yaml").write_text(f"names: {CLASSES}\nval: held.txt\n")
    assert [coteach.inspect(root)["splits"] for root in (voc, yolo)] == [
        {"train": 84, "val": 6}
    ] * 2


QUARTER, EDGES = (0, 0, 0.5, 0.5), (0, 0, 16, 16)
ONE_BOX = [("a.png", 0, EDGES)]


@pytest.mark.parametrize("seed", range(5))
def test_coco_boxes_equal_those_of_pycocotools(seed, tmp_path):
    random = np.random.default_rng(seed)
    image_ids, class_ids, box_ids = (random.permutation(99)[:n].tolist() for n in (6, 3, 20))
    content = {
        "images": [
            {"id": i, "file_name": f"{i % 2}/{i}.png", "width": 32, "height": 32} for i in image_ids
        ],
        "categories": [{"id": i, "name": name} for i, name in zip(class_ids, CLASSES, strict=True)],
        "annotations": [
            {
                "id": i,
                "image_id": int(random.choice(image_ids)),
                "category_id": int(random.choice(class_ids)),
                "bbox": random.uniform(1, 16, 4).tolist(),
                "iscrowd": int(random.random() < 0.2),
            }
            for i in box_ids
        ],
    }
    files = dict.fromkeys(image["file_name"] for image in content["images"])
    path = write_files(tmp_path, files | {"a.json": json.dumps(content)}) / "a.json"
    reference, expected = COCO(path), {}
    for image_id, image in reference.imgs.items():
        for number, box in enumerate(reference.loadAnns(reference.getAnnIds([image_id])), 1):
            x, y, width, height = np.array(box["bbox"]) / 32
            region = pytest.approx((x, y, x + width, y + height), abs=1e-6)
            expected[f"{image['file_name']}#box{number}"] = (
                reference.cats[box["category_id"]]["name"],
                "train",
                "a crowd, not one object" if box["iscrowd"] else region,
            )
    assert read_boxes(path) == read_boxes(tmp_path) == expected


@pytest.mark.parametrize("prefix", ["images\\1/", "..\\..\\media\\upload\\4\\0123abcd-"])
def test_label_studio_coco_paths_and_newest_annotation(prefix, tmp_path):
    content = json.loads(format_coco([("new", 1, EDGES), ("old", 0, EDGES)]))
    for image in content["images"]:
        image["file_name"] = f"{prefix}a.png"
    content["info"] = {"contributor": "Label Studio"}
    write_files(tmp_path, {"images/a.png": None, "result.json": json.dumps(content)})
    assert list(read_boxes(tmp_path).values()) == [
        ("green", "train", QUARTER),
        ("red", "train", "replaced by a newer annotation"),
    ]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"a.json": format_coco(ONE_BOX, images=[{"id": 0, "file_name": n} for n in "ab"])},
            r"id 0 to both images\[0\] and images\[1\]",
        ),
        (
            {"a.json": format_coco(ONE_BOX, categories=[{"id": 0, "name": n} for n in "ab"])},
            r"id 0 to both categories\[0\] and categories\[1\]",
        ),
        ({"a.json": format_coco(ONE_BOX * 2).replace('"id": 1, "i', '"id": 0, "i')}, "both annot"),
        ({"a.json": format_coco([("a.png", 7, EDGES)])}, "undefined category_id 7"),
        (
            {"a.json": format_coco([*ONE_BOX, ("b.png", 1, EDGES)]).replace("b.png", "a.png")},
            "image ids 0 and 1",
        ),
        (
            {"a.json": format_coco([*ONE_BOX, ("a.png", 1, EDGES)]).replace("green", "red")},
            "'red' to the class ids 0 and 1",
        ),
        (
            {
                "train.json": format_coco(ONE_BOX),
                "val.json": format_coco(ONE_BOX).replace("red", "x"),
            },
            "'red' in .*train.json but 'x' in .*val.json",
        ),
        (dict.fromkeys(["x.json", "y.json"], format_coco(ONE_BOX)), "x.json and .*y.json annotate"),
        (dict.fromkeys(["x/a.xml", "y/a.xml"], format_voc()), "x/a.xml and .*y/a.xml annotate"),
        ({"xml/a.xml": format_voc(), "depth/a.png": None}, "may annotate a.png or depth/a.png"),
        (
            {"a.xml": format_voc()} | {f"ImageSets/Main/{s}.txt": "a" for s in ("train", "val")},
            "train.txt and .*val.txt list 'a'",
        ),
        ({"annotations.xml": "<annotations><track/></annotations>"}, "video tracks"),
    ],
)
def test_contradictory_annotations_are_refused(files, message, tmp_path):
    write_files(tmp_path, {name.replace("a.json", "all.json"): c for name, c in files.items()})
    with pytest.raises(coteach.CoteachError, match=message):
        read_boxes(write_files(tmp_path, {"a.png": None}))


def test_voc_pairs_by_path_and_keeps_the_splits_of_nested_ids(tmp_path):
    files = {"ImageSets/Main/train.txt": "cam/7", "ImageSets/Main/val.txt": "drone/7"}
    for name, label in (("cam/7", "red"), ("drone/7", "blue"), ("cam/8", "red"), ("cam/9", "red")):
        files |= {f"Annotations/{name}.xml": format_voc(label), f"depth/{name}.png": None}
        files |= {f"JPEGImages/{name}.png": None, f"Annotations_old/{name}.xml": format_voc("x")}
    del files["JPEGImages/cam/9.png"]
    files["ImageSets/Main/train.txt"] += "\ncam/9"
    assert read_boxes(write_files(tmp_path, files)) == {
        "JPEGImages/cam/7.png#box1": ("red", "train", QUARTER),
        "JPEGImages/cam/8.png#box1": ("red", "train", "not listed in ImageSets/Main"),
        "Annotations/cam/9.xml#box1": ("red", "train", "file not found"),
        "JPEGImages/drone/7.png#box1": ("blue", "val", QUARTER),
    }


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ('<tag label="{}"/>', "table"),
        ('<box label="{}" xtl="0" ytl="0" xbr="9" ybr="9"/>', "CVAT boxes"),
    ],
)
def test_cvat_subsets_are_splits_and_not_classes(shape, layout, tmp_path):
    items = [("default", 0, "red"), ("default", 1, "blue"), ("Test", 0, "blue")]
    images = "".join(
        f'<image name="{n}.png" subset="{s}">{shape.format(c)}</image>' for s, n, c in items
    )
    files = dict.fromkeys(f"images/{subset}/{number}.png" for subset, number, _ in items)
    write_files(tmp_path, files | {"annotations.xml": f"<annotations>{images}</annotations>"})
    result = coteach.inspect(tmp_path)
    assert result == coteach.inspect(tmp_path / "annotations.xml") and result["layout"] == layout
    assert result["classes"] == {"blue": {"train": 1, "test": 1}, "red": {"train": 1, "test": 0}}


def test_cvat_rotated_boxes_and_polygons_give_their_bounds(tmp_path):
    shapes = (
        '<box label="a" xtl="8" ytl="12" xbr="24" ybr="20" rotation="90"/>'
        '<polygon label="a" points="0,0;16,0;8,16"/><mask label="a"/>'
    )
    content = f'<annotations><image name="a.png">{shapes}</image></annotations>'
    boxes = read_boxes(write_files(tmp_path, {"a.png": None, "annotations.xml": content}))
    assert [region for _, _, region in boxes.values()] == [
        (0.375, 0.25, 0.625, 0.75),
        QUARTER,
        "the CVAT shape 'mask' is not supported",
    ]


def test_annotations_outrank_directory_names_unless_they_are_few(tmp_path):
    names = [f"{site}/{number}" for site in ("kitchen", "street") for number in range(4)]
    write_files(tmp_path, dict.fromkeys(f"{name}.png" for name in names))
    write_files(tmp_path, {"street/0.xml": format_voc()})
    assert coteach.inspect(tmp_path)["layout"] == "class folders"
    write_files(tmp_path, {f"{name}.xml": format_voc() for name in names})
    assert coteach.inspect(tmp_path)["layout"] == "Pascal VOC boxes"
    assert list(coteach.inspect(tmp_path, class_depth=1)["classes"]) == ["kitchen", "street"]


def encode_rotated_image(orientation, image_format="PNG"):
    """Return a black 64x32 image with a white box, and the box's stored and upright edges."""
    image, exif, buffer = Image.new("L", (64, 32)), Image.Exif(), io.BytesIO()
    image.paste(255, (8, 0, 24, 8))
    exif[ExifTags.Base.Orientation] = orientation
    image.save(buffer, image_format, exif=exif, lossless=True, quality=100)
    upright = decode_region(buffer.getvalue(), 64, 0, (), "").point(lambda v: 255 * (v > 128))
    return buffer.getvalue(), {"stored": (8, 0, 24, 8), "upright": upright.getbbox()}


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_crop_of_a_rotated_photo_is_correct_or_skipped(orientation, image_format, tmp_path):
    content, edges = encode_rotated_image(orientation, image_format)
    upright_size = (32, 64) if orientation > 4 else (64, 32)
    expected = tuple(np.divide(edges["upright"], upright_size * 2))
    for frame, size in [
        *(("stored", size) for size in [(64, 32), (0, 0)]),
        *(("upright", size) for size in [upright_size, (64, 32), (0, 0)]),
    ]:
        write_files(tmp_path, {"a.jpg": content, "a.xml": format_voc("a", edges[frame], size)})
        assert read_boxes(tmp_path, box_orientation=frame)["a.jpg#box1"][2] == expected
        region = read_boxes(tmp_path)["a.jpg#box1"][2]
        is_decidable = (
            orientation == 1 or size == (32, 64) or max(edges[frame]) > 32 < 8 * orientation
        )
        assert region == expected if is_decidable else "set box_orientation" in region


def test_one_decidable_photo_decides_for_the_others(tmp_path):
    content, edges = encode_rotated_image(6)
    boxes = [("a.png", 0, edges["stored"]), ("b.png", 0, (48, 0, 64, 8))]
    files = {"a.png": content, "b.png": content, "all.json": format_coco(boxes, (64, 32))}
    assert read_boxes(write_files(tmp_path, files))["a.png#box1"][2] == (0.75, 0.125, 1, 0.375)


def test_a_declared_size_must_have_the_aspect_ratio_of_the_image(tmp_path):
    files = {"a.xml": format_voc(size=(64, 64)), "b.xml": format_voc(size=(64, 32))}
    write_files(tmp_path, files | {"a.png": None, "b.png": None})
    resized, mismatched = (region for _, _, region in read_boxes(tmp_path).values())
    assert resized == (0, 0, 0.25, 0.25) and "64x32 does not match the image's 32x32" in mismatched
    assert coteach.inspect(tmp_path, box_orientation="upright")["used"] == 2
