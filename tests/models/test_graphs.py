"""Conversion to ONNX and to int8."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from support import format_flags, wait_until

import coteach
from coteach import cache
from coteach.features.conversion import GraphRequest
from coteach.features.frozen import load_frozen_backbone
from coteach.inference.engines import OnnxEngine
from coteach.models import backbones, graphs
from coteach.models.backbones import load_inference_backbone
from coteach.models.graphs import trace_backbone
from coteach.models.quantisation import quantise_graph, try_quantise_graph


@pytest.fixture(scope="module")
def graph():
    return trace_backbone(load_inference_backbone("test_vit", 32, False))


def get_int8_layers(graph):
    nodes = onnx.load_from_string(graph).graph.node
    return {node.output[0].partition("/")[0] for node in nodes if node.op_type == "MatMulInteger"}


def test_a_huge_token_leaves_the_others_their_resolution():
    random = np.random.default_rng(0)
    weights, tokens = random.standard_normal((64, 8), "f"), random.standard_normal((4, 5, 64), "f")
    tokens[:, 0] *= 1000
    tokens[:, 1] = 0
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20]>
        layer (float[B, 5, 64] pixels) => (float[B, 8] features) {
            product = MatMul(pixels, weights)
            last = Constant<value_int = -1>()
            features = Gather<axis = 1>(product, last)
        }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    expected = tokens[:, -1] @ weights
    assert np.abs(OnnxEngine(quantise_graph(model), 1)(tokens) - expected).max() > 5
    accepted = try_quantise_graph(model, tokens, expected)
    assert get_int8_layers(accepted)
    assert np.abs(OnnxEngine(accepted, 1)(tokens) - expected).max() < 0.5
    assert try_quantise_graph(model, tokens, -expected) is None
    expected[0] *= -1  # One probe does not decide.
    assert try_quantise_graph(model, tokens, expected) == accepted


def test_every_linear_layer_is_quantised(graph):
    assert len(get_int8_layers(quantise_graph(graph))) == 6 * 4


def test_every_linear_layer_of_every_readout_is_quantised():
    graph = trace_backbone(load_inference_backbone("test_vit", 32, False, None))
    assert len(get_int8_layers(quantise_graph(graph))) == 7 * 4


def test_a_graph_holds_no_local_path(graph):
    content = graph.SerializeToString()
    assert b"site-packages" not in content and b"backbones.py" not in content


def test_a_warm_run_converts_nothing_and_prints_only_progress(photos, tiny, finished_run, tmp_path):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "coteach",
        "train",
        photos,
        *format_flags(tiny),
    ]
    stderr = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=True
    ).stderr
    assert "onnxscript" not in stderr and "timm" not in stderr
    assert [line for line in stderr.splitlines() if not line.startswith("import time:")] == [
        "Reading 120 images in 3 classes.",
        "Looking for wrong labels.",
        "Training with the method auto.",
    ]


def test_a_background_conversion_fills_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("COTEACH_CACHE", str(tmp_path))
    request = GraphRequest("test_vit", 32, pretrained=False, try_int8=True)
    request.convert_in_background()
    wait_until(lambda: cache.find_graph(request.get_key()))
    assert (
        load_frozen_backbone("test_vit", 32, pretrained=False).graph == request.get_or_convert()[1]
    )


def test_an_rms_norm_transformer_over_the_size_limit_uses_external_data(
    photos, finetune, tmp_path, monkeypatch
):
    monkeypatch.setattr(graphs, "MAX_EMBEDDED_BYTES", 100_000)
    run = coteach.train(
        photos, tmp_path / "run", **finetune | {"backbone": "test_vit4", "epochs": 1}
    )
    expected = run.predict(photos / "red/0-1.png")[0].confidence
    path = run.export(tmp_path / "other.onnx")
    assert path.stat().st_size < (tmp_path / "other.onnx.data").stat().st_size
    (run.directory / "model.onnx.data").write_bytes(b"truncated")
    pixels = run.preprocessing((photos / "red/0-1.png").read_bytes())[None]
    (probabilities,) = onnxruntime.InferenceSession(path).run(None, {"pixels": pixels})
    assert np.max(probabilities) == pytest.approx(expected, abs=1e-5)
    with pytest.raises(coteach.CoteachError, match="model.onnx.data is damaged"):
        coteach.load(run.directory).predict(photos)


class DataDependentBody(torch.nn.Module):
    def forward(self, images):
        return images.mean((2, 3)) if images.sum() > 0 else images.amax((2, 3))


def test_a_backbone_with_no_onnx_form_warns_first_and_still_gives_a_model(
    photos, finetune, tmp_path, monkeypatch, caplog, capfd
):
    entry = backbones.PaperBackbone(lambda: (DataDependentBody(), 3), 32)
    monkeypatch.setitem(backbones.PAPER_BACKBONES, "branching", entry)
    with caplog.at_level("INFO", "coteach"):
        run = coteach.train(photos, tmp_path, **finetune | {"backbone": "branching", "epochs": 10})
    starts = [message.split()[0] for message in caplog.messages]
    assert starts.index("Warning:") < starts.index("Training") and capfd.readouterr().out == ""
    assert run.predict(photos / "red/0-1.png")[0].label == "red"
    with pytest.raises(coteach.CoteachError, match="cannot be converted to ONNX"):
        run.export(tmp_path / "m.onnx")
