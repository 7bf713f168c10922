"""`dropped.parquet`: where the images are that decisions have dropped, for the review's history."""

from collections.abc import Callable, Mapping
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from coteach.data.sources import Source
from coteach.errors import CoteachError
from coteach.files import write_atomically
from coteach.storage.findings import SCHEMA, SOURCE_COLUMNS, format_source_columns, read_source

_SCHEMA = pa.schema([SCHEMA.field(name) for name in ("image", *SOURCE_COLUMNS)])


def write_dropped(path: Path, sources: Mapping[str, Source]) -> None:
    columns = {"image": list(sources)} | format_source_columns(list(sources.values()))
    with write_atomically(path) as temporary_path:
        pq.write_table(pa.table(columns, _SCHEMA), temporary_path)


def read_dropped(path: Path, locate_path: Callable[[str], str]) -> dict[str, Source]:
    try:
        table = pq.ParquetFile(path).read() if path.exists() else _SCHEMA.empty_table()
        names = table["image"].to_pylist()
    except (pa.ArrowException, KeyError) as error:
        raise CoteachError(f"{path} is damaged") from error
    return {name: read_source(table, row, locate_path) for row, name in enumerate(names)}
