"""What a trained run gives: safe predictions, comparisons, grades, costs and cleaned targets."""

import csv
import io
import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.metrics import cohen_kappa_score, confusion_matrix
from support import CLASSES, make_blobs, make_image, read_rows, run_cli, save_image, write_table
from torchvision import datasets, transforms

import coteach
from coteach import CoteachError, CoTeachingClassifier
from coteach.config.runtime import Runtime
from coteach.pipeline.evaluate import compare_runs

STATIC = np.random.default_rng(0).integers(0, 2, (32, 32, 3), np.uint8) * 255


def test_every_form_of_an_image_gives_one_prediction(finished_run, tmp_path):
    path, run = save_image(tmp_path / "a.png", 1, 999), coteach.load(finished_run)
    pixels = np.asarray(Image.open(path))
    forms = [
        path,
        Image.open(path),
        pixels,
        pixels / 255,
        path.read_bytes(),
        np.stack([pixels] * 2),
    ]
    assert len({p[1:3] for form in forms for p in run.predict(form)}) == 1
    assert [p.image for p in run.predict([path, pixels, b"text"])] == [str(path), "#1", "#2"]
    assert run.predict(b"text")[0].problem == "not an image in a known format"
    with pytest.raises(CoteachError, match=r"not \(3, 32, 32\) of uint8"):
        run.predict(pixels.transpose(2, 0, 1))


def test_the_runners_up_and_every_probability(finished_run, tmp_path):
    path = save_image(tmp_path / "a.png", 1, 999)
    (prediction,) = coteach.load(finished_run).predict(path, top_k=None)
    assert sum(prediction.probabilities.values()) == pytest.approx(1, abs=1e-5)
    (row,) = csv.DictReader(
        io.StringIO(run_cli("predict", finished_run, path, "--top-k=2", "--probabilities").stdout)
    )
    assert [row["label"], row["label_2"]] == list(prediction.probabilities)[:2]
    assert row["p_green"] == row["confidence"]
    assert row["out_of_distribution"] == str(prediction.out_of_distribution).lower()


@pytest.fixture(scope="module")
def exact_run(photos, tiny, tmp_path_factory):
    """Without int8, whose features differ from PyTorch's."""
    directory = tmp_path_factory.mktemp("runs") / "run"
    return coteach.train(photos, directory, precision="float32", epochs=6, **tiny).directory


def test_an_image_unlike_the_training_data_is_marked_everywhere(exact_run, clean_photos, tmp_path):
    run, images = coteach.load(exact_run), np.stack([np.asarray(make_image(0, 999)), STATIC])
    usual, unusual = run.predict(images)
    assert (usual.out_of_distribution, unusual.out_of_distribution) == (False, True)
    assert np.mean([p.out_of_distribution for p in run.predict(clean_photos)]) < 0.1
    with torch.inference_mode():
        backbone, ensemble = run.module()
        scaled = ensemble.scaler(backbone(torch.from_numpy(images))).numpy()
    predicted = np.array([run.classes.index(p.label) for p in (usual, unusual)])
    expected = run.load_auditor().get_outlier_model().compute_novelty(scaled, predicted)
    assert [usual.outlier_score, unusual.outlier_score] == pytest.approx(expected, abs=0.02)
    for flags, expected in (([], []), (["--out-of-distribution"], [[False, True]])):
        run_cli("export", exact_run, "--out", tmp_path / "m.onnx", *flags)
        _, *rest = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"pixels": images})
        assert [output.tolist() for output in rest] == expected
    assert len(onnxruntime.InferenceSession(exact_run / "model.onnx").get_outputs()) == 1


def test_the_torch_engine_marks_the_same_images(exact_run):
    run = coteach.load(exact_run)
    images = [make_image(0, 999), STATIC]
    expected = [p.outlier_score for p in run.predict(images)]
    predictor = run._predictor
    predictor._engines = dict.fromkeys(predictor._engines, predictor._load_module(Runtime()))
    assert [p.outlier_score for p in run.predict(images)] == pytest.approx(expected, abs=0.02)


def test_evaluate_lists_mistakes_and_compares_two_runs(photos, tiny, finished_run, tmp_path):
    rows = [
        (save_image(tmp_path / f"{n}.png", n % 3, 800 + n).name, CLASSES[n % 3 if n else 1])
        for n in range(60)
    ]
    table = write_table(tmp_path / "test.csv", rows)
    biased = coteach.train(photos, tmp_path / "biased", class_weight={"red": 0}, epochs=6, **tiny)
    flags = "--against", biased.directory, "--mistakes", tmp_path / "wrong.csv"
    result = json.loads(run_cli("evaluate", finished_run, table, "--json", *flags).stdout)
    assert [
        (r["image"], r["label"], r["predicted"]) for r in read_rows(tmp_path / "wrong.csv")
    ] == [("0.png", "green", "red")]
    assert result["confusion"]["green"] == {"green": 20, "red": 1}
    assert result["interval"] == pytest.approx([0.911, 0.997], abs=1e-3)
    assert (
        result["difference"]["only_this_right"] == 19 and result["difference"]["interval"][0] > 0.1
    )
    printed = run_cli("evaluate", finished_run, table, "--against", finished_run).stdout
    assert (
        "+0.0 points" in printed and "may be chance" in printed and "label \\ predicted" in printed
    )


@pytest.mark.parametrize("shares", [(0.7, 0.1, 0.05, 0.15), (0.9, 0.02, 0.02, 0.06)])
def test_the_paired_interval_covers_the_true_difference(shares):
    outcomes = np.random.default_rng(0).choice(4, (1000, 200), p=shares)
    intervals = [compare_runs(row < 2, row % 2 == 0)["interval"] for row in outcomes]
    assert 0.93 < np.mean([low <= shares[1] - shares[2] <= high for low, high in intervals]) < 0.985


@pytest.mark.parametrize("form", ["categorical", "flag"])
def test_ordered_classes_are_kept_and_scored_as_grades(form, photos, tiny, tmp_path):
    order, paths = ["red", "green", "blue"], sorted(photos.glob("*/*.png"))
    frame = pd.DataFrame({"image": map(str, paths), "label": [path.parent.name for path in paths]})
    settings = {"class_order": "Red, green,blue"} if form == "flag" else {}
    if not settings:
        frame["label"] = pd.Categorical(frame["label"], order, ordered=True)
    run = coteach.train(frame, tmp_path / "run", epochs=2, **tiny, **settings)
    result, predicted = run.evaluate(photos), [order.index(p.label) for p in run.predict(paths)]
    given = [order.index(label) for label in frame["label"]]
    assert run.classes == order and run.load_auditor().classes_.tolist() == order
    assert result["mean_absolute_error"] == pytest.approx(
        np.abs(np.subtract(given, predicted)).mean()
    )
    assert result["weighted_kappa"] == pytest.approx(
        cohen_kappa_score(given, predicted, weights="quadratic")
    )
    assert [[result["confusion"][a].get(b, 0) for b in order] for a in order] == confusion_matrix(
        given, predicted
    ).tolist()
    assert run.relabel(tmp_path / "out.parquet", threshold=0.5)["model-labelled"] > 15
    written = pd.read_parquet(tmp_path / "out.parquet")["label"]
    assert list(written) == [CLASSES[int(path.name[0])] for path in paths]
    assert settings or (written.cat.ordered and list(written.cat.categories) == order)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"class_order": "red,green"}, "leaves out 'blue'"),
        ({"class_order": ["red", "red", "green", "blue"]}, "names a class twice"),
        ({"class_weight": "red"}, "like crack:5"),
        ({"class_weight": "rde:2"}, "did you mean 'red'"),
        ({"weight_column": "w"}, "needs a table"),
    ],
)
def test_bad_orders_and_weights_are_refused(settings, message, photos, tmp_path):
    with pytest.raises(CoteachError, match=message):
        coteach.train(photos, tmp_path / "run", **settings)


def test_confidence_is_calibrated_on_clean_test_labels():
    def compute_error(spread, wrong, seed):
        features, labels, true = make_blobs(8000, 5, wrong=wrong, spread=spread, width=24)
        model = CoTeachingClassifier(random_state=seed).fit(features[:4000], labels[:4000])
        probabilities = model.predict_proba(features[4000:])
        confidences, is_right = probabilities.max(1), probabilities.argmax(1) == true[4000:]
        bins = np.minimum((10 * confidences).astype(int), 9)
        return np.abs(np.bincount(bins, confidences - is_right)).sum() / 4000

    # The seed draws the 800 rows of the calibration, whose accuracy has a standard error of 0.014.
    errors = np.array(
        [compute_error(0.5, 0, 0), compute_error(0.5, 0.3, 1), compute_error(1.5, 0.2, 2)]
    )
    limits = np.array([0.03, 0.06, 0.06])
    assert (errors / limits).mean() < 1 and (errors < limits + 0.014).all()


def test_weights_trade_one_classes_recall_for_anothers():
    features, labels, _ = make_blobs(3000, 2, wrong=0, spread=0.25)

    def measure_recall(sample_weight=None, **options):
        model = CoTeachingClassifier(channels=32, **options).fit(
            features[:2000], labels[:2000], sample_weight=sample_weight
        )
        return model.predict(features[2000:][labels[2000:] == 1]).mean()

    plain = measure_recall()
    assert measure_recall(class_weight={1: 8}) > plain + 0.05
    assert measure_recall(1 + 7 * labels[:2000]) > plain + 0.025


def test_a_weight_column_reaches_training(photos, tiny, tmp_path):
    paths = sorted(photos.glob("*/*.png"))
    rows = [(path, path.parent.name, int(path.name[0] != "0")) for path in paths]
    table = write_table(tmp_path / "t.csv", rows, ["image", "label", "cost"])
    run = coteach.train(table, tmp_path / "run", weight_column="cost", epochs=6, **tiny)
    assert (
        np.mean([p.label == "red" for p in run.predict([p for p in paths if p.name[0] == "0"])])
        < 0.2
    )


def test_an_image_folder_trains_and_comes_back_with_cleaned_targets(photos, tiny, tmp_path):
    run = coteach.train(datasets.ImageFolder(photos), tmp_path / "run", epochs=1, **tiny)
    dataset = run.to_dataset(transform=transforms.ToTensor())
    images, targets = next(iter(torch.utils.data.DataLoader(dataset, len(dataset))))
    assert images.shape == (120, 3, 32, 32) and targets.sum(1).tolist() == pytest.approx([1] * 120)
    true = [CLASSES[int(name.split("/")[-1][0])] for name in dataset.names]
    assert [dataset.classes[index] for index in targets.argmax(1)] == true
    assert run.to_frame()["suspect"].sum() == len(run.suspects) == 24
