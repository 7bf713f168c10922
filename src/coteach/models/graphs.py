"""Exports a backbone to an ONNX graph with the input `pixels` and the output `features`."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator

import onnx
import torch

from coteach.errors import CoteachError, summarise_error
from coteach.models.onnx_builder import OPSET
from coteach.models.trunk import Backbone

MAX_EMBEDDED_BYTES = 2**31 - 2**25  # Protobuf's limit of 2 GiB, minus 32 MiB for the nodes.


class OnnxExportError(CoteachError):
    """A model cannot be converted to ONNX."""


def trace_backbone(backbone: Backbone, optimise: bool = True) -> onnx.ModelProto:
    """Export `backbone` for any batch size. Unless `optimise`, each weight is an initialiser
    under its state dict key."""
    pixels = torch.zeros(2, backbone.size, backbone.size, 3, dtype=torch.uint8)
    return trace_module(backbone, "pixels", pixels, optimise)


def trace_module(
    module: torch.nn.Module, input_name: str, example: torch.Tensor, optimise: bool = True
) -> onnx.ModelProto:
    from onnx_ir.passes.common import NameFixPass

    try:
        with suppress_library_messages():
            program = torch.onnx.export(
                module.eval(),
                (example,),
                opset_version=OPSET,
                input_names=[input_name],
                output_names=["features"],
                dynamic_shapes=({0: "batch"},),
                optimize=optimise,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = summarise_error(error.__cause__ or error)
        raise OnnxExportError(f"this backbone cannot be converted to ONNX ({cause})") from error
    assert program is not None
    NameFixPass()(program.model)  # Unoptimised, a node's output can share a buffer's name.
    model: onnx.ModelProto = program.model_proto
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")  # It holds stack traces, with local paths.
    graph.ClearField("value_info")
    return model


@contextlib.contextmanager
def suppress_library_messages() -> Iterator[None]:
    """Discard the exporter's log records, output and UserWarnings, but not deprecation warnings."""
    disabled_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(action="ignore", category=UserWarning),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(disabled_level)
