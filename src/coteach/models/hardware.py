"""A `Runtime` in torch's terms: the device, the floating-point type and global state."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from coteach.config.runtime import Runtime
from coteach.distributed import get_local_rank
from coteach.errors import CoteachError, format_parameter


def get_torch_device(runtime: Runtime) -> torch.device:
    """The device of this process, which under torchrun has a GPU of its own."""
    if runtime.device == "cuda":
        return torch.device("cuda", get_local_rank() % torch.cuda.device_count())
    return torch.device(runtime.device)


def choose_precision(requested: str, device: torch.device) -> str:
    """The narrowest floating-point type that `device` runs natively, unless one is `requested`."""
    if requested not in {"auto", "int8"}:
        return requested
    if device.type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        native = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
        return "bfloat16" if native else "float32"
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bfloat16" if native else "float16"


def choose_inference_precision(device: torch.device) -> str:
    """On a CPU float32, so that a module agrees with its ONNX graph."""
    return "float32" if device.type == "cpu" else choose_precision("auto", device)


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    reduced = precision != "float32"
    return torch.autocast(device.type, getattr(torch, precision) if reduced else None, reduced)


def preserve_random_state() -> AbstractContextManager[object]:
    """Restores the generators of the CPU and the current GPU, which `torch.manual_seed` sets."""
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    return torch.random.fork_rng(devices)


@contextmanager
def translate_memory_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # MPS has no error class of its own.
        if not isinstance(error, torch.OutOfMemoryError) and "out of memory" not in str(error):
            raise
        raise CoteachError(
            f"the GPU is out of memory; lower {format_parameter('batch_size')} if you fine-tune, "
            f"or {format_parameter('image_size')}, or pass {format_parameter('device', 'cpu')}"
        ) from error


@contextmanager
def autotune_convolutions() -> Iterator[None]:
    """Let cuDNN time its algorithms for each shape. Training repeats a few shapes many times."""
    previous, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = previous
