"""What every method in the registry must do, on frozen features and on whole networks."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import have_same_weights, make_blobs
from support.training import (
    MICRO_CNN,
    call_with_interruptions,
    fit_whole_networks,
    load_images,
    load_training_images,
    make_labels,
)

import coteach
from coteach.auditing.scaling import fit_scaling
from coteach.methods import METHODS
from coteach.training.fit import fit_networks
from coteach.training.modes import FrozenMode
from coteach.training.store import Store

MAX_ACCURACY_GAP = 2.5 / 30  # below `ce`: two of the 30 test samples


def compute_accuracy(result, inputs, expected):
    with torch.inference_mode():
        return (result.model(torch.from_numpy(inputs)).argmax(1).numpy() == expected).mean()


def have_same_results(first, second):
    weights = zip(*(r.model.state_dict().values() for r in (first, second)), strict=True)
    losses = [[entry["loss"] for entry in result.history] for result in (first, second)]
    return all(a.equal(b) for a, b in weights) and losses[0] == losses[1]


def create_benchmark(fit, inputs, expected):
    """`fit(method, store)` trains, and is scored on `inputs` beside one run of `ce`."""
    score = functools.partial(compute_accuracy, inputs=inputs, expected=expected)
    baseline = score(fit("ce", Store()))
    assert baseline >= 0.95
    return SimpleNamespace(fit=fit, score=score, min_accuracy=baseline - MAX_ACCURACY_GAP)


@pytest.fixture(scope="module")
def frozen():
    features, given, true = make_blobs(150, width=32)
    scaling, labels = fit_scaling(features[:120]), make_labels(given[:120], features[:120])
    mode = FrozenMode(scaling.transform(features[:120]), scaling, "float32")

    def fit(method, store, seed=0):
        schedule = {"epochs": 5, "batch_size": 54, "learning_rate": 0.02, "warmup_steps": 0}
        settings = coteach.Settings(method=method, seed=seed, channels=64, **schedule)
        return fit_networks(mode, labels, settings, store)

    return create_benchmark(fit, features[120:], true[120:])


@pytest.fixture(scope="module")
def whole_networks(few_photos, clean_photos, finetune):
    sources, labels = load_training_images(few_photos)

    def fit(method, store):
        settings = finetune | MICRO_CNN | {"method": method, "epochs": 6, "batch_size": 18}
        return fit_whole_networks(sources, labels, settings, store)

    return create_benchmark(fit, *load_images(clean_photos)[1:])


@pytest.mark.parametrize("method", METHODS)
def test_heads_are_accurate_resumable_and_seeded(method, frozen, tmp_path):
    result = frozen.fit(method, Store())
    assert frozen.score(result) >= frozen.min_accuracy
    resumed = call_with_interruptions(lambda: frozen.fit(method, Store(tmp_path)), 5)
    assert have_same_results(result, resumed)
    weights, reseeded_weights = (
        r.model.networks[0].classifier.weight for r in (result, frozen.fit(method, Store(), seed=1))
    )
    assert not weights.equal(reseeded_weights)


@pytest.mark.parametrize("method", METHODS)
def test_whole_networks_are_accurate_and_resumable(method, whole_networks, tmp_path):
    result = whole_networks.fit(method, Store())
    assert whole_networks.score(result) >= whole_networks.min_accuracy
    resumed = call_with_interruptions(lambda: whole_networks.fit(method, Store(tmp_path)), 6)
    assert have_same_results(result, resumed)


@pytest.mark.parametrize(
    ("method", "mode"),
    [("auto", "frozen"), ("auto", "finetune"), ("dropout", "frozen"), ("divide-mix", "finetune")],
)
def test_a_run_resumes_and_its_graph_agrees_with_its_module(
    method, mode, few_photos, clean_photos, tiny, finetune, tmp_path
):
    """The graph depends on the method only through its regulariser and its network count."""
    settings = tiny | {"audit": False}
    if mode == "finetune":
        settings = finetune | (tiny | {"pretrained": True} if method == "auto" else MICRO_CNN)
        settings |= {f"audit_{name}": value for name, value in tiny.items()}
    settings |= {"method": method, "epochs": 2 if method == "auto" else 5}
    train = functools.partial(coteach.train, few_photos, **settings)
    run = coteach.load(train(tmp_path / "uninterrupted").directory)
    resumed = call_with_interruptions(
        lambda: train(tmp_path / "resumed"), 7 if method == "auto" else 4
    )
    assert have_same_weights(run.directory, resumed.directory)
    assert run.record.graph_sha256 and run.evaluate(clean_photos)["accuracy"] >= 0.9

    paths = sorted(clean_photos.glob("*/*"))
    pixels = torch.from_numpy(np.stack([run.preprocessing(path.read_bytes()) for path in paths]))
    expected = [run.classes[index] for index in run.module()(pixels).argmax(1)]
    assert np.mean(np.array([p.label for p in run.predict(paths)]) == expected) > 0.95
