"""The training loop: every method, on features or on images, on one rank or many."""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from coteach import distributed, progress
from coteach.config.settings import Settings
from coteach.loaders.feeds import Feed
from coteach.methods.base import Method, Phase
from coteach.progress import logger
from coteach.training.checkpoints import Groups, copy_to_cpu
from coteach.training.learner import NetworkLearner
from coteach.training.phase import DivergenceError, PhaseTrainer
from coteach.training.sampling import derive_seed
from coteach.training.store import Store
from coteach.training.validation import TrainingPass, Validation, validate_networks

MAX_CHECKPOINT_TIME_SHARE = 0.03
WEIGHTS_SEED = "weights"  # Changing it changes seeded results.


def can_train_concurrently(learner: NetworkLearner) -> bool:
    """Only a GPU has idle capacity for a second network. Concurrent graphs would race on the CUDA
    generator, so a network that draws from it trains alone."""
    rates = (getattr(m, name, 0) for m in learner.network.modules() for name in ("p", "drop_prob"))
    is_stochastic = any(isinstance(rate, float) and rate > 0 for rate in rates)
    return learner.device.type == "cuda" and not learner.is_sharded and not is_stochastic


@dataclass
class Position:
    """The field names are stored in checkpoints."""

    phase: int = 0
    epoch: int = 0  # completed in this phase, warm-up included
    best_accuracy: float = -1.0
    history: list[dict[str, Any]] = field(default_factory=list)
    # One for each following phase that trains in lockstep with this one.
    concurrent_best_accuracies: list[float] = field(default_factory=list)


class Loop:
    """Rows 0…N−1 of `feed` are the method's N training samples."""

    def __init__(
        self,
        method: Method,
        build_learner: Callable[[int], NetworkLearner],
        feed: Feed,
        validation: Validation,
        settings: Settings,
        store: Store,
    ) -> None:
        self.method, self.build_learner, self.feed = method, build_learner, feed
        self.validation, self.settings, self.store = validation, settings, store
        seeds = (derive_seed(settings.seed, WEIGHTS_SEED, n) for n in range(method.network_count))
        self.learners = list(map(build_learner, seeds))
        self.position = Position()
        self.best: Groups = {}
        self.next_save_time = 0.0

    def run(self) -> None:
        optimizer_states, phases = self._resume(), self.method.phases()
        while remaining := phases[self.position.phase :]:
            group = remaining[:1]
            if not self._reuse_stage1(group[0]):
                group = self._select_group(remaining)
                try:
                    self._train_group(group, optimizer_states)
                except DivergenceError as error:
                    raise DivergenceError(f"{error}{self.store.describe_checkpoint()}") from None
            for phase in group:
                if phase.at_end:
                    phase.at_end(self._make_pass(phase.schedule.epochs))
            self.position = Position(
                self.position.phase + len(group), history=self.position.history
            )
            self.best, optimizer_states = {}, {}
            self._save_checkpoint([], force=True)

    def _select_group(self, remaining: Sequence[Phase]) -> list[Phase]:
        """Returns the next phases that train concurrently. A resumed group is unchanged."""
        if self.position.epoch == 0 and can_train_concurrently(self.learners[0]):
            independent = list(itertools.takewhile(lambda phase: phase.shareable, remaining))
            self.position.concurrent_best_accuracies = [-1.0] * len(independent[1:])
        return list(remaining[: 1 + len(self.position.concurrent_best_accuracies)])

    def _train_group(self, group: Sequence[Phase], optimizer_states: Groups) -> None:
        position, trainers = self.position, list(map(self._start_phase, group))
        for index, trainer in enumerate(trainers):
            trainer.optimizer.restore_state(optimizer_states.get(_get_optimizer_key(index), {}))
        first, names = trainers[0], [phase.name for phase in group]
        step_count = first.count_steps_before(first.epoch_count)
        step_count -= first.count_steps_before(position.epoch)
        # A step costs about one unit for each network that it trains.
        step_cost = sum(len(phase.networks) for phase in group)
        later = self.method.phases()[position.phase + len(group) :]
        later_work = sum(phase.schedule.epochs * len(phase.networks) for phase in later)
        progress.expect_work(step_count * step_cost + later_work * first.steps_per_epoch)
        with progress.show_bar("Training", step_count, step_cost) as advance:
            while position.epoch < first.epoch_count:
                start_time = time.monotonic()
                for _ in zip(*(t.iterate_steps(position.epoch) for t in trainers), strict=True):
                    advance(1)
                accuracies = [position.best_accuracy, *position.concurrent_best_accuracies]
                accuracies = list(map(self._finish_epoch, trainers, accuracies))
                position.best_accuracy, *position.concurrent_best_accuracies = accuracies
                seconds = round((time.monotonic() - start_time) / len(trainers), 3)
                position.history += [trainer.metrics | {"seconds": seconds} for trainer in trainers]
                position.epoch += 1
                self._save_checkpoint(trainers)
        position.history.sort(
            key=lambda entry: names.index(entry["phase"]) if entry["phase"] in names else -1
        )
        self._load_networks(self.best)
        for phase in group:
            if phase.shareable:
                entries = [entry for entry in position.history if entry["phase"] == phase.name]
                self.store.save_stage1(phase.name, self._copy_networks(phase.networks), entries)

    def _start_phase(self, phase: Phase) -> PhaseTrainer:
        learners, is_new = [self.learners[n] for n in phase.networks], self.position.epoch == 0
        for n, learner in zip(phase.networks, learners, strict=True):
            if phase.fresh and is_new:
                fresh = self.build_learner(derive_seed(self.settings.seed, phase.name, n))
                learner.network.load_state_dict(fresh.network.state_dict())
        if is_new and self.position.phase > 0 and len(learners) > 1:
            validate_networks(learners, self.feed, self.validation)  # They now share one k*.
        return PhaseTrainer(phase, self.method.task, learners, self.feed, self.settings)

    def _finish_epoch(self, trainer: PhaseTrainer, best_accuracy: float) -> float:
        """Validates, and calls `phase.after_epoch`. Returns the best accuracy so far."""
        phase, number = trainer.phase, trainer.metrics["epoch"]
        if number <= 0:  # warm-up
            return best_accuracy
        if self.validation.every_epoch or number == phase.schedule.epochs:
            score = validate_networks(trainer.learners, self.feed, self.validation)
            trainer.metrics |= {self.validation.metric_name: score.accuracy, "k_star": score.k_star}
            if phase.keep_best and score.accuracy >= best_accuracy:
                best_accuracy = score.accuracy
                self.best |= self._copy_networks(phase.networks)
            if self.settings.mode == "finetune":
                logger.info(
                    f"{phase.name}, epoch {number} of {phase.schedule.epochs}: "
                    f"{self.validation.metric_name.replace('_', ' ')} {score.accuracy:.1%}"
                )
        if phase.after_epoch:
            phase.after_epoch(self._make_pass(number))
        return best_accuracy

    def _make_pass(self, number: int) -> TrainingPass:
        return TrainingPass(self.learners, self.feed, len(self.method.task.labels), number)

    def _copy_networks(self, indices: Sequence[int]) -> Groups:
        return {f"network{n}": copy_to_cpu(self.learners[n].network.state_dict()) for n in indices}

    def _load_networks(self, groups: Groups) -> None:
        for n, learner in enumerate(self.learners):
            if f"network{n}" in groups:
                learner.network.load_state_dict(groups[f"network{n}"])

    def _reuse_stage1(self, phase: Phase) -> bool:
        if not phase.shareable or self.position.epoch:
            return False
        if found := self.store.find_stage1(phase.name):
            self._load_networks(found[0])
            self.position.history += found[1]
        return bool(found)

    def _save_checkpoint(self, trainers: Sequence[PhaseTrainer], force: bool = False) -> None:
        """Unless `force`, saves are throttled to `MAX_CHECKPOINT_TIME_SHARE` of the time."""
        for rank_failures in distributed.gather_objects(dict(self.feed.unreadable)):
            self.feed.unreadable.update(rank_failures)
        start_time = time.monotonic()
        is_due = force or start_time >= self.next_save_time
        if is_due and distributed.get_rank() == 0 and self.store.directory:
            groups = self._copy_networks(range(len(self.learners))) | {"method": self.method.state}
            groups |= {f"best-{name}": tensors for name, tensors in self.best.items()}
            groups |= {
                _get_optimizer_key(n): t.optimizer.get_state() for n, t in enumerate(trainers)
            }
            metadata = {"position": asdict(self.position), "unreadable": dict(self.feed.unreadable)}
            self.store.save_checkpoint(groups, metadata, self.position.history)
            duration = time.monotonic() - start_time
            self.next_save_time = start_time + duration / MAX_CHECKPOINT_TIME_SHARE

    def _resume(self) -> Groups:
        """Returns the checkpoint's tensors, for the optimisers."""
        if (checkpoint := self.store.load_checkpoint()) is None:
            return {}
        groups, metadata = checkpoint
        logger.info("Resuming from the last checkpoint.")
        self.position = Position(**metadata["position"])
        self.feed.unreadable.update(
            {int(row): text for row, text in metadata["unreadable"].items()}
        )
        self._load_networks(groups)
        self.best = {n.removeprefix("best-"): t for n, t in groups.items() if n.startswith("best-")}
        device = self.learners[0].device
        self.method.state = {name: value.to(device) for name, value in groups["method"].items()}
        return groups


def _get_optimizer_key(index: int) -> str:
    return f"optimizer{index or ''}"
