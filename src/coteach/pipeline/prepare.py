"""A listing, with its digests and decisions, as a validated data set."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from coteach import distributed
from coteach.config.settings import Settings
from coteach.data.class_weights import parse_class_weights
from coteach.data.dataset import (
    Dataset,
    adopt_classes,
    build_dataset,
    check_mostly_readable,
    check_trainable,
    sort_rows,
)
from coteach.data.decisions import ImageIndex, Resolution
from coteach.data.digests import add_digests
from coteach.data.images import ValueRanges
from coteach.data.listing import Listing
from coteach.data.noise import inject_noise
from coteach.data.sources import Source
from coteach.errors import CoteachError, format_parameter
from coteach.pipeline.audit import check_auditable
from coteach.pipeline.decisions import Corrections, apply_history, import_corrections
from coteach.pipeline.value_ranges import choose_value_ranges
from coteach.storage import schema
from coteach.storage.decisions import import_run_edits
from coteach.storage.directory import get_default_directory
from coteach.storage.history import History
from coteach.storage.record import Record


@dataclass(frozen=True)
class PreparedData:
    dataset: Dataset
    listing: Listing  # with digests and decisions, in the order in which it was read
    unreadable: dict[Source, str]
    value_ranges: ValueRanges
    decisions: Resolution
    unmatched_corrections: list[str]
    clean_labels: np.ndarray | None = None  # before injected noise, if validation is to use them
    reference_classes: Sequence[str] = ()  # of the run that judges this data, if one does

    def drop_unreadable(self, unreadable: dict[Source, str], settings: Settings) -> Self:
        unreadable = self.unreadable | unreadable
        dataset = _build_valid_dataset(
            self.dataset.listing, unreadable, settings, self.reference_classes
        )
        return replace(self, dataset=dataset, unreadable=unreadable)

    def inject_noise(self, settings: Settings) -> Self:
        if not settings.noise:
            return self
        dataset, train = self.dataset, self.dataset.train
        noisy = inject_noise(train.labels, dataset.classes, settings.noise, settings.seed)
        noisy_train = replace(train, labels=np.where(train.trusted, train.labels, noisy), votes={})
        return replace(
            self,
            dataset=replace(dataset, splits=dataset.splits | {"train": noisy_train}),
            clean_labels=train.labels if settings.clean_validation else None,
        )


def prepare_data(
    listing: Listing,
    settings: Settings,
    corrections: Corrections | None = None,
    out: Path | None = None,
    reference: Record | None = None,
) -> PreparedData:
    listing, digests = distributed.call_on_all_ranks(add_digests, listing, distributed.map_on_ranks)
    history, sources = History.open(settings.history), [] if corrections is None else [corrections]
    if settings.history:
        parents = [path.parent for path in (get_default_directory(listing.path), out) if path]
        import_run_edits(history, ImageIndex.from_listing(listing), parents, listing)
        sources = [*(out.glob(schema.CORRECTIONS) if out else ()), *sources]
    unmatched = {
        name
        for source in sources
        for name in import_corrections(source, listing, history, settings.encoding)
    }
    listing, decisions = apply_history(listing, history)
    classes = reference.classes if reference else ()
    dataset = _build_valid_dataset(sort_rows(listing), digests.unreadable, settings, classes)
    if reference:
        value_ranges = reference.preprocessing.to_preprocessing().value_ranges
    else:
        value_ranges = choose_value_ranges(dataset.train.rows, digests.deep_kinds, history)
    return PreparedData(
        dataset,
        listing,
        digests.unreadable,
        value_ranges,
        decisions,
        sorted(unmatched),
        None,
        classes,
    )


def _build_valid_dataset(
    listing: Listing,
    unreadable: dict[Source, str],
    settings: Settings,
    reference_classes: Sequence[str] = (),
) -> Dataset:
    dataset = build_dataset(listing, unreadable)
    if reference_classes:  # A batch may have one class, or no labels.
        check_mostly_readable(dataset.skipped, dataset.used)
        if not dataset.used:
            raise CoteachError(f"{listing.path} has no image left to audit")
        return adopt_classes(dataset, reference_classes)
    check_trainable(dataset)
    if settings.expect_classes not in (None, class_count := len(dataset.classes)):
        raise CoteachError(
            f"this recipe is for {settings.expect_classes} classes, and {listing.path} has "
            f"{class_count}; if that is intended, pass "
            f"{format_parameter('expect_classes', class_count)}"
        )
    parse_class_weights(settings.class_weight, dataset)  # A mistake must not wait for training.
    if settings.audit:
        check_auditable(dataset)
    return dataset
