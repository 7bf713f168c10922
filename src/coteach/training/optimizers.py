"""The optimiser of one phase."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from coteach.config.plan import Plan
from coteach.training.learner import NetworkLearner

MOMENTUM = 0.9


class Optimizer:
    def __init__(self, learners: Sequence[NetworkLearner], kind: str, plan: Plan) -> None:
        named = [item for learner in learners for item in learner.get_weights().items()]
        self.parameters = [parameter for _, parameter in named]
        groups: list[dict[str, Any]] = [
            {"params": parameters, "factor": plan.backbone_rate if in_trunk else 1.0}
            for in_trunk in (False, True)
            if (parameters := [p for name, p in named if name.startswith("trunk.") == in_trunk])
        ]
        first = learners[0]
        # If loss scaling skips fused SGD's first step, its momentum is left uninitialised.
        # On MPS before torch 2.13, fused AdamW ignores the loss scale and the overflow flag.
        is_unsafe_if_scaled = kind == "sgd" or first.device.type == "mps"
        fused = not (is_unsafe_if_scaled and first.precision == "float16")
        options: dict[str, Any] = {"weight_decay": plan.weight_decay, "fused": fused or None}
        for group in groups if first.is_static else ():
            group["lr"] = torch.zeros((), device=first.device)
        self.inner = (
            torch.optim.SGD(groups, momentum=MOMENTUM, **options)
            if kind == "sgd"
            else torch.optim.AdamW(groups, **options)
        )
        self.scaler = torch.amp.GradScaler(first.device.type, enabled=first.precision == "float16")

    def set_learning_rate(self, rate: float) -> None:
        for group in self.inner.param_groups:
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate * group["factor"])
            else:
                group["lr"] = rate * group["factor"]

    def step(self, loss: Tensor) -> None:
        for parameter in self.parameters:
            parameter.grad = None
        self.scaler.scale(loss).backward()
        # Fused kernels are capturable; torch checks the flag.
        for group in self.inner.param_groups:
            group["capturable"] = loss.is_cuda and torch.cuda.is_current_stream_capturing()
        self.scaler.step(self.inner)
        self.scaler.update()

    def get_state(self) -> dict[str, Tensor]:
        scaler = {f"scaler.{key}": torch.tensor(v) for key, v in self.scaler.state_dict().items()}
        return scaler | {
            f"{index}.{name}": value
            for index, parameter in enumerate(self.parameters)
            for name, value in self.inner.state.get(parameter, {}).items()
        }

    def restore_state(self, state: dict[str, Tensor]) -> None:
        if scaler := {k[7:]: v.item() for k, v in state.items() if k.startswith("scaler.")}:
            self.scaler.load_state_dict(scaler)
        for key, value in state.items():
            index, _, name = key.partition(".")
            if index == "scaler":
                continue
            parameter = self.parameters[int(index)]
            # Fused kernels need the state laid out in memory as its parameter is.
            restored = torch.empty_like(parameter).copy_(value) if value.ndim else value
            self.inner.state[parameter][name] = restored.to(parameter.device)
