"""A directly written graph computes what the torch module does."""

import functools

import numpy as np
import onnx
import pytest
import torch
from timm.layers import LayerNorm, SwiGLUPacked
from timm.models.vision_transformer import ResPostBlock, VisionTransformer

from coteach.inference.engines import OnnxEngine
from coteach.models.lean_vit import optimise_vit
from coteach.models.readouts import ReadoutBackbone
from coteach.models.trunk import Backbone
from coteach.models.vit_graph import build_vit_graph, is_plain_vit

VARIANTS = {
    "dinov2": {"init_values": 1e-5},
    "registers": {"reg_tokens": 2, "no_embed_class": True, "dynamic_img_size": True},
    "siglip": {"class_token": False, "global_pool": "map", "act_layer": "gelu_tanh"},
    "attention pool with a class token": {"global_pool": "map", "init_values": 1.0},
    "clip": {"pre_norm": True, "norm_layer": torch.nn.LayerNorm, "act_layer": "gelu"},
    "average": {"global_pool": "avg", "pos_embed": "none", "drop_path_rate": 0.5},
    "average of all tokens": {"global_pool": "avg", "pool_include_prefix": True, "fc_norm": False},
    "no biases": {"qkv_bias": False, "proj_bias": False, "init_values": 1.0},
    "inner norms": {
        "qk_norm": True,
        "scale_attn_norm": True,
        "scale_mlp_norm": True,
        "embed_norm_layer": LayerNorm,
    },
    "no affine": {"norm_layer": functools.partial(LayerNorm, affine=False, eps=0.1)},
    "one patch": {"img_size": 5},
    "even grid": {"img_size": 16},
}


def create_backbone(**options):
    """By default the grid has an odd side of 7, and the last pixels belong to no patch."""
    torch.manual_seed(0)
    options = {
        "img_size": 30,
        "patch_size": 4,
        "embed_dim": 16,
        "depth": 3,
        "num_heads": 2,
    } | options
    if options.get("dynamic_img_size"):
        options["img_size"] = 28
    vit = VisionTransformer(num_classes=0, **options)
    for parameter in vit.parameters():  # The initial zeros and ones would hide a missing layer.
        parameter.data += 0.2 * torch.randn_like(parameter)
    backbone = Backbone(vit, options["img_size"], 16, [0.4, 0.5, 0.6], [0.2, 0.3, 0.4])
    return (ReadoutBackbone(backbone, None) if optimise_vit(vit) else backbone).eval()


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_readout_matches_torch(variant):
    backbone = create_backbone(**VARIANTS[variant])
    assert is_plain_vit(backbone)
    pixels = torch.randint(256, (3, backbone.size, backbone.size, 3), dtype=torch.uint8)
    expected = backbone(pixels).detach().numpy()
    for scaling, tolerance in ((None, 2e-5), ("tensor", 0.1), ("token", 0.1)):
        graph = build_vit_graph(backbone, scaling)
        onnx.checker.check_model(graph, full_check=True)
        errors = OnnxEngine(graph, 3)(pixels.numpy()) - expected
        assert np.linalg.norm(errors) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize(
    "options",
    [
        {"act_layer": "quick_gelu"},
        {"norm_layer": "rmsnorm"},
        {"mlp_layer": SwiGLUPacked},
        {"block_fn": ResPostBlock},
        {"global_pool": "max"},
        {"dynamic_img_pad": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_layers_are_left_to_the_exporter(options):
    assert not is_plain_vit(create_backbone(**options))
