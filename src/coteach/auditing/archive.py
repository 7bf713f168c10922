"""Dataclasses of arrays as an `.npz` file. Nothing is pickled, and each member has a checksum."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from coteach.errors import CoteachError, quote_name, summarise_error
from coteach.files import write_atomically

FORMAT_VERSION = 1


def write_archive(path: Path, value: object) -> None:
    arrays: dict[str, Any] = {"format_version": FORMAT_VERSION}

    def store_array(array: np.ndarray | np.generic) -> Any:
        if isinstance(array, np.generic):
            return array.item()
        if array.dtype == object:
            raise CoteachError(
                f"only numbers and text can be saved, not {quote_name(array.flat[0])}"
            )
        arrays[name := f"array_{len(arrays)}"] = array
        return name

    structure = np.frombuffer(msgspec.json.encode(value, enc_hook=store_array), np.uint8)
    with write_atomically(path) as temporary_path, open(temporary_path, "wb") as file:
        np.savez(file, allow_pickle=False, structure=structure, **arrays)


def read_archive[Value](path: Path, kind: type[Value]) -> Value:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            if (version := int(arrays["format_version"])) > FORMAT_VERSION:
                raise CoteachError(f"{path} has format version {version}; upgrade coteach")
            structure = arrays["structure"].tobytes()
            return msgspec.json.decode(structure, type=kind, dec_hook=lambda _, name: arrays[name])
    except FileNotFoundError as error:
        raise CoteachError(f"{path} does not exist") from error
    except CoteachError:
        raise
    except (
        OSError,
        ValueError,
        KeyError,
        EOFError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise CoteachError(f"{path} is damaged: {summarise_error(error)}") from error
