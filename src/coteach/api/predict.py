"""`Run.predict`: the accepted inputs, and the prediction for each image."""

import os
import posixpath
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from coteach.data import tables
from coteach.data.images import encode_image
from coteach.data.listing import ReadOptions, Row, escape_file_name
from coteach.data.sources import Source, add_extent, filesystem
from coteach.data.sources.paths import parse_path
from coteach.data.sources.store import Store
from coteach.data.walk import walk_directory
from coteach.errors import CoteachError, UnreadableImageError, format_parameter
from coteach.pipeline.predictor import Predictor
from coteach.pipeline.read import read_data
from coteach.urls import is_url


class Prediction(NamedTuple):
    """The result of `Run.predict` for one image.

    Attributes:
        image: The image's path or name, or `#` and its index if it was passed without one.
        label: The most probable class. It is empty if the image cannot be read.
        confidence: The probability of `label`. It is NaN if the image cannot be read.
        problem: The reason why the image cannot be read, or an empty string.
        out_of_distribution: Whether `outlier_score` exceeds the run's threshold. It is None if
            the run has no threshold, or if the image cannot be read.
        outlier_score: A score that is higher for an image that is unlike the training images or
            lies between their classes, or None.
        probabilities: The probabilities of the `top_k` classes, in descending order.
        tags: For a run on tags, those that pass their thresholds. `label` then joins them, and
            `confidence` is that of the least certain tag, present or absent.
    """

    image: str
    label: str
    confidence: float
    problem: str = ""
    out_of_distribution: bool | None = None
    outlier_score: float | None = None
    probabilities: dict[str, float] = {}
    tags: tuple[str, ...] = ()


class _Input(NamedTuple):
    name: str
    source: Source | bytes
    problem: str = ""


def predict_images(
    predictor: Predictor, images: Any, options: ReadOptions, top_k: int | None, device: str
) -> list[Prediction]:
    """Implement `Run.predict`, which documents the arguments."""
    if top_k is not None and top_k < 1:
        raise CoteachError(f"{format_parameter('top_k')} must be at least 1, not {top_k}")
    is_pixels = isinstance(images, np.ndarray) and (
        not images.ndim or (images.dtype.kind in "uif" and images.ndim < 4)
    )
    is_several = isinstance(images, list | tuple | Iterator | np.ndarray) and not is_pixels
    given = list(images) if is_several else [images]
    Store(options.encoding).activate()
    filesystem.prefetch_files(str(parse_path(i)) for i in given if isinstance(i, str) and is_url(i))
    items = enumerate(given)
    inputs = [found for position, item in items for found in list_inputs(item, position, options)]
    outputs = predictor.predict([item.source for item in inputs if not item.problem], device)
    classes, threshold, predictions = (
        predictor.record.classes,
        predictor.record.outlier_threshold,
        [],
    )
    target = predictor.target
    for name, _, problem in inputs:
        output = UnreadableImageError(problem) if problem else next(outputs)
        if isinstance(output, UnreadableImageError):
            predictions.append(Prediction(name, "", float("nan"), str(output), probabilities={}))
            continue
        probabilities, score = output
        top = {
            classes[c]: float(probabilities[c])
            for c in np.argsort(-probabilities, kind="stable")[:top_k]
        }
        is_outlier = None if score is None or threshold is None else score > threshold
        label, confidence, tags = target.decide(probabilities, classes)
        predictions.append(Prediction(name, label, confidence, "", is_outlier, score, top, tags))
    return predictions


def list_inputs(item: Any, position: int, options: ReadOptions) -> Iterable[_Input]:
    if isinstance(item, np.ndarray):
        item = _convert_array(item)
    if isinstance(item, Image.Image | bytes | bytearray):
        content = encode_image(item) if isinstance(item, Image.Image) else bytes(item)
        return [_Input(f"#{position}", content)]
    return (_Input(row.name, row.source, row.problem) for row in _list_rows(item, options))


def _convert_array(pixels: np.ndarray) -> Image.Image:
    is_shaped = pixels.size and (
        pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4))
    )
    if is_shaped and pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() <= 1:
        pixels = np.rint(255 * pixels).astype(np.uint8)
    if not is_shaped or pixels.dtype not in (np.uint8, np.uint16):
        raise CoteachError(
            "an array must be (height, width) or (height, width, channels), of uint8 or of floats "
            f"from 0 to 1, not {pixels.shape} of {pixels.dtype}"
        )
    is_grey = pixels.ndim == 2 or pixels.shape[2] == 1
    if pixels.dtype == np.uint16 and not is_grey:
        raise CoteachError("an array of uint16 must have one channel")
    return Image.fromarray(pixels.reshape(pixels.shape[:2]) if is_grey else pixels)


def _list_rows(item: Any, options: ReadOptions) -> Iterable[Row]:
    if not isinstance(item, str | os.PathLike):
        return read_data(item, options).rows
    given_path, path = os.fspath(item), parse_path(item)
    if not path.exists():  # It may be a range of shards.
        return read_data(given_path, options).rows
    join_name = os.path.join if isinstance(path, Path) else posixpath.join
    if path.is_dir() and (tree := walk_directory(path)).images:
        return (
            Row(
                escape_file_name(join_name(given_path, name)),
                add_extent(Source(str(path / name))),
                problem=tree.problems.get(name, ""),
            )
            for name in tree.images
        )
    if path.is_dir() or path.suffix.lower() in {*tables.SUFFIXES, *tables.TOOL_SUFFIXES, ".bin"}:
        return read_data(str(path), options).rows
    return [Row(escape_file_name(given_path), add_extent(Source(str(path))))]
