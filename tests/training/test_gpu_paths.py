"""The code that a GPU runs, on a CPU. `benchmarks/gpu.py` checks it on CUDA."""

import functools

import msgspec
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import have_same_weights, make_network, save_image
from support.training import (
    MICRO_CNN,
    call_with_interruptions,
    fit_whole_networks,
    load_training_images,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import coteach
from coteach.data.images import Preprocessing
from coteach.data.sources import Source
from coteach.loaders import image_feed, loader
from coteach.loaders.decoding import MAX_DEFERRED_SCALE, decode_chunk
from coteach.loaders.loader import ImageLoader
from coteach.loaders.transforms import PackedImages, crop_centres, crop_randomly
from coteach.training import loop
from coteach.training.steps import DeviceRandom, StepRunner

CPU = torch.device("cpu")
SIDES = st.integers(5, 120)


@given(
    st.lists(st.tuples(SIDES, SIDES), min_size=1, max_size=5),
    st.sampled_from([None, 36]),
    st.integers(0, 4),
    st.booleans(),
)
def test_a_batch_is_resized_and_augmented_as_pillow_and_numpy_do_it(
    tmp_path, sizes, short_edge, pad, defer_resize
):
    random, preprocessing = np.random.default_rng(len(sizes)), Preprocessing(32, short_edge)
    paths = [tmp_path / f"{index}.png" for index in range(len(sizes))]
    for path, size in zip(paths, sizes, strict=True):
        # Mid-range values never clip, so the order of Pillow's two passes does not matter.
        Image.fromarray(random.integers(64, 192, (*size, 3), np.uint8)).save(path)
    chunk = decode_chunk(
        [Source(str(path)) for path in paths],
        preprocessing,
        MAX_DEFERRED_SCALE * defer_resize,
        None,
    )
    images = PackedImages.pack([torch.from_numpy(chunk.pixels)], chunk.shapes, CPU)
    draws, tolerance = random.random((len(paths), 3)), 2 if defer_resize else 0
    augmented, centres = crop_randomly(images, 32, pad, True, draws), crop_centres(images, 32)
    for path, draw, crop, centre in zip(paths, draws, augmented, centres, strict=True):
        resized = np.asarray(preprocessing.resize(Image.open(path)))
        padded = np.pad(resized, [(pad, pad), (pad, pad), (0, 0)]).astype(int)
        top, left = (draw[:2] * (np.array(padded.shape[:2]) - 31)).astype(int)
        expected = padded[top : top + 32, left : left + 32][:, :: -1 if draw[2] < 0.5 else 1]
        assert np.abs(crop.numpy() - expected).max() <= tolerance
        assert (
            np.abs(centre.numpy() - preprocessing(path.read_bytes()).astype(int)).mean()
            <= tolerance / 5
        )


def test_streaming_through_worker_processes_trains_as_a_resident_set_does(
    finetune, tmp_path, monkeypatch
):
    for index in range(90):
        save_image(tmp_path / f"data/{index % 3}/{index}.png", index % 3, index)
    for name in ("0/0.png", "0/12.png", "2/8.png"):
        (tmp_path / "data" / name).write_text("junk")
    settings = finetune | MICRO_CNN | {"epochs": 1, "batch_size": 70}
    resident = coteach.train(tmp_path / "data", tmp_path / "resident", **settings)
    monkeypatch.setattr(image_feed, "MAX_RESIDENT_HOST_BYTES", 0)
    monkeypatch.setattr(loader, "should_use_processes", lambda *_: True)
    streamed = coteach.train(tmp_path / "data", tmp_path / "streamed", **settings)
    assert have_same_weights(resident.directory, streamed.directory)
    assert streamed.record.data.skipped == resident.record.data.skipped == 3


def test_the_torch_engine_keeps_unreadable_images_in_position(run, photos, tmp_path):
    (tmp_path / "junk.png").write_text("junk")
    paths = [
        *sorted(photos.glob("*/?-1?.png")),
        *[tmp_path / "junk.png"] * 17,
        photos / "red/0-1.png",
    ]
    paths.insert(3, tmp_path / "junk.png")
    loaded = coteach.load(run)
    expected = [(p.label, p.problem) for p in loaded.predict(paths)]
    record = msgspec.structs.replace(loaded.record, graph_sha256=None)
    (run / "run.json").write_bytes(msgspec.json.encode(record))
    assert [(p.label, p.problem) for p in coteach.load(run).predict(paths)] == expected


class OperationRecorder(TorchDispatchMode):
    """What a CUDA graph would capture: each operation, with its shapes and its constants."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, _, arguments=(), keywords=None):
        if operation.namespace == "aten":
            described = tree_map_only(torch.Tensor, lambda t: tuple(t.shape), (arguments, keywords))
            self.operations.append(f"{operation} {described}")
        return operation(*arguments, **keywords or {})


@pytest.mark.parametrize(
    ("method", "optimizer"),
    [("nested-coteaching", "sgd"), ("dropout-coteaching", "adamw"), ("auto", "adamw")],
)
def test_a_static_step_repeats_the_same_operations_and_never_reads_a_value(
    method, optimizer, photos, tiny, finetune, monkeypatch
):
    traces, compute_step = {}, StepRunner.compute_step

    def record_step(runner, indices, *arguments):
        with OperationRecorder() as recorder:
            compute_step(runner, indices, *arguments)
        if len(indices) == 4:
            traces.setdefault(runner.phase.name, []).append(tuple(recorder.operations))

    monkeypatch.setattr(StepRunner, "compute_step", record_step)
    backbone = tiny | {"pretrained": True} if method == "auto" else MICRO_CNN
    schedule = {"epochs": 2, "stage2_epochs": 2, "balanced_subset": 12, "batch_size": 4}
    settings = finetune | backbone | schedule | {"method": method, "optimizer": optimizer}
    fit_whole_networks(*load_training_images(photos), settings)
    assert list(traces) == ["stage1-1", "stage1-2", "stage2"]
    for steps in traces.values():
        (operations,) = set(steps[1:])  # The first step creates the optimiser's state.
        assert len(steps) >= 6 and len(operations) > 50
        assert not [o for o in operations if "_local_scalar_dense" in o or "nonzero" in o]


@pytest.mark.parametrize("both", [False, True])
def test_masks_drawn_on_the_device_equal_those_drawn_on_the_host(both):
    trunk = torch.nn.Linear(4, 40)
    trunk.ends_in_dropout = True  # two Nested Dropout layers, as in VGG
    network, inputs = make_network(trunk, 40, 50, 3, sigma=20), torch.randn(5, 4)
    on_host, on_device = np.random.default_rng(0), DeviceRandom(90, CPU)
    on_device.refill(np.random.default_rng(0))
    for _ in range(30):
        logits = [
            network(inputs, network.draw_mask(source, both)) for source in (on_host, on_device)
        ]
        torch.testing.assert_close(*logits)


def test_stage_1s_networks_train_and_resume_in_lockstep_as_in_turn(
    photos, finetune, tmp_path, monkeypatch
):
    train = functools.partial(coteach.train, photos, **finetune | MICRO_CNN)
    sequential = train(tmp_path / "sequential")
    monkeypatch.setattr(loop, "can_train_concurrently", lambda _: True)
    concurrent = call_with_interruptions(lambda: train(tmp_path / "concurrent"), 2)
    assert have_same_weights(sequential.directory, concurrent.directory)
    first, second = (
        pd.read_json(run.directory / "metrics.jsonl", lines=True)
        for run in (sequential, concurrent)
    )
    assert first.drop(columns="seconds").equals(second.drop(columns="seconds"))
    seconds = second.groupby("phase")["seconds"].agg(list)
    assert seconds["stage1-1"] == seconds["stage1-2"]


def test_small_images_stay_resident_at_their_own_size(photos, monkeypatch):
    paths, shape = sorted(photos.glob("*/*"))[:20], Preprocessing(96)
    monkeypatch.setattr(image_feed, "MAX_RESIDENT_HOST_BYTES", 20 * 3 * 32**2)
    with ImageLoader(shape, torch.device("cpu"), 20) as loader:
        rows = np.arange(20)
        feed = image_feed.ImageFeed([Source(str(p)) for p in paths], [rows], loader, False, 0, 20)
    (batch,) = feed.iterate_batches([rows])  # The loader is closed, so nothing is decoded.
    expected = np.stack([shape(path.read_bytes()) for path in paths])
    assert np.abs(batch.views[0].numpy().astype(int) - expected).max() <= 2
