"""The image tower of an OpenCLIP checkpoint, downloaded without its much larger text tower."""

import json
from pathlib import Path

from coteach.models.downloads import ByteRange, download_file, read_range

PREFIX = "visual.trunk."
LENGTH_BYTES = 8  # A safetensors file is its header's length, a JSON header, then the tensors.


def download_tower(checkpoint: ByteRange, path: Path, sha256: str) -> None:
    """Write the tower's tensors to `path`, as a safetensors file under timm's keys."""
    header_length = int.from_bytes(read_range(checkpoint._replace(end=LENGTH_BYTES)), "little")
    data_offset = LENGTH_BYTES + header_length
    if data_offset > checkpoint.end:
        raise OSError(f"{checkpoint.url} is not a safetensors file")
    header = json.loads(read_range(checkpoint._replace(start=LENGTH_BYTES, end=data_offset)))
    tensors = {k.removeprefix(PREFIX): v for k, v in header.items() if k.startswith(PREFIX)}
    offsets = [offset for tensor in tensors.values() for offset in tensor["data_offsets"]]
    start, end = min(offsets), max(offsets)
    for tensor in tensors.values():
        tensor["data_offsets"] = [offset - start for offset in tensor["data_offsets"]]
    encoded = json.dumps(tensors).encode()
    encoded += b" " * (-len(encoded) % LENGTH_BYTES)  # aligns the tensors
    source = checkpoint._replace(start=data_offset + start, end=data_offset + end)
    download_file(source, path, sha256, len(encoded).to_bytes(LENGTH_BYTES, "little") + encoded)
