"""The comparison of an export with `predict`."""

from dataclasses import dataclass

import numpy as np

from coteach.errors import CoteachError

TOLERANCE = 1e-3  # of a probability, in the same arithmetic
MAX_MEAN_DISTANCE = 0.15  # total variation, between int8 and float32


@dataclass(frozen=True)
class Reference:
    """The probabilities that `predict` gives for `pixels`, one image at a time."""

    pixels: np.ndarray
    probabilities: np.ndarray
    is_exact: bool  # whether the export has the arithmetic of `predict`

    def check_outputs(self, actual: np.ndarray) -> str:
        """Returns a sentence for the model card. Raises CoteachError if `actual` differs."""
        errors = np.abs(actual - self.probabilities)
        distance = (errors.sum(1) / self.probabilities.sum(1).clip(1)).mean() / 2
        if not (errors.max() <= TOLERANCE if self.is_exact else distance <= MAX_MEAN_DISTANCE):
            raise CoteachError(
                "the exported model does not agree with predict: its probabilities differ by up "
                f"to {errors.max():.3f}; nothing was written"
            )
        if self.is_exact:
            return f"This file's probabilities were checked to be those of the run, to {TOLERANCE}."
        same_count = (actual.argmax(1) == self.probabilities.argmax(1)).sum()
        return (
            "That is the run's own figure. This file has another precision, and gave the run's "
            f"class for {same_count} of {len(actual)} images."
        )
