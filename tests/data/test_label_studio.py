"""Label Studio's exports: the order of annotations, and the names of uploads."""

import json

import pandas as pd
import pytest
from support import read_rows
from support.boxes import write_files

import coteach
from coteach.data.corrections import open_corrections, parse_corrections
from coteach.data.listing import ReadOptions
from coteach.data.writers import write_dataset
from coteach.pipeline.read import read_data


def write_export(directory, form, votes):
    """Export one task as Label Studio does. `votes` are annotators and labels, oldest first."""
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
    rows = [
        {"image": "a.png", "id": 7, "choice": label, "annotator": annotator}
        | {"annotation_id": index, "created_at": times[index]}
        for index, (annotator, label) in enumerate(votes)
    ][::-1]
    name, content = {
        "json": ("export.json", json.dumps([task])),
        "json-min": ("export.json", json.dumps(rows)),
        "csv": ("export.csv", pd.DataFrame(rows).to_csv(index=False)),
    }[form]
    return write_files(directory, {"a.png": None, name: content}) / name


@pytest.mark.parametrize("form", ["json", "json-min", "csv"])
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
    listing = read_data(write_export(tmp_path, "json", [(1, "a")]), ReadOptions())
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
