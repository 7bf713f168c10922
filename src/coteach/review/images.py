"""Renders a run's images for the browser, and locates data that has moved."""

import contextlib
import io
import json
import os
from pathlib import Path

from coteach.config import limits
from coteach.data.digests import compute_digests
from coteach.data.images import decode_image, make_thumbnail
from coteach.data.sources import Source, filesystem, read_bytes
from coteach.data.sources.store import Store
from coteach.errors import CoteachError, UnreadableImageError
from coteach.files import expand_path, write_file
from coteach.storage import schema
from coteach.storage.locations import find_relocation
from coteach.storage.record import Record

SIDES = {"small": 320, "large": 720, "full": 2048}  # `full` applies to a box with its surroundings.


class ImageLocator:
    def __init__(self, directory: Path, record: Record) -> None:
        self._path, self._relocation = (
            directory / schema.DATA_LOCATION,
            find_relocation(directory, record),
        )
        self._value_ranges = record.preprocessing.to_preprocessing().value_ranges
        self._store = Store(record.settings["encoding"])
        self._moves: dict[str, str] = {}  # from an old directory to its new one
        with contextlib.suppress(OSError, ValueError, TypeError):
            self._moves = dict(json.loads(self._path.read_bytes()))

    def locate_path(self, path: str) -> str:
        """Return `path` if it exists, and otherwise its location after any recorded move."""
        path = self._relocation.locate_path(path)
        for old, new in reversed(self._moves.items()):
            if Path(path).is_relative_to(old) and not (
                os.path.isdir(path) or filesystem.is_file(path)
            ):
                return str(Path(new, Path(path).relative_to(old)))
        return path

    def locate_source(self, source: Source) -> Source:
        """Also makes the calling thread share this run's listings and archive indexes."""
        self._store.activate()
        return source._replace(path=self.locate_path(source.path))

    def render_image(self, source: Source, size: str) -> tuple[bytes, str]:
        """Return the content and its media type. Size `full` is lossless, at full resolution."""
        source = self.locate_source(source)
        try:
            if size != "full" or source.box:
                return make_thumbnail(source, SIDES[size], self._value_ranges), "image/jpeg"
            content, buffer = read_bytes(source), io.BytesIO()
            image = decode_image(content, limits.MAX_PIXELS, source.raw_side, self._value_ranges)
        except UnreadableImageError as error:
            raise UnreadableImageError(f"{source.path}: {error}") from error
        image.save(buffer, "PNG", compress_level=1)
        return buffer.getvalue(), "image/png"

    def relocate_data(self, directory: str, source: Source, digest: bytes | None) -> None:
        """Find `source` under `directory`, and record the move for all other images. The file must
        match `digest`, which rejects another data set with the same file names."""
        self._store.activate()
        root, parts = expand_path(directory).absolute(), Path(source.path).parts
        root = root.parent if root.is_file() else root
        if not root.is_dir():
            raise CoteachError(f"{root} is not a directory")
        problem = f"{root} has no {parts[-1]}, in itself or in the directories that it was in"
        for start in range(1, len(parts)):
            if not filesystem.is_file(str(path := root.joinpath(*parts[start:]))):
                continue
            moved = source._replace(path=str(path))
            if digest and compute_digests([moved]).values.get(moved) != digest:
                problem = f"{path} is not the image that this run has"
                continue
            old = Path(*parts[:start])
            while old.name and old.name == root.name:  # A table may have moved with its images.
                old, root = old.parent, root.parent
            self._moves.pop(str(old), None)
            self._moves[str(old)] = str(root)
            return write_file(self._path, json.dumps(self._moves))
        raise CoteachError(problem)
