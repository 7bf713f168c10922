"""Each feature through each interface, beside a peer where there is one. Name parts to run some."""

import json
import shutil
import sys
import tempfile
import timeit
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import coteach
from benchmarks import baseline
from benchmarks.common import (
    COTEACH,
    DATA,
    PEER,
    Stopwatch,
    parse_column,
    print_table,
    time_process,
)
from coteach import progress
from coteach.data.sources import read_bytes
from coteach.models.k_star import count_correct_by_k
from coteach.models.torch_engine import TorchEngine

Rows = Iterator[list[object]]


def format_row(what: str, our_result: float, peer_result: float | None = None) -> list[object]:
    return [
        what,
        f"{our_result:.3g}",
        *([f"{peer_result:.3g}", f"{peer_result / our_result:.1f}×"] if peer_result else ["", ""]),
    ]


def get_clothing_run(work_directory: Path) -> coteach.Run:
    if not (work_directory / "run").exists():
        coteach.train(DATA / "clothing/train.csv", work_directory / "run", label_column="lookalike")
    return coteach.load(work_directory / "run")


def time_predict(work_directory: Path) -> Rows:
    run, photos = get_clothing_run(work_directory), sorted((DATA / "clothing/images").iterdir())
    for name, count, size in (
        ("one image", 1, None),
        ("1,000 photos", 1000, None),
        ("200 photos of 12 megapixels", 200, (3000, 4000)),
    ):
        (directory := work_directory / name).mkdir()
        for number, photo in enumerate(photos[:count]):
            if size is None:
                shutil.copy(photo, directory)
            elif number < 10:  # Grain makes the file as large as a camera's.
                grain = np.random.default_rng(0).integers(0, 8, (*size[::-1], 1), np.uint8)
                large = np.asarray(Image.open(photo).convert("RGB").resize(size)).clip(0, 247)
                Image.fromarray(large + grain).save(directory / f"{number}.jpg", quality=92)
            else:
                shutil.copy(directory / f"{number % 10}.jpg", directory / f"{number}.jpg")
        our_result = time_process([*COTEACH, "predict", run.directory, directory]).seconds
        yield format_row(f"`predict`, {name}", our_result, time_process([*PEER, directory]).seconds)
    run.predict(photos[0])
    yield format_row(
        "`run.predict` in Python, one image",
        min(timeit.repeat(lambda: run.predict(photos[0]), number=1)),
    )


def time_commands(work_directory: Path) -> Rows:
    run = get_clothing_run(work_directory)
    for number in range(100_000):
        (directory := work_directory / f"many/{number % 100}").mkdir(parents=True, exist_ok=True)
        if number < 100:
            Image.new("RGB", (64, 64)).save(directory / "0.jpg")
        else:
            shutil.copyfile(directory / "0.jpg", directory / f"{number}.jpg")
    for name, arguments in {
        "`train --help`": ["train", "--help"],
        "a mistyped flag": ["train", "--sede"],
        "`inspect`, 100,000 files": ["inspect", work_directory / "many"],
        "`export`": ["export", run.directory, "--out", work_directory / "model.onnx"],
        "`relabel`, 3,764 rows": [
            "relabel",
            run.directory,
            "--out",
            work_directory / "new.csv",
            "--threshold",
            0.9,
        ],
    }.items():
        yield format_row(
            name, time_process([*COTEACH, *arguments], check="--sede" not in arguments).seconds
        )


def time_export(work_directory: Path) -> Rows:
    import onnxruntime

    run, test = get_clothing_run(work_directory), parse_column("clothing:clean")
    session = onnxruntime.InferenceSession(run.export(work_directory / "model.onnx"))
    pixels = np.stack([run.preprocessing(read_bytes(s)) for s in test.read("test").train.sources])
    exported = np.concatenate(
        [session.run(None, {"pixels": part})[0] for part in np.array_split(pixels, 20)]
    )
    with Stopwatch() as watch:
        predicted = [run.classes.index(p.label) for p in run.predict(test.get_path("test"))]
    agreement = (exported.argmax(1) == predicted).mean()
    yield format_row(
        f"`run.predict`, 1,332 photos (the export agrees on {agreement:.1%})", watch.seconds
    )
    true_labels, other = (
        test.read_true_labels("test"),
        TorchEngine(run.module(), torch.device("cpu"), "bfloat16"),
    )
    halved = np.concatenate([other(part) for part in np.array_split(pixels, 160)]).argmax(1)
    accuracies = [(labels == true_labels).mean() for labels in (halved, predicted)]
    both = "{:.1%} in bfloat16, {:.1%} in int8".format(*accuracies)
    yield [f"… trained in int8, its accuracy is {both}", "", "", ""]


def time_k_star(_: Path) -> Rows:
    features, classifier = (
        torch.rand(14_000, 512),
        torch.nn.Linear(512, 14, bias=False).requires_grad_(False),
    )
    labels = torch.randint(14, (14_000,))
    searches = (
        lambda: count_correct_by_k(
            features[None], classifier.weight[None], torch.zeros(14), labels
        ),
        lambda: baseline.count_correct_by_k([features], [classifier], labels),
    )
    our_result, peer_result = (
        min(timeit.repeat(search, number=1, repeat=3)) for search in searches
    )
    yield format_row("the k\\* search: K 512, 14 classes, 14,000 images", our_result, peer_result)


def time_epochs(work_directory: Path) -> Rows:
    """The CIFAR recipe's network and batch, on 960 images with 107 to validate: its proportions."""
    samples = parse_column("cifar10n:worst").read("train").train
    for number, source in enumerate(samples.sources[:1067]):
        (
            directory := work_directory
            / f"cifar/{'train' if number < 960 else 'val'}/{samples.labels[number]}"
        ).mkdir(parents=True, exist_ok=True)
        (directory / f"{number}.jpg").write_bytes(read_bytes(source))
    short = {"epochs": 1, "stage2_epochs": 1, "warmup_steps": 0, "learning_rate": 1e-3}
    run = coteach.train(
        work_directory / "cifar", work_directory / "tuned", recipe="cifar10", **short
    )
    first, _, second = (
        json.loads(line)["seconds"]
        for line in (run.directory / "metrics.jsonl").read_text().splitlines()
    )
    peer_result = baseline.time_epochs(work_directory / "cifar", 320, 7, 0.2)
    yield format_row(
        f"a fine-tuning epoch of stage 1 ({run.record.settings['precision']})",
        first,
        peer_result[0],
    )
    yield format_row("… of stage 2", second, peer_result[1])


PARTS = [time_predict, time_commands, time_export, time_k_star, time_epochs]

if __name__ == "__main__":
    chosen = [
        part
        for part in PARTS
        if part.__name__.removeprefix("time_") in sys.argv or len(sys.argv) == 1
    ]
    with tempfile.TemporaryDirectory() as temporary_directory, progress.suppress_messages():
        print_table(
            ["", "Seconds", "Peer's", "Speed"],
            (r for part in chosen for r in part(Path(temporary_directory))),
        )
