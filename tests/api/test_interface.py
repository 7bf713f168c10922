"""The typed Python interface: settings, exported names, errors and logging."""

import logging
import typing
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from support import have_same_weights

import coteach
from coteach import CoteachError, Settings
from coteach.config.keywords import SettingKeywords


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"seed": -1}, "seed must be an integer from 0 to 2147483647, not -1"),
        ({"seed": 1.5}, "seed must be an integer"),
        ({"seed": None}, "seed must be an integer"),
        ({"epochs": True}, "epochs must be an integer of at least 1"),
        ({"forget_rate": 7}, "forget_rate must be a number from 0 to 0.99, not 7"),
        ({"sigma": float("nan")}, "sigma must be a number"),
        ({"sigma": "inf"}, "sigma must be a number"),
        ({"audit": "maybe"}, "audit must be true or false"),
        ({"milestones": [1, -2]}, "milestones must be a list of integers"),
        ({"label_column": ["a"]}, "label_column must be text"),
        ({"quality": "bets"}, "did you mean 'best'"),
        ({"noise": "gaussian"}, "noise must be like symmetric:0.4"),
        ({"channels": 0}, "channels must be at least 1"),
        ({"finetune": True, "precision": "int8"}, "precision='int8' is for frozen"),
    ],
)
def test_settings_are_validated_on_construction(values, message):
    with pytest.raises(CoteachError, match=message):
        Settings(**values)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("seed", np.int64(3), 3),
        ("seed", "03", 3),
        ("sigma", 7, 7.0),
        ("sigma", ".5", 0.5),
        ("audit", "False", False),
        ("audit", np.False_, False),
        ("milestones", "50, 75", (50, 75)),
        ("milestones", np.array([50, 75]), (50, 75)),
        ("backbone", Path("a.safetensors"), "a.safetensors"),
        ("label_column", 2020, "2020"),
        ("label_column", "null", "null"),
    ],
)
def test_settings_take_their_declared_types(name, value, expected):
    actual = getattr(Settings(**{name: value}), name)
    assert actual == expected and type(actual) is type(expected)


def test_the_typed_keywords_are_the_settings():
    keywords = typing.get_type_hints(SettingKeywords)
    assert list(keywords) == [field.name for field in fields(Settings)]
    wider = [field.name for field in fields(Settings) if keywords[field.name] != field.type]
    assert wider == [
        "classes",
        "class_order",
        "class_weight",
        "image_directory",
        "decisions",
        "backbone",
        "audit_backbone",
        "cascade",
        "class_description",
        "milestones",
        "stage2_milestones",
    ]


def test_train_takes_settings_which_keywords_override(photos, tiny, finished_run, tmp_path):
    run = coteach.train(photos, tmp_path, settings=Settings(seed=9, **tiny), seed=0)
    assert have_same_weights(tmp_path, finished_run)
    assert isinstance(run.labels[0], coteach.Finding)
    assert isinstance(run.predict(photos / "red/0-1.png")[0], coteach.Prediction)
    assert run.evaluate(photos).keys() == coteach.Evaluation.__annotations__.keys()


def test_every_exported_name_resolves():
    assert [getattr(coteach, name).__name__ for name in coteach.__all__] == coteach.__all__


def test_the_library_logs_and_never_prints(photos, tiny, tmp_path, caplog, capfd):
    with caplog.at_level(logging.INFO, "coteach"):
        coteach.train(photos, tmp_path, epochs=1, **tiny)
    assert "Looking for wrong labels." in caplog.messages
    assert capfd.readouterr() == ("", "")
