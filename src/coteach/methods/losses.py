"""Losses and selections that several methods share. None forces a host-device synchronisation."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from coteach.methods.base import Step


def compute_plain_loss(step: Step) -> Tensor:
    """Returns one network's cross-entropy, under a new mask if it has Nested Dropout."""
    (network,) = step.networks
    return cross_entropy(network(step.inputs, network.draw_mask(step.random)), step.labels)


def sample_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Returns the (B,) cross-entropies of (B, classes) `logits` against hard or soft `labels`."""
    return cross_entropy(logits, labels, reduction="none")


def copy_to_device(values: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(values).to(like.device, non_blocking=like.is_cuda)


def small_loss(losses: Tensor, forget_rate: float, trusted: np.ndarray) -> Tensor:
    """Selects the samples with the smallest losses.

    Args:
        losses: One loss for each sample.
        forget_rate: λ, the fraction of the samples to reject.
        trusted: A boolean mask of the samples that are always selected.

    Returns:
        The indices of the selected samples: at least one, unless `losses` is empty.
    """
    min_count = max(int(trusted.sum()), min(1, len(losses)))
    keep_count = max(round((1 - forget_rate) * len(losses)), min_count)
    ranked = losses.detach()
    if trusted.any():
        ranked = ranked.masked_fill(copy_to_device(trusted, losses), -torch.inf)
    return ranked.topk(keep_count, largest=False).indices


def compute_masked_mean(losses: Tensor, is_selected: Tensor) -> Tensor:
    """Returns the mean of `losses[is_selected]`, or zero if that is empty."""
    return (losses * is_selected).sum() / is_selected.sum().clamp(min=1)


def compute_kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """Returns KL(p ‖ q) for each row."""
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def compute_entropy(log_p: Tensor) -> Tensor:
    return -(log_p.exp() * log_p).sum(-1)


def compute_prior_penalty(logits: Tensor, prior: Tensor) -> Tensor:
    """Returns KL(class prior ‖ the batch's mean prediction)."""
    return compute_kl(
        prior.clamp(min=1e-12).log(), logits.softmax(1).mean(0).clamp(min=1e-12).log()
    )
