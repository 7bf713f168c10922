"""The image tower of an OpenCLIP checkpoint, downloaded without its much larger text tower."""

import json
from collections.abc import Iterator
from pathlib import Path

import filelock
import huggingface_hub
from huggingface_hub.constants import HF_HUB_DOWNLOAD_TIMEOUT
from huggingface_hub.utils import build_hf_headers

from coteach.files import write_atomically
from coteach.progress import logger, show_bar

CHECKPOINT = "open_clip_model.safetensors"
PREFIX = "visual.trunk."
LENGTH_BYTES = 8  # A safetensors file is its header's length, a JSON header, then the tensors.


def get_or_download_tower(repository: str, timm_name: str) -> Path:
    """A safetensors file under timm's keys: timm's own if it is on disk, or else one that is kept
    beside the hub's other downloads."""
    cached = huggingface_hub.try_to_load_from_cache(f"timm/{timm_name}", "model.safetensors")
    if isinstance(cached, str):
        return Path(cached)
    path = huggingface_hub.cached_assets_path("coteach", repository) / "image_tower.safetensors"
    if not path.exists():
        with filelock.FileLock(path.with_suffix(".lock")):
            if not path.exists():
                _download_tower(huggingface_hub.hf_hub_url(repository, CHECKPOINT), path)
    return path


def _download_tower(url: str, path: Path) -> None:
    header_length = int.from_bytes(b"".join(_read_range(url, 0, LENGTH_BYTES)), "little")
    data_offset = LENGTH_BYTES + header_length
    header = json.loads(b"".join(_read_range(url, LENGTH_BYTES, data_offset)))
    tensors = {k.removeprefix(PREFIX): v for k, v in header.items() if k.startswith(PREFIX)}
    offsets = [offset for tensor in tensors.values() for offset in tensor["data_offsets"]]
    start, end = min(offsets), max(offsets)
    for tensor in tensors.values():
        tensor["data_offsets"] = [offset - start for offset in tensor["data_offsets"]]
    encoded = json.dumps(tensors).encode()
    encoded += b" " * (-len(encoded) % LENGTH_BYTES)  # aligns the tensors
    logger.info(f"Downloading {(end - start) / 1e6:.0f} MB of {url} (once).")
    with (
        write_atomically(path) as temporary,
        temporary.open("wb") as file,
        show_bar("Downloading bytes", end - start) as advance,
    ):
        file.write(len(encoded).to_bytes(LENGTH_BYTES, "little") + encoded)
        for chunk in _read_range(url, data_offset + start, data_offset + end):
            advance(file.write(chunk))


def _read_range(url: str, start: int, end: int) -> Iterator[bytes]:
    headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}"}
    with huggingface_hub.get_session().stream(
        "GET", url, headers=headers, follow_redirects=True, timeout=HF_HUB_DOWNLOAD_TIMEOUT
    ) as response:
        response.raise_for_status()
        if response.headers.get("Content-Length") != str(end - start):
            raise OSError(f"{url} did not answer with the byte range {start} to {end}")
        yield from response.iter_bytes()
