"""A pandas frame or a Hugging Face data set as a Parquet file, which the table reader reads."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from coteach.data import columns
from coteach.data.images import encode_image
from coteach.data.listing import ReadOptions
from coteach.data.locate import locate_files
from coteach.data.sources.paths import DataPath
from coteach.data.tables.base import Table, format_cell, normalise_header
from coteach.errors import CoteachError, quote_name
from coteach.files import write_file

_IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


def save_frame(data: Any, options: ReadOptions, directory: Path) -> Path:
    """Write `data` under `directory`, named by its content. Relative paths start at the cwd."""
    parts = data.items() if isinstance(data, Mapping) else [(None, data)]
    arrow = pa.concat_tables(
        _add_split_column(_convert_to_arrow(part, options), split) for split, part in parts
    )
    names = [*columns.IMAGE_NAMES, *columns.ID_NAMES, options.image_column or ""]
    has_names = options.need_images or Table(Path(), arrow.column_names).find_columns(names)
    if has_names and not any(field.type == _IMAGE for field in arrow.schema):
        column = columns.find_image_column(Table(Path("the data"), arrow.column_names), options)
        arrow = _add_located_column(
            arrow, column, options.image_directory or Path.cwd(), options.need_images
        )
    buffer = pa.BufferOutputStream()
    pq.write_table(arrow, buffer, row_group_size=256)
    content = buffer.getvalue().to_pybytes()
    path = directory / hashlib.sha256(content).hexdigest()[:32] / "frame.parquet"
    write_file(path, content)
    return path


def read_frame_columns(frame: Any, known: list[str]) -> dict[str, list[Any]]:
    """A repeated column counts once. If it is a `known` one, its copies must agree."""
    result: dict[str, list[Any]] = {}
    for name, series in frame.items():
        cells = [
            None if missing else cell for cell, missing in zip(series, series.isna(), strict=True)
        ]
        first = result.setdefault(str(name), cells)
        if (
            first is not cells
            and normalise_header(str(name)) in map(normalise_header, known)
            and first != cells
        ):
            raise CoteachError(f"the frame has two different columns called {quote_name(name)}")
    return result


def _convert_to_arrow(data: Any, options: ReadOptions) -> pa.Table:
    if hasattr(data, "with_format"):  # datasets.Dataset
        metadata = {"huggingface": json.dumps({"info": {"features": data.features.to_dict()}})}
        return data.with_format("arrow")[:].replace_schema_metadata(metadata)
    if hasattr(data, "samples") and hasattr(data, "classes"):  # torchvision's ImageFolder
        labels = [str(data.classes[index]) for _, index in data.samples]
        return pa.table({"image": [str(path) for path, _ in data.samples], "label": labels})
    if not options.need_images and (
        isinstance(data, list | tuple) or getattr(data, "ndim", 0) == 1
    ):
        if not hasattr(data, "iloc"):  # labels alone
            cells = [None if cell == -1 else cell for cell in data]
            return pa.table({"label": _convert_column(cells)})
        data = data.to_frame(options.label_column or "label")
    if not hasattr(data, "iloc"):
        raise CoteachError(
            "data must be a path, a pandas frame, a Hugging Face data set or an ImageFolder, "
            f"not {type(data).__name__}"
        )
    frame = data.to_frame(options.image_column or "image") if data.ndim == 1 else data
    by_column = read_frame_columns(frame, columns.get_known_column_names(options))
    arrays = {name: _convert_column(column) for name, column in by_column.items()}
    for name, series in frame.items():
        if getattr(series.dtype, "ordered", False):
            codes, grades = (
                series.cat.codes.to_numpy(),
                list(map(format_cell, series.cat.categories)),
            )
            arrays[str(name)] = pa.DictionaryArray.from_arrays(
                codes, grades, codes < 0, ordered=True
            )
    return pa.table(arrays)


def _convert_column(cells: list[Any]) -> pa.Array:
    if any(map(_is_image_cell, cells)):
        return pa.array(map(_encode_image_cell, cells), _IMAGE)
    return pa.array(map(format_cell, cells), pa.string())


def _is_image_cell(cell: Any) -> bool:
    return isinstance(cell, Image.Image | bytes) or (isinstance(cell, dict) and "bytes" in cell)


def _encode_image_cell(cell: Any) -> dict[str, Any] | None:
    if isinstance(cell, Image.Image):
        cell = encode_image(cell)
    if isinstance(cell, bytes):
        return {"bytes": cell, "path": None}
    return cell if isinstance(cell, dict | None) else {"bytes": None, "path": str(cell)}


def _add_split_column(table: pa.Table, split: str | None) -> pa.Table:
    return table.append_column("split", pa.repeat(str(split), len(table))) if split else table


def _add_located_column(
    table: pa.Table, column: str, base: DataPath, is_required: bool
) -> pa.Table:
    """Add a column with the file that each name resolves to. The names stay unchanged."""
    cells = [format_cell(cell).strip() for cell in table[column].to_pylist()]
    files = locate_files(set(filter(None, cells)), base, None, False, is_required)
    located = [paths[0] if len(paths := files.get(cell, [])) == 1 else "" for cell in cells]
    return table.append_column(columns.LOCATED, pa.array(located, pa.string()))
