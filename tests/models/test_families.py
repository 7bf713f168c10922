"""Unlike timm families convert to ONNX. Each has the fewest blocks that keep its operators."""

import functools

import numpy as np
import pytest
import timm
import torch
from timm.models import nfnet

from coteach.inference.engines import OnnxEngine
from coteach.models.graphs import trace_backbone
from coteach.models.trunk import Backbone


def build_mobilenet():
    """Keep the stem and the first block, with its squeeze-and-excitation and hard sigmoid."""
    model = timm.create_model("mobilenetv3_small_050", num_classes=0)
    model.blocks = model.blocks[:1]
    model.conv_head = torch.nn.Conv2d(8, 8, 1)
    return model


create_model = functools.partial(timm.create_model, num_classes=0)
FAMILIES = {
    "mobilenet": build_mobilenet,
    "convnext": lambda: create_model("convnextv2_atto", depths=(1, 0, 0, 0), dims=(8,) * 4),
    "nfnet": lambda: nfnet.NormFreeNet(
        nfnet.NfCfg((1,), (16,), stem_type="7x7", stem_chs=8, same_padding=True), num_classes=0
    ),
    "mixer": lambda: timm.models.MlpMixer(0, 32, patch_size=8, num_blocks=1, embed_dim=8),
    "swin": lambda: timm.models.SwinTransformer(
        32, num_classes=0, embed_dim=8, depths=[1], num_heads=[2], window_size=4
    ),
    "levit": lambda: timm.models.Levit(
        32, num_classes=0, embed_dim=[16], key_dim=4, depth=[1], num_heads=[2]
    ),
}


class Concatenation(torch.nn.ModuleList):
    def forward(self, images):
        return torch.cat([model(images) for model in self], 1)


@pytest.fixture(scope="module")
def outputs():
    """Each family's features from torch, and from the graph at batch sizes 3 and 1. The families
    share one export, because its fixed cost exceeds that of a small model."""
    torch.manual_seed(0)
    models = Concatenation(build() for build in FAMILIES.values())
    backbone = Backbone(models, 32, 0, [0.5] * 3, [0.25] * 3).eval()
    pixels = torch.randint(256, (3, 32, 32, 3), dtype=torch.uint8)
    with torch.no_grad():
        widths = [model(torch.zeros(1, 3, 32, 32)).shape[1] for model in models]
        results = [backbone(pixels).numpy()]
    session = OnnxEngine(trace_backbone(backbone).SerializeToString(), 3).session
    results += [session.run(None, {"pixels": pixels[:size].numpy()})[0] for size in (3, 1)]
    parts = [np.split(result, np.cumsum(widths)[:-1], axis=1) for result in results]
    return dict(zip(FAMILIES, zip(*parts, strict=True), strict=True))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_graph_matches_torch_for_any_batch_size(family, outputs):
    expected, batched, single = outputs[family]
    tolerance = 1e-3 * expected.std(0).max()
    np.testing.assert_allclose(batched, expected, atol=tolerance)
    np.testing.assert_allclose(single, expected[:1], atol=tolerance)
