import csv
import io

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image
from support import (
    CLASSES,
    DATA,
    have_same_weights,
    make_image,
    needs_data,
    read_rows,
    save_image,
    write_table,
)
from support.tables import write_hugging_face_table

import coteach
from coteach.data.listing import ReadOptions
from coteach.data.readers import read_listing
from coteach.decisions.decision import Decision
from coteach.decisions.table import CorrectionsFormatter, open_corrections, parse_corrections

CLEAN = "image,label\nimg/007.png,cat\nimg/b.png,dog\n"


@pytest.fixture
def read(tmp_path):
    for name in ("007", "b", "c"):
        save_image(tmp_path / f"img/{name}.png")

    def rows(text, name="t.csv", **options):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        listing = read_listing(tmp_path / name, ReadOptions(**options))
        return [
            (row.problem or row.source.path.removeprefix(f"{tmp_path}/"), row.label)
            for row in listing.rows
        ]

    return rows


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n,\n\n"),
        "Our labels, March, final\n\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("image,label", " Image ,LABEL"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("/", "\\"),
        CLEAN.replace("img/", "C:\\data\\img\\"),
        "id,class\n007,cat\nb,dog",
        "id,File Name,category\n1,007.PNG,cat\n2,b.png,dog",
        "path,cat,dog\nimg/007.png,1,0\nimg/b.png,0,1",
    ],
)
def test_a_table_as_people_save_it(read, text):
    assert read(text) == [("img/007.png", "cat"), ("img/b.png", "dog")]


def test_json_lines(read):
    text = '{"file_name": "007", "label": 1}\n\n{"file_name": "b", "label": "x"}\n'
    text += '{"file_name": "c", "label": null}'
    assert read(text, "t.jsonl") == [("img/007.png", "1"), ("img/b.png", "x"), ("img/c.png", "")]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_names_the_setting(read, encoding):
    content = CLEAN.replace("cat", "café").encode(encoding)
    with pytest.raises(coteach.CoteachError, match="not UTF-8.*set encoding"):
        read(content)
    assert read(content, encoding=encoding)[0][1] == "café"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,label,class\nb,x,y", "set label_column to one of 'image', 'label', 'class'"),
        ("image,path,label\nb,b,x", "set image_column"),
        ("image,breed,is_valid,verified\nb,pug,1,0\nc,lab,0,0", "set label_column"),
        ("image,label\nb,cat,dog", "more cells than the header"),
        ('image,label\nb,"cat\nc,dog\n', "quotes"),
        ("image,label\n", "no rows"),
        ("", "empty"),
    ],
)
def test_refusals(read, text, message):
    with pytest.raises(coteach.CoteachError, match=message):
        read(text)


@pytest.mark.parametrize(
    "rows", ["cat,dog\nb,1,1", "label\nb,\"['cat', 'dog']\"", "label\nb,['cat' 'dog']"]
)
def test_tags_are_refused_where_one_class_is_required(read, rows):
    assert read(f"image,{rows}")[0][1] == "cat; dog"
    with pytest.raises(coteach.CoteachError, match="'b' has several labels"):
        read(f"image,{rows}", multi_label=False)


def test_a_missing_file_is_not_replaced_by_its_homonym_in_another_split(read, tmp_path):
    for name in ("train/1", "train/2", "train/3", "test/1", "test/2", "test/3", "test/4"):
        save_image(tmp_path / f"{name}.png")
    found = [path for path, _ in read("id,label\n1,a\n2,a\n3,b\n4,b", "train.csv")]
    assert found == ["train/1.png", "train/2.png", "train/3.png", "file not found"]


def test_labels_are_text_spellings_merge_and_rows_vote(tmp_path):
    labels = ["None", "NA", "null", "cat", "cat", "Cat ", ""]
    rows = [
        (save_image(tmp_path / f"{n}.png").name, label, "train") for n, label in enumerate(labels)
    ]
    rows += [
        ("0.png", "NA", "train"),
        ("./0.png", "NA", ""),
        ("gone.png", "NA", ""),
        (save_image(tmp_path / "v.png").name, "NA", "Valid"),
    ]
    result = coteach.inspect(write_table(tmp_path / "t.csv", rows, ["image", "label", "split"]))
    assert {name: counts["train"] for name, counts in result["classes"].items()} == {
        "cat": 3,
        "NA": 2,
        "None": 0,
        "null": 1,
    }
    assert result["merged_spellings"] == {"cat": ["cat", "Cat"]}
    assert (result["unlabelled"], result["with_several_votes"], result["splits"]["val"]) == (
        1,
        1,
        1,
    )
    assert result["skipped"] == [{"image": "gone.png", "reason": "file not found"}]


def test_ids_as_labels_are_caught_before_any_features(tmp_path):
    table = write_table(
        tmp_path / "t.csv", [(save_image(tmp_path / f"{n}.png").name, n) for n in range(30)]
    )
    with pytest.raises(coteach.CoteachError, match="look like unique ids"):
        coteach.train(table, tmp_path / "run", backbone="never loaded")


def test_embedded_images_through_every_command(tmp_path, tiny, finetune):
    table = write_hugging_face_table(tmp_path / "t.parquet")
    run = coteach.train(table, tmp_path / "run", method="ce", **tiny)
    assert run.classes == CLASSES and len({row.image for row in run.labels}) == 45
    assert run.labels[-1][:3] == ("t.parquet#0", "", "red")
    assert [p.label for p in run.predict(table)][2:8] == ["blue", "red", "green"] * 2
    assert (run.evaluate(table)["count"], run.evaluate(table)["unlabelled"]) == (44, 1)
    write_table(
        run.directory / "corrections.csv",
        [("t.parquet#1", "green", ""), ("1.png", "", "drop")],
        ["image", "label", "action"],
    )
    run.relabel(tmp_path / "new.parquet", threshold=0.6)
    new = pq.read_table(tmp_path / "new.parquet").slice(0, 3).to_pydict()
    assert (new["label"], new["extra"]) == ([0, 1, 0], [0, 1, 3])
    assert new["label_source"] == ["model-labelled", "reviewed", "given"]
    tuned = coteach.train(table, tmp_path / "tuned", history=False, **finetune | {"epochs": 1})
    assert tuned.record.data.images["train"] == 45


def test_a_directory_of_shards(tmp_path):
    write_hugging_face_table(tmp_path / "train-00000-of-00001.parquet")
    write_hugging_face_table(tmp_path / "test-00000-of-00001.parquet", 9)
    assert coteach.inspect(tmp_path)["splits"] == {"train": 45, "test": 9}


def test_a_frame_of_paths_or_images(photos, finished_run, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(photos)
    names = sorted(path.relative_to(photos).as_posix() for path in photos.glob("*/*"))
    frame = pd.DataFrame({"image": names, "label": [name.split("/")[0] for name in names]})
    run = coteach.audit(frame, tmp_path / "run", **tiny)
    assert sorted(pd.DataFrame(run.labels)["image"]) == names and "srcdoc" in run._repr_html_()
    images = pd.DataFrame(
        {"image": pd.Series([make_image(2, 500), make_image(0, 500)], dtype=object)}
    )
    assert [p.label for p in coteach.load(finished_run).predict(images)] == ["blue", "red"]


def test_groups_and_votes_reach_the_report(photos, tiny, tmp_path):
    rows = [(str(path), path.parent.name, path.name[:3]) for path in sorted(photos.glob("*/*"))]
    rows += [
        (rows[0][0], "red", rows[0][2]),
        (str(save_image(tmp_path / "new.png", 2, 777)), "", ""),
    ]
    table = write_table(tmp_path / "t.csv", rows, ["image", "label", "patient"])
    run = coteach.audit(table, tmp_path / "run", group_column="patient", **tiny)
    page = (run.directory / "report.html").read_text()
    assert "<bdi>blue</bdi> ×1, <bdi>red</bdi> ×1" in page and "Unlabelled images</h2>" in page
    assert read_rows(run.directory / "labels.csv")[-1]["suggested"] == "blue"


names = (
    st.text(st.sampled_from("ab=+-@'\",;\\é<1 "), min_size=1, max_size=6)
    .map(str.strip)
    .filter(bool)
)


@given(st.dictionaries(names, names))
def test_corrections_survive_the_round_trip_and_are_never_formulas(tmp_path, labels):
    decisions = [Decision(image, label) for image, label in labels.items()]
    (tmp_path / "c.csv").write_text(text := CorrectionsFormatter().format_table(decisions))
    assert parse_corrections(open_corrections(tmp_path / "c.csv")) == decisions
    cells = [cell for row in csv.reader(io.StringIO(text)) for cell in row]
    assert all(not cell.startswith(tuple("=+-@")) or cell[1:].isdigit() for cell in cells)


@given(
    st.lists(names, min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n"]),
)
def test_any_labels_survive_any_dialect(read, labels, delimiter, newline):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator=newline).writerows(
        [("image", "label"), *(("b", x) for x in labels)]
    )
    assert read(buffer.getvalue()) == [("img/b.png", label) for label in labels]


@needs_data
def test_the_clothing_publishers_own_table():
    result = coteach.inspect(DATA / "clothing/images.csv")
    assert (result["used"], len(result["skipped"])) == (5398, 5)


def test_a_hugging_face_data_set(photos, tiny, tmp_path):
    import datasets

    paths = sorted(photos.glob("*/*"))
    kinds = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=CLASSES))
    columns = {
        "image": list(map(str, paths)),
        "label": [CLASSES.index(p.parent.name) for p in paths],
    }
    splits = datasets.Dataset.from_dict(columns, kinds).train_test_split(20, seed=0)
    run = coteach.train(splits, tmp_path / "run", method="ce", **tiny)
    assert run.classes == CLASSES and run.record.data.images == {"train": 100, "val": 0, "test": 20}
    assert run.evaluate(splits["test"])["accuracy"] == run.record.metrics.test_accuracy > 0.5


def test_what_pandas_users_hold(photos, finished_run, tmp_path):
    paths = [str(photos / name) for name in ("red/0-1.png", "blue/2-1.png")]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.ExposureTime] = 0.01
    Image.open(paths[0]).save(tmp_path / "camera.jpg", exif=exif)
    images = pd.Series([Image.open(tmp_path / "camera.jpg"), Image.open(paths[1])], dtype=object)
    frame = pd.DataFrame({"image": paths, "meta": [{"a": 1}, {"b": [2]}], "n": 1})
    for data in (
        pd.Series(paths, [7, 3], name="x"),
        images,
        pd.concat([frame, frame], axis=1),
        np.array(paths),
    ):
        assert [p.label for p in coteach.load(finished_run).predict(data)] == ["red", "blue"]


def test_row_order_changes_nothing(photos, tiny, tmp_path):
    paths = sorted(photos.glob("*/*"))
    rows = [(str(p), CLASSES[int(p.name[0])]) for p in paths] + [
        (str(p), p.parent.name) for p in paths
    ]
    settings = tiny | {"epochs": 2, "stage2_epochs": 2}
    runs = [
        coteach.train(write_table(tmp_path / f"{n}.csv", order), tmp_path / str(n), **settings)
        for n, order in enumerate([rows, rows[::-1]])
    ]
    assert runs[0].labels == runs[1].labels and have_same_weights(*(run.directory for run in runs))
