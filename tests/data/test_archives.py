"""Zip files, tar files and WebDataset shards, read in place."""

import io
import json
import shutil
import struct
import tarfile
import zipfile

import pytest
from support import CLASSES, read_rows
from support.archiving import (
    encode_png,
    make_class_files,
    make_samples,
    read_tree,
    write_archive,
    write_legacy_archive,
)

import coteach
from coteach.config import limits
from coteach.data.images import make_thumbnail
from coteach.data.listing import ReadOptions
from coteach.data.sources import read_bytes
from coteach.data.sources.store import Store
from coteach.data.writers import write_dataset
from coteach.data.writers.changes import Change
from coteach.pipeline.read import read_data

both_formats = pytest.mark.parametrize("suffix", [".zip", ".tar"])


def list_skipped(path):
    return {item["image"]: item["reason"] for item in coteach.inspect(path)["skipped"]}


def make_table(files):
    lines = [f"{name.removeprefix('images/')},{name.split('/')[1]}\n" for name in files]
    return "".join(["image,label\n", *lines]).encode()


@both_formats
def test_an_archive_gives_the_run_of_its_directory(
    suffix, photos, planted, finished_run, tiny, tmp_path, monkeypatch
):
    path = write_archive(tmp_path / f"photos{suffix}", read_tree(photos))
    monkeypatch.chdir(tmp_path)
    run, expected = coteach.audit(path.name, **tiny), coteach.load(finished_run)
    assert run.directory == tmp_path / "runs/photos"
    assert read_rows(run.directory / "labels.csv") == read_rows(finished_run / "labels.csv")
    assert expected.evaluate(path)["accuracy"] == expected.evaluate(photos)["accuracy"]
    name = min(planted)
    one, *_ = predictions = expected.predict([path / name, path / "red", photos / name])
    assert one[1:] == predictions[-1][1:] and len(predictions) == 42

    run.relabel(tmp_path / "clean", threshold=0.5)
    written = read_tree(tmp_path / "clean")
    assert written[f"{CLASSES[int(name.split('/')[1][0])]}/{name.split('/')[1]}"] == (
        (photos / name).read_bytes()
    )
    assert len(written) == 121

    # A stored run reads its images by their offsets, and must notice that those have moved.
    write_archive(path, dict(reversed(read_tree(photos).items())))
    Store().activate()
    for row in range(len(run.findings)):
        content = (photos / run.findings.get_cell("image", row)).read_bytes()
        assert read_bytes(run.findings.get_source(row)) == content


@both_formats
def test_every_layout_is_read_inside_an_archive(suffix, tmp_path):
    files = make_class_files(prefix="images/")
    stems = {name: name.rpartition("/")[2].removesuffix(".png") for name in files}
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>20</xmax><ymax>20</ymax></bndbox>"
    coco = {
        "images": [{"id": n, "file_name": name} for n, name in enumerate(files)],
        "categories": [{"id": n, "name": name} for n, name in enumerate(CLASSES)],
        "annotations": [
            {"image_id": n, "category_id": n // 2, "bbox": [1, 1, 9, 9]} for n in range(6)
        ],
    }
    voc = "<annotation><object><name>{}</name>" + box + "</object></annotation>"
    flat = {f"images/{stems[name]}.png": content for name, content in files.items()}
    layouts = {
        "splits": make_class_files(2, "set/train/") | make_class_files(1, "set/test/", 9),
        "table": files | {"meta/labels.csv": make_table(files)},
        "coco": flat
        | {"annotations/train.json": json.dumps(coco).encode()}
        | {name: files[name] for name in files},
        "voc": flat | {f"labels/{s}.xml": voc.format(s[0]).encode() for s in stems.values()},
        "yolo": flat
        | {f"labels/{s}.txt": f"{s[0]} .5 .5 .4 .4".encode() for s in stems.values()}
        | {"data.yaml": b"names: [red, green, blue]\ntrain: images"},
    }
    for layout, members in layouts.items():
        for name, content in members.items():
            (tmp_path / layout / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / layout / name).write_bytes(content)
        archive = write_archive(tmp_path / f"{layout}{suffix}", members)
        inner = {"table": "meta/labels.csv", "coco": "annotations/train.json"}.get(layout, "")
        result = coteach.inspect(archive / inner, decode_all=True)
        assert result == coteach.inspect(tmp_path / layout / inner), layout
        assert result["used"] >= 6 and len(result["classes"]) == 3, layout


def test_boxes_in_a_zip_file_are_relabelled(tmp_path):
    files = {"data.yaml": b"names: [red, green, blue]\ntrain: images"}
    for n in range(12):
        files[f"images/{n}.png"] = encode_png(n % 3, n)
        files[f"labels/{n}.txt"] = f"{n % 3} .5 .5 .9 .9\n".encode()
    path = write_archive(tmp_path / "boxes.zip", files)
    changes = {"images/0.png#box1": Change("blue", "reviewed")}
    write_dataset(read_data(path, ReadOptions()), ReadOptions(), changes, tmp_path / "clean", False)
    written = read_tree(tmp_path / "clean")
    del written["changes.csv"]
    assert written == files | {"labels/0.txt": b"2 .5 .5 .9 .9\n"}


def test_a_directory_of_archives(tmp_path):
    write_archive(tmp_path / "splits/train.zip", make_class_files(2, "train/"))
    write_archive(tmp_path / "splits/test.zip", make_class_files(1, "", 9))
    assert coteach.inspect(tmp_path / "splits")["splits"] == {"train": 6, "test": 3}
    for n in range(3):
        write_archive(tmp_path / f"parts/part-{n}.tar", make_class_files(1, "", n))
        write_archive(tmp_path / f"classes/{CLASSES[n]}.tar", {"a.png": encode_png(n, 0)})
    for name, count in (("parts", 3), ("classes", 1)):
        assert coteach.inspect(tmp_path / name)["classes"] == {c: {"train": count} for c in CLASSES}


def test_a_table_finds_its_images_in_an_archive(tmp_path):
    files = make_class_files(prefix="images/")
    archive = write_archive(tmp_path / "download/train.zip", files)
    for directory in (tmp_path / "download", tmp_path / "a/b/c/d"):
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "train.csv").write_bytes(make_table(files))
    assert coteach.inspect(tmp_path / "download/train.csv")["used"] == 6
    assert coteach.inspect(directory / "train.csv", image_directory=archive)["used"] == 6


def test_an_archive_beside_class_directories_is_ignored(clean_photos, tmp_path):
    root = shutil.copytree(clean_photos, tmp_path / "photos")
    write_archive(root / "backup.zip", make_class_files())
    assert coteach.inspect(root) == coteach.inspect(clean_photos)


def test_webdataset_shards(tiny, tmp_path):
    root = tmp_path / "shards"
    for n, name in enumerate(["train-00", "train-01", "test-00", "extra"]):
        write_archive(root / f"{name}.tar", make_samples(9, 100 * n))
    assert coteach.inspect(root / "test-00.tar")["classes"] == {c: {"train": 3} for c in "012"}
    (root / "classnames.txt").write_text("\n".join(CLASSES))
    result = coteach.inspect(root)
    assert result["layout"] == "WebDataset shards"
    assert result["classes"] == {name: {"train": 6, "test": 3} for name in CLASSES}
    assert {item["reason"] for item in result["skipped"]} == {"extra.tar names no split"}
    with pytest.raises(coteach.CoteachError, match="train-02.tar does not exist"):
        coteach.inspect(root / "train-{00..02}.tar")

    corrections = {"train-01.tar/0000.png": "blue"}
    run = coteach.audit(
        root / "train-{00..01}.tar", tmp_path / "r", corrections=corrections, **tiny
    )
    assert make_thumbnail(run.findings.get_source(0), 16).startswith(b"\xff\xd8")
    run.relabel(tmp_path / "clean")
    written = read_tree(tmp_path / "clean")
    assert len(written) == 19 and written["blue/0000.png"] == encode_png(0, 100)


def test_webdataset_labels_in_json(tmp_path):
    def describe_sample(kind):
        return {"json": json.dumps({"species": CLASSES[kind], "site": "a"}), "txt": "a caption"}

    path = write_archive(tmp_path / "0.tar", make_samples(9, sidecar=describe_sample))
    with pytest.raises(coteach.CoteachError, match="label_column.*species|species.*label_column"):
        coteach.inspect(path)
    assert set(coteach.inspect(path, label_column="species")["classes"]) == set(CLASSES)
    write_archive(path, make_samples(3, sidecar=lambda _: {"json": "{"}))
    with pytest.raises(coteach.CoteachError, match="0.tar/0000.json is not JSON"):
        coteach.inspect(path)


def test_unreadable_members_of_a_zip_file_are_skipped(tmp_path):
    path = write_archive(tmp_path / "a.zip", make_class_files(3), zipfile.ZIP_STORED)
    image = encode_png(3, 0)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("red/bomb.png", image + bytes(2**25), zipfile.ZIP_DEFLATED)
        archive.writestr("red/bzip2.png", image, zipfile.ZIP_BZIP2)
        archive.writestr("red/empty.png", b"", zipfile.ZIP_DEFLATED)
        for name in ("encrypted", "flipped", "overlapping", "understated"):
            archive.writestr(f"red/{name}.png", image + bytes(1000), zipfile.ZIP_DEFLATED)
        archive.getinfo("red/encrypted.png").flag_bits |= 1
        archive.getinfo("red/flipped.png").CRC ^= 1
        archive.getinfo("red/overlapping.png").compress_size += 1000
        archive.getinfo("red/understated.png").file_size = 10
        archive.writestr("__MACOSX/red/._0-0.png", b"resource fork")
    assert list_skipped(path) == {
        "red/bomb.png": "cannot be read: it expands over the limit of 200 times",
        "red/bzip2.png": "cannot be read: zip compression method 12 is not supported",
        "red/empty.png": "empty file",
        "red/encrypted.png": "cannot be read: it is encrypted",
        "red/flipped.png": "cannot be read: it fails the archive's checksum",
        "red/overlapping.png": "cannot be read: it overlaps another file of the archive",
        "red/understated.png": "cannot be read: it fails the archive's checksum",
    }


def test_zip_files_of_other_writers(tmp_path):
    """Streamed, with sizes after the data; ZIP64; backslashes; and UTF-8 without its flag."""

    class Stream(io.BytesIO):
        def seek(self, *_):
            raise OSError

    with zipfile.ZipFile(stream := Stream(), "w") as archive:
        for name, content in make_class_files().items():
            name = name.replace("/", "\\").replace("green", "grXXn")
            with archive.open(name, "w", force_zip64=True) as file:
                file.write(content)
    assert struct.unpack_from("<H", stream.getvalue(), 6)[0] & 8
    (tmp_path / "a.zip").write_bytes(stream.getvalue().replace(b"grXXn", "grün".encode()))
    result = coteach.inspect(tmp_path / "a.zip", decode_all=True)
    assert result["classes"] == {name: {"train": 2} for name in ("red", "grün", "blue")}


def make_named_classes(classes):
    return {f"photos/{name}/{n}.png": encode_png(n, 0) for n, name in enumerate(classes)}


@both_formats
@pytest.mark.parametrize(
    ("encoding", "classes"),
    [
        ("cp932", ["表示", "表面", "ソファ"]),  # A second byte is a backslash.
        ("cp932", ["ア", "ヂ"]),  # The second bytes are `A` and `a`.
        ("big5", ["功能", "許可"]),
        ("gbk", ["猫", "dog"]),  # These bytes are also valid UTF-8.
        ("cp866", ["кошка", "собака"]),
    ],
)
def test_the_encoding_setting_decodes_names(suffix, encoding, classes, tmp_path):
    path = write_legacy_archive(tmp_path / f"a{suffix}", make_named_classes(classes), encoding)
    if encoding in ("cp932", "big5"):
        with pytest.raises(coteach.CoteachError, match="are not UTF-8; set encoding"):
            coteach.inspect(path)
    result = coteach.inspect(path, encoding=encoding, decode_all=True)
    assert result["classes"] == {name: {"train": 1} for name in classes}


def test_zip_names_default_to_cp437_and_a_wrong_encoding_is_refused(tmp_path):
    path = write_legacy_archive(tmp_path / "a.zip", make_named_classes(["grün", "rot"]), "cp437")
    assert list(coteach.inspect(path)["classes"]) == ["grün", "rot"]
    for encoding, message in (("cp1252", "not cp1252 text"), ("cp0", "unknown encoding 'cp0'")):
        with pytest.raises(coteach.CoteachError, match=message):
            coteach.inspect(path, encoding=encoding)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_the_encoding_of_a_table_leaves_utf8_names_alone(encoding, tmp_path):
    files = make_named_classes(["grün", "rot"])
    files["labels.csv"] = make_table(files).decode().encode(encoding)
    path = write_legacy_archive(tmp_path / "a.zip", files, "utf-8")
    assert coteach.inspect(path / "labels.csv", encoding=encoding)["used"] == 2


def test_predict_reads_names_in_the_given_encoding(finished_run, tmp_path):
    path = write_legacy_archive(tmp_path / "a.zip", make_named_classes(["表示", "表面"]), "cp932")
    predictions = coteach.load(finished_run).predict(
        [path, path / "photos/表面/1.png"], encoding="cp932"
    )
    assert [prediction.label for prediction in predictions] == ["red", "green", "green"]


def test_links_and_paths_cannot_leave_a_tar_file(tmp_path):
    (tmp_path / "outside.png").write_bytes(encode_png(0, 99))
    path = write_archive(tmp_path / "a.tar", make_class_files(prefix="../../"))
    with tarfile.open(path, "a") as archive:
        for name, target in (("in", "0-0.png"), ("out", str(tmp_path / "outside.png"))):
            entry = tarfile.TarInfo(f"red/{name}.png")
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            archive.addfile(entry)
    assert coteach.inspect(path)["classes"]["red"] == {"train": 3}
    assert list_skipped(path) == {
        "red/out.png": "cannot be read: it links to no file of the archive"
    }


@both_formats
def test_invalid_archives_are_refused(suffix, tmp_path, monkeypatch):
    path = write_archive(tmp_path / f"a{suffix}", make_class_files())
    for name, value, message in (
        ("MAX_ARCHIVE_MEMBERS", 5, "over the limit of 5 files"),
        ("MAX_DIRECTORY_DEPTH", 0, "over the limit of 0 directories"),
    ):
        with monkeypatch.context() as patch, pytest.raises(coteach.CoteachError, match=message):
            patch.setattr(limits, name, value)
            coteach.inspect(path)
    with monkeypatch.context() as patch:
        patch.setattr(limits, "MAX_IMAGE_BYTES", 100)
        assert {reason[:14] for reason in list_skipped(path).values()} == {"over the limit"}
    with pytest.raises(coteach.CoteachError, match="purple does not exist"):
        coteach.inspect(path / "purple")
    content = path.read_bytes()
    for size in (0, 100, 512, 1024, 1536, 2048, 2560, 3072, 5000):
        path.write_bytes(content[:size])
        with pytest.raises(coteach.CoteachError, match="is not a valid"):
            coteach.inspect(path)
    with pytest.raises(coteach.CoteachError, match="cannot be read in place"):
        coteach.inspect(path.rename(tmp_path / "a.tar.gz"))
