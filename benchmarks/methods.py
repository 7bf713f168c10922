"""Every method on the same features, with the same search, by `coteach.compare`."""

import sys

import coteach
from benchmarks.common import RESULTS, parse_column, print_table
from coteach.methods import METHODS

COLUMNS = ["cifar10n:worst", "cifar100:noisy", "clothing:lookalike"]


def main(specs: list[str]) -> None:
    tables = [
        coteach.compare(
            data.get_path("train"),
            {"method": list(METHODS)},
            test=data.get_path("test"),
            search={"learning_rate": [0.001, 0.004]},
            readouts="output",
            label_column=data.name,
            out=RESULTS / "methods" / data.directory.name,
        )
        for data in map(parse_column, specs)
    ]
    rows = zip(METHODS, *(table.cells for table in tables), strict=True)
    print_table(
        ["Method", *map(str, map(parse_column, specs))],
        (
            [f"`{name}`", *(cell.format_measure("accuracy") for cell in cells)]
            for name, *cells in rows
        ),
    )


if __name__ == "__main__":
    main(sys.argv[1:] or COLUMNS)
