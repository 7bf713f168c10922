"""Small trainings, and their interruption.

Importing this module registers the backbones `micro-cnn`, `micro-vgg` and `micro-swin`, which have
few parameters and take images of 8 pixels.
"""

import itertools
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import timm
import torch
from torch import nn

import coteach
from coteach import cli
from coteach.config.runtime import Runtime
from coteach.data.images import Preprocessing
from coteach.data.sources import Source
from coteach.models.paper_networks import PAPER_BACKBONES, PaperBackbone
from coteach.training import loop
from coteach.training.fit import Labels, fit_networks
from coteach.training.modes import FineTuneMode
from coteach.training.store import Store
from support import CLASSES

LOOPBACK_INTERFACE = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
SHORT_SCHEDULE = {"epochs": 2}  # for tests that do not depend on the accuracy
MICRO_CNN = {"backbone": "micro-cnn", "image_size": 8}  # updates the `finetune` settings


def build_micro_cnn():
    layers = nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 16, 3), nn.Flatten()
    return nn.Sequential(*layers), 16


def build_micro_swin():
    """Swin fails on an empty batch. One parameter gets no gradient."""
    swin = timm.models.SwinTransformer(
        8, 4, num_classes=0, embed_dim=8, depths=[1], num_heads=[1], drop_path_rate=0
    )
    swin.unused = nn.Parameter(torch.zeros(1))
    return nn.Sequential(swin, nn.BatchNorm1d(8)), 8


PAPER_BACKBONES["micro-cnn"] = PaperBackbone(build_micro_cnn, 8, (0.4,) * 3, (0.3,) * 3)
PAPER_BACKBONES["micro-vgg"] = PaperBackbone(build_micro_cnn, 8, ends_in_dropout=True)
PAPER_BACKBONES["micro-swin"] = PaperBackbone(build_micro_swin, 8)


def make_labels(given, features):
    """Training labels with no validation split, audited on `features`."""
    rows = np.arange(len(given))
    auditor = coteach.LabelAuditor().fit(features, given)
    return Labels(int(given.max()) + 1, given, given[:0], rows, rows < 0, auditor)


def load_images(directory):
    """Returns the sources, (N, 8, 8, 3) pixels and labels of `CLASSES` directories."""
    paths = sorted(directory.glob("*/*.png"))
    pixels = np.stack([Preprocessing(8)(path.read_bytes()) for path in paths])
    labels = np.array([CLASSES.index(path.parent.name) for path in paths])
    return [Source(str(path)) for path in paths], pixels, labels


def load_training_images(directory):
    """Returns the sources, and `Labels` that are audited on each image's mean colour."""
    sources, pixels, given = load_images(directory)
    return sources, make_labels(given, pixels.mean((1, 2), np.float32))


def fit_whole_networks(sources, labels, settings, store=None):
    settings = coteach.Settings(**settings)
    mode = FineTuneMode(sources, settings, Runtime("cpu", settings.precision))
    return fit_networks(mode, labels, settings, store or Store())


def call_with_interruptions(train, save_count):
    """Call `train` until it returns. Each call is interrupted after `save_count` checkpoints."""
    save_checkpoint, counter = Store.save_checkpoint, itertools.count(1)

    def save_and_interrupt(*arguments):
        save_checkpoint(*arguments)
        if next(counter) % save_count == 0:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(loop, "MAX_CHECKPOINT_TIME_SHARE", float("inf"))
        patches.setattr(Store, "save_checkpoint", save_and_interrupt)
        for interruption_count in range(50):
            try:
                result = train()
            except KeyboardInterrupt:
                continue
            assert interruption_count > 0
            return result
    raise AssertionError("the training did not finish within 50 attempts")


def run_main(*arguments):
    """The command line's entry point, for a forked process."""
    sys.argv[1:] = map(str, arguments)
    cli.main()


def run_main_with_file_size_limit(max_bytes, *arguments):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))
    run_main(*arguments)


def run_main_until_signal(signal_number, phase, *arguments):
    """The process gets `signal_number` asynchronously, soon after `phase`'s first checkpoint."""
    save_checkpoint = Store.save_checkpoint
    timer = threading.Timer(0.01, os.kill, (os.getpid(), signal_number))

    def save_and_start_timer(store, groups, metadata, history):
        save_checkpoint(store, groups, metadata, history)
        if history[-1]["phase"] == phase and timer.ident is None:
            timer.start()

    loop.MAX_CHECKPOINT_TIME_SHARE, Store.save_checkpoint = float("inf"), save_and_start_timer
    run_main(*arguments)


def run_torchrun(*arguments):
    """Two ranks that each import torch. `support.forking.run_on_ranks` is much cheaper."""
    if os.name != "posix":
        pytest.skip("torchrun needs POSIX")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    result = subprocess.run(
        [*command, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | LOOPBACK_INTERFACE,
    )
    assert result.returncode == 0, result.stderr
    return result
