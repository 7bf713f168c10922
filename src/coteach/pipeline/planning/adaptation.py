"""Adapts the backbone's upper blocks, if that lowers the held-out error on the given labels."""

from dataclasses import replace

import numpy as np

from coteach import cache
from coteach.auditing.selection import MIN_Z_SCORE, correct_labels, measure_gain
from coteach.errors import CoteachError, format_parameter
from coteach.features.adapter import Adapter
from coteach.features.cache import MAX_TOKEN_BYTES
from coteach.features.extraction import extract_features
from coteach.features.frozen import FrozenBackbone
from coteach.pipeline.planning.sample import Sample
from coteach.progress import logger

MIN_TRIAL_SIZE = 400  # Fewer images cannot show a gain.
MIN_ERROR_RATE = 0.01  # of the frozen features, held out; below it there is nothing to gain


class AdapterBuilder:
    """`computed_count` is how many images' frozen features were not in the cache."""

    def __init__(self, backbone: FrozenBackbone) -> None:
        self.backbone, self.computed_count = backbone, 0

    def build(self, sample: Sample, is_required: bool) -> Adapter | None:
        """Returns an adapter if `is_required`, or if a trial shows a gain."""
        if not (token_width := self.backbone.token_width):
            if is_required:
                raise CoteachError(
                    f"{format_parameter('adapt')} needs a vision transformer with a class token, "
                    f"not {self.backbone.name}; use {format_parameter('finetune')}"
                )
            return None
        size = min(len(sample.labels), MAX_TOKEN_BYTES // 2 // token_width)
        sample, adapter = sample.select(np.arange(size)), None
        trial = sample.select_test()
        if not is_required and len(trial.labels) >= MIN_TRIAL_SIZE:
            adapter = self._fit_adapter(trial, is_trial=True)
        if is_required or (adapter and size > len(trial.labels)):
            adapter = self._fit_adapter(sample, is_trial=False)
        if is_required and not adapter:
            raise CoteachError(
                f"{format_parameter('adapt')} needs more training images, in separate groups"
            )
        return adapter

    def _fit_adapter(self, sample: Sample, is_trial: bool) -> Adapter | None:
        """Returns None if it cannot be trained, or if a trial shows no significant gain."""
        backbone = self.backbone
        sample, extracted = sample.extract_features(backbone, keep_tokens=True)
        self.computed_count += extracted.computed
        if not sample.has_classes:
            return None
        rows, labels = sample.rows, np.unique(sample.labels, return_inverse=True)[1]
        features = extracted.values
        auditor, _, error_rate = correct_labels(features, labels, rows.get_group_ids())
        if is_trial and error_rate < MIN_ERROR_RATE:
            return None
        tokens = extract_features(rows.sources, backbone.select_tokens(), rows.digests).values
        verb = "Trying to adapt" if is_trial else "Adapting"
        logger.info(f"{verb} the backbone's upper blocks on {len(rows):,} images.")
        from coteach.training.adaptation import adapt_blocks  # It imports torch.

        module = backbone.request.load_module()
        if not (adapted := adapt_blocks(module, tokens, labels, auditor, backbone.runtime)):
            return None
        if is_trial:
            z_score = measure_gain(features, adapted.held_out, labels, auditor.groups_)
            if z_score <= MIN_Z_SCORE:
                logger.info("Adapting did not help, so the backbone stays as it is.")
                return None
        digests = np.array(list(rows.digests), f"V{cache.KEY_BYTES}")
        adapter = Adapter(adapted.weights, digests, adapted.held_out)
        shards = replace(backbone, adapter=adapter).open_shards()
        shards.add_shard(rows.digests, np.hstack([features, adapted.held_out]))
        return adapter
