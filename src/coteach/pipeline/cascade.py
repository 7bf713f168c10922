"""Whether a cascade pays, and with which large backbone, decided on the given labels."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from coteach import distributed
from coteach.auditing.cascade import MAX_SHARE, Cascade, fit_gate, fit_imputation
from coteach.auditing.selection import measure_gain
from coteach.data.listing import Listing, Rows
from coteach.errors import CoteachError
from coteach.features.cascade import Extractor
from coteach.features.extraction import extract_features
from coteach.features.frozen import FrozenBackbone
from coteach.pipeline.choices import get_choice_name, read_choice, write_choice
from coteach.pipeline.selection import draw_sample, extract_readable
from coteach.progress import logger

RULE_VERSION = 5  # Increment when the audit, the gate, the trials or the imputation change.
GATE_SAMPLE_SIZE = 10_000
TRIAL_SIZE, TRIAL_CLASS_COUNT = 200, 20  # uncertain images, from few classes so that each has some
# Of a trial's gain. The labels were corrected through the small backbone, which favours it.
MIN_TRIAL_Z_SCORE = 2.0
DECISIVE_Z_SCORE = 8.0  # No further candidate is worth its download and its trial.


class CascadeBuilder:
    """Review decisions have no part in it, so a retrain keeps the cascade and its cached features.

    Attributes:
        computed_count: Of the small backbone's features that were not in the cache.
    """

    def __init__(
        self, backbone: FrozenBackbone, load_backbone: Callable[[str], FrozenBackbone]
    ) -> None:
        self.backbone, self.computed_count = backbone, 0
        # The winner of the trials is not loaded again.
        self._load_backbone, self._is_complete = functools.cache(load_backbone), True

    def build(self, listing: Listing, names: Sequence[str], is_required: bool) -> Extractor:
        """With the best of `names`, or with none. If `is_required`, the first has no trial."""
        sample, labels = draw_sample(listing, GATE_SAMPLE_SIZE, max_classes=GATE_SAMPLE_SIZE)
        if not is_required and MAX_SHARE * len(sample) < TRIAL_SIZE:
            return Extractor(self.backbone)
        requests = [self.backbone.request._replace(name=name) for name in names]
        keys = [(request.absolute_name, request.get_key()) for request in requests]
        rule = [self.backbone.get_feature_key(), keys, is_required, MAX_SHARE, MIN_TRIAL_Z_SCORE]
        name = get_choice_name(RULE_VERSION, rule, sample, labels)
        if (chosen := read_choice(name, list[Cascade])) is None:
            chosen = self._fit_cascade(sample, labels, names, is_required)
            if self._is_complete:
                write_choice(name, chosen)
        if chosen and (large := self._load_candidate(chosen[0].backbone, is_required)):
            return Extractor(self.backbone, chosen[0], large)
        return Extractor(self.backbone)

    def _fit_cascade(
        self, sample: Rows, labels: np.ndarray, names: Sequence[str], is_required: bool
    ) -> list[Cascade]:
        """One, or none."""
        sample, labels, extracted = extract_readable(sample, labels, self.backbone)
        features, self.computed_count = extracted.values, extracted.computed
        if len(set(labels)) < 2:
            return []
        gate, labels, is_needed = distributed.run_on_rank_zero(
            lambda: fit_gate(features, labels, sample.get_group_ids())
        )
        rows = np.flatnonzero(gate.find_uncertain(features)).tolist()
        sample, labels, features = sample.select(rows), labels[rows], features[rows]
        large = None
        if is_required and rows:
            large = self._load_candidate(names[0], is_required)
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
            if best_z_score < DECISIVE_Z_SCORE and (large := self._load_candidate(name, False)):
                logger.info(f"Trying {name} on {len(sample)} uncertain images.")
                added = extract_features(sample.sources, large, sample.digests).values
                measure = functools.partial(
                    measure_gain, features, added, labels, sample.get_group_ids()
                )
                if (z_score := distributed.run_on_rank_zero(measure)) > best_z_score:
                    best, best_z_score = large, z_score
        return best

    def _load_candidate(self, name: str, is_required: bool) -> FrozenBackbone | None:
        try:
            return distributed.run_on_rank_zero(lambda: self._load_backbone(name))
        except CoteachError as error:
            if is_required:
                raise
            logger.warning(f"Going on without {name}: {error}.")
            self._is_complete = False  # A later run may have the network.
            return None
