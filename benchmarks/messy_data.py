"""Crowd votes, planted copies and outliers, a simulated review, and the spot check's coverage."""

import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from sklearn.metrics import average_precision_score

import coteach
from benchmarks.common import DATA, enter_scratch_project, parse_column, print_table
from benchmarks.on_features import load_arrays, run_trial
from benchmarks.scoring import average_scores, score_run
from coteach import progress
from coteach.auditing.spot_check import score_spot_check
from coteach.data.sources import read_bytes
from coteach.review.session import Session

Rows = Iterator[list[object]]


def measure_votes(work_directory: Path) -> Rows:
    """The three label columns of cifar10n, stacked into one table."""
    data, table = parse_column("cifar10n:worst"), pq.read_table(DATA / "cifar10n/train.parquet")
    parts = [
        table.select(["image", name]).rename_columns(["image", "worst"])
        for name in ("aggregate", "random1", "worst")
    ]
    pq.write_table(
        pa.concat_tables(parts).replace_schema_metadata(table.schema.metadata),
        work_directory / "votes.parquet",
        row_group_size=1000,
    )
    run = coteach.train(
        work_directory / "votes.parquet", work_directory / "votes", label_column="worst"
    )
    rows = pd.DataFrame(run.labels).set_index("image").loc[data.read("train").train.names]
    majority = rows["label"].map(run.classes.index).to_numpy()
    known = load_arrays(data)._replace(labels=majority)
    cast = dict(enumerate(np.stack([part["worst"].to_numpy() for part in parts], 1).tolist()))
    for name, given in (("all three votes", cast), ("the majority label alone", None)):
        scores = average_scores([run_trial(known, seed, given) for seed in range(2)])
        yield [
            f"cifar10n, {name}: accuracy / F1 / AP",
            "{accuracy:.2f} / {F1:.1f} / {AP:.1f}".format(**scores),
        ]


def _read_clothing(name: str) -> pd.DataFrame:
    frame = pd.read_csv(DATA / "clothing/train.csv")
    return frame.assign(
        image=[str(DATA / "clothing" / image) for image in frame["image"]], label=frame[name]
    )


def measure_copies(work_directory: Path) -> Rows:
    """Forty mislabelled photos, each with five cropped, re-encoded copies under the same label."""
    frame, planted = _read_clothing("uniform"), []
    for number, row in enumerate(frame[frame["label"] != frame["clean"]].head(40).itertuples()):
        photo = Image.open(row.image)
        for copy in range(5):
            path = work_directory / f"copy-{number}-{copy}.jpg"
            photo.crop((copy, copy, photo.width - 2 * copy, photo.height - copy)).save(
                path, quality=90 - 8 * copy
            )
            planted.append({"image": str(path), "label": row.label})
    run = coteach.train(pd.concat([frame, pd.DataFrame(planted)]), work_directory / "copies")
    found = sum("copy-" in row.image for row in run.suspects)
    listed = pd.read_csv(run.directory / "duplicates.csv")["image"].str.contains("copy-").sum()
    yield [
        "clothing, 200 copies sharing a wrong label: flagged / listed as duplicates",
        f"{found} / {listed}",
    ]


def measure_outliers(work_directory: Path) -> Rows:
    frame, random = _read_clothing("uniform"), np.random.default_rng(0)
    planted = []
    for number, source in enumerate(
        parse_column("cifar100:clean").read("test").train.sources[: len(frame) // 20]
    ):
        Image.open(io.BytesIO(read_bytes(source))).save(
            path := work_directory / f"outlier-{number}.png"
        )
        planted.append({"image": str(path), "label": random.choice(frame["label"].unique())})
    rows = pd.DataFrame(
        coteach.train(pd.concat([frame, pd.DataFrame(planted)]), work_directory / "outliers").labels
    )
    is_outlier = rows["image"].str.contains("outlier-")
    both = [
        average_precision_score(is_outlier, rows[name]) for name in ("outlier_score", "outlier")
    ]
    yield [
        "clothing, 5% from cifar100: AP of `outlier_score` / of `outlier`",
        "{:.3f} / {:.3f}".format(*both),
    ]


def measure_review(work_directory: Path) -> Rows:
    """The answer key decides the first tenth of the images, most suspect first."""
    data = parse_column("clothing:lookalike")
    truth = pd.read_csv(data.get_path("train")).set_index("image")["clean"]
    accuracy, shown_wrong = np.zeros((3, 3)), []
    for seed in range(3):

        def train_seed(name: str, out: str, seed: int = seed, **more: Path) -> coteach.Run:
            return coteach.train(
                data.get_path("train"),
                work_directory / f"{out}{seed}",
                label_column=name,
                seed=seed,
                history=False,
                **more,
            )

        before = train_seed("lookalike", "before")
        session = Session(before.directory, before.findings)
        rows = np.flatnonzero(~before.findings["reviewed"])[: len(truth) // 10]
        true = [before.classes.index(truth[before.findings.get_cell("image", row)]) for row in rows]
        shown_wrong.append((before.findings["label"][rows] != true).mean())
        session.save_decisions(list(zip(rows.tolist(), true, strict=True)))
        after = train_seed("lookalike", "after", corrections=before.directory / "corrections.csv")
        runs = before, after, train_seed("clean", "clean")
        accuracy[seed] = [score_run(run.directory, data)["accuracy"] for run in runs]
    yield [
        "clothing lookalike, top 10% reviewed: share shown that are wrong",
        f"{np.mean(shown_wrong):.1%}",
    ]
    yield [
        "accuracy before / after / on clean labels",
        "{:.2f} / {:.2f} / {:.2f}".format(*accuracy.mean(0)),
    ]
    yield ["features computed again", after.record.metrics.features_computed]

    findings, random = before.findings, np.random.default_rng(0)
    true = truth[findings.table["image"].to_pylist()].to_numpy()
    given, predicted = (
        np.array(findings.get_class_names(name)) for name in ("original", "predicted")
    )
    targets = (predicted == true).mean(), accuracy[-1, 0] / 100, (given != true).mean()
    covered = []
    for _ in range(2000):
        sample = random.choice(len(true), 100, replace=False)
        check = score_spot_check(true[sample], given[sample], predicted[sample])
        intervals = check.accuracy, check.accuracy, check.noise_rate
        covered.append([i.low <= t <= i.high for i, t in zip(intervals, targets, strict=True)])
    name = "95% intervals from 100 images that cover: held-out accuracy / test accuracy / noise"
    yield [name, " / ".join(f"{share:.1%}" for share in np.mean(covered, 0))]


if __name__ == "__main__":
    import sys

    parts = [
        part
        for part in (measure_votes, measure_copies, measure_outliers, measure_review)
        if part.__name__.removeprefix("measure_") in sys.argv or len(sys.argv) == 1
    ]
    with enter_scratch_project() as directory, progress.suppress_messages():
        print_table(["Trial", "Result"], (row for part in parts for row in part(directory)))
