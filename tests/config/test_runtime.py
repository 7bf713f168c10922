"""The device and the threads follow from the machine and the settings alone."""

import os
import subprocess
import sys

import pytest
import torch

from coteach import CoteachError
from coteach.config import runtime
from coteach.config.runtime import resolve_runtime
from coteach.parallel import count_cores


@pytest.fixture
def install_gpu(monkeypatch):
    def install(capability, architectures):
        monkeypatch.setattr(runtime, "_has_gpu_driver", lambda: True)
        results = {
            "is_available": True,
            "device_count": 1,
            "get_device_capability": capability,
            "get_device_name": "Tesla V100",
            "get_arch_list": architectures.split(),
        }
        for name, result in results.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, result=result: result)

    return install


@pytest.mark.parametrize(
    ("capability", "architectures", "expected"),
    [
        ((7, 0), "sm_75 sm_80 sm_90 compute_120", "cpu"),
        ((6, 1), "sm_50 sm_70", "cpu"),
        ((12, 0), "sm_80 sm_90a", "cpu"),
        ((8, 9), "sm_75 sm_86 sm_90", "cuda"),
        ((12, 0), "sm_80 compute_90", "cuda"),
        ((10, 0), "sm_100f", "cuda"),
    ],
)
def test_auto_takes_a_gpu_only_if_torch_has_its_kernels(
    install_gpu, capability, architectures, expected, caplog
):
    install_gpu(capability, architectures)
    assert resolve_runtime("auto").device == expected
    assert ("Using the CPU" in caplog.text) == (expected == "cpu")
    assert resolve_runtime("auto", "int8").device == resolve_runtime("cpu").device == "cpu"


def test_a_named_gpu_without_kernels_is_refused(install_gpu):
    install_gpu((7, 0), "sm_75")
    with pytest.raises(CoteachError, match=r"no kernels for Tesla V100 \(compute capability 7.0"):
        resolve_runtime("cuda")


def test_a_mac_takes_its_gpu(monkeypatch):
    monkeypatch.setattr(runtime.sys, "platform", "darwin")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    assert resolve_runtime().device == "mps"


def test_the_users_thread_count_is_respected_but_not_that_of_torchrun(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "37")
    assert resolve_runtime("cpu").thread_count == 37
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    assert resolve_runtime("cpu").thread_count == count_cores()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "passive 8"),
        ({"OMP_WAIT_POLICY": "active", "OPENBLAS_THREAD_TIMEOUT": "20"}, "active 20"),
    ],
)
def test_threads_sleep_unless_the_user_sets_a_wait_policy(variables, expected):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("OMP_", "OPENBLAS_"))}
    script = """import os, sys, coteach
assert not {"numpy", "torch"} & set(sys.modules)
print(os.environ["OMP_WAIT_POLICY"], os.environ["OPENBLAS_THREAD_TIMEOUT"])"""
    output = subprocess.check_output([sys.executable, "-c", script], env=inherited | variables)
    assert output.decode().strip() == expected
