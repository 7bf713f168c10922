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
from coteach.data.digests import add_digests
from coteach.data.images import ValueRanges
from coteach.data.listing import Listing
from coteach.data.noise import inject_noise
from coteach.data.sources import Source
from coteach.decisions.resolution import apply_resolution
from coteach.errors import CoteachError, format_parameter
from coteach.pipeline.audit import check_auditable
from coteach.pipeline.corrections import Corrections
from coteach.pipeline.decide import AppliedDecisions, resolve_decisions
from coteach.pipeline.value_ranges import choose_value_ranges
from coteach.storage.record import Record


@dataclass(frozen=True)
class PreparedData:
    dataset: Dataset
    listing: Listing  # with digests, before decisions, in the order in which it was read
    unreadable: dict[Source, str]
    value_ranges: ValueRanges
    decisions: AppliedDecisions
    clean_labels: np.ndarray | None = None  # before injected noise, if validation is to use them
    reference_classes: Sequence[str] = ()  # of the run that judges this data, if one does

    def get_decided_listing(self) -> Listing:
        """`listing` with the decisions applied."""
        return apply_resolution(self.listing, self.decisions.resolution, self.decisions.images)

    def remove_decisions(self, settings: Settings) -> Self:
        listing, classes = sort_rows(self.listing), self.reference_classes
        return replace(
            self, dataset=_build_valid_dataset(listing, self.unreadable, settings, classes)
        )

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
    decisions = resolve_decisions(listing, settings, corrections, out)
    decided = apply_resolution(listing, decisions.resolution, decisions.images)
    classes = reference.classes if reference else ()
    dataset = _build_valid_dataset(sort_rows(decided), digests.unreadable, settings, classes)
    if reference:
        value_ranges = reference.preprocessing.to_preprocessing().value_ranges
    else:
        value_ranges = choose_value_ranges(dataset.train.rows, digests.deep_kinds)
    return PreparedData(
        dataset,
        listing,
        digests.unreadable,
        value_ranges,
        decisions,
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
    for name in ("noise", "class_weight", "balanced_subset", "forget_rate"):
        if listing.is_multi_label and getattr(settings, name):
            raise CoteachError(f"{format_parameter(name)} needs one class for each image, not tags")
    if settings.expect_classes not in (None, class_count := len(dataset.classes)):
        raise CoteachError(
            f"this recipe is for {settings.expect_classes} classes, and {listing.path} has "
            f"{class_count}; if that is intended, pass "
            f"{format_parameter('expect_classes', class_count)}"
        )
    parse_class_weights(settings.class_weight, dataset)  # Fails early on an invalid value.
    if settings.audit:
        check_auditable(dataset)
    return dataset
