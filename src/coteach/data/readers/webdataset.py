"""WebDataset: tar shards in which the files of one sample share a key.

A sample's text files become the cells of a row, so labels, groups and splits are found as in any
table.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from coteach.data import columns
from coteach.data.boxes.yolo_lines import has_label_line
from coteach.data.images import EXTENSIONS
from coteach.data.listing import Listing, ReadOptions, check_row_count, escape_file_name
from coteach.data.readers.hints import find_table_split
from coteach.data.readers.shard_samples import Sample, get_suffix, group_samples, is_image_name
from coteach.data.readers.table import build_listing
from coteach.data.sources import Source, filesystem
from coteach.data.sources.archives.members import Member
from coteach.data.sources.archives.tar_format import TEXT_SUFFIXES
from coteach.data.sources.paths import DataPath, join_path
from coteach.data.sources.store import get_store
from coteach.data.tables.base import Table
from coteach.data.tables.text import build_record_table, read_text
from coteach.data.walk import EXTRA_IMAGE, HIDDEN, is_hidden_name, is_ignored_name
from coteach.errors import CoteachError

LAYOUT = "WebDataset shards"
CLASS_NAMES_FILE = "classnames.txt"  # a line for each class number, as in CLIP Benchmark
CLASS_EXTENSIONS = ("cls", "cls2", "class", "label", "cls.txt")
MAX_SIDECAR_BYTES = 2**20
MAX_SHARDS = 100_000

_SHARD_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")
_METADATA_NAME = re.compile(r"__[^/]*__($|/)")  # The `webdataset` package ignores these.

Record = dict[str, Any]


@dataclass(frozen=True)
class SampleTable(Table):
    sources: list[Source] = field(default_factory=list)

    def get_sources(self) -> list[Source]:
        return self.sources


def read_listing(path: DataPath, options: ReadOptions) -> Listing | None:
    """Read one shard, or a range such as `train-{000..009}.tar`."""
    if path.suffix.lower() != ".tar":
        return None
    directory, match = path.parent, _SHARD_RANGE.search(path.name)
    if filesystem.split_archive_path(str(path)) == (str(path), ""):
        get_store().archives.load_indexes([str(path)], options.map_slices)
        return read_shards(path, directory, [path.name], options)
    if not match:
        return None
    numbers = range(int(match[1]), int(match[2]) + 1)
    if not 0 < len(numbers) <= MAX_SHARDS:
        raise CoteachError(f"the range {match[0]} must name from 1 to {MAX_SHARDS:,} shards")
    names = [path.name.replace(match[0], str(number).zfill(len(match[1]))) for number in numbers]
    get_store().remote.prefetch_infos(f"{directory}/{name}" for name in names)
    shards = [str(join_path(directory, name)) for name in names]
    if missing := next(
        (shard for shard in shards if not filesystem.split_archive_path(shard)), None
    ):
        raise CoteachError(f"{missing} does not exist")
    get_store().archives.load_indexes(shards, options.map_slices)
    return read_shards(path, directory, names, options, is_certain=True)


def read_shards(
    path: DataPath,
    directory: DataPath,
    archive_names: Sequence[str],
    options: ReadOptions,
    is_certain: bool = False,
) -> Listing | None:
    """Return None if the archives under `directory` have another layout, unless `is_certain`."""
    shards = [name for name in archive_names if name.lower().endswith(".tar")]
    records, sources, problems, splits = [], [], [], []
    duplicates: list[str] = []
    has_training_shard = "train" in map(find_table_split, shards)
    for shard in shards:
        archive, split = str(join_path(directory, shard)), find_table_split(shard)
        # Beside a training shard, one that names no split may be anything.
        problem = f"{shard} names no split" if has_training_shard and not split else ""
        samples = _list_samples(archive, options)
        duplicates += [f"{archive}/{s.duplicate_name}" for s in samples if s.duplicate_name]
        for image, record, own_problem in _iterate_images(archive, samples, options):
            name = image.name if directory != path and not is_certain else f"{shard}/{image.name}"
            records.append(record | {"image": escape_file_name(name)})
            extent = "" if image.problem else image.extent.format()
            sources.append(Source(f"{archive}/{image.name}", extent=extent))
            problems.append(own_problem or problem)
            splits.append(split if directory == path else None)
        check_row_count(len(records), path)
    if not records:
        if is_certain:
            raise CoteachError(f"found no images in {path}")
        return None
    cells = build_record_table(path, records)
    table = SampleTable(path, cells.header, cells.records, sources=sources)
    if not is_certain and not _has_sample_labels(table, records, problems, options):
        return None
    if duplicates:
        raise CoteachError(f"{duplicates[0]} occurs twice in its shard, so its sample is ambiguous")
    listing = build_listing(table, replace(options, image_column="image"))
    rows = replace(
        listing.rows,
        splits=[named or own for named, own in zip(splits, listing.rows.splits, strict=True)],
        problems=[
            of_shard or of_row
            for of_shard, of_row in zip(problems, listing.rows.problems, strict=True)
        ],
    )
    roles = {role: column for role, column in listing.columns.items() if role != "image"}
    return _name_classes(replace(listing, layout=LAYOUT, rows=rows, columns=roles), directory)


def _list_samples(archive: str, options: ReadOptions) -> list[Sample]:
    label_names = [*columns.LABEL_NAMES, options.label_column, options.default_columns.get("label")]
    known_names = {name.lower() for name in label_names if name}

    def has_label(member: Member) -> bool:
        name = member.name.lower()
        extension = "cls.txt" if name.endswith(".cls.txt") else get_suffix(name)[1:]
        return any(
            key.lower() in known_names for key in _read_sidecars(archive, {extension: member})
        )

    members = [
        member
        for member in get_store().archives.get_index(archive).members
        if not any(map(is_ignored_name, member.name.split("/")))
        and not _METADATA_NAME.match(member.name)
        and (is_image_name(member.name) or not _is_hidden(member))
    ]
    return group_samples(members, has_label, options.image_column)


def _is_hidden(member: Member) -> bool:
    return any(map(is_hidden_name, member.name.split("/")))


def _iterate_images(
    archive: str, samples: list[Sample], options: ReadOptions
) -> Iterator[tuple[Member, Record, str]]:
    """Yield every image, its sample's cells, and the reason if it is skipped. A sample uses its
    first image, unless `image_column` names an extension."""
    for sample in samples:
        record = _read_sidecars(archive, sample.files)
        images = {e: member for e, member in sample.files.items() if is_image_name(member.name)}
        supported = [e for e, member in images.items() if get_suffix(member.name) in EXTENSIONS]
        chosen = [e for e in supported if e == options.image_column]
        chosen = chosen or (supported[:1] if record else supported)
        for extension, image in images.items():
            problem = ""
            if _is_hidden(image):
                problem = HIDDEN
            elif not supported:
                problem = f"the format {get_suffix(image.name)} is not supported"
            elif extension not in chosen:
                problem = EXTRA_IMAGE
            yield image, record, problem


def _read_sidecars(archive: str, files: dict[str, Member]) -> Record:
    fields: Record = {}
    texts: Record = {}
    for extension, member in files.items():
        if not f".{extension}".endswith(TEXT_SUFFIXES):
            continue
        content = member.content
        if content is None:
            extent = "" if member.problem else member.extent.format()
            content = get_store().archives.read_member(
                archive, member.name, MAX_SIDECAR_BYTES, extent
            )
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


def _has_sample_labels(
    table: Table, records: list[Record], problems: list[str], options: ReadOptions
) -> bool:
    """Return False for archives of class directories or boxes, which may also have text files."""
    label_names = filter(None, [options.label_column, options.default_columns.get("label")])
    if table.find_columns([*columns.LABEL_NAMES, *label_names]):
        return True
    if any(has_label_line(str(record.get("txt", ""))) for record in records):
        return False
    directories = {
        source.path.rpartition("/")[0]
        for source, problem in zip(table.get_sources() or (), problems, strict=True)
        if problem != HIDDEN
    }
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
