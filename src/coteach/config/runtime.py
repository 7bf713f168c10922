"""Where and how a command computes. It is resolved once, at entry, and passed down."""

import ctypes
import os
import sys
import warnings
from dataclasses import dataclass, field
from typing import Literal, cast

from coteach import distributed
from coteach.errors import CoteachError, build_unknown_name_error, format_parameter
from coteach.parallel import count_compute_threads
from coteach.progress import logger

Device = Literal["cpu", "cuda", "mps"]


@dataclass(frozen=True)
class Runtime:
    """The device, the arithmetic and the threads of one command.

    Attributes:
        precision: As the setting. For "auto" each network takes the narrowest type that both it
            and `device` support.
        thread_count: For inference on a CPU.
    """

    device: Device = "cpu"
    precision: str = "auto"
    thread_count: int = field(default_factory=count_compute_threads)


def resolve_runtime(device: str = "auto", precision: str = "auto") -> Runtime:
    """The result depends on the machine and the arguments, never on what has been imported.

    Raises:
        CoteachError: If `device` is named and cannot be used.
    """
    if device not in {"auto", "cpu", "cuda", "mps"}:
        raise build_unknown_name_error("device", device, ["auto", "cpu", "cuda", "mps"])
    if device == "cpu" or precision == "int8":  # Only ONNX Runtime, on a CPU, runs int8.
        return Runtime("cpu", precision)
    if device == "auto":
        return Runtime(_find_device() if _has_gpu_driver() else "cpu", precision)
    if problem := _find_device_problem(device):
        raise CoteachError(f"{format_parameter('device', device)} cannot be used: {problem}")
    return Runtime(cast(Device, device), precision)


def _has_gpu_driver() -> bool:
    """A necessary condition for a GPU, which spares other machines the import of torch."""
    if sys.platform == "darwin" or os.path.exists("/dev/kfd"):  # Metal, ROCm
        return True
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    return True


def _find_device() -> Device:
    import torch

    if not torch.cuda.is_available():
        return "mps" if torch.mps.is_available() else "cpu"
    if problem := _find_device_problem("cuda"):
        logger.warning(f"Using the CPU, because {problem}.")
        return "cpu"
    return "cuda"


def _find_device_problem(device: str) -> str:
    """Why torch cannot compute on `device`; empty if it can."""
    import torch

    if not getattr(torch, device).is_available():
        return "it is not available on this machine"
    if device != "cuda":
        return ""
    index = distributed.get_local_rank() % torch.cuda.device_count()
    with warnings.catch_warnings(action="ignore"):  # torch's own warning repeats this message.
        capability = torch.cuda.get_device_capability(index)
    if torch.version.hip or _has_kernels(torch.cuda.get_arch_list(), capability):
        return ""
    return (
        f"torch {torch.__version__} has no kernels for {torch.cuda.get_device_name(index)} "
        f"(compute capability {capability[0]}.{capability[1]}); install a build that has"
    )


def _has_kernels(architectures: list[str], capability: tuple[int, int]) -> bool:
    """A binary (`sm_86`) runs on later minor versions, and PTX (`compute_86`) on any later one."""
    for architecture in architectures:
        kind, _, number = architecture.partition("_")
        built = divmod(int(number.rstrip("af")), 10)
        if built <= capability and (kind == "compute" or built[0] == capability[0]):
            return True
    return False
