"""`Run.find_similar` and `Run.search`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from coteach.api.predict import list_inputs
from coteach.data.listing import ReadOptions
from coteach.errors import CoteachError, UnreadableImageError, UsageError, format_parameter
from coteach.storage.record import Record

if TYPE_CHECKING:
    from coteach.auditing.search import Matches
    from coteach.review.finder import Finder


class Match(NamedTuple):
    """An image that `Run.find_similar` or `Run.search` has found.

    Attributes:
        image: Its name in the data.
        label: The label that was audited; empty for an unlabelled image.
        split: "train", "val" or "test".
        score: The cosine similarity. It orders the matches of one query, and is no probability.
    """

    image: str
    label: str
    split: str
    score: float


def check_count(count: int | None) -> None:
    if count is not None and count < 1:
        raise UsageError(f"{format_parameter('count')} must be at least 1, not {count}")


def load_text_encoder(backbone: str) -> Callable[[str], np.ndarray]:
    from coteach.features.text import TextEncoder

    return TextEncoder(backbone).embed_text


def find_similar(finder: "Finder", record: Record, image: Any, count: int) -> list[Match]:
    check_count(count)
    if isinstance(image, str) and len(rows := finder.findings.find_rows([image])):
        matches = finder.find_similar(int(rows[0]), count + 1)
        return _describe_matches(finder, matches)[1:]
    vector = _embed_image(finder, record, image)
    return _describe_matches(finder, finder.index.find_matches(vector, count))


def search_text(finder: "Finder", text: str, count: int) -> list[Match]:
    check_count(count)
    return _describe_matches(finder, finder.search_text(text, count))


def _embed_image(finder: "Finder", record: Record, image: Any) -> np.ndarray:
    from coteach.features.extractor import build_extractor
    from coteach.inference.engines import OnnxEngine, run_inference
    from coteach.storage.plan import read_plan

    if not ((embedder := finder.index.embedder) and record.audit and record.audit.features):
        raise CoteachError("this run finds only its own images; pass a name from its labels.csv")
    if len(inputs := list(list_inputs(image, 0, ReadOptions(need_labels=False)))) != 1:
        raise CoteachError(f"image must be one image, not {len(inputs):,}")
    ranges = record.preprocessing.to_preprocessing().value_ranges
    extractor = build_extractor(read_plan(finder.directory, record), None, ranges)
    engine, shape = OnnxEngine(extractor.get_graph(), 1), extractor.backbone.preprocessing
    (features,) = run_inference(engine, shape, [inputs[0].source], "Embedding")
    if isinstance(features, UnreadableImageError):
        raise CoteachError(f"cannot read {inputs[0].name}: {features}")
    return np.asarray(embedder.embed_features(features[None])[0])


def _describe_matches(finder: "Finder", matches: "Matches") -> list[Match]:
    table, names = finder.findings.table, [*finder.findings.classes, ""]
    images, labels, splits = (table[n].take(matches.rows).to_pylist() for n in Match._fields[:3])
    return list(map(Match, images, (names[c] for c in labels), splits, matches.scores.tolist()))
