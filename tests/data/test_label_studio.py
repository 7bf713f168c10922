"""Label Studio's exports: the order of annotations, and the names of uploads."""

import json

import pytest
from label_studio_sdk.converter import Converter
from support import read_rows
from support.boxes import read_boxes, write_files

import coteach
from coteach.data.listing import ReadOptions
from coteach.data.writers import write_dataset
from coteach.decisions.table import open_corrections, parse_corrections
from coteach.pipeline.read import read_data

CONFIGURATION = """<View><Image name="image" value="$image"/><TextArea name="note" toName="image"/>
<Choices name="choice" toName="image"><Choice value="a"/><Choice value="b"/></Choices></View>"""
BOX_CONFIGURATION = """<View><Image name="image" value="$image"/><RectangleLabels name="label"
toName="image"><Label value="a"/><Label value="b"/></RectangleLabels></View>"""


def write_export(directory, form, votes):
    """Export one task with Label Studio's SDK. `votes` are annotators and labels, oldest first."""
    times = [f"2025-01-0{day + 1}T00:00:00.000000Z" for day in range(len(votes))]
    annotations = [
        {
            "id": index,
            "created_at": times[index],
            "completed_by": annotator,
            "result": [
                {"from_name": "choice", "value": {"choices": [label]}},
                {"from_name": "note", "value": {"text": ["blurred"]}},
            ],
        }
        for index, (annotator, label) in enumerate(votes)
    ]
    task = {"id": 7, "meta": {"site": "x"}, "data": {"image": "a.png"}, "annotations": annotations}
    path = (
        write_files(directory, {"a.png": None, "export.json": json.dumps([task])}) / "export.json"
    )
    if form == "JSON":
        return path
    converter = Converter(CONFIGURATION, str(directory), download_resources=False)
    converter.convert(str(path), str(directory), form, is_dir=False)
    return directory / ("result.csv" if form == "CSV" else "result.json")


@pytest.mark.parametrize("form", ["JSON", "JSON_MIN", "CSV"])
@pytest.mark.parametrize(
    ("annotators", "labels", "expected"),
    [("111", "aab", "b"), ("12", "ab", "b"), ("12", "ba", "a"), ("123", "aab", "a")],
)
def test_the_newest_annotation_wins_unless_other_annotators_outvote_it(
    form, annotators, labels, expected, tmp_path
):
    path = write_export(tmp_path, form, list(zip(map(int, annotators), labels, strict=True)))
    assert coteach.inspect(path)["classes"][expected] == {"train": 1}
    assert {row.label for row in parse_corrections(open_corrections(path))} == {labels[-1]}


def test_csv_output_keeps_ids_and_other_answers(tmp_path):
    listing = read_data(write_export(tmp_path, "JSON", [(1, "a")]), ReadOptions())
    write_dataset(listing, ReadOptions(), {}, tmp_path / "clean.csv", False)
    (row,) = read_rows(tmp_path / "clean.csv")
    assert (row["id"], row["annotation_id"], row["note"]) == ("7", "0", "blurred")
    assert json.loads(row["meta"]) == {"site": "x"}


@pytest.mark.parametrize("directory", ["/data/upload/1", "http://localhost:8080/data/upload/1"])
def test_renamed_and_percent_encoded_uploads_are_found(directory, tmp_path):
    uploads = {
        "my photo (1).png": "0123abcd-my_photo_1.png",
        "café.png": "0123abcd-caf%C3%A9.png",
        "a+b, 猫.png": "0123abcd-ab_%E7%8C%AB.png",
        "0123abcd-é.png": "0123abcd-%C3%A9.png",
        "x y.png": "0123abcd-x_y.png",
    }
    rows = [{"image": f"{directory}/{upload}", "choice": "a"} for upload in uploads.values()]
    files = dict.fromkeys(f"photos/{name}" for name in [*uploads, "x_y.png"])
    write_files(tmp_path, files | {"export.json": json.dumps(rows)})
    found = read_data(tmp_path / "export.json", ReadOptions()).rows
    assert [row.problem or row.source.path.rpartition("/")[2] for row in found] == [
        *list(uploads)[:-1],
        "could be any of 2 files",
    ]


def test_the_newest_boxes_of_a_coco_export_are_used(tmp_path):
    def build_annotation(day, label):
        value = {"x": 0, "y": 25, "width": 50, "height": 50, "rectanglelabels": [label]}
        result = {"from_name": "label", "value": value, "original_width": 32, "original_height": 32}
        return {"id": day, "created_at": f"2025-01-0{day}T00:00:00Z", "result": [result]}

    task = {
        "id": 1,
        "data": {"image": "/data/upload/1/0123abcd-my_photo.png"},
        "annotations": [build_annotation(1, "a"), build_annotation(2, "b")],
    }
    write_files(tmp_path, {"images/my photo.png": None, "export.json": json.dumps([task])})
    converter = Converter(BOX_CONFIGURATION, str(tmp_path), download_resources=False)
    converter.convert_to_coco(str(tmp_path / "export.json"), str(tmp_path), is_dir=False)
    assert list(read_boxes(tmp_path).values()) == [
        ("b", "train", (0, 0.25, 0.5, 0.75)),
        ("a", "train", "replaced by a newer annotation"),
    ]
