"""The meaning of the class names, in a whole run."""

import numpy as np
import onnx
import pytest
from support import CLASSES, have_same_weights, write_class_directories
from support.exports import assert_outputs_agree
from support.hub_server import serve_hub
from support.text_tower import publish_text_tower

import coteach
from coteach.data.sources import Source
from coteach.features.extraction import extract_features
from coteach.features.frozen import load_frozen_backbone
from coteach.pipeline import class_names


@pytest.fixture
def settings(tiny):
    return tiny | {"readouts": "output", "epochs": 4}


@pytest.fixture
def prompts(tiny, clean_photos, monkeypatch):
    """Stands in for a trained text tower: a colour's name gives its images' mean features. It
    returns the texts that were requested."""
    backbone, means, requested = load_frozen_backbone(tiny["backbone"], 32), {}, []
    for name in CLASSES:
        sources = [Source(str(path)) for path in (clean_photos / name).iterdir()]
        means[f"a photo of a {name}"] = extract_features(sources, backbone).values.mean(0)

    def embed_texts(texts, _):
        requested.extend(texts)
        return np.stack([means[text] for text in texts]).astype(np.float32)

    monkeypatch.setattr(class_names, "has_text_tower", tiny["backbone"].__eq__)
    monkeypatch.setattr(class_names, "embed_texts", embed_texts)
    return requested


def test_the_names_are_part_of_the_model_in_all_its_forms(
    prompts, photos, clean_photos, settings, tmp_path
):
    run = coteach.train(photos, tmp_path / "run", **settings)
    assert "; the meaning of the class names." in run.summary()
    assert run.module()[1].prior.weight.abs().sum() > 0
    assert run.evaluate(clean_photos)["accuracy"] == 1
    assert_outputs_agree(run, run.module(), clean_photos, tmp_path / "model.onnx")
    assert [value.name for value in onnx.load(tmp_path / "model.onnx").graph.input] == ["pixels"]
    batch = coteach.audit(photos, tmp_path / "batch", reference_run=run)
    assert {row.image for row in batch.suspects} == {row.image for row in run.suspects}


def test_numbers_are_no_names_until_they_are_described(prompts, settings, tmp_path):
    write_class_directories(data := tmp_path / "data", 15, classes=["0", "1", "2"])
    numbered = coteach.train(data, tmp_path / "numbered", **settings)
    descriptions = dict(enumerate(CLASSES))
    off = coteach.train(
        data, tmp_path / "off", class_names=False, class_description=descriptions, **settings
    )
    assert not prompts and have_same_weights(numbered.directory, off.directory)
    described = coteach.audit(data, tmp_path / "on", class_description=descriptions, **settings)
    assert described.record.class_name_share > 0 == numbered.record.class_name_share


def test_names_are_split_into_words(prompts, settings, tmp_path, monkeypatch):
    def embed_texts(texts, _):
        prompts.extend(texts)
        return np.eye(len(texts), 64, dtype=np.float32)

    monkeypatch.setattr(class_names, "embed_texts", embed_texts)
    write_class_directories(tmp_path / "data", 3, classes=["PickupTruck", "T-shirt", "sea-lion"])
    coteach.audit(tmp_path / "data", tmp_path / "run", **settings)
    assert {text[13:] for text in prompts} == {"Pickup Truck", "T-shirt", "sea lion"}


def test_two_images_of_each_class_are_enough_for_the_prior(prompts, settings, tmp_path):
    write_class_directories(tmp_path / "data", 2, 0)
    assert coteach.train(tmp_path / "data", tmp_path / "run", **settings).record.model.has_prior


def test_swapped_names_are_named_in_the_summary(prompts, settings, tmp_path):
    first, second, third = CLASSES
    write_class_directories(tmp_path / "data", 12, 0, [second, first, third])
    run = coteach.audit(tmp_path / "data", tmp_path / "run", **settings)
    assert f"The images labelled {first!r} match the name {second!r} better" in run.summary()
    assert run.record.audit.name_matches == {first: second, second: first} and not run.suspects


@pytest.mark.parametrize(
    ("description", "message"), [("rde:a rose", "unknown class 'rde'"), ("red", "like NAME:PHRASE")]
)
def test_a_wrong_description_is_refused(description, message, few_photos, settings, tmp_path):
    with pytest.raises(coteach.CoteachError, match=message):
        coteach.audit(few_photos, tmp_path / "run", class_description=description, **settings)


def test_a_run_goes_on_without_the_text_tower_and_then_downloads_it_once(
    few_photos, settings, tmp_path, monkeypatch, caplog, empty_feature_cache
):
    with serve_hub(tmp_path, monkeypatch) as hub:
        publish_text_tower(hub, monkeypatch, tmp_path, settings["backbone"])
        files = dict(hub.files)
        hub.files.clear()
        coteach.audit(few_photos, tmp_path / "offline", **settings)
        assert "Going on without the class names: cannot load the text tower" in caplog.text
        hub.files.update(files)
        caplog.clear()
        coteach.audit(few_photos, tmp_path / "online", **settings)
        hub.requests.clear()
        coteach.audit(few_photos, tmp_path / "cached", **settings)
        assert not hub.requests and "Going on" not in caplog.text
