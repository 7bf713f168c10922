"""A student's time limit as a number of epochs, from steps that are timed before it trains."""

import math
import time

import numpy as np
import torch

from coteach import distributed
from coteach.config.plan import make_plan
from coteach.config.settings import Settings
from coteach.config.spec import ModelSpec
from coteach.errors import CoteachError, format_parameter
from coteach.files import write_file
from coteach.methods.distillation import Distillation
from coteach.models.hardware import preserve_random_state
from coteach.storage import schema
from coteach.training.modes import FineTuneMode
from coteach.training.optimizers import Optimizer
from coteach.training.store import Store

MAX_EPOCHS, TIMED_STEPS = 100, 4
# In training steps on one image: an image's decoding and prediction, and writing the results.
PREDICTION_COST, FIXED_COST = 0.7, 2000
SAFETY_FACTOR = 1.1


def fit_epoch_count(
    mode: FineTuneMode, settings: Settings, store: Store, scored_count: int, start_time: float
) -> int:
    """The count is stored, because a resumed run must keep its schedule."""
    assert settings.time_limit
    path = store.directory and store.directory / schema.EPOCH_COUNT
    if path and distributed.broadcast_object(path.exists()):
        return int(path.read_text())
    sample_count, step_seconds = len(mode.sources), _time_step(mode, settings)
    cost = FIXED_COST * (mode.device.type == "cpu") + PREDICTION_COST * (
        sample_count + scored_count
    )
    elapsed = time.monotonic() - start_time
    spare_seconds = settings.time_limit - elapsed - cost * step_seconds
    spare_seconds, epoch_seconds = distributed.broadcast_object(
        (spare_seconds, SAFETY_FACTOR * sample_count * step_seconds)
    )
    spare_seconds -= epoch_seconds / 2  # the warm-up
    if spare_seconds < epoch_seconds:
        raise CoteachError(
            f"one epoch on these {sample_count:,} images needs at least "
            f"{math.ceil(settings.time_limit - spare_seconds + epoch_seconds)} seconds on this "
            f"machine, which is over {format_parameter('time_limit', f'{settings.time_limit:g}')}"
        )
    count = min(int(spare_seconds / epoch_seconds), settings.epochs or MAX_EPOCHS)
    if path and distributed.get_rank() == 0:
        write_file(path, str(count))
    return count


def _time_step(mode: FineTuneMode, settings: Settings) -> float:
    """The seconds for each image of a step, on a network that is then discarded."""
    count = len(mode.sources)
    plan = make_plan(settings, Distillation.get_defaults("finetune", count, 2), count, 0)
    rows = np.arange(min(plan.batch_size, count))
    with preserve_random_state(), torch.enable_grad(), mode.open_feed(rows, rows[:0], plan) as feed:
        learner = mode.create_learner(ModelSpec.from_plan(settings, plan, 2, 1, "none"))
        learner.start_phase(freeze_batch_norm=False)
        optimizer, times = Optimizer([learner], settings.optimizer, plan), []
        for batch in feed.iterate_batches([rows] * (TIMED_STEPS + 1), views=1):
            optimizer.step(loss := learner(batch.views[0]).square().mean())
            loss.item()  # It waits for the device.
            times.append(time.monotonic())
    return float(np.median(np.diff(times))) / len(rows)
