"""Seeded round trips: `write_dataset` changes labels and nothing else, in every format."""

import json
import random

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import CLASSES, read_rows, write_table
from support.boxes import FORMATS, read_boxes, write_files, write_scenes

from coteach.data.dataset import build_dataset
from coteach.data.listing import ReadOptions
from coteach.data.tables.base import OUTPUT_COLUMNS
from coteach.data.writers import write_dataset
from coteach.data.writers.changes import Change
from coteach.pipeline.read import read_data

NAMES = [f"{index}.png" for index in range(6)]
LABEL_VALUES = {
    "text": ["007", "a, b", 'é"'],
    "integer": [3, 1, 20],
    "float": [1.0, 2.5, 3.0],
    "boolean": [True, False],
    "list": [["a"], ["b"], ["c"]],
}
TABLE_FORMATS = ["csv", "tsv", "jsonl", "json", "parquet", "categorical", "label-studio"]


@pytest.fixture
def directory(tmp_path):
    return write_files(tmp_path, dict.fromkeys(NAMES))


def write_records(directory, form, records):
    suffix = {"categorical": "parquet", "label-studio": "json"}.get(form, form)
    path = directory / f"input.{suffix}"
    if form == "label-studio":
        tasks = {}
        for index, record in enumerate(records):
            task = {"id": index, "data": {"image": record["image"]}, "annotations": []}
            choices = {"from_name": "kind", "value": {"choices": [record["label"]]}}
            result = [choices, {"from_name": "note", "value": {"text": [record["note"]]}}]
            annotation = {"id": index, "completed_by": record.get("annotator"), "result": result}
            tasks.setdefault(record["image"], task)["annotations"].append(annotation)
        path.write_text(json.dumps(list(tasks.values())))
    elif suffix == "parquet":
        table = pa.Table.from_pylist(records)
        if form == "categorical":
            table = table.set_column(1, "label", table["label"].dictionary_encode())
        pq.write_table(table, path)
    elif "json" in form:
        path.write_text(
            json.dumps(records) if form == "json" else "\n".join(map(json.dumps, records))
        )
    else:
        pd.DataFrame(records).to_csv(path, sep="," if form == "csv" else "\t", index=False)
    return path


def read_values(path):
    """Return the `repr` of each value by its position, without the columns that are added."""

    def flatten_value(value, position):
        if not isinstance(value, dict | list):
            yield position, repr(value)
            return
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if key not in OUTPUT_COLUMNS:
                yield from flatten_value(item, (*position, key))

    if path.suffix == ".parquet":
        table = pq.read_table(path)
        content = [{field.name: field.type for field in table.schema}, *table.to_pylist()]
    elif "json" in path.suffix:
        content = list(map(json.loads, path.read_text().splitlines()))
    else:
        separator = "," if path.suffix == ".csv" else "\t"
        content = pd.read_csv(path, sep=separator, dtype=str, na_filter=False).to_dict("records")
    return dict(flatten_value(content, ()))


def read_labels(path):
    dataset = build_dataset(read_data(path, ReadOptions()), {})
    labels = (dataset.classes[label] for label in dataset.train.labels)
    return dict(zip(dataset.train.names, labels, strict=True))


def relabel_path(path, changes, name, **arguments):
    out = path.with_stem(name)
    write_dataset(read_data(path, ReadOptions()), ReadOptions(), changes, out, False, **arguments)
    return out


def generate_records(generator, values, annotators):
    return [
        {"image": name, "label": values[index % len(values)]}
        | {"note": generator.choice(["", "1.0", "a;b", 'x\n"y"']), "size": generator.random()}
        | ({"annotator": annotator} if annotator else {})
        for index, name in enumerate(NAMES)
        for annotator in annotators
    ]


@pytest.mark.parametrize("annotators", [[None], [1], [1, 2, 3]], ids=["plain", "one", "votes"])
@pytest.mark.parametrize(
    ("form", "kind"),
    [
        (form, kind)
        for form in TABLE_FORMATS
        for kind in LABEL_VALUES
        if kind == "text" or form in ("csv", "jsonl", "json", "parquet")
    ],
)
def test_a_table_changes_in_one_label_only(form, kind, annotators, directory):
    generator = random.Random(f"{form}{kind}{annotators}")
    records = generate_records(generator, LABEL_VALUES[kind], annotators)
    path = write_records(directory, form, records)
    labels = read_labels(path)
    assert read_values(same := relabel_path(path, {}, "same")) == read_values(path)
    assert read_labels(same) == labels

    index, source = generator.randrange(5), generator.choice(["reviewed", "model-labelled"])
    name, label = NAMES[index], labels[NAMES[index + 1]]
    out = relabel_path(path, {name: Change(label, source)}, "changed")
    if len(annotators) == 1:  # Several votes all stay.
        records[index]["label"] = records[index + 1]["label"]
    assert read_values(out) == read_values(write_records(directory, form, records))
    for written in (out, relabel_path(out, {}, "again")):
        assert read_labels(written) == labels | {name: label}
        assert any(read_data(written, ReadOptions()).rows.reviewed) == (source == "reviewed")
    del labels[name]
    assert read_labels(relabel_path(out, {name: Change("", "reviewed")}, "dropped")) == labels


@pytest.mark.parametrize("form", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("value_type", [int, float, bool])
def test_one_hot_cells_keep_their_type(form, value_type, directory):
    def write_one_hot(labels):
        rows = zip(NAMES, labels, strict=True)
        records = [{"image": n} | {c: value_type(c == x) for c in "abc"} for n, x in rows]
        return write_records(directory, form, records)

    out = relabel_path(write_one_hot("abcabc"), {"0.png": Change("c", "reviewed")}, "out")
    assert read_values(out) == read_values(write_one_hot("cbcabc"))


def test_a_single_annotator_keeps_their_vote(directory):
    rows = [(name, "ab"[index % 2], "ann") for index, name in enumerate(NAMES)]
    path = write_table(directory / "t.csv", rows, ["image", "label", "annotator"])
    out = relabel_path(path, {"0.png": Change("b", "reviewed")}, "out")
    assert [read_rows(out)[0][column] for column in ("label", "annotator_label")] == ["b", "a"]
    row = read_data(out, ReadOptions()).rows[0]
    assert (row.label, row.annotator, row.reviewed) == ("a", "ann", "b")


@pytest.mark.parametrize("delimiter", [",", " "])
def test_votes_without_a_header_stay_and_follow_a_renamed_class(delimiter, directory):
    path = directory / "t.txt"
    path.write_text("0.png a\n0.png b\n0.png b\n1.png a\n1.png a\n".replace(" ", delimiter))
    changes = {"0.png": Change("z", "renamed"), "1.png": Change("b", "reviewed")}
    out = relabel_path(path, changes, "out", renames={"a": "z"})
    assert read_data(out, ReadOptions()).rows.labels == list("zbbzz")
    assert read_labels(out) == {"0.png": "b", "1.png": "b"}


def test_class_directories_get_the_majority_vote(directory):
    write_table(directory / "train.csv", [*(("0.png", vote) for vote in "aab"), ("1.png", "b")])
    out = directory.with_name(f"{directory.name}-out")
    write_dataset(read_data(directory, ReadOptions()), ReadOptions(), {}, out, False)
    assert read_labels(out) == {"a/0.png": "a", "b/1.png": "b"}


@pytest.mark.parametrize("form", FORMATS)
def test_boxes_change_in_one_label_only(form, tmp_path):
    generator, path = random.Random(form), write_scenes(tmp_path / "data", form, False)
    boxes = read_boxes(path)
    name = generator.choice(list(boxes))
    label = generator.choice([other for other in CLASSES if other != boxes[name][0]])
    assert read_boxes(relabel_path(path, {}, "same")) == boxes
    changed = relabel_path(path, {name: Change(label, "reviewed")}, "changed")
    assert read_boxes(changed) == boxes | {name: (label, *boxes[name][1:])}
    dropped = relabel_path(path, {name: Change("", "reviewed")}, "dropped")
    del boxes[name]
    assert list(read_boxes(dropped).values()) == list(boxes.values())
