"""A model as a `torch.export` program, which loads without coteach."""

import io

import numpy as np
import torch

from coteach.errors import CoteachError, summarise_error
from coteach.models.graphs import suppress_library_messages


def trace_program(module: torch.nn.Module, pixels: np.ndarray) -> "torch.export.ExportedProgram":
    """The program takes any batch size."""
    try:
        with suppress_library_messages():
            program = torch.export.export(
                module.requires_grad_(False),
                (torch.zeros(2, *pixels.shape[1:], dtype=torch.uint8),),
                dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
            )
    except Exception as error:  # The tracer's errors share no base class.
        raise CoteachError(f"torch cannot export this model: {summarise_error(error)}") from error
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It has local paths.
    return program


def serialise_program(program: "torch.export.ExportedProgram", files: dict[str, str]) -> bytes:
    torch.export.save(program, buffer := io.BytesIO(), extra_files=files)
    return buffer.getvalue()


def compute_probabilities(content: bytes, pixels: np.ndarray) -> np.ndarray:
    with suppress_library_messages(), torch.no_grad():
        module = torch.export.load(io.BytesIO(content)).module()
        return np.asarray(module(torch.from_numpy(pixels)).numpy())
