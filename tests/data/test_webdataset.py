"""How the members of a shard form samples, compared with the `webdataset` package."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.archiving import encode_png, write_tar

import coteach
from coteach.data.listing import ReadOptions
from coteach.data.sources import read_bytes
from coteach.pipeline.read import read_data

PNG = encode_png(0, 0)


def read_samples(path, **options):
    """Return the content and the label of each used image."""
    rows = read_data(path, ReadOptions(**options)).rows
    return sorted((read_bytes(row.source), row.label) for row in rows if not row.problem)


def make_members(key, label, label_extension, image_extensions=("png",)):
    text = json.dumps({"label": label}) if label_extension.endswith("json") else label
    images = [(f"{key}.{e}", PNG + f"{key}.{e}{label}".encode()) for e in image_extensions]
    return [*images, (f"{key}.{label_extension}", text.encode())]


@given(
    keys=st.lists(
        st.sampled_from(["0", "00", "a-b", "é 1", "d/0", "v1.0/0", "d/e/a_b"]),
        min_size=1,
        max_size=6,
        unique=True,
    ),
    label_extension=st.sampled_from(["cls", "CLS", "json", "cls.txt", "meta.json"]),
    image_extensions=st.sampled_from(
        [["png"], ["PNG"], ["rgb.png", "depth.png"], ["png", "seg.png"]]
    ),
    copy_count=st.integers(1, 2),
)
def test_samples_equal_those_of_the_reference_reader(
    tmp_path, keys, label_extension, image_extensions, copy_count
):
    from webdataset import tariterators

    members = [("__meta__/preview.png", PNG)]
    for n, key in enumerate([*keys, "last"] * copy_count):  # Concatenated shards repeat keys.
        members += make_members(key, f"class{n}", label_extension, image_extensions)
    path = write_tar(tmp_path / "0.tar", members)
    with path.open("rb") as file:
        files = tariterators.tar_file_expander([{"url": str(path), "stream": file}])
        samples = list(tariterators.group_by_keys(files))

    def get_label(sample):
        text = sample[label_extension.lower()].decode()
        return json.loads(text)["label"] if label_extension.endswith("json") else text

    for index, extension in enumerate(map(str.lower, image_extensions)):
        expected = sorted((sample[extension], get_label(sample)) for sample in samples)
        assert read_samples(path, image_column=extension if index else None) == expected


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("label_extension", ["cls", "json", "cls.txt", "png.json", "meta.json"])
@pytest.mark.parametrize("key", ["{:04}", "2024-05-01_10.15.{:02}", "v1.0/cat.{}", "1.2.840.{}.7"])
def test_dotted_keys_and_unsorted_members(tmp_path, key, label_extension, is_shuffled):
    samples = [make_members(key.format(n), "abc"[n % 3], label_extension) for n in range(12)]
    members = [member for sample in samples for member in sample]
    if is_shuffled:
        random.Random(0).shuffle(members)
    path = write_tar(tmp_path / "train-0.tar", members)
    assert read_samples(path) == sorted((s[0][1], "abc"[n % 3]) for n, s in enumerate(samples))


def test_a_label_never_passes_to_another_image(tmp_path):
    members = [*make_members("a.1", "x", "json"), *make_members("a.1.5", "y", "json")]
    members += [make_members("a.2", "z", "json")[1], ("a.3.png", PNG)]
    assert read_samples(write_tar(tmp_path / "0.tar", members)) == sorted(
        [(PNG, ""), (members[0][1], "x"), (members[2][1], "y")]
    )


def test_every_image_is_used_or_skipped(tmp_path):
    members = [("c.jxl", b"?"), ("c.cls", b"a"), (".d.png", PNG)]
    for key in ("a", "b", "e.1", "e.2"):
        members += make_members(key, key[0], "json", ["rgb.png", "depth.png", "seg.png"])
        members.append((f"{key}.seg.json", b'{"area": 1}'))
    result = coteach.inspect(write_tar(tmp_path / "0.tar", members))
    assert (result["found"], result["used"], result["refusal"]) == (14, 4, None)
    assert sorted(item["reason"] for item in result["skipped"]) == [
        *["another image of its sample is used"] * 8,
        *["hidden", "the format .jxl is not supported"],
    ]


@pytest.mark.parametrize("names", ["0.png 0.cls 0.cls", "0.png 0.cls 1.png 1.cls 0.cls"])
def test_two_labels_for_one_key_are_refused(tmp_path, names):
    members = [(name, b"%d" % n) for n, name in enumerate(names.split())]
    with pytest.raises(coteach.CoteachError, match="0.tar/0.cls occurs twice"):
        coteach.inspect(write_tar(tmp_path / "0.tar", members))
