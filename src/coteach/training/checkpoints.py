"""Named groups of tensors, with JSON metadata, in one safetensors file."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from coteach.errors import CoteachError
from coteach.files import write_file

METADATA_KEY = "notes"

Groups = dict[str, dict[str, Tensor]]


def copy_to_cpu(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: value.detach().to("cpu", copy=True).contiguous() for name, value in tensors.items()
    }


def save_tensors(path: Path, groups: Groups, metadata: dict[str, Any]) -> None:
    flat = {
        f"{group}/{name}": value.detach().cpu().contiguous()
        for group, tensors in groups.items()
        for name, value in tensors.items()
    }
    write_file(path, safetensors.torch.save(flat, {METADATA_KEY: json.dumps(metadata)}))


def load_tensors(path: Path) -> tuple[Groups, dict[str, Any]]:
    groups: Groups = defaultdict(dict)
    with _translate_errors(path):
        for key, tensor in safetensors.torch.load_file(path).items():
            group, _, name = key.partition("/")
            groups[group][name] = tensor.clone()
    return groups, read_metadata(path)


def read_metadata(path: Path) -> dict[str, Any]:
    with _translate_errors(path), safetensors.safe_open(path, "pt") as file:
        return dict(json.loads(file.metadata()[METADATA_KEY]))


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise CoteachError(
            f"{path} is damaged; delete it, and that training is repeated"
        ) from error
