"""The nodes of a model's ONNX graph that compute its outlier score."""

from typing import Any

import numpy as np
import onnx
from onnx import helper

from coteach.auditing.outliers import OutlierModel
from coteach.inference.engines import JOINED_OUTPUT, OUTLIER_PREFIX, OUTLIER_SCORE
from coteach.models.onnx_builder import add_node


def add_outlier_score(graph: onnx.GraphProto, model: OutlierModel, scaled: str) -> None:
    """Append `OutlierModel.compute_novelty` for the predicted class. The graph keeps its single
    output; `predict` and `export` each declare the additional output that they need."""

    def add_float_node(operator: str, *inputs: Any, **attributes: Any) -> str:
        values = [v if isinstance(v, str) else np.asarray(v, np.float32) for v in inputs]
        return add_node(graph, operator, *values, prefix=OUTLIER_PREFIX, **attributes)

    last_axis = np.array([1], np.int64)
    whitened, means = add_float_node("MatMul", scaled, model.metric.whitening), model.metric.means
    similarities = add_float_node("Gemm", whitened, means, -(means**2).sum(1) / 2, transB=1)
    nearest = add_float_node("ArgMax", similarities, axis=1, keepdims=0)
    residual = add_float_node("Sub", whitened, add_float_node("Gather", means, nearest))
    distance = add_node(graph, "ReduceL2", residual, last_axis, prefix=OUTLIER_PREFIX)

    def standardise(classes: str) -> str:
        median, spread = (
            add_float_node("Gather", v[:, None], classes) for v in (model.medians, model.spreads)
        )
        return add_float_node("Div", add_float_node("Sub", distance, median), spread)

    predicted = add_float_node("ArgMax", "probabilities", axis=1, keepdims=0)
    score = add_float_node("Min", standardise(nearest), standardise(predicted))
    assert model.doubt is not None
    outputs = add_float_node("Gemm", scaled, model.doubt.weights, model.doubt.intercept)
    confidence = add_node(graph, "ReduceMax", outputs, last_axis, prefix=OUTLIER_PREFIX)
    offset = add_float_node("Gather", model.doubt.offsets[:, None], predicted)
    negative_doubt = add_float_node("Add", confidence, offset)
    graph.node.append(helper.make_node("Sub", [score, negative_doubt], [OUTLIER_SCORE]))
    graph.node.append(
        helper.make_node("Concat", ["probabilities", OUTLIER_SCORE], [JOINED_OUTPUT], axis=1)
    )
