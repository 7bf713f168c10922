"""Chooses a cascade's large backbone, if one lowers the held-out error on the given labels."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from coteach.auditing.cascade import MAX_SHARE, Cascade, fit_gate, fit_imputation
from coteach.auditing.selection import measure_gain
from coteach.data.listing import Listing, Rows
from coteach.features.cascade import Extractor
from coteach.features.extraction import extract_features
from coteach.features.frozen import FrozenBackbone
from coteach.pipeline.choices import get_or_make_choice
from coteach.pipeline.selection import draw_sample, extract_readable
from coteach.progress import logger

RULE_VERSION = 5  # Increment when the audit, the gate, the trials or the imputation change.
GATE_SAMPLE_SIZE = 10_000
TRIAL_SIZE, TRIAL_CLASS_COUNT = 200, 20  # uncertain images, from few classes so that each has some
# Of a trial's gain. The labels were corrected through the small backbone, which favours it.
MIN_TRIAL_Z_SCORE = 2.0
DECISIVE_Z_SCORE = 8.0  # Above it, further candidates are not tried.


class CascadeBuilder:
    """Ignores review decisions, so that a retrain keeps the cascade and its cached features.

    Attributes:
        computed_count: How many images' features from the small backbone were not in the cache.
    """

    def __init__(
        self, backbone: FrozenBackbone, load_backbone: Callable[[str], FrozenBackbone]
    ) -> None:
        self.backbone, self.computed_count = backbone, 0
        # The winner of the trials is not loaded again.
        self._load_backbone = functools.cache(load_backbone)

    def build(self, listing: Listing, names: Sequence[str], is_required: bool) -> Extractor:
        """Uses the best of `names`, if any. If `is_required`, it uses the first without a trial."""
        sample, labels = _draw_gate_sample(listing)
        requests = [self.backbone.request._replace(name=name) for name in names]
        keys = [(request.absolute_name, request.get_key()) for request in requests]
        rule = [self.backbone.get_feature_key(), keys, is_required, MAX_SHARE, MIN_TRIAL_Z_SCORE]
        fit = functools.partial(self._fit_cascade, sample, labels, names, is_required)
        if chosen := get_or_make_choice((RULE_VERSION, rule), sample, labels, list[Cascade], fit):
            return Extractor(self.backbone, chosen[0], self._load_backbone(chosen[0].backbone))
        return Extractor(self.backbone)

    def _fit_cascade(
        self, sample: Rows, labels: np.ndarray, names: Sequence[str], is_required: bool
    ) -> list[Cascade]:
        """Returns a list of at most one `Cascade`."""
        sample, labels, extracted = extract_readable(sample, labels, self.backbone)
        features, self.computed_count = extracted.values, extracted.computed
        if len(set(labels)) < 2:
            return []
        gate, labels, is_needed = fit_gate(features, labels, sample.get_group_ids())
        rows = np.flatnonzero(gate.find_uncertain(features)).tolist()
        sample, labels, features = sample.select(rows), labels[rows], features[rows]
        large = None
        if is_required and rows:
            large = self._load_backbone(names[0])
        elif is_needed and len(rows) >= TRIAL_SIZE:
            large = self._run_trials(sample, labels, features, names)
        if not large:
            return []
        measured = extract_features(sample.sources, large, sample.digests).values
        return [Cascade(large.request.absolute_name, gate, fit_imputation(features, measured))]

    def _run_trials(
        self, sample: Rows, labels: np.ndarray, features: np.ndarray, names: Sequence[str]
    ) -> FrozenBackbone | None:
        rows = np.argsort(labels.clip(TRIAL_CLASS_COUNT - 1), kind="stable")[:TRIAL_SIZE]
        sample, labels, features = sample.select(rows.tolist()), labels[rows], features[rows]
        best, best_z_score = None, MIN_TRIAL_Z_SCORE
        for name in names:
            if best_z_score < DECISIVE_Z_SCORE:
                large = self._load_backbone(name)
                logger.info(f"Trying {name} on {len(sample)} uncertain images.")
                added = extract_features(sample.sources, large, sample.digests).values
                z_score = measure_gain(features, added, labels, sample.get_group_ids())
                if z_score > best_z_score:
                    best, best_z_score = large, z_score
        return best


def has_trial_size(listing: Listing) -> bool:
    """Whether there can be enough uncertain training images for a trial."""
    return MAX_SHARE * len(_draw_gate_sample(listing)[0]) >= TRIAL_SIZE


def _draw_gate_sample(listing: Listing) -> tuple[Rows, np.ndarray]:
    return draw_sample(listing, GATE_SAMPLE_SIZE, max_classes=GATE_SAMPLE_SIZE)
