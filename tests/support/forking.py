"""Real processes without the cost of imports: each is forked from one server that has made them.

The function that a process runs must be importable, so it belongs in `support`.
"""

import contextlib
import multiprocessing
import os
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch.distributed

from coteach import distributed
from support.training import LOOPBACK_INTERFACE

PRELOADED_MODULES = [
    "coteach.api.train",
    "coteach.pipeline.convert",
    "matplotlib.figure",
    "onnxscript",
    "support.forking",
    "torch._dynamo",
]
TIMEOUT_SECONDS = 600

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs os.fork")


def run_forked(function, *arguments):
    """Call `function` in a new process. Returns a `subprocess.CompletedProcess`."""
    return run_forked_concurrently([{}], function, *arguments)[0]


def run_forked_concurrently(environments, function, *arguments):
    """One process for each of `environments`, which update the variables of this process."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    with contextlib.ExitStack() as stack:
        processes = {}
        for environment in environments:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            process = processes[directory] = context.Process(
                target=_call_redirected,
                args=(directory, os.environ | environment, function, arguments),
            )
            process.start()
            stack.callback(process.kill)
        return [_wait_for_result(process, directory) for directory, process in processes.items()]


def run_on_ranks(world_size, function, *arguments):
    """Call `function` on every rank of a process group, with the variables that torchrun sets."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = torch.distributed.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    shared = LOOPBACK_INTERFACE | {
        "MASTER_ADDR": host,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
    }
    environments = [shared | {"RANK": str(n), "LOCAL_RANK": str(n)} for n in range(world_size)]
    results = run_forked_concurrently(environments, _call_in_group, function, *arguments)
    assert not any(r.returncode for r in results), "\n".join(r.stderr for r in results)


def _call_in_group(function, *arguments):
    with distributed.join_process_group("cpu"):
        function(*arguments)


def _call_redirected(directory, environment, function, arguments):
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, name in enumerate(("stdout", "stderr"), 1):
        os.dup2(os.open(directory / name, os.O_WRONLY | os.O_CREAT), descriptor)
    function(*arguments)


def _wait_for_result(process, directory):
    process.join(TIMEOUT_SECONDS)
    stdout, stderr = ((directory / name).read_text() for name in ("stdout", "stderr"))
    assert process.exitcode is not None, f"timed out after {TIMEOUT_SECONDS} seconds\n{stderr}"
    return subprocess.CompletedProcess((), process.exitcode, stdout, stderr)
