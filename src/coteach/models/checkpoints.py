"""Some tensors of a remote safetensors checkpoint, downloaded without the others."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from coteach.models.downloads import ByteRange, download_file, read_range

LENGTH_BYTES = 8  # A safetensors file is its header's length, a JSON header, then the tensors.


class RemoteTensor(NamedTuple):
    dtype: str
    shape: list[int]
    source: ByteRange


def list_tensors(checkpoint: ByteRange, prefix: str) -> dict[str, RemoteTensor]:
    """Return the tensors whose keys start with `prefix`, under their keys without it."""
    header_length = int.from_bytes(read_range(checkpoint._replace(end=LENGTH_BYTES)), "little")
    data_offset = LENGTH_BYTES + header_length
    if data_offset > checkpoint.end:
        raise OSError(f"{checkpoint.url} is not a safetensors file")
    header = json.loads(read_range(checkpoint._replace(start=LENGTH_BYTES, end=data_offset)))
    tensors = {}
    for key, entry in header.items():
        if key.startswith(prefix):
            start, end = (data_offset + offset for offset in entry["data_offsets"])
            source = checkpoint._replace(start=start, end=end)
            tensors[key.removeprefix(prefix)] = RemoteTensor(entry["dtype"], entry["shape"], source)
    return tensors


def download_tensors(tensors: Mapping[str, RemoteTensor], path: Path, sha256: str) -> None:
    """Write `tensors` to `path` as a safetensors file. Adjacent tensors share one request."""
    header, offset = {}, 0
    sources: list[ByteRange] = []
    for key, (dtype, shape, source) in tensors.items():
        header[key] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [offset, offset + source.size],
        }
        offset += source.size
        if sources and sources[-1].end == source.start:
            source = sources.pop()._replace(end=source.end)
        sources.append(source)
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % LENGTH_BYTES)  # aligns the tensors
    download_file(sources, path, sha256, len(encoded).to_bytes(LENGTH_BYTES, "little") + encoded)
