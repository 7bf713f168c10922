"""Builds a model's ONNX graph, with the input `pixels` and the output `probabilities`.

Only backbones go through the exporter, once per machine. The heads and a fine-tuned backbone's
weights are written here, so that a retrain converts nothing.
"""

import functools
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

from coteach import cache
from coteach.auditing.outliers import NoveltyModel, OutlierModel
from coteach.exporters.onnx_outliers import add_outlier_score
from coteach.inference.engines import OUTLIER_PREFIX
from coteach.models.graphs import trace_backbone
from coteach.models.network import Ensemble, Scaler
from coteach.models.onnx_builder import OPSET, add_node
from coteach.progress import logger


def load_template(architecture: str, image_size: int) -> bytes:
    """Return a backbone's graph without its weights. Raises OnnxExportError if the export fails."""

    def build_template() -> cache.Artifact:
        from coteach.models.backbones import load_backbone

        logger.info(f"Converting {architecture} to ONNX (once).")
        with torch.random.fork_rng([]):
            backbone = load_backbone(architecture, image_size, pretrained=False)
        model, weight_names = trace_backbone(backbone, optimise=False), set(backbone.state_dict())
        for initializer in model.graph.initializer:
            if initializer.name in weight_names:
                initializer.ClearField("raw_data")
        return {}, model.SerializeToString()

    key = ["template", architecture, image_size, OPSET, *map(version, ("timm", "torch"))]
    return cache.get_or_build_graph(key, build_template)[1]


def build_frozen_graph(
    backbone_graph: bytes, ensemble: Ensemble, outliers: OutlierModel | None = None
) -> onnx.ModelProto:
    model = onnx.load_from_string(backbone_graph)
    if any(node.op_type in {"DynamicQuantizeLinear", "If"} for node in model.graph.node):
        _wrap_in_scan(model.graph)
    assert isinstance(ensemble.scaler, Scaler)
    scaled = _add_scaler(model.graph, ensemble.scaler)
    _add_heads(model.graph, ensemble, [scaled] * len(ensemble.networks))
    if outliers:
        add_outlier_score(model.graph, outliers, scaled)
    return model


def build_finetuned_graph(
    template: bytes, ensemble: Ensemble, novelty: NoveltyModel | None = None
) -> onnx.ModelProto:
    model = onnx.load_from_string(template)
    trunk_graph = onnx.load_from_string(template).graph
    model.graph.ClearField("node")
    model.graph.ClearField("initializer")
    networks: Any = ensemble.networks
    prefixes = [f"network{index}/" for index in range(len(networks))]
    for prefix, network in zip(prefixes, networks, strict=True):
        _add_trunk(model.graph, trunk_graph, prefix, network.trunk.state_dict())
    _add_heads(model.graph, ensemble, [f"{prefix}features" for prefix in prefixes])
    if novelty:
        scaler, features = Scaler(novelty.scaling), f"{prefixes[0]}features"
        scaled = _add_scaler(model.graph, scaler, features, OUTLIER_PREFIX)
        add_outlier_score(model.graph, novelty.outliers, scaled)
    return model


def _add_trunk(
    graph: onnx.GraphProto, trunk: onnx.GraphProto, prefix: str, weights: Mapping[str, torch.Tensor]
) -> None:
    trunk = onnx.compose.add_prefix_graph(trunk, prefix, rename_inputs=False)
    graph.node.extend(trunk.node)
    for initializer in trunk.initializer:
        if (weight := weights.get(initializer.name.removeprefix(prefix))) is not None:
            initializer = numpy_helper.from_array(weight.numpy(), initializer.name)
        graph.initializer.append(initializer)


def _add_scaler(
    graph: onnx.GraphProto, scaler: Scaler, features: str = "features", prefix: str = "heads/"
) -> str:
    add = functools.partial(add_node, graph, prefix=prefix)
    # The heads were trained and scored on features as the cache stores them.
    features = add("Cast", add("Cast", features, to=TensorProto.FLOAT16), to=TensorProto.FLOAT)
    scaled = add("Div", add("Sub", features, scaler.mean), scaler.deviation)
    if bound := scaler.clip_bound:
        return add("Clip", scaled, *torch.tensor([-bound, bound]).float())
    squares = add("Mul", scaled, scaled)
    if width := scaler.measured_width:
        squares = add("Slice", squares, *torch.tensor([[0], [width], [1]]))
    mean_square = add("ReduceMean", squares, torch.tensor([1]))
    return add("Div", scaled, add("Sqrt", add("Add", mean_square, torch.tensor(1e-12))))


def _add_heads(graph: onnx.GraphProto, ensemble: Ensemble, inputs: list[str]) -> None:
    """Append the part of `Ensemble.forward` after the trunks, with each layer truncated to k*."""
    k, logits = ensemble.k_star, []
    networks: Any = ensemble.networks
    for network, features in zip(networks, inputs, strict=True):
        hidden, classifier = network.hidden, network.classifier
        if hidden is None:
            features = add_node(graph, "Slice", features, *torch.tensor([[0], [k], [1]]))
        else:
            features = add_node(
                graph, "Gemm", features, hidden.weight[:k], hidden.bias[:k], transB=1
            )
            features = add_node(graph, "Relu", features)
        bias = [] if classifier.bias is None else [classifier.bias]
        logits.append(add_node(graph, "Gemm", features, classifier.weight[:, :k], *bias, transB=1))
    mean_logits = add_node(graph, "Mean", *logits)
    if prior := ensemble.prior:
        prior_logits = add_node(graph, "Gemm", inputs[0], prior.weight, prior.bias, transB=1)
        mean_logits = add_node(graph, "Add", mean_logits, prior_logits)
    graph.node.append(
        helper.make_node(type(ensemble.activation).__name__, [mean_logits], ["probabilities"])
    )
    shape = ["batch", networks[0].classifier.out_features]
    graph.output[0].CopyFrom(
        helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, shape)
    )


def _wrap_in_scan(graph: onnx.GraphProto) -> None:
    """Loop over the batch. Dynamic quantisation takes its scale from the whole input, so an
    image's output would otherwise depend on the rest of its batch; a cascade branches by image."""
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [f"one/{n}" if n in {"pixels", "features"} else n for n in names]
    body = helper.make_graph(
        [
            helper.make_node("Constant", [], ["one/axis"], value_ints=[0]),
            helper.make_node("Unsqueeze", ["one/image", "one/axis"], ["one/pixels"]),
            *graph.node,
            helper.make_node("Squeeze", ["one/features", "one/axis"], ["one/row"]),
        ],
        "one_image",
        [helper.make_tensor_value_info("one/image", TensorProto.UINT8, None)],
        [helper.make_tensor_value_info("one/row", TensorProto.FLOAT, None)],
        graph.initializer,
    )
    scan = helper.make_node("Scan", ["pixels"], ["features"], body=body, num_scan_inputs=1)
    for field in ("node", "initializer", "value_info"):
        graph.ClearField(field)
    graph.node.append(scan)
