"""The user's `data` argument as a listing."""

import os
from dataclasses import replace
from typing import Any, Protocol

from coteach.cache import get_cache_root
from coteach.data.listing import Listing, ReadOptions
from coteach.data.readers import read_listing
from coteach.data.sources.paths import parse_path
from coteach.data.sources.store import Store


class DataFrame(Protocol):
    @property
    def iloc(self) -> Any: ...


class HuggingFaceData(Protocol):
    def with_format(self, type: str) -> Any: ...


type Data = str | os.PathLike[str] | DataFrame | HuggingFaceData


def read_data(data: Data, options: ReadOptions) -> Listing:
    """List `data`: a path, a URL, a pandas frame, or a Hugging Face data set."""
    Store(options.encoding).activate()  # The data may have changed since the previous call.
    if isinstance(data, str | os.PathLike):
        return read_listing(parse_path(data), options)
    from coteach.data.frames import save_frame

    return read_listing(save_frame(data, options, get_cache_root() / "frames"), options)


def read_unlabelled(data: Data, beside: Listing, options: ReadOptions) -> Listing:
    """List the images of `data`, without any labels. A table may have the columns of `beside`."""
    own_options = ReadOptions(
        encoding=options.encoding, need_labels=False, default_columns=beside.columns
    )
    listing = read_data(data, own_options)
    blank = [""] * len(listing.rows)
    return replace(listing, rows=replace(listing.rows, labels=blank, reviewed=blank))


def select_evaluation_rows(listing: Listing, split: str | None = None) -> Listing:
    """Return one split as the test split. The default is the first labelled of test, val, train."""
    rows = listing.rows
    labelled = {name for name, label in zip(rows.splits, rows.labels, strict=True) if label}
    split = split or next((name for name in ("test", "val") if name in labelled), "train")
    rows = rows.select(index for index, name in enumerate(rows.splits) if name == split)
    return replace(listing, rows=replace(rows, splits=["test"] * len(rows)))
