"""Each method's mechanism takes effect in a run of default length, with 40% of the labels wrong."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from support import make_blobs

from coteach import Settings
from coteach.auditing.scaling import fit_scaling
from coteach.methods import METHODS
from coteach.training.fit import Labels, fit_networks
from coteach.training.modes import FrozenMode
from coteach.training.store import Store

ROW_COUNT, CLASS_COUNT, NOISE_RATE = 1500, 10, 0.4
FEATURES, GIVEN, TRUE = make_blobs(ROW_COUNT, CLASS_COUNT, NOISE_RATE, width=128, spread=0.6)
IS_WRONG = GIVEN != TRUE


@functools.cache
def train(name, **overrides):
    """Nothing is held out, so the last epoch is kept and the method's state covers every row."""
    instances = []

    class Recorded(METHODS[name]):
        def __init__(self, task):
            super().__init__(task)
            instances.append(self)

    for attribute, value in overrides.items():
        setattr(Recorded, attribute, value)
    scaling, rows = fit_scaling(FEATURES), np.arange(ROW_COUNT)
    labels = Labels(CLASS_COUNT, GIVEN, GIVEN[:0], rows, rows < 0, None)
    settings = Settings(forget_rate=NOISE_RATE, validation_share=0)
    mode = FrozenMode(scaling.transform(FEATURES), scaling, "float32")
    result = fit_networks(mode, labels, settings, Store(), Recorded)
    with torch.inference_mode():
        probabilities = result.model(torch.from_numpy(FEATURES))
    # The mean probability of the wrong labels.
    memorisation = float(probabilities[rows, GIVEN][IS_WRONG].mean())
    return SimpleNamespace(**vars(result), state=instances[0].state, memorisation=memorisation)


@pytest.mark.parametrize("name", sorted(set(METHODS) - {"auto", "ce", "ensemble", "mlnt"}))
def test_a_method_memorises_less_than_plain_training(name):
    assert train(name).memorisation < 0.9 * train("ce").memorisation


@pytest.mark.parametrize(
    "name", ["coteaching", "jocor", "ce-coteaching", "dropout-coteaching", "nested-coteaching"]
)
def test_selection_reaches_the_forget_rate(name):
    assert train(name).history[-1]["kept"] == pytest.approx(1 - NOISE_RATE, abs=0.02)


@pytest.mark.parametrize("name", ["decoupling", "coteaching-plus"])
def test_updates_narrow_to_the_disagreements(name):
    shares = [entry["kept"] for entry in train(name).history]
    assert shares[0] == 1 and 0 < shares[-1] < 0.5


@pytest.mark.parametrize(
    ("name", "key"),
    [("jo", "targets"), ("pencil", "label_logits"), ("plc", "labels"), ("selfie", "refurbished")],
)
def test_label_correction_removes_much_of_the_noise(name, key):
    state = train(name).state[key].numpy()
    labels = state.argmax(1) if state.ndim > 1 else np.where(state >= 0, state, GIVEN)
    assert (labels != TRUE).mean() < 0.6 * IS_WRONG.mean()


def test_f_correction_estimates_a_transition_matrix_near_the_true_one():
    diagonal = train("f-correction").state["transition"].diagonal()
    assert float(diagonal.mean()) == pytest.approx(1 - NOISE_RATE, abs=0.2)


def test_divide_mix_separates_the_wrong_labels():
    assert min(roc_auc_score(~IS_WRONG, p) for p in train("divide-mix").state["clean"]) > 0.95


def test_mlnts_teacher_follows_its_student():
    result = train("mlnt")
    student = result.model.networks[0].classifier.weight.detach()
    assert (result.state["teacher.classifier.weight"] - student).norm() < 0.02 * student.norm()


def test_mlnts_meta_loss_moves_the_weights():
    results = train("mlnt"), train("mlnt", draw_synthetic_labels=lambda self, step: [])
    weights, without_meta_loss = (r.model.networks[0].classifier.weight.detach() for r in results)
    assert (weights - without_meta_loss).norm() > 0.005 * weights.norm()


def test_nested_dropout_orders_the_channels():
    magnitudes = train("nested").model.networks[0].classifier.weight.detach().norm(dim=0)
    assert magnitudes[:16].mean() > 1.5 * magnitudes[-16:].mean()
