"""The structure of a model: all that is needed to rebuild it around its stored weights."""

from typing import Annotated, Literal, Self

import msgspec

from coteach.config.plan import Plan
from coteach.config.settings import Mode, Settings

Regulariser = Literal["none", "dropout", "nested"]


class ModelSpec(msgspec.Struct, frozen=True):
    mode: Mode
    pretrained: bool
    network_count: Annotated[int, msgspec.Meta(ge=1, le=2)]
    class_count: Annotated[int, msgspec.Meta(ge=2)]
    channels: Annotated[int, msgspec.Meta(ge=0)]  # of the hidden layer; 0 omits it
    regulariser: Regulariser
    sigma: Annotated[float, msgspec.Meta(gt=0)]
    dropout: Annotated[float, msgspec.Meta(ge=0, lt=1)]
    classifier_bias: bool
    has_prior: bool = False  # a linear layer, whose logits are added to the networks'
    # For tags, whose outputs are independent: the probability from which each is predicted.
    thresholds: tuple[float, ...] | None = None

    @classmethod
    def from_plan(
        cls,
        settings: Settings,
        plan: Plan,
        class_count: int,
        network_count: int,
        regulariser: Regulariser,
    ) -> Self:
        return cls(
            mode=settings.mode,
            pretrained=settings.pretrained,
            network_count=network_count,
            class_count=class_count,
            channels=plan.channels,
            regulariser=regulariser,
            sigma=plan.sigma,
            dropout=settings.dropout,
            classifier_bias=settings.classifier_bias,
        )
