"""The merged classes of auditors that were stored by release 0.4."""

from dataclasses import dataclass

import numpy as np

from coteach.auditing.separability import ConfusedPair


@dataclass(frozen=True)
class ClassMerger:
    """Maps classes to the merged ones that the stored model scores."""

    ids: np.ndarray  # by class
    representatives: np.ndarray  # by id: its largest class

    def merge_labels(self, labels: np.ndarray) -> np.ndarray:
        return np.where(labels >= 0, self.ids[labels], -1)

    def expand(self, posterior: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Restore the original classes. A merged class's probability goes to the row's own label if
        that is a member, and otherwise to the largest member."""
        result, rows = np.zeros((len(labels), len(self.ids)), "f"), np.flatnonzero(labels >= 0)
        result[:, self.representatives] = posterior
        ids = self.ids[labels[rows]]
        result[rows, self.representatives[ids]] = 0
        result[rows, labels[rows]] = posterior[rows, ids]
        return result

    def list_pairs(self) -> list[ConfusedPair]:
        largest = self.representatives[self.ids].tolist()
        return [ConfusedPair(c, other, 0) for c, other in enumerate(largest) if c != other]
