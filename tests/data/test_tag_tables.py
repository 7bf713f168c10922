"""Reading tables of tags, and writing them back in their own form."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import run_cli, save_image, write_table
from support.boxes import write_scenes

import coteach
from coteach.data.listing import ReadOptions
from coteach.data.readers import read_listing
from coteach.data.writers import write_dataset
from coteach.data.writers.changes import Change

SETS = {"a.png": ["cat", "dog"], "b.png": ["cat"], "c.png": ["dog"], "d.png": ["dog", "fox"]}
SETS |= {"e.png": ["fox"], "f.png": []}
EXPECTED = {name: "; ".join(tags) or "(no tags)" for name, tags in SETS.items()}
TAGS = ["cat", "dog", "fox"]


def write_cells(root, format_cell):
    return write_table(root / "t.csv", [(name, format_cell(tags)) for name, tags in SETS.items()])


def write_parquet(root):
    feature = {"_type": "List", "feature": {"_type": "ClassLabel", "names": TAGS}}
    metadata = {"huggingface": json.dumps({"info": {"features": {"labels": feature}}})}
    table = pa.table(
        {"image": list(SETS), "labels": [list(map(TAGS.index, t)) for t in SETS.values()]}
    )
    pq.write_table(table.replace_schema_metadata(metadata), root / "t.parquet")
    return root / "t.parquet"


def write_text(path, text):
    path.write_text(text)
    return path


def format_task(name, tags):
    result = [{"type": "choices", "from_name": "c", "to_name": "i", "value": {"choices": tags}}]
    return {"data": {"image": name}, "annotations": [{"result": result}]}


def format_cvat_image(name, tags):
    return f'<image name="{name}">' + "".join(f'<tag label="{t}"/>' for t in tags) + "</image>"


FORMS = {
    "spaces": lambda root: write_cells(root, " ".join),
    "semicolons": lambda root: write_cells(root, ";".join),
    "commas": lambda root: write_cells(root, ", ".join),
    "bars": lambda root: write_cells(root, "|".join),
    "python": lambda root: write_cells(root, str),
    "json": lambda root: write_cells(root, json.dumps),
    "one-hot": lambda root: write_table(
        root / "t.csv",
        [(n, *(int(t in tags) for t in TAGS)) for n, tags in SETS.items()],
        ("image", *TAGS),
    ),
    "rows": lambda root: write_table(
        root / "t.csv", [(n, t) for n, tags in SETS.items() for t in tags or [""]]
    ),
    "jsonl": lambda root: write_text(
        root / "t.jsonl", "\n".join(json.dumps({"image": n, "labels": t}) for n, t in SETS.items())
    ),
    "parquet": write_parquet,
    "label-studio": lambda root: write_text(
        root / "t.json", json.dumps([format_task(*i) for i in SETS.items()])
    ),
    "cvat": lambda root: write_text(
        root / "t.xml",
        f"<annotations>{''.join(format_cvat_image(*i) for i in SETS.items())}</annotations>",
    ),
}


@pytest.fixture
def root(tmp_path):
    for seed, name in enumerate(SETS):
        save_image(tmp_path / name, seed=seed)
    return tmp_path


def get_labels(listing):
    return {row.name.split("/")[-1]: row.label for row in listing.rows}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_tags_and_is_written_back(root, form):
    path, options = FORMS[form](root), ReadOptions(multi_label=True if form == "rows" else None)
    listing = read_listing(path, options)
    assert get_labels(listing) == EXPECTED
    changes = {"b.png": "cat; fox", "c.png": "(no tags)", "f.png": "dog"}
    out = root / f"out{path.suffix}".replace("xml", "csv")
    write_dataset(
        listing, options, {n: Change(c, "reviewed") for n, c in changes.items()}, out, False, {}
    )
    assert get_labels(read_listing(out, options)) == EXPECTED | changes
    if form in {"spaces", "semicolons", "commas", "bars"}:
        assert path.read_text().splitlines()[1].replace("dog", "fox")[6:] in out.read_text()


def test_inspect_says_which_kind_it_found(root):
    path = FORMS["spaces"](root)
    inspection = coteach.inspect(path)
    assert inspection["multi_label"]
    assert inspection["classes"] == {"cat": {"train": 2}, "dog": {"train": 3}, "fox": {"train": 2}}
    assert "3 tags" in run_cli("inspect", path).stdout
    assert "5 classes" in run_cli("inspect", path, "--no-multi-label").stdout
    assert not coteach.inspect(FORMS["rows"](root))["multi_label"]


def test_an_empty_one_hot_cell_is_unknown_and_stays_empty(root):
    path = write_table(root / "t.csv", [("a.png", 1, 1, ""), ("b.png", 0, 0, 1)], ("image", *TAGS))
    listing = read_listing(path, ReadOptions())
    assert listing.unknown_tags == {"a.png": {"fox"}}
    change = Change("cat", "reviewed", unknown_tags=frozenset({"fox"}))
    write_dataset(listing, ReadOptions(), {"a.png": change}, root / "out.csv", False, {})
    assert "a.png,1,0,," in (root / "out.csv").read_text()


def test_the_classes_of_boxes_are_tags(tmp_path):
    write_scenes(tmp_path, "voc", is_noisy=False)
    boxes, tags = (coteach.inspect(tmp_path, multi_label=value) for value in (None, True))
    assert list(tags["classes"]) == list(boxes["classes"])
    assert tags["used"] == len(list(tmp_path.rglob("*.xml"))) < boxes["used"]


def test_a_column_named_tags_is_found_beside_others(root):
    rows = [(name, "a note", ";".join(tags)) for name, tags in SETS.items()]
    path = write_table(root / "t.csv", rows, ("image", "note", "tags"))
    assert get_labels(read_listing(path, ReadOptions())) == EXPECTED
