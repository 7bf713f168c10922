"""Images embedded in a Parquet column."""

import functools
import threading
from typing import Any

from coteach.data.sources import filesystem
from coteach.data.sources.info import FileInfo
from coteach.errors import StorageError, UnreadableImageError, summarise_error

_lock = threading.Lock()


def read_embedded(path: str, column: str, row: int) -> bytes:
    with _lock:
        return _open_column(path, column, filesystem.stat_path(path)).get_cell(row) or b""


def open_parquet(path: str, metadata: Any = None) -> Any:
    import pyarrow.parquet as pq

    file = filesystem.open_file(path) if filesystem.is_virtual(path) else path
    return pq.ParquetFile(file, metadata=metadata, buffer_size=2**20, pre_buffer=False)


class _ParquetColumn:
    """Reads forward a few rows at a time, so that a huge row group is never held whole."""

    def __init__(self, path: str, column: str) -> None:
        self.file = open_parquet(path)
        self.column = column
        self.group_ends = [0]
        for group in range(self.file.num_row_groups):
            self.group_ends.append(
                self.group_ends[-1] + self.file.metadata.row_group(group).num_rows
            )
        self.first = self.group_end = 0
        self.cells: list[Any] = []

    def _read_next_cells(self) -> list[Any]:
        import pyarrow as pa

        try:
            cells = next(self.batches).column(0)
        except StorageError:
            self.first = self.group_end = 0
            raise
        except (pa.ArrowException, OSError, StopIteration, IndexError) as error:
            self.first = self.group_end = 0
            raise UnreadableImageError(f"damaged table: {summarise_error(error)}") from error
        return list((cells.field("bytes") if pa.types.is_struct(cells.type) else cells).to_pylist())

    def get_cell(self, row: int) -> Any:
        if not 0 <= row < self.group_ends[-1]:
            raise UnreadableImageError("its row is no longer in the table")
        if not self.first <= row < self.group_end:
            group = next(i for i, end in enumerate(self.group_ends[1:]) if row < end)
            self.batches = self.file.iter_batches(64, [group], [self.column], use_threads=False)
            self.first, self.group_end = self.group_ends[group : group + 2]
            self.cells = []
        while row >= self.first + len(self.cells):
            self.first += len(self.cells)
            self.cells = self._read_next_cells()
        return self.cells[row - self.first]


@functools.lru_cache(maxsize=4)
def _open_column(path: str, column: str, _info: FileInfo) -> _ParquetColumn:
    return _ParquetColumn(path, column)
