"""Trainings that are interrupted, or that run on several ranks."""

import subprocess
import sys

import coteach
from coteach.training import loop, store

TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--local-addr=127.0.0.1",
]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


def run_torchrun(*arguments):
    done = subprocess.run([*TORCHRUN, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def interrupt_after(monkeypatch, save_count):
    real, count = store.Store.save_checkpoint, iter(range(save_count - 1))

    def save_then_stop(*arguments):
        real(*arguments)
        if next(count, None) is None:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "MAX_CHECKPOINT_TIME_SHARE", float("inf"))
    monkeypatch.setattr(store.Store, "save_checkpoint", save_then_stop)


def train_with_interruptions(photos, out, settings, monkeypatch, save_count):
    """Train, interrupted again and again."""
    for attempt in range(50):
        with monkeypatch.context() as patches:
            interrupt_after(patches, save_count)
            try:
                run = coteach.train(photos, out, **settings)
            except KeyboardInterrupt:
                continue
        assert attempt > 0
        return run
    raise AssertionError("it never finished")
