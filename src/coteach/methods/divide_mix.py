"""Li, Socher and Hoi, "DivideMix: Learning with Noisy Labels as Semi-supervised Learning",
ICLR 2020."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from coteach.methods.base import Epoch, Learner, Method, Phase, Step
from coteach.methods.losses import (
    compute_entropy,
    compute_masked_mean,
    compute_prior_penalty,
    copy_to_device,
    sample_losses,
)

WARM_UP_SHARE, RAMP_SHARE = 10 / 300, 16 / 300
TEMPERATURE, MIXUP_ALPHA, UNLABELLED_WEIGHT = 0.5, 4.0, 25.0
MAX_LOW_NOISE_RATE = 0.25  # The authors drop the unlabelled loss at 20% noise and use it from 50%.


class DivideMix(Method):
    network_count = 2
    needs_noise_rate = True

    def create_state(self) -> dict[str, Tensor]:
        return {"clean": torch.ones(2, len(self.task.labels), device=self.task.labels.device)}

    def phases(self) -> list[Phase]:
        return [
            Phase(
                "divide-mix",
                self.plan.stage1,
                self.compute_loss,
                (0, 1),
                self.divide_samples,
                views=2,
            )
        ]

    def divide_samples(self, epoch: Epoch) -> None:
        """A Gaussian mixture on each network's losses gives its peer P(label is clean)."""
        from sklearn.mixture import GaussianMixture

        if epoch.number < self.count_epochs(WARM_UP_SHARE):
            return
        for network, peer in ((0, 1), (1, 0)):
            losses = sample_losses(epoch.compute_logits(network), self.task.labels)
            scaled = (losses - losses.min()) / (losses.max() - losses.min()).clamp(min=1e-12)
            column = scaled.cpu().double().numpy()[:, None]
            mixture = GaussianMixture(2, tol=1e-2, reg_covar=5e-4, random_state=0).fit(column)
            clean = mixture.predict_proba(column)[:, mixture.means_.argmin()].astype("float32")
            self.state["clean"][peer] = copy_to_device(clean, losses).masked_fill(
                self.task.trusted, 1
            )

    def compute_loss(self, step: Step) -> Tensor:
        if step.epoch < self.count_epochs(WARM_UP_SHARE):
            predicted = [network(step.inputs).log_softmax(1) for network in step.networks]
            penalty = float(self.plan.asymmetric_noise)  # on confidence
            losses = [
                (sample_losses(p, step.labels) - penalty * compute_entropy(p)).mean()
                for p in predicted
            ]
            return torch.stack(losses).sum()
        clean = self.state["clean"][:, step.indices]
        step.kept = (clean > 0.5).float().mean()
        guesses = torch.stack(
            [
                torch.stack([net.predict(v).softmax(1) for v in step.views]).mean(0)
                for net in step.networks
            ]
        )
        losses = [
            self.compute_mix_match_loss(
                step, network, self.compute_targets(step, w, own, guesses.mean(0)), w > 0.5
            )
            for network, w, own in zip(step.networks, clean, guesses, strict=True)
        ]
        return torch.stack(losses).sum()

    def compute_targets(self, step: Step, clean: Tensor, own: Tensor, guess: Tensor) -> Tensor:
        """Co-refines the labelled samples, co-guesses the unlabelled ones, and sharpens both."""
        w = clean[:, None]
        refined = w * one_hot(step.labels, self.task.class_count) + (1 - w) * own
        sharpened = torch.where(w > 0.5, refined, guess) ** (1 / TEMPERATURE)
        result: Tensor = sharpened / sharpened.sum(1, keepdim=True)
        return result

    def compute_mix_match_loss(
        self, step: Step, network: Learner, targets: Tensor, labelled: Tensor
    ) -> Tensor:
        inputs = torch.cat([view[:] for view in step.views]).float()
        targets, labelled = targets.repeat(2, 1), labelled.repeat(2)
        mix_weight = step.random.beta(MIXUP_ALPHA, MIXUP_ALPHA)
        mix_weight = max(mix_weight, 1 - mix_weight)
        partners = copy_to_device(step.random.permutation(len(inputs)), inputs)
        logits = network(inputs[partners].lerp(inputs, mix_weight))
        targets = targets[partners].lerp(targets, mix_weight)

        epochs_after_warm_up = step.epoch + 1 - self.count_epochs(WARM_UP_SHARE)
        ramp = min(1, epochs_after_warm_up / self.count_epochs(RAMP_SHARE))
        is_high_noise = self.plan.forget_rate > MAX_LOW_NOISE_RATE
        weight = ramp * UNLABELLED_WEIGHT * (is_high_noise and not self.plan.asymmetric_noise)
        return (
            compute_masked_mean(sample_losses(logits, targets), labelled)
            + weight
            * compute_masked_mean((logits.softmax(1) - targets).square().mean(1), ~labelled)
            + compute_prior_penalty(logits, torch.full_like(targets[0], 1 / self.task.class_count))
        )
