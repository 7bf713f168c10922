import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import make_network
from torch import nn

from coteach import NestedDropout
from coteach.config.loading import load_settings
from coteach.config.plan import Schedule, make_plan
from coteach.methods.base import Method
from coteach.models import k_star
from coteach.models.backbones import load_backbone
from coteach.models.k_star import count_correct_by_k, select_k_star
from coteach.models.lean_vit import ClassTokenBlock, optimise_vit
from coteach.models.network import Mask


@pytest.mark.parametrize(
    ("channels", "sigma", "first", "mean"),
    [(512, 10, 0.08269, 8.30), (512, 100, 0.00801, 80.11), (128, 200, None, 62.33)],
)
def test_the_distribution_of_k(channels, sigma, first, mean):
    layer = NestedDropout(channels, sigma)
    assert first is None or layer.probabilities[0] == pytest.approx(first, abs=5e-6)
    assert layer.probabilities @ np.arange(1, channels + 1) == pytest.approx(mean, abs=5e-3)
    torch.manual_seed(0)
    kept = [float(layer(torch.ones(1, channels)).sum()) for _ in range(3000)]
    assert np.mean(kept) == pytest.approx(mean, rel=0.05)


@given(st.sampled_from([(3, 8), (3, 8, 2, 2)]), st.floats(0.01, 100))
def test_one_prefix_is_kept_for_the_whole_batch_unscaled(shape, sigma):
    features = torch.rand(shape) + 1
    masked = NestedDropout(8, sigma)(features)
    k = int((masked.flatten(2)[0, :, 0] if len(shape) > 2 else masked[0]).count_nonzero())
    assert k >= 1 and masked[:, :k].equal(features[:, :k]) and not masked[:, k:].any()


def test_k_star_is_saved_and_used_in_evaluation():
    layer, other = NestedDropout(8, 2), NestedDropout(8, 2).eval()
    layer.k_star = 3
    other.load_state_dict(layer.state_dict())
    assert other(torch.ones(1, 8)).tolist() == [[1, 1, 1, 0, 0, 0, 0, 0]]


@given(st.integers(1, 12))
def test_a_network_cut_to_k_equals_the_masked_one(k):
    network, inputs = make_network(nn.Identity(), 5, 12, 3), torch.randn(4, 5)
    masked = network.classifier(network.nested(network.hidden(inputs).relu(), k))
    torch.testing.assert_close(network(inputs, Mask(k)), masked)


@given(st.integers(0, 1000), st.integers(1, 2), st.integers(2, 7), st.booleans())
def test_the_one_pass_search_equals_a_loop_over_k(seed, networks, classes, biased):
    torch.manual_seed(seed)
    features, weights = torch.randn(networks, 50, 20).relu(), torch.randn(networks, classes, 20)
    bias, labels = torch.randn(classes) * biased, torch.randint(classes, (50,))
    looped = [
        int((((features[..., :k] @ weights[..., :k].mT).sum(0) + bias).argmax(1) == labels).sum())
        for k in range(1, 21)
    ]
    correct = count_correct_by_k(features, weights, bias, labels)
    assert correct.tolist() == looped
    assert select_k_star(correct) == looped.index(max(looped)) + 1


def test_the_search_adds_up_its_chunks():
    features, weights = torch.rand(1, 300, 4), torch.randn(1, 2000, 4)
    labels = (features[0] @ weights[0].T).argmax(1)
    assert count_correct_by_k(features, weights, torch.zeros(2000), labels)[-1] == 300


def test_vgg_masks_one_of_its_layers_in_stage_1_and_both_in_stage_2():
    trunk = load_backbone("paper-vgg19", None)
    network = make_network(trunk, trunk.width, 4096, 10, sigma=71, bias=False)
    assert round(sum(p.numel() for p in network.parameters()) / 1e6) == 45
    random = np.random.default_rng(0)
    masks = [network.draw_mask(random) for _ in range(200)]
    assert all((mask.k is None) != (mask.inner_k is None) for mask in masks)
    assert 70 < sum(mask.k is None for mask in masks) < 130
    both = [network.draw_mask(random, both=True) for _ in range(20)]
    assert all(None not in mask for mask in both) and any(k != inner for k, inner in both)


def test_the_optimised_transformer_gives_the_same_features():
    backbone = load_backbone("vit_small_patch14_dinov2.lvd142m", 28, pretrained=False)
    for name, parameter in backbone.named_parameters():
        if name.endswith("gamma"):
            nn.init.uniform_(parameter)
    pixels = torch.randint(256, (2, 28, 28, 3), dtype=torch.uint8)
    before = backbone(pixels)
    optimise_vit(backbone.body)
    assert isinstance(backbone.body.blocks[-1], ClassTokenBlock)
    torch.testing.assert_close(backbone(pixels), before, atol=1e-4, rtol=1e-4)


def test_the_warm_up_comes_before_the_counted_epochs():
    schedule = Schedule(epochs=4, learning_rate=0.1, warmup_steps=5, milestones=(1, 3), decay=0.5)
    rates = [schedule.get_learning_rate(step, steps_per_epoch=2) for step in range(13)]
    assert rates == pytest.approx(
        [0.02, 0.04, 0.06, 0.08, 0.1, 0.1, 0.1, *[0.05] * 4, 0.025, 0.025]
    )


def test_a_scaled_recipe_keeps_its_proportions():
    plan = make_plan(
        load_settings("animal10n", schedule_scale=0.04),
        Method.get_defaults("finetune", 50_000, 10),
        50_000,
        0,
    )
    assert plan.stage1 == Schedule(4, 0.1, 240, (2, 3), 0.2, False)
    assert plan.stage2 == Schedule(1, 0.004, 0, (1,), 0.2, True)
    assert (plan.sigma, plan.forget_rate, plan.batch_size, plan.split_batch) == (71, 0.2, 128, True)


@pytest.mark.parametrize("channels", [0, 70])
@pytest.mark.parametrize("k", [1, 32, 33, 70])
def test_a_training_step_uses_and_updates_exactly_the_first_k_channels(channels, k):
    torch.manual_seed(0)
    network, inputs = (
        make_network(nn.Identity(), 70, channels, 3),
        torch.randn(50, 70),
    )
    logits = network.train()(inputs, Mask(k))
    expected = network.classifier(network.nested(network.compute_features(inputs), k))
    assert torch.allclose(logits, expected, atol=1e-6)
    logits.square().sum().backward()
    assert network.classifier.weight.grad.any(0).tolist() == [n < k for n in range(70)]


@given(st.integers(0, 1000), st.booleans())
def test_the_gpus_search_equals_the_cpus(seed, biased):
    torch.manual_seed(seed)
    arguments = (
        torch.randn(2, 50, 20).relu(),
        torch.randn(2, 5, 20),
        torch.randn(5) * biased,
        torch.randint(5, (50,)),
    )
    assert k_star._count_by_cumulative_sum(*arguments).equal(count_correct_by_k(*arguments))
