"""The two stages of `auto` with two-fold cross-fitting, so that all rankings are out of fold.

In stage 1 each network trains on its own half. In stage 2 its peer, which has never trained on
those samples, ranks them for it.
"""

from dataclasses import replace

import numpy as np
from torch import Tensor

from coteach.methods.auto import Auto
from coteach.methods.base import Phase, Step, Task


class CrossFitted(Auto):
    def __init__(self, task: Task, folds: np.ndarray) -> None:
        super().__init__(task)
        self.halves = [np.flatnonzero(folds == n) for n in range(self.network_count)]

    def phases(self) -> list[Phase]:
        # Batch norm keeps the two networks' features on one scale, so it is never frozen.
        stage2 = replace(self.plan.stage2, freeze_batch_norm=False)
        stages = (self.plan.stage1, self.compute_stage1_loss), (stage2, self.compute_stage2_loss)
        return [
            Phase(f"stage{stage}-{n + 1}", *arguments, (n, 1 - n)[:stage], static=True, rows=rows)
            for stage, arguments in enumerate(stages, 1)
            for n, rows in enumerate(self.halves)
        ]

    def compute_stage2_loss(self, step: Step) -> Tensor:
        peer, ranker = step.networks
        return self.compute_peer_loss(step, ranker, peer, peer.draw_mask(step.random))
