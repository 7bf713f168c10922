"""The peer and the default method on one backbone's own output, for every image."""

import argparse

from benchmarks.__main__ import run_peer
from benchmarks.common import END_TO_END, Column, parse_column, print_table
from benchmarks.on_features import load_arrays, run_trial
from coteach.config.settings import DINOV2_BASE, DINOV2_SMALL, QUALITIES, SIGLIP2_BASE

BACKBONES = [DINOV2_SMALL, DINOV2_BASE, SIGLIP2_BASE]


def measure_row(data: Column, name: str, image_size: int) -> list[object]:
    arrays = load_arrays(data, (name, image_size))
    result, peer = run_trial(arrays), run_peer(data, [arrays.features, arrays.test_features])
    return [data, name, *(f"{s['accuracy']:.1f} / {s['F1']:.1f}" for s in (result, peer))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--columns", nargs="+", metavar="SET:COLUMN", default=END_TO_END)
    parser.add_argument("--backbones", nargs="+", default=BACKBONES)
    parser.add_argument("--image-size", type=int, default=QUALITIES["default"][1])
    arguments = parser.parse_args()
    rows = (
        measure_row(data, name, arguments.image_size)
        for data in map(parse_column, arguments.columns)
        for name in arguments.backbones
    )
    print_table(["Labels", "Backbone", "Accuracy / F1", "The peer's"], rows)


if __name__ == "__main__":
    main()
