"""The weighted blend of the sources' logits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from coteach.auditing.arrays import softmax
from coteach.auditing.config import AuditConfig
from coteach.auditing.sources import Coefficients, LogitSource, Targets, TrainingRows, fit_sources

MIN_SAMPLE_ROWS, MIN_SAMPLE_CELLS = 2500, 150_000  # The weights are fitted on at least these.


@dataclass(frozen=True)
class Blend:
    """The stored result of one round. `weights` have one entry for each source, and a last one for
    the class prior."""

    coefficients: Coefficients | None
    scales: np.ndarray  # that give every source the first one's mean margin
    log_prior: np.ndarray
    floors: np.ndarray  # under each class's probability

    def compute_probabilities(
        self, logits: Sequence[np.ndarray], weights: np.ndarray
    ) -> np.ndarray:
        total = np.tile((weights[-1] * self.log_prior).astype(np.float32), (len(logits[0]), 1))
        for part, weight in zip(logits, weights[:-1] * self.scales, strict=True):
            total += np.float32(weight) * part
        probabilities = softmax(total)
        probabilities += self.floors
        probabilities /= 1 + self.floors.sum()
        return probabilities


class HeldOutLogits:
    """The logits of `sources` for the training rows, after one fit to `targets`."""

    def __init__(
        self,
        sources: Sequence[LogitSource],
        rows: TrainingRows,
        targets: np.ndarray,
        floors: np.ndarray,
        config: AuditConfig,
    ) -> None:
        is_labelled, class_count = targets.any(1), targets.shape[1]
        order = rows.models.row_order if rows.models else np.arange(len(targets))
        labelled = order[is_labelled[order]]
        self.sources, self.config, self.scene_count = sources, config, rows.scene_count
        self.logits, coefficients = fit_sources(sources, rows, Targets.build(targets, is_labelled))
        sample_size = min(len(labelled), max(MIN_SAMPLE_ROWS, MIN_SAMPLE_CELLS // class_count))
        self.sample = np.random.default_rng(0).permutation(labelled)[:sample_size]
        sampled = [part[self.sample] for part in self.logits]
        log_prior = np.log((targets.sum(0) + 1) / (len(labelled) + class_count))
        predicted = self.logits[0].argmax(1)
        hits = np.bincount(predicted, targets[np.arange(len(targets)), predicted], class_count)
        miss_rates = (1 - hits / targets.sum(0).clip(1)).astype(np.float32)
        # A small class that is predicted correctly needs no floor.
        self.model = Blend(
            coefficients or None, _equalise_margins(sampled), log_prior, floors * miss_rates**2
        )
        scaled = [part.T * scale for part, scale in zip(sampled, self.model.scales, strict=True)]
        # (weights, classes, sample rows)
        self.sampled = np.array(np.broadcast_arrays(*scaled, log_prior[:, None]), "f", order="C")
        sharpness = config.sharpness * (1 - 1 / class_count)
        class_term = (config.sharpness_class_rows * class_count / rows.scene_count) ** 2
        sharpness *= (1 + config.sharpness_rows / rows.scene_count + class_term) ** 0.5
        self.class_scarcity = (config.sharpness_class_rows * class_count / len(labelled)) ** 2
        shares = np.array([source.prior_share for source in sources])
        self.default_weights = np.append(sharpness * shares / shares.sum(), 0.5)

    def blend(self, weights: np.ndarray) -> np.ndarray:
        """Return the class probabilities under `weights`."""
        return self.model.compute_probabilities(self.logits, weights)


def compute_floors(labels: np.ndarray, groups: np.ndarray, class_count: int) -> np.ndarray:
    """Return a lower bound on each class's probability. A class with only two or three rows outside
    a group cannot be recognised in that group, so its low score there is no evidence."""
    labels, groups = labels[labels >= 0], groups[labels >= 0]
    pairs, counts = np.unique(groups * class_count + labels, return_counts=True)
    largest = np.zeros(class_count, np.int64)
    np.maximum.at(largest, pairs % class_count, counts)
    other_counts = np.bincount(labels, minlength=class_count) - largest
    shares = np.bincount(labels, minlength=class_count) / len(labels)
    return np.asarray(2 * shares / (1 + (other_counts / 2.5) ** 4), np.float32)


def _equalise_margins(logits: list[np.ndarray]) -> np.ndarray:
    """Return the scales that equalise the sources' mean margins between the first one's top two
    classes. Margins are absolute, or the scale of a source that disagrees half the time would be
    unbounded."""
    top_two = np.argpartition(-logits[0], 1, axis=1)[:, :2]
    margins = [np.abs(np.diff(np.take_along_axis(part, top_two, 1))).mean() for part in logits]
    return np.asarray((margins[0] + 1e-3) / (np.array(margins) + 1e-3))
