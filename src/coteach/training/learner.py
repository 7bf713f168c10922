"""The `Learner` protocol for a network: device placement, autocast and data parallelism."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.parallel import DistributedDataParallel

from coteach.distributed import get_world_size, ranks
from coteach.distributed.batch_norm import find_batch_norms, synchronise_batch_norm
from coteach.distributed.ranks import Inputs
from coteach.methods.base import Weights
from coteach.models.hardware import autocast
from coteach.models.network import ALL_CHANNELS, Mask, Network
from coteach.models.trunk import Backbone

# Batch norm's statistics are already equal on every rank. torch 2.11 has the older name.
_HAS_NEW_NAME = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
_NO_BUFFER_SYNC: dict[str, Any] = {
    "forward_sync_buffers" if _HAS_NEW_NAME else "broadcast_buffers": False
}


class NetworkLearner:
    def __init__(self, network: Network, device: torch.device, precision: str) -> None:
        self.network, self.device, self.precision = network, device, precision
        has_trunk = not isinstance(network.trunk, nn.Identity)
        # Without a whole backbone, communication would cost more than replicated computation.
        self.is_sharded = isinstance(network.trunk, Backbone) and get_world_size() > 1
        self.is_static = has_trunk and device.type != "mps" and precision != "float16"
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if self.is_sharded:
            synchronise_batch_norm(network, device)
        self.k_star: int | Tensor = torch.tensor([0], device=device) if self.is_static else 0
        self._norms, self._is_norm_frozen = find_batch_norms(network), False
        self._training_module: nn.Module = network
        self.refresh_k_star()
        network.eval()

    def refresh_k_star(self) -> None:
        """A static step reads k* from the device, so that its graph outlives a validation."""
        if isinstance(self.k_star, Tensor):
            self.k_star.fill_(self.network.k_star)
        else:
            self.k_star = self.network.k_star

    def start_phase(self, freeze_batch_norm: bool) -> None:
        """Freezing covers both batch norm's statistics and its affine parameters."""
        self._is_norm_frozen = freeze_batch_norm
        for norm in self._norms:
            norm.requires_grad_(not freeze_batch_norm)
        self.network.eval()
        if self.is_sharded:
            self._training_module = self.network  # Releases the previous phase's gradient hooks.
            self._training_module = DistributedDataParallel(
                self.network,
                find_unused_parameters=self._has_unused_parameters(),
                **_NO_BUFFER_SYNC,
            )

    def __call__(
        self, inputs: Inputs, mask: Mask = ALL_CHANNELS, weights: Weights | None = None
    ) -> Tensor:
        training = len(inputs) > 1 or not self._norms  # One image gives no batch statistics.
        if self.network.training != training:
            self.network.train(training)
            for norm in self._norms if self._is_norm_frozen else ():
                norm.eval()
        return self._compute_logits(self._training_module, inputs, mask, weights)

    @torch.no_grad()
    def predict(
        self, inputs: Inputs, mask: Mask = ALL_CHANNELS, weights: Weights | None = None
    ) -> Tensor:
        if self.network.training:
            self.network.eval()
        return self._compute_logits(self.network, inputs, mask, weights)

    @torch.no_grad()
    def compute_features(self, inputs: Inputs) -> Tensor:
        if self.network.training:
            self.network.eval()
        return self._map_rows(self.network.compute_features, inputs)

    @torch.no_grad()
    def compute_trunk_features(self, inputs: Inputs) -> Tensor:
        return self._map_rows(self.network.eval().trunk, inputs)

    def draw_mask(self, random: np.random.Generator, both: bool = False) -> Mask:
        return self.network.draw_mask(random, both)

    def get_weights(self) -> Weights:
        return {name: p for name, p in self.network.named_parameters() if p.requires_grad}

    def compute_gradients(self, loss: Tensor) -> Weights:
        weights = self.get_weights()
        gradients = torch.autograd.grad(
            loss, list(weights.values()), retain_graph=True, materialize_grads=True
        )
        if self.is_sharded:  # `autograd.grad` bypasses DistributedDataParallel's hooks.
            ranks.average_over_ranks(gradients)
        return dict(zip(weights, gradients, strict=True))

    def _compute_logits(
        self, module: nn.Module, inputs: Inputs, mask: Mask, weights: Weights | None
    ) -> Tensor:
        if weights is None:
            return self._map_rows(functools.partial(module, mask=mask), inputs)
        # Substituted weights must not update the network's own running statistics.
        state = weights | {name: buffer.clone() for name, buffer in self.network.named_buffers()}
        return self._map_rows(
            lambda rows: functional_call(self.network, state, (rows, mask)), inputs
        )

    def _map_rows(self, function: Callable[[Tensor], Tensor], inputs: Inputs) -> Tensor:
        """Applies `function` to this rank's slice, and returns the rows of all ranks."""
        count, local = len(inputs), ranks.get_rank_slice(len(inputs))
        with autocast(self.device, self.precision):
            if not self.is_sharded:
                return function(inputs[:]).float()
            if count < get_world_size():  # Many networks fail on an empty slice.
                outputs = function(inputs[:])[local]
            else:
                outputs = function(inputs[local] if isinstance(inputs, Tensor) else inputs.local)
        return ranks.gather_rows(outputs.float(), count)

    def _has_unused_parameters(self) -> bool:
        size = getattr(self.network.trunk, "size")  # noqa: B009
        logits = self.network(torch.zeros(1, size, size, 3, dtype=torch.uint8, device=self.device))
        weights = list(self.get_weights().values())
        return any(
            part is None for part in torch.autograd.grad(logits.sum(), weights, allow_unused=True)
        )
