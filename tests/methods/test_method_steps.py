"""The step that defines each method, against values worked out here without its code."""

from math import exp, log
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import make_network
from torch import nn

from coteach import Settings
from coteach.config.plan import make_plan
from coteach.methods import METHODS
from coteach.methods.base import Step, Task
from coteach.models.network import Mask
from coteach.training.learner import NetworkLearner

# Each network's probability of class 0 for four samples, all of which are labelled 0.
FIRST, SECOND = [0.9, 0.8, 0.3, 0.1], [0.2, 0.6, 0.7, 0.4]


def make_logits(probabilities):
    return torch.tensor([[p, 1 - p] for p in probabilities]).log()


class StubNetwork:
    """A network whose input is the sample's number, and whose answers are given."""

    k_star = 5

    def __init__(self, probabilities):
        self.table, self.trained, self.ranked = make_logits(probabilities), [], []

    def __call__(self, inputs, mask=None):
        self.trained.append((sorted(inputs.tolist()), mask))
        return self.table[inputs]

    def predict(self, inputs, mask=None):
        self.ranked.append(mask)
        return self.table[inputs]

    def draw_mask(self, random, both=False):
        return Mask(int(random.integers(10**6)))


def make_method(name, labels=(0, 0, 0, 0), trusted=(), posterior=None, **settings):
    defaults = METHODS[name].get_defaults("frozen", len(labels), 2)
    plan = make_plan(
        Settings(**{"epochs": 20, "forget_rate": 0.5} | settings), defaults, len(labels), 0
    )
    flags = torch.tensor([n in trusted for n in range(len(labels))])
    return METHODS[name](Task(plan, 2, torch.tensor(labels), flags, posterior))


def make_step(method, *networks, epoch=19, inputs=None):
    rows = torch.arange(len(method.task.labels))
    views = [rows if inputs is None else inputs] * 2
    return Step(
        networks,
        views,
        method.task.labels,
        rows,
        method.task.trusted.numpy(),
        epoch,
        np.random.default_rng(0),
    )


def compute_loss(method, *probabilities, phase=-1, epoch=19):
    return float(
        method.phases()[phase]
        .loss(make_step(method, *map(StubNetwork, probabilities), epoch=epoch))
        .detach()
    )


def make_epoch(number, *probabilities):
    return SimpleNamespace(
        number=number, compute_logits=lambda network=0: make_logits(probabilities[network])
    )


def compute_ce(*probabilities):
    return -sum(map(log, probabilities)) / len(probabilities)


def compute_kl(p, q):
    return p * log(p / q) + (1 - p) * log((1 - p) / (1 - q))


def compute_entropy(p):
    return -p * log(p) - (1 - p) * log(1 - p)


@pytest.mark.parametrize(
    ("name", "networks", "regulariser"),
    [
        ("ce", 1, "none"),
        ("dropout", 1, "dropout"),
        ("nested", 1, "nested"),
        ("ensemble", 2, "none"),
    ],
)
def test_plain_methods_train_each_network_alone(name, networks, regulariser):
    method = make_method(name)
    assert compute_loss(method, FIRST) == pytest.approx(compute_ce(*FIRST))
    assert [phase.networks for phase in method.phases()] == [(n,) for n in range(networks)]
    assert method.regulariser == regulariser


@pytest.mark.parametrize("name", ["nested-coteaching", "ce-coteaching", "dropout-coteaching"])
def test_each_network_updates_on_its_peers_selection(name):
    method, first, second = make_method(name), StubNetwork(FIRST), StubNetwork(SECOND)
    value = method.compute_stage2_loss(make_step(method, first, second))
    ((first_rows, first_mask),), ((second_rows, second_mask),) = first.trained, second.trained
    assert (first_rows, second_rows) == ([1, 2], [0, 1])
    assert first_mask == second_mask and first.ranked == second.ranked == [Mask(5)]
    assert float(value) == pytest.approx(compute_ce(0.8, 0.3) + compute_ce(0.2, 0.6))
    assert (
        method.phases()[-1].schedule.freeze_batch_norm
        and not method.phases()[-1].schedule.warmup_steps
    )


def test_a_split_batch_gives_each_network_half_to_rank():
    method = make_method("nested-coteaching", split_batch=True, rank_channels="all")
    first, second = StubNetwork(FIRST), StubNetwork(SECOND)
    method.compute_stage2_loss(make_step(method, first, second))
    assert (first.trained[0][0], second.trained[0][0], first.ranked) == ([2], [0], [Mask()])


def test_selection_never_drops_a_reviewed_sample():
    method, first, second = (
        make_method("nested-coteaching", trusted=[1, 2, 3]),
        StubNetwork(FIRST),
        StubNetwork(SECOND),
    )
    method.compute_stage2_loss(make_step(method, first, second))
    assert first.trained[0][0] == second.trained[0][0] == [1, 2, 3]


def test_auto_learns_the_posterior_and_its_peers_prediction_for_the_rest():
    method = make_method("auto", posterior=torch.tensor([[1.0, 0.0]] * 4))

    def compute_soft_ce(targets, probabilities):
        return -np.mean(
            [t * log(p) + (1 - t) * log(1 - p) for t, p in zip(targets, probabilities, strict=True)]
        )

    assert compute_loss(method, FIRST, phase=0) == pytest.approx(compute_soft_ce([0.95] * 4, FIRST))
    expected = compute_soft_ce([0.95, 0.95, 0.625, 0.525], SECOND) + compute_soft_ce(
        [0.575, 0.95, 0.95, 0.675], FIRST
    )
    assert compute_loss(method, FIRST, SECOND) == pytest.approx(expected)


def test_coteaching_ramps_its_forget_rate():
    method = make_method("coteaching", epochs=200)
    assert compute_loss(method, FIRST, SECOND, epoch=0) == pytest.approx(
        compute_ce(*FIRST) + compute_ce(*SECOND)
    )
    assert compute_loss(method, FIRST, SECOND, epoch=5) == pytest.approx(
        compute_ce(0.8, 0.3, 0.1) + compute_ce(0.2, 0.6, 0.7)
    )
    assert compute_loss(method, FIRST, SECOND, epoch=10) == pytest.approx(
        compute_ce(0.8, 0.3) + compute_ce(0.2, 0.6)
    )


def test_coteaching_plus_selects_among_the_disagreements():
    method = make_method("coteaching-plus")
    assert compute_loss(method, FIRST, SECOND) == pytest.approx(compute_ce(0.3) + compute_ce(0.2))
    assert compute_loss(method, FIRST, FIRST) == pytest.approx(2 * compute_ce(0.9, 0.8))


def test_decoupling_updates_on_the_disagreements():
    method = make_method("decoupling")
    assert compute_loss(method, FIRST, SECOND) == pytest.approx(
        compute_ce(0.9, 0.3) + compute_ce(0.2, 0.7)
    )
    assert compute_loss(method, FIRST, FIRST) == 0


def test_jocor_selects_by_the_joint_loss():
    joint = [
        0.15 * (compute_ce(p) + compute_ce(q)) + 0.85 * (compute_kl(p, q) + compute_kl(q, p))
        for p, q in zip(FIRST, SECOND, strict=True)
    ]
    assert compute_loss(make_method("jocor"), FIRST, SECOND) == pytest.approx(
        np.mean(sorted(joint)[:2])
    )


def test_f_correction_takes_rows_from_the_97th_percentile():
    method = make_method("f-correction", labels=[0, 1] * 50 + [0])
    method.estimate_transition(make_epoch(1, np.linspace(0.1, 0.9, 101).tolist()))
    np.testing.assert_allclose(
        method.state["transition"], [[0.876, 0.124], [0.124, 0.876]], atol=1e-5
    )
    method = make_method("f-correction")
    method.state["transition"] = torch.tensor([[0.8, 0.2], [0.3, 0.7]])
    assert compute_loss(method, FIRST) == pytest.approx(
        compute_ce(*(0.8 * p + 0.3 * (1 - p) for p in FIRST))
    )


@pytest.mark.parametrize(
    ("noise", "alpha", "beta"), [(None, 1.2, 0.8), ("asymmetric:0.3", 0.8, 0.4)]
)
def test_jo_regularises_and_averages_recent_predictions(noise, alpha, beta):
    method = make_method("jo", labels=(0, 0, 1, 1), epochs=40, noise=noise)
    expected = (
        compute_ce(0.9, 0.8, 0.7, 0.9)
        + alpha * compute_kl(0.5, np.mean(FIRST))
        + beta * np.mean([compute_entropy(p) for p in FIRST])
    )
    assert compute_loss(method, FIRST, phase=0) == pytest.approx(expected)
    method.update_targets(make_epoch(13, FIRST))
    assert method.state["targets"][:, 0].tolist() == [1, 1, 0, 0]
    method.update_targets(make_epoch(14, SECOND))
    assert method.state["targets"][:, 0].tolist() == pytest.approx([0.55, 0.7, 0.5, 0.25])


def test_pencil_descends_to_the_optimum_between_the_prediction_and_the_given_label():
    method, label = make_method("pencil", epochs=320, trusted=[3]), 1 / (1 + exp(-10))
    compute_loss(method, FIRST, phase=1)
    moves = [600 / 128 / 10 * ((label - p) + 0.4 * (label - 1)) for p in FIRST[:3]] + [0]
    np.testing.assert_allclose(
        method.state["label_logits"], [[10 - m, m] for m in moves], rtol=1e-4
    )

    method = make_method("pencil", epochs=2)  # Its one epoch of label learning stands for 130.
    value, optima = compute_loss(method, FIRST, phase=1), [(p + 0.4) / 1.4 for p in FIRST]
    assert method.state["label_logits"].softmax(1)[:, 0].tolist() == pytest.approx(optima, abs=0.01)
    losses = [
        compute_kl(p, q) + 0.1 * compute_entropy(p) for p, q in zip(FIRST, optima, strict=True)
    ]
    assert value == pytest.approx(np.mean(losses) / 2, abs=1e-3)


def test_plc_moves_labels_for_good_and_relaxes_when_none_move():
    method = make_method("plc")
    method.correct_labels(make_epoch(1, FIRST))
    assert method.state["labels"].tolist() == [0, 0, 0, 1]  # 1/9 is under 0.3, and 3/7 is not
    for number in (2, 3, 4):
        method.correct_labels(make_epoch(number, FIRST))
    assert method.state["labels"].tolist() == [0, 0, 1, 1] and float(
        method.state["delta"]
    ) == pytest.approx(0.5)


def test_selfie_refurbishes_steady_samples_and_adds_them_to_the_small_losses():
    method = make_method("selfie")
    for number, probabilities in enumerate([FIRST, SECOND, FIRST], 3):
        method.refurbish_labels(make_epoch(number, probabilities))
    assert method.state["refurbished"].tolist() == [-1, 0, -1, 1]
    assert compute_loss(method, FIRST) == pytest.approx(compute_ce(0.9, 0.8, 1 - 0.1))
    assert [phase.fresh for phase in method.phases()] == [False, True, True]


def test_divide_mix_divides_for_the_peer_and_refines_its_targets():
    method = make_method("divide-mix")
    method.divide_samples(make_epoch(5, [0.9, 0.88, 0.1, 0.11], [0.1, 0.9, 0.91, 0.11]))
    assert (method.state["clean"] > 0.5).tolist() == [
        [False, True, True, False],
        [True, True, False, False],
    ]
    targets = method.compute_targets(
        make_step(method),
        torch.tensor([0.8, 0.8, 0.2, 0.2]),
        make_logits(FIRST).exp(),
        make_logits(SECOND).exp(),
    )
    sharpened = [p**2 / (p**2 + (1 - p) ** 2) for p in (0.98, 0.96, 0.7, 0.4)]
    assert targets[:, 0].tolist() == pytest.approx(sharpened)


def test_mlnt_stays_close_to_its_teacher_after_a_virtual_step():
    method, inputs = make_method("mlnt", labels=(0, 1)), torch.tensor([[3.0], [-5.0]])
    network = make_network(nn.Identity(), 1, 0, 2, "none", bias=False)
    nn.init.zeros_(network.classifier.weight)
    method.state["features"] = inputs
    learner = NetworkLearner(network, torch.device("cpu"), "float32")
    sets = method.draw_synthetic_labels(make_step(method))
    assert {tuple(labels) for labels in sets.tolist()} == {(0, 0), (1, 1)}
    # From zero weights, either set moves the two classes' weights 0.02 apart.
    drift = np.mean([compute_kl(0.5, 1 / (1 + exp(0.02 * x))) for x in (3, -5)])
    assert float(
        method.compute_meta_loss(make_step(method, learner, inputs=inputs)).detach()
    ) == pytest.approx(log(2) + drift, abs=1e-6)
