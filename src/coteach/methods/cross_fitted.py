"""Stage 1 of `auto` with two-fold cross-fitting: each network trains on its own half."""

import numpy as np

from coteach.methods.auto import Auto
from coteach.methods.base import Phase, Task


class CrossFitted(Auto):
    def __init__(self, task: Task, folds: np.ndarray) -> None:
        super().__init__(task)
        self.halves = [np.flatnonzero(folds == n) for n in range(self.network_count)]

    def phases(self) -> list[Phase]:
        schedule, compute_loss = self.plan.stage1, self.compute_stage1_loss
        return [
            Phase(f"stage1-{n + 1}", schedule, compute_loss, (n,), static=True, rows=rows)
            for n, rows in enumerate(self.halves)
        ]
