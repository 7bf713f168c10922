"""Which device, and which arithmetic on it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from coteach.distributed import get_local_rank
from coteach.errors import CoteachError


def choose_device(requested: str) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    kind = next(kind for kind in present if present[kind]) if requested == "auto" else requested
    if not present[kind]:
        raise CoteachError(f"device {kind} is not available on this machine")
    if kind == "cuda":
        return torch.device(kind, get_local_rank() % torch.cuda.device_count())
    return torch.device(kind)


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


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    reduced = precision != "float32"
    return torch.autocast(device.type, getattr(torch, precision) if reduced else None, reduced)


def preserve_random_state() -> AbstractContextManager[object]:
    """Restores the generators of the CPU and the current GPU, which `torch.manual_seed` sets."""
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    return torch.random.fork_rng(devices)


@contextmanager
def autotune_convolutions() -> Iterator[None]:
    """Let cuDNN time its algorithms for each shape. Training repeats a few shapes many times."""
    previous, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = previous
