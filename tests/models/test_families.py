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

create_model = functools.partial(timm.create_model, num_classes=0)
FAMILIES = {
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


def compute_outputs(body):
    """Return the features from torch, and from the graph at batch sizes 3 and 1."""
    backbone = Backbone(body, 32, 0, [0.5] * 3, [0.25] * 3).eval()
    pixels = torch.randint(256, (3, 32, 32, 3), dtype=torch.uint8)
    with torch.no_grad():
        expected = backbone(pixels).numpy()
    session = OnnxEngine(trace_backbone(backbone).SerializeToString(), 3).session
    return expected, *(session.run(None, {"pixels": pixels[:n].numpy()})[0] for n in (3, 1))


def check_outputs(expected, batched, single):
    tolerance = 1e-3 * expected.std(0).max()
    np.testing.assert_allclose(batched, expected, atol=tolerance)
    np.testing.assert_allclose(single, expected[:1], atol=tolerance)


@pytest.fixture(scope="module")
def outputs():
    """The families share one export, because its fixed cost exceeds that of a small model."""
    torch.manual_seed(0)
    models = Concatenation(build() for build in FAMILIES.values()).eval()
    widths = [model(torch.zeros(1, 3, 32, 32)).shape[1] for model in models]
    parts = [np.split(array, np.cumsum(widths)[:-1], axis=1) for array in compute_outputs(models)]
    return dict(zip(FAMILIES, zip(*parts, strict=True), strict=True))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_graph_matches_torch_for_any_batch_size(family, outputs):
    check_outputs(*outputs[family])


def test_a_mobilenet_whose_output_node_belongs_to_no_submodule():
    torch.manual_seed(0)
    model = create_model("mobilenetv3_small_050")
    model.blocks, model.conv_head = model.blocks[:1], torch.nn.Conv2d(8, 8, 1)
    check_outputs(*compute_outputs(model))
