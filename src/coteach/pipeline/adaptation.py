"""Adapts the backbone's upper blocks, if that lowers the held-out error on the given labels."""

from dataclasses import replace

import numpy as np

from coteach import cache
from coteach.auditing.selection import MIN_Z_SCORE, correct_labels, measure_gain
from coteach.data.listing import Listing, Rows
from coteach.errors import CoteachError, format_parameter
from coteach.features.adapter import Adapter
from coteach.features.cache import MAX_TOKEN_BYTES
from coteach.features.extraction import extract_features
from coteach.features.frozen import FrozenBackbone
from coteach.pipeline.choices import get_or_make_choice
from coteach.pipeline.selection import (
    MIN_ADAPTATION_SIZE,
    SAMPLE_SIZE,
    draw_sample,
    extract_readable,
)
from coteach.progress import logger

RULE_VERSION = 5  # Increment when the audit, the trial or the training changes.
MAX_SAMPLE_SIZE = 10_000
MIN_ERROR_RATE = 0.01  # of the frozen features, held out; below it there is nothing to gain


class AdapterBuilder:
    """Ignores review decisions, so that a retrain keeps the adapter and its cached features.

    Attributes:
        computed_count: How many images' frozen features were not in the cache.
    """

    def __init__(self, backbone: FrozenBackbone) -> None:
        self.backbone, self.computed_count = backbone, 0

    def build(self, listing: Listing, is_required: bool) -> FrozenBackbone:
        """The backbone, adapted if `is_required` or if a trial on a sample shows a gain."""
        backbone = self.backbone
        if not backbone.token_width:
            if is_required:
                raise CoteachError(
                    f"{format_parameter('adapt')} needs a vision transformer with a class token, "
                    f"not {backbone.name}; use {format_parameter('finetune')}"
                )
            return backbone
        size = min(MAX_SAMPLE_SIZE, MAX_TOKEN_BYTES // 2 // backbone.token_width)
        trial, adapter = draw_sample(listing, min(size, SAMPLE_SIZE)), None
        if not is_required and len(trial[1]) >= MIN_ADAPTATION_SIZE:
            adapter = self._get_or_fit_adapter(*trial, is_trial=True)
        if is_required or adapter:
            sample, labels = draw_sample(listing, size, max_classes=size)
            if is_required or len(sample) > len(trial[1]):
                adapter = self._get_or_fit_adapter(sample, labels, is_trial=False)
        if is_required and not adapter:
            raise CoteachError(
                f"{format_parameter('adapt')} needs more training images, in separate groups"
            )
        return replace(backbone, adapter=adapter)

    def _get_or_fit_adapter(
        self, sample: Rows, labels: np.ndarray, is_trial: bool
    ) -> Adapter | None:
        rule = ["adapter", self.backbone.get_feature_key(), is_trial]

        def fit_adapters() -> list[Adapter]:
            return list(filter(None, [self._fit_adapter(sample, labels, is_trial)]))

        chosen = get_or_make_choice(
            (RULE_VERSION, rule), sample, labels, list[Adapter], fit_adapters
        )
        return chosen[0] if chosen else None

    def _fit_adapter(self, sample: Rows, labels: np.ndarray, is_trial: bool) -> Adapter | None:
        """Returns None if it cannot be trained, or if a trial shows no significant gain."""
        backbone = self.backbone
        sample, labels, extracted = extract_readable(sample, labels, backbone, keep_tokens=True)
        self.computed_count += extracted.computed
        features, labels = extracted.values, np.unique(labels, return_inverse=True)[1]
        if not labels.any():
            return None
        auditor, _, error_rate = correct_labels(features, labels, sample.get_group_ids())
        if is_trial and error_rate < MIN_ERROR_RATE:
            return None
        tokens = extract_features(sample.sources, backbone.select_tokens(), sample.digests).values
        verb = "Trying to adapt" if is_trial else "Adapting"
        logger.info(f"{verb} the backbone's upper blocks on {len(sample):,} images.")
        from coteach.training.adaptation import adapt_blocks  # It imports torch.

        module = backbone.request.load_module()
        if not (adapted := adapt_blocks(module, tokens, labels, auditor, backbone.runtime)):
            return None
        if is_trial:
            z_score = measure_gain(features, adapted.held_out, labels, auditor.groups_)
            if z_score <= MIN_Z_SCORE:
                return None
        digests = np.array(list(sample.digests), f"V{cache.KEY_BYTES}")
        adapter = Adapter(adapted.weights, digests, adapted.held_out)
        shards = replace(backbone, adapter=adapter).open_shards()
        shards.add_shard(sample.digests, np.hstack([features, adapted.held_out]))
        return adapter
