"""`coteach.inspect`: what `train` would see."""

from collections.abc import Sequence
from typing import TypedDict, Unpack

import numpy as np

from coteach import progress
from coteach.config.keywords import SettingKeywords
from coteach.config.loading import load_settings
from coteach.data.dataset import build_dataset, check_trainable, find_unusable_files
from coteach.data.images import check_header, decode_image
from coteach.data.listing import ReadOptions
from coteach.data.sources import Source, is_remote_file, read_bytes, read_sources, sort_for_reading
from coteach.data.sources.filesystem import map_requests
from coteach.data.tag_matrix import encode_tags
from coteach.errors import CoteachError, UnreadableImageError
from coteach.pipeline.read import Data, read_data


class Inspection(TypedDict):
    """The result of `inspect`, as a dictionary that `json` can serialise.

    Attributes:
        layout: The name of the detected layout, such as "table".
        multi_label: Whether each image has a set of tags, which `classes` then lists.
        columns: The table's column for each role, such as "image" and "label".
        found: The number of images found, which equals `used` plus the length of `skipped`.
        used: The number of usable images.
        splits: The number of usable images in each non-empty split.
        classes: For each class, its number of images in each split.
        unseen_classes: The classes that occur only outside the training split.
        unlabelled: The number of usable images that have no label.
        with_several_votes: The number of images that have several votes or a correction.
        merged_spellings: The spellings of each class that has several.
        skipped: The "image" and the "reason" of each unusable image.
        refusal: The error with which `train` would stop, or None.
    """

    layout: str
    multi_label: bool
    columns: dict[str, str]
    found: int
    used: int
    splits: dict[str, int]
    classes: dict[str, dict[str, int]]
    unseen_classes: list[str]
    unlabelled: int
    with_several_votes: int
    merged_spellings: dict[str, list[str]]
    skipped: list[dict[str, str]]
    refusal: str | None


def inspect(
    data: Data, *, decode_all: bool = False, **settings: Unpack[SettingKeywords]
) -> Inspection:
    """Report how `train` would read `data`, without loading a model.

    Args:
        data: A path, a URL, a pandas frame, or a Hugging Face data set.
        decode_all: Whether to decode every image, which also finds truncated files. By default
            only the headers are checked.
        **settings: The settings of `train`. Those that control reading, such as `label_column`
            and `encoding`, take effect.

    Returns:
        The layout, the counts and the skipped images. Data that can be listed but not trained on
        raises no error, and has its reason in `refusal`.

    Raises:
        CoteachError: A setting is invalid, or `data` is missing, unreachable, ambiguous or in no
            known layout.
    """
    listing = read_data(data, ReadOptions.from_settings(load_settings(**settings)))
    unreadable = find_unusable_files(listing.rows)
    sources = sort_for_reading(
        {row.source for row in listing.rows if not row.problem} - unreadable.keys()
    )
    unreadable |= _check_images(sources, decode_all)
    dataset = build_dataset(listing, unreadable)
    refusal = None
    try:
        check_trainable(dataset)
    except CoteachError as error:
        refusal = str(error)
    names = [*dataset.outputs, *dataset.unseen]
    splits = {name: samples for name, samples in dataset.splits.items() if len(samples)}
    counts = {
        name: (encode_tags(dataset, name).given > 0).sum(0)
        if listing.is_multi_label
        else np.bincount(s.labels[s.labels >= 0], minlength=len(names))
        for name, s in splits.items()
    }
    return Inspection(
        layout=listing.layout,
        multi_label=listing.is_multi_label,
        columns=listing.columns,
        found=dataset.used + len(dataset.skipped),
        used=dataset.used,
        splits={name: len(samples) for name, samples in splits.items()},
        classes={
            name: {split: int(counts[split][n]) for split in splits} for n, name in enumerate(names)
        },
        unseen_classes=dataset.unseen,
        unlabelled=sum(int((samples.labels < 0).sum()) for samples in splits.values()),
        with_several_votes=sum(len(s.votes) for s in splits.values())
        * (not listing.is_multi_label),
        merged_spellings=dataset.merged,
        skipped=[item._asdict() for item in dataset.skipped],
        refusal=refusal,
    )


def _check_images(sources: Sequence[Source], decode_all: bool) -> dict[Source, str]:
    """Return the reason for each image that is unreadable."""

    def find_problem(item: tuple[Source, bytes | UnreadableImageError]) -> str | None:
        source, content = item
        if isinstance(content, UnreadableImageError):
            return str(content)
        try:
            if decode_all:
                decode_image(content or read_bytes(source), 32, source.raw_side)
            else:
                check_header(source, content)
        except UnreadableImageError as error:
            return str(error)
        return None

    # The header of an archive's member cannot be read alone, so members are read in bulk.
    members = read_sources([source for source in sources if source.extent])
    items = ((source, next(members) if source.extent else b"") for source in sources)
    problems, unreadable = map_requests(find_problem, items, all(map(is_remote_file, sources))), {}
    with progress.show_bar("Checking", len(sources)) as advance:
        for count, (source, problem) in enumerate(zip(sources, problems, strict=True), 1):
            if problem:
                unreadable[source] = problem
            if count % 256 == 0:
                advance(256)
    return unreadable
