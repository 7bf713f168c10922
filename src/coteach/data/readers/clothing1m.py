"""Clothing1M as published: lists of keys and labels beside `images/`. As class directories under
`noisy_train`, `clean_val` and `clean_test`, the directory reader takes it."""

from collections.abc import Iterator

from coteach.data.listing import Listing, ReadOptions, Row, Rows
from coteach.data.sources import Source
from coteach.data.sources.paths import DataPath
from coteach.data.tables.text import read_text
from coteach.errors import CoteachError, quote_name

# The clean training list is left out on purpose: the paper never trains on it.
_LISTS = {
    "train": ("noisy_train_key_list.txt", "noisy_label_kv.txt"),
    "val": ("clean_val_key_list.txt", "clean_label_kv.txt"),
    "test": ("clean_test_key_list.txt", "clean_label_kv.txt"),
}


def read_listing(path: DataPath, options: ReadOptions) -> Listing | None:
    directories = [f for f in (path, path / "annotations") if (f / "noisy_label_kv.txt").is_file()]
    if not directories or (path / "noisy_train").is_dir():
        return None

    def read_lines(name: str) -> Iterator[str]:
        return filter(
            None, map(str.strip, read_text(directories[0] / name, options.encoding).splitlines())
        )

    classes = list(read_lines("category_names_eng.txt"))
    by_number = {str(number): name for number, name in enumerate(classes)}
    rows = []
    for split, (keys, pairs) in _LISTS.items():
        labels = {}
        for line in read_lines(pairs):
            key, *number = line.rsplit(maxsplit=1)
            if not number or number[0] not in by_number:
                raise CoteachError(
                    f"{pairs} has the line {quote_name(line[:80])}, not a path and a class number"
                )
            labels[key] = by_number[number[0]]
        for key in read_lines(keys):
            rows.append(Row(key, Source(f"{path}/{key}"), labels.get(key, ""), split))
    return Listing("Clothing1M", path, Rows.collect(rows), classes)
