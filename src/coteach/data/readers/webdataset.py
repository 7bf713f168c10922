"""WebDataset: tar shards in which the files of one sample are adjacent and share a key.

The key is a file's path up to the first dot of its name. A sample's text files become the cells of
a row, so labels, groups and splits are found as in any table.
"""

import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from coteach.data import columns
from coteach.data.images import EXTENSIONS
from coteach.data.listing import Listing, ReadOptions, check_row_count, escape_file_name
from coteach.data.readers.hints import find_table_split
from coteach.data.readers.table import build_listing
from coteach.data.sources import Source, archives, remote
from coteach.data.sources.archives.members import Member
from coteach.data.sources.archives.tar_format import TEXT_SUFFIXES
from coteach.data.sources.paths import DataPath, join_path
from coteach.data.tables.base import Table
from coteach.data.tables.text import build_record_table, read_text
from coteach.data.walk import is_hidden_name
from coteach.errors import CoteachError

LAYOUT = "WebDataset shards"
CLASS_NAMES_FILE = "classnames.txt"  # a line for each class number, as in CLIP Benchmark
CLASS_EXTENSIONS = ("cls", "cls2", "class", "label", "cls.txt")
MAX_SIDECAR_BYTES = 2**20
MAX_SHARDS = 100_000

_SHARD_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")
_KEY = re.compile(r"((?:.*/)?[^.]*)\.?(.*)", re.DOTALL)  # and the extension

Record = dict[str, Any]


@dataclass(frozen=True)
class SampleTable(Table):
    sources: list[Source] = field(default_factory=list)

    def get_sources(self) -> list[Source]:
        return self.sources


def read_listing(path: DataPath, options: ReadOptions) -> Listing | None:
    """One shard, or a range such as `train-{000..009}.tar`."""
    if path.suffix.lower() != ".tar":
        return None
    directory, match = path.parent, _SHARD_RANGE.search(path.name)
    if archives.split_path(str(path)) == (str(path), ""):
        archives.load_indexes([str(path)], options.map_slices)
        return read_shards(path, directory, [path.name], options)
    if not match:
        return None
    numbers = range(int(match[1]), int(match[2]) + 1)
    if not 0 < len(numbers) <= MAX_SHARDS:
        raise CoteachError(f"the range {match[0]} must name from 1 to {MAX_SHARDS:,} shards")
    names = [path.name.replace(match[0], str(number).zfill(len(match[1]))) for number in numbers]
    remote.prefetch_infos(f"{directory}/{name}" for name in names)
    shards = [str(join_path(directory, name)) for name in names]
    if missing := next((shard for shard in shards if not archives.split_path(shard)), None):
        raise CoteachError(f"{missing} does not exist")
    archives.load_indexes(shards, options.map_slices)
    return read_shards(path, directory, names, options, is_certain=True)


def read_shards(
    path: DataPath,
    directory: DataPath,
    archive_names: Sequence[str],
    options: ReadOptions,
    is_certain: bool = False,
) -> Listing | None:
    """None if the archives under `directory` have another layout, unless `is_certain`."""
    shards = [name for name in archive_names if name.lower().endswith(".tar")]
    records, sources, problems, splits = [], [], [], []
    has_training_shard = "train" in map(find_table_split, shards)
    for shard in shards:
        archive, split = str(join_path(directory, shard)), find_table_split(shard)
        # Beside a training shard, one that names no split may be anything.
        problem = f"{shard} names no split" if has_training_shard and not split else ""
        for image, record in _iterate_samples(archive, options):
            name = image.name if directory != path and not is_certain else f"{shard}/{image.name}"
            records.append(record | {"image": escape_file_name(name)})
            extent = "" if image.problem else image.extent.format()
            sources.append(Source(f"{archive}/{image.name}", extent=extent))
            problems.append(problem)
            splits.append(split if directory == path else None)
        check_row_count(len(records), path)
    if not records:
        if is_certain:
            raise CoteachError(f"found no images in {path}")
        return None
    cells = build_record_table(path, records)
    table = SampleTable(path, cells.header, cells.records, sources=sources)
    if not is_certain and not _has_sample_labels(table, records, options):
        return None
    listing = build_listing(table, replace(options, image_column="image"))
    rows = replace(
        listing.rows,
        splits=[named or own for named, own in zip(splits, listing.rows.splits, strict=True)],
        problems=[ours or own for ours, own in zip(problems, listing.rows.problems, strict=True)],
    )
    roles = {role: column for role, column in listing.columns.items() if role != "image"}
    return _name_classes(replace(listing, layout=LAYOUT, rows=rows, columns=roles), directory)


def _iterate_samples(archive: str, options: ReadOptions) -> Iterator[tuple[Member, Record]]:
    """A sample with several images has the first, unless `image_column` names an extension."""
    members = (
        (match[1], match[2], member)
        for member in archives.get_index(archive).members
        if not any(map(is_hidden_name, member.name.split("/")))
        and (match := _KEY.fullmatch(member.name))
    )
    for _, group in itertools.groupby(members, lambda item: item[0]):
        files = {extension.lower(): member for _, extension, member in group}
        images = [e for e in files if os.path.splitext(f"_.{e}")[1] in EXTENSIONS]
        record = _read_sidecars(archive, files)
        if options.image_column in images:
            images = [options.image_column]
        # Without text files, `cat.1.jpg` and `cat.2.jpg` are two images rather than one sample.
        for extension in images[:1] if record else images:
            yield files[extension], record


def _read_sidecars(archive: str, files: dict[str, Member]) -> Record:
    fields: Record = {}
    texts: Record = {}
    for extension, member in files.items():
        if not f".{extension}".endswith(TEXT_SUFFIXES):
            continue
        content = member.content
        if content is None:
            content = archives.read_member(archive, member.name, MAX_SIDECAR_BYTES)
        if not extension.endswith("json"):
            column = "label" if extension in CLASS_EXTENSIONS else extension
            texts[column] = content.decode("utf-8-sig", "backslashreplace").strip()
            continue
        try:
            value = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise CoteachError(f"{archive}/{member.name} is not JSON") from error
        fields |= value if isinstance(value, dict) else {extension: value}
    if "label" in texts:  # A class file takes precedence over the usual names of a label.
        fields = {f"json.{k}" if k in columns.LABEL_NAMES else k: v for k, v in fields.items()}
    return fields | texts


def _has_sample_labels(table: Table, records: list[Record], options: ReadOptions) -> bool:
    """Else the archives hold class directories or boxes, which may also have text files."""
    label_names = filter(None, [options.label_column, options.default_columns.get("label")])
    if table.find_columns([*columns.LABEL_NAMES, *label_names]):
        return True
    directories = {source.path.rpartition("/")[0] for source in table.get_sources() or ()}
    is_flat = all(directory.lower().endswith(".tar") for directory in directories)
    return is_flat and 2 * sum(len(record) > 1 for record in records) > len(records)


def _name_classes(listing: Listing, directory: DataPath) -> Listing:
    path = directory / CLASS_NAMES_FILE
    if not path.is_file() and find_table_split(directory.name):
        path = directory.parent / CLASS_NAMES_FILE
    if not path.is_file():
        return listing
    names = [line.strip() for line in read_text(path, "utf-8-sig").strip().splitlines()]
    # ImageNet has two classes called "crane".
    counts = Counter(names)
    names = [name if counts[name] == 1 else f"{name} ({n})" for n, name in enumerate(names)]
    by_number = {str(number): name for number, name in enumerate(names)}
    labels = [by_number.get(label, label) for label in listing.rows.labels]
    return replace(listing, rows=replace(listing.rows, labels=labels), class_order=names)
