"""`coteach.inspect`: what `train` would see."""

from typing import TypedDict, Unpack

import numpy as np

from coteach import progress
from coteach.config.keywords import SettingKeywords
from coteach.config.loading import load_settings
from coteach.data.dataset import build_dataset, check_trainable, find_unusable_files
from coteach.data.images import check_header, decode_image
from coteach.data.listing import ReadOptions
from coteach.data.sources import Source, is_remote_file, read_bytes
from coteach.data.sources.remote import map_requests
from coteach.errors import CoteachError, UnreadableImageError
from coteach.pipeline.read import Data, read_data


class Inspection(TypedDict):
    layout: str
    columns: dict[str, str]
    found: int
    used: int
    splits: dict[str, int]
    classes: dict[str, dict[str, int]]  # class: its count in each split
    unseen_classes: list[str]
    unlabelled: int
    with_several_votes: int
    merged_spellings: dict[str, list[str]]
    skipped: list[dict[str, str]]
    refusal: str | None  # why `train` would stop


def inspect(
    data: Data, *, decode_all: bool = False, **settings: Unpack[SettingKeywords]
) -> Inspection:
    """Read `data` with no model. Only each image's header is looked at, unless `decode_all`."""
    listing = read_data(data, ReadOptions.from_settings(load_settings(**settings)))
    unreadable = find_unusable_files(listing.rows)
    sources = list(
        dict.fromkeys(
            r.source for r in listing.rows if not r.problem and r.source not in unreadable
        )
    )

    def find_problem(source: Source) -> str | None:
        try:
            if decode_all:
                decode_image(read_bytes(source), 32, source.raw_side)
            else:
                check_header(source)
        except UnreadableImageError as error:
            return str(error)
        return None

    problems = map_requests(find_problem, sources, all(map(is_remote_file, sources)))
    with progress.show_bar("Checking", len(sources)) as advance:
        for number, (source, problem) in enumerate(zip(sources, problems, strict=True), 1):
            if problem:
                unreadable[source] = problem
            if number % 256 == 0:
                advance(256)
    dataset = build_dataset(listing, unreadable)
    refusal = None
    try:
        check_trainable(dataset)
    except CoteachError as error:
        refusal = str(error)
    names = [*dataset.classes, *dataset.unseen]
    splits = {name: samples for name, samples in dataset.splits.items() if len(samples)}
    counts = {
        name: np.bincount(s.labels[s.labels >= 0], minlength=len(names))
        for name, s in splits.items()
    }
    return Inspection(
        layout=listing.layout,
        columns=listing.columns,
        found=dataset.used + len(dataset.skipped),
        used=dataset.used,
        splits={name: len(samples) for name, samples in splits.items()},
        classes={
            name: {split: int(counts[split][n]) for split in splits} for n, name in enumerate(names)
        },
        unseen_classes=dataset.unseen,
        unlabelled=sum(int((samples.labels < 0).sum()) for samples in splits.values()),
        with_several_votes=sum(len(samples.votes) for samples in splits.values()),
        merged_spellings=dataset.merged,
        skipped=[item._asdict() for item in dataset.skipped],
        refusal=refusal,
    )
