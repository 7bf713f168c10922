"""Conversion to ONNX and to int8."""

import functools
import json
import re
import subprocess
import sys
import threading

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from huggingface_hub import constants
from support import format_flags

import coteach
from coteach import cache
from coteach.features.conversion import GraphRequest
from coteach.features.pruning import prune_graph
from coteach.inference.engines import OnnxEngine
from coteach.models import backbones, graphs, quantisation
from coteach.models.quantisation import quantise_graph, select_int8_graph

DEPTH = 2
SHALLOW = {"backbone": "hf-hub:example/test_vit", "image_size": 32, "pretrained": False}


@pytest.fixture(scope="module", autouse=True)
def cache_shallow_models(tmp_path_factory):
    """Cache the configurations of shallow transformers, for this process and its children."""
    root = tmp_path_factory.mktemp("hub")
    for name, (architecture, arguments) in {
        "test_vit": ("test_vit", {"depth": DEPTH}),
        "test_vit4": ("test_vit4", {"depth": 1}),
        "quick_gelu": ("test_vit", {"depth": 1, "act_layer": "quick_gelu"}),
    }.items():
        (snapshot := root / f"models--example--{name}/snapshots/main").mkdir(parents=True)
        config = {"architecture": architecture, "model_args": arguments, "pretrained_cfg": {}}
        (snapshot / "config.json").write_text(json.dumps(config))
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name, value in (("HF_HUB_CACHE", str(root)), ("HF_HUB_OFFLINE", "1")):
            monkeypatch.setenv(name, value)
            monkeypatch.setattr(constants, name, value)
        yield


@pytest.fixture(scope="module")
def artifact():
    """The metadata and graph of `SHALLOW`, which a background process has converted."""
    request = GraphRequest(SHALLOW["backbone"], 32, pretrained=False, try_int8=True)
    threads = set(threading.enumerate())
    request.convert_in_background()
    for thread in set(threading.enumerate()) - threads:
        thread.join()
    return cache.find_graph(request.get_key())


def count_int8_layers(graph):
    nodes = onnx.load_from_string(graph).graph.node
    return sum(node.op_type == "MatMulInteger" for node in nodes)


def test_an_outlier_token_does_not_reduce_the_precision_of_the_others():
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
    expected, build_graph = tokens[:, -1] @ weights, functools.partial(quantise_graph, model)
    assert np.abs(OnnxEngine(quantise_graph(model, "tensor"), 1)(tokens) - expected).max() > 5
    accepted = select_int8_graph(build_graph, tokens, expected)
    assert count_int8_layers(accepted) == 1
    assert np.abs(OnnxEngine(accepted, 1)(tokens) - expected).max() < 0.5
    assert select_int8_graph(build_graph, tokens, -expected) is None
    expected[0] *= -1  # One probe does not decide.
    assert select_int8_graph(build_graph, tokens, expected) == accepted


def test_every_linear_layer_of_every_readout_is_quantised(artifact):
    metadata, graph = artifact
    assert count_int8_layers(graph) == DEPTH * 4 + 3  # The last block runs for two sets of queries.
    assert count_int8_layers(prune_graph(graph, [0], int(metadata["width"]))) == DEPTH * 4


def test_a_transformer_with_another_activation_is_traced_and_quantised():
    request = GraphRequest("hf-hub:example/quick_gelu", 32, pretrained=False, try_int8=True)
    metadata, graph = request.get_or_convert()
    assert count_int8_layers(graph) == 2 * 4  # Readouts use a copy of the last block.
    assert count_int8_layers(prune_graph(graph, [0], int(metadata["width"]))) == 4
    assert b"site-packages" not in graph and b"backbones.py" not in graph


def test_a_verified_scaling_replaces_the_probe_images(tiny, monkeypatch, tmp_path):
    monkeypatch.setenv("COTEACH_CACHE", str(tmp_path))
    monkeypatch.setitem(quantisation.VERIFIED_SCALINGS, tiny["backbone"], "token")
    monkeypatch.setattr(quantisation, "MAX_RELATIVE_ERROR", 0)  # Every probed graph is rejected.

    def convert(size, pretrained=True, try_int8=True):
        metadata, graph = GraphRequest(
            tiny["backbone"], size, pretrained, try_int8
        ).get_or_convert()
        assert (metadata["precision"] == "int8") == bool(count_int8_layers(graph))
        return metadata["precision"]

    assert convert(112) == "int8"
    assert (
        convert(32) == convert(112, pretrained=False) == convert(112, try_int8=False) == "float32"
    )


def test_a_run_after_a_background_conversion_converts_nothing_and_prints_only_progress(
    artifact, photos, tmp_path, monkeypatch
):
    monkeypatch.setattr(GraphRequest, "_convert", None)
    coteach.audit(photos, tmp_path / "audit", **SHALLOW)  # It caches the features.
    python = [sys.executable, "-X", "importtime"]
    command = [*python, "-m", "coteach", "train", photos, *format_flags(SHALLOW)]
    stderr = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=True
    ).stderr
    assert "onnxscript" not in stderr and "timm" not in stderr
    # A background import can write between a message and its newline.
    lines = re.sub("import time:.*\n", "", stderr).splitlines()
    assert [line.partition(":")[0] for line in lines] == [
        "Reading 120 images in 3 classes.",
        "Looking for wrong labels.",
        "A first estimate",
        "Training with the method auto.",
    ]


def test_an_rms_norm_transformer_over_the_size_limit_uses_external_data(
    photos, finetune, tmp_path, monkeypatch
):
    monkeypatch.setattr(graphs, "MAX_EMBEDDED_BYTES", 100_000)
    run = coteach.train(
        photos, tmp_path / "run", **finetune | {"backbone": "hf-hub:example/test_vit4", "epochs": 1}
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
