"""coteach beside its two peers: accuracy, detection, time and peak memory of whole processes."""

import argparse
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import mock

import numpy as np

import coteach
from benchmarks.common import (
    CLEAN,
    COTEACH,
    END_TO_END,
    NOISY,
    Column,
    Timing,
    parse_column,
    print_table,
    time_peer,
    time_process,
)
from benchmarks.scoring import Scores, average_scores, score_peer, score_run
from coteach.config.settings import QUALITIES

SPLITS = ["train", "test"]
SCORES = ["accuracy", "balanced", "F1", "AP", "flagged"]
HEADER = ["Labels", "Tool", "Accuracy", "Balanced", "F1", "AP", "Flagged", "Seconds", "Peak MB"]


def time_training(data: Column, out: Path, *flags: object) -> Timing:
    common = ["--label-column", data.name, "--out", out, "--overwrite"]
    return time_process([*COTEACH, "train", data.get_path("train"), *common, *flags])


def run_peer(data: Column, features: Sequence[np.ndarray] | None = None, seed: int = 0) -> Scores:
    """On the training and test `features`, or else end to end."""
    with tempfile.TemporaryDirectory() as directory:

        def save_array(name: str, array: np.ndarray) -> Path:
            np.save(path := Path(directory, f"{name}.npy"), array)
            return path

        train, test = map(save_array, SPLITS, features) if features else map(data.get_path, SPLITS)
        labels = save_array("labels", data.read_labels())
        timing = time_peer(train, test, labels, "--seed", seed)
        scores = score_peer(labels.with_suffix(".npz"), data)
    return scores | get_resources(timing)


def get_resources(timing: Timing) -> Scores:
    return {"seconds": timing.seconds, "memory": timing.peak_mb}


def format_row(data: Column, tool: str, scores: Scores) -> list[object]:
    resources = [scores["seconds"], round(scores["memory"])] if "seconds" in scores else ["", ""]
    return [data, tool, *(scores[key] for key in SCORES), *resources]


def compare_on_same_features(specs: list[str], seeds: int, work_directory: Path) -> None:
    results: dict[Column, tuple[Scores, Scores]] = {}

    def measure_rows() -> Iterator[list[object]]:
        for data in map(parse_column, specs):
            features = [data.load_features(split) for split in SPLITS]
            our_result, peer_result = [], []
            for seed in range(seeds):
                resources = get_resources(
                    time_training(data, work_directory / "run", "--seed", seed, "--readouts=output")
                )
                our_result.append(score_run(work_directory / "run", data) | resources)
                peer_result.append(run_peer(data, features, seed))
            results[data] = average_scores(our_result), average_scores(peer_result)
            yield format_row(data, "coteach", results[data][0])
            yield format_row(data, "peer", results[data][1])

    def compute_ratios() -> Iterator[list[object]]:
        for data, (our_result, peer_result) in results.items():
            clean = results.get(Column(data.directory, "clean"))
            ceiling = clean[1]["plain"] if clean else np.nan
            yield [
                data,
                f"{ceiling:.2f}",
                f"{ceiling - our_result['accuracy']:.2f} / {ceiling - peer_result['accuracy']:.2f}",
                *(
                    f"{(100 - our_result[key]) / (100 - peer_result[key]):.2f}"
                    for key in ("F1", "AP")
                ),
                f"{our_result['estimate']:.1f} / {our_result['true']:.1f}",
                f"{our_result['ECE']:.3f}",
                f"{peer_result['seconds'] / our_result['seconds']:.1f}×",
            ]

    print_table(HEADER, measure_rows())
    ratios = ["1 − F1, ours ÷ peer's", "1 − AP, ours ÷ peer's"]
    print_table(
        [
            "Labels",
            "Ceiling",
            "Loss, ours / peer's",
            *ratios,
            "Noise, estimated / true",
            "ECE",
            "Speed",
        ],
        compute_ratios(),
    )


def compare_end_to_end(
    data: Column, qualities: list[str], work_directory: Path
) -> Iterator[list[object]]:
    """Each quality from an empty cache, then the peer's method on the features that it chose."""
    peer = run_peer(data)
    yield [*format_row(data, "peer", peer), "", "", ""]
    for quality in qualities:
        with (
            tempfile.TemporaryDirectory() as cache,
            mock.patch.dict(os.environ, COTEACH_CACHE=cache),
        ):
            timing = time_training(data, work_directory / "run", "--quality", quality)
            record = coteach.load(work_directory / "run").record
            result = score_run(work_directory / "run", data) | get_resources(timing)
            features = [data.load_run_features(split, work_directory / "run") for split in SPLITS]
        same_features = run_peer(data, features)
        tool = f"`{quality}`: {record.first_pass_size} pixels, {', '.join(record.readouts)}"
        tool += f", then {record.cascade_share:.0%}" if record.cascade else ""
        yield [
            *format_row(data, tool, result),
            f"{(100 - result['accuracy']) / (100 - peer['accuracy']):.2f}",
            f"{peer['seconds'] / timing.seconds:.2f}×",
            f"{same_features['accuracy']:.1f} / {same_features['F1']:.1f}",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["same-features", "end-to-end"])
    parser.add_argument("--columns", nargs="+", metavar="SET:COLUMN")
    parser.add_argument("--qualities", nargs="+", choices=QUALITIES, default=["fast", "default"])
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if arguments.only != "end-to-end":
            columns = arguments.columns or NOISY + CLEAN
            compare_on_same_features(columns, arguments.seeds, Path(directory))
        if arguments.only != "same-features":
            rows = (
                row
                for data in map(parse_column, arguments.columns or END_TO_END)
                for row in compare_end_to_end(data, arguments.qualities, Path(directory))
            )
            print_table([*HEADER, "Errors", "Speed", "Peer on these features"], rows)


if __name__ == "__main__":
    main()
