"""Losses and selections that several methods share. None forces a host-device synchronisation."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from coteach.methods.base import Step


def compute_plain_loss(step: Step) -> Tensor:
    """Cross-entropy for one network, under a fresh Nested Dropout mask if it has the layer."""
    (network,) = step.networks
    return cross_entropy(network(step.inputs, network.draw_mask(step.random)), step.labels)


def sample_losses(logits: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(logits, labels, reduction="none")


def copy_to_device(values: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(values).to(like.device, non_blocking=like.is_cuda)


def small_loss(losses: Tensor, forget_rate: float, trusted: np.ndarray) -> Tensor:
    """The positions of the share 1 − λ with the smallest loss, which includes all the trusted."""
    keep = max(round((1 - forget_rate) * len(losses)), int(trusted.sum()), min(1, len(losses)))
    ranked = losses.detach()
    if trusted.any():
        ranked = ranked.masked_fill(copy_to_device(trusted, losses), -torch.inf)
    return ranked.topk(keep, largest=False).indices


def compute_masked_mean(losses: Tensor, chosen: Tensor) -> Tensor:
    """The mean where `chosen` is true; zero if it is nowhere."""
    return (losses * chosen).sum() / chosen.sum().clamp(min=1)


def compute_kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """KL(p ‖ q) for each row."""
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def compute_entropy(log_p: Tensor) -> Tensor:
    return -(log_p.exp() * log_p).sum(-1)


def compute_prior_penalty(logits: Tensor, prior: Tensor) -> Tensor:
    """KL(class prior ‖ the batch's mean prediction)."""
    return compute_kl(
        prior.clamp(min=1e-12).log(), logits.softmax(1).mean(0).clamp(min=1e-12).log()
    )
