"""Settings with every `None` resolved from the data."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from coteach.config.settings import Settings


@dataclass(frozen=True)
class Schedule:
    epochs: int
    learning_rate: float
    warmup_steps: int = 0
    milestones: tuple[int, ...] | None = None  # None: cosine decay
    decay: float = 0.1
    freeze_batch_norm: bool = False

    def get_learning_rate(self, step: int, steps_per_epoch: int) -> float:
        """The learning rate at a step, counted from the start of the warm-up."""
        if step < self.warmup_steps:
            return self.learning_rate * (step + 1) / self.warmup_steps
        epoch = (step - self.warmup_steps) / steps_per_epoch
        if self.milestones is None:
            return self.learning_rate * (1 + math.cos(math.pi * epoch / self.epochs)) / 2
        return self.learning_rate * self.decay ** sum(epoch >= m for m in self.milestones)

    def resize(self, epochs: int) -> "Schedule":
        return self.scale(epochs / self.epochs)

    def scale(self, factor: float) -> "Schedule":
        def scale_epochs(count: int) -> int:
            return max(1, round(count * factor))

        return replace(
            self,
            epochs=scale_epochs(self.epochs),
            warmup_steps=round(self.warmup_steps * factor),
            milestones=self.milestones and tuple(map(scale_epochs, self.milestones)),
        )


@dataclass(frozen=True)
class Plan:
    channels: int
    sigma: float
    forget_rate: float
    asymmetric_noise: bool  # known only where it was injected
    split_batch: bool
    rank_channels: str
    batch_size: int
    steps_per_epoch: int
    weight_decay: float
    backbone_rate: float
    stage1: Schedule
    stage2: Schedule


class DefaultHyperparameters(NamedTuple):
    channels: int
    batch_size: int
    epochs: int
    min_steps: int
    weight_decay: float
    adamw_rate: float
    sgd_rate: float = 5e-2
    backbone_rate: float = 0.05  # if it is pretrained


def get_or_default[Value](value: Value | None, default: Value) -> Value:
    return default if value is None else value


def make_plan(
    settings: Settings, defaults: DefaultHyperparameters, sample_count: int, noise_rate: float
) -> Plan:
    """`noise_rate` is the audit's estimate, and the default forget rate."""
    s, is_adamw = settings, settings.optimizer == "adamw"
    channels = get_or_default(s.channels, defaults.channels)
    batch_size = get_or_default(s.batch_size, max(16, defaults.batch_size))
    steps = math.ceil(min(sample_count, s.balanced_subset or sample_count) / batch_size)
    min_epochs = min(40, math.ceil(defaults.min_steps / steps))
    epochs = get_or_default(s.epochs, max(defaults.epochs, min_epochs))
    rate = get_or_default(s.learning_rate, defaults.adamw_rate if is_adamw else defaults.sgd_rate)
    stage1 = Schedule(
        epochs,
        rate,
        get_or_default(s.warmup_steps, min(steps, 200) // 2),
        s.milestones,
        s.decay,
        s.freeze_batch_norm,
    )
    stage2 = Schedule(
        get_or_default(s.stage2_epochs, math.ceil(epochs / 2)),
        get_or_default(s.stage2_learning_rate, rate / 2),
        0,
        s.stage2_milestones,
        s.decay,
        freeze_batch_norm=True,
    )
    return Plan(
        channels=channels,
        sigma=get_or_default(s.sigma, (channels or 256) / 2),
        forget_rate=get_or_default(s.forget_rate, round(min(noise_rate, 0.9), 4)),
        asymmetric_noise=str(s.noise).startswith("asymmetric"),
        split_batch=get_or_default(s.split_batch, s.mode == "finetune"),
        rank_channels=s.rank_channels,
        batch_size=batch_size,
        steps_per_epoch=steps,
        weight_decay=get_or_default(s.weight_decay, defaults.weight_decay if is_adamw else 5e-4),
        backbone_rate=get_or_default(
            s.backbone_rate, defaults.backbone_rate if s.pretrained else 1.0
        ),
        stage1=stage1.scale(s.schedule_scale),
        stage2=stage2.scale(s.schedule_scale),
    )


def apply_plan(settings: Settings, plan: Plan) -> Settings:
    """Settings that give `plan`'s hyperparameters on any data."""
    stage1, stage2 = plan.stage1, plan.stage2
    return replace(
        settings,
        channels=plan.channels,
        sigma=plan.sigma,
        forget_rate=plan.forget_rate,
        split_batch=plan.split_batch,
        batch_size=plan.batch_size,
        weight_decay=plan.weight_decay,
        backbone_rate=plan.backbone_rate,
        epochs=stage1.epochs,
        learning_rate=stage1.learning_rate,
        warmup_steps=stage1.warmup_steps,
        milestones=stage1.milestones,
        stage2_epochs=stage2.epochs,
        stage2_learning_rate=stage2.learning_rate,
        stage2_milestones=stage2.milestones,
        schedule_scale=1.0,
    )
