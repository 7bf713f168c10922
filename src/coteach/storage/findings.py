"""What the audit found, a row for each image that it judged, most suspect first. Unlabelled
images follow, by priority."""

import functools
import json
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from coteach.data.safe_csv import format_csv
from coteach.data.sources import Source
from coteach.errors import CoteachError, format_parameter
from coteach.storage import schema

# The stored column names, in the order of the fields of `Source` and of `Finding`.
SOURCE_COLUMNS = ("path", "start", "length", "column", "raw_side", "box", "extent")
LABELS_COLUMNS = (
    "image",
    "label",
    "suggested",
    "p_wrong",
    "suspect",
    "outlier",
    "outlier_score",
    "split",
    "ambiguous",
    "confidence",
    "priority",
)
# Classes are indices into the run's classes, and −1 is none.
SCHEMA = pa.schema(
    {
        "image": pa.string(),
        "label": pa.int32(),
        "original": pa.int32(),  # the label before any correction
        "suggested": pa.int32(),
        "predicted": pa.int32(),  # by models that never saw the image
        "p_wrong": pa.float32(),
        "p_suggested": pa.float32(),
        "suspect": pa.bool_(),
        "outlier": pa.bool_(),
        "outlier_score": pa.float32(),
        "reviewed": pa.bool_(),
        "votes": pa.string(),  # where they disagree
        "duplicates": pa.int32(),  # shared by near-duplicates; −1 for an image with none
        "conflict": pa.bool_(),  # a near-duplicate has another label
        "leak": pa.bool_(),  # a near-duplicate is in the val or test split
        "path": pa.binary(),
        "start": pa.int64(),
        "length": pa.int64(),
        "column": pa.string(),
        "raw_side": pa.int32(),
        "box": pa.string(),
        "split": pa.string(),
        "position": pa.int32(),  # within its split; for training, the auditor's row
        "unfamiliar": pa.bool_(),  # in a block unlike the rest, so its suggestion is never applied
        "target_classes": pa.list_(pa.int32()),  # the most probable true classes
        "target_probabilities": pa.list_(pa.float32()),
        "extent": pa.string(),
        "embedding": pa.list_(pa.int8()),  # the features' main directions, for the review page
        "ambiguous": pa.bool_(),  # the label's mistakes cannot be told from overlap
        "priority": pa.float32(),  # for labelling; NaN for a labelled image
        "model_predicted": pa.int32(),  # by the run's model, in the split on which it was scored
    }
)
_TAG_SETS_KEY = b"tag sets"
# The columns that earlier versions lack.
_DEFAULTS: dict[str, Any] = {"box": "", "split": "train", "position": -1, "unfamiliar": False}
_DEFAULTS |= {"target_classes": None, "target_probabilities": None, "extent": "", "embedding": None}
_DEFAULTS |= {"ambiguous": False, "priority": np.nan, "model_predicted": -1}


class Finding(NamedTuple):
    """A row of `labels.csv`.

    Attributes:
        image: Its name in the data.
        label: The label that was audited; empty for an unlabelled image.
        suggested: The most probable true class, which may be `label`; empty for an outlier.
        p_wrong: The probability that `label` is wrong; NaN for an unlabelled image.
        suspect: Whether the label is flagged for review.
        outlier: Whether the image seems to belong to no class.
        outlier_score: Larger for an image that is further from the training images.
        split: "train", "val" or "test".
        ambiguous: Whether the features cannot tell the class `label` from another, so that
            `p_wrong` may be too low.
        confidence: The probability that `suggested` is the true class; NaN for an outlier.
        priority: For an unlabelled image, from 1 for the one to label first to nearly 0; else NaN.
    """

    image: str
    label: str
    suggested: str
    p_wrong: float
    suspect: bool
    outlier: bool
    outlier_score: float
    split: str = "train"
    ambiguous: bool = False
    confidence: float = math.nan
    priority: float = math.nan


def format_source_columns(sources: Sequence[Source]) -> dict[str, Any]:
    columns = dict(zip(SOURCE_COLUMNS, zip(*sources, strict=True), strict=True))
    # A path that is not valid Unicode is stored as the system spells it.
    return columns | {"path": [path.encode(errors="surrogateescape") for path in columns["path"]]}


def read_source(table: pa.Table, row: int, locate_path: Callable[[str], str]) -> Source:
    path, *rest = (table[column][int(row)].as_py() for column in SOURCE_COLUMNS)
    return Source(locate_path(path.decode(errors="surrogateescape")), *rest)


class Findings:
    def __init__(self, table: pa.Table, classes: Sequence[str]) -> None:
        self.table, self.classes = table, classes
        self.locate_path: Callable[[str], str] = str  # from a stored path to the present one
        self._arrays: dict[str, np.ndarray] = {}

    @classmethod
    def from_columns(
        cls, columns: dict[str, Any], sources: Sequence[Source], classes: Sequence[str]
    ) -> "Findings":
        """The rows keep their order."""
        defaults = {name: pa.repeat(value, len(sources)) for name, value in _DEFAULTS.items()}
        return cls(pa.table(defaults | columns | format_source_columns(sources), SCHEMA), classes)

    @classmethod
    def read(cls, directory: Path, classes: Sequence[str]) -> "Findings":
        path = directory / schema.SAMPLES
        if not path.exists():
            raise CoteachError(
                f"{directory} has no audit data; train it with {format_parameter('audit', True)}"
            )
        try:
            table = pq.ParquetFile(path, page_checksum_verification=True).read()
            classes = (
                json.loads((table.schema.metadata or {}).get(_TAG_SETS_KEY, "null")) or classes
            )
            for name, value in _DEFAULTS.items():
                if name not in table.column_names:
                    table = table.append_column(name, pa.repeat(value, len(table)))
            table = table.select(SCHEMA.names).cast(SCHEMA)
        except (pa.ArrowException, OSError, ValueError, KeyError) as error:
            raise CoteachError(f"{path} is damaged") from error
        findings = cls(table, classes)
        if max(findings[name].max(initial=0) for name in ("label", "suggested")) >= len(classes):
            raise CoteachError(f"{path} is damaged: it does not belong to this run")
        return findings

    def write(self, path: Path, has_tag_sets: bool = False) -> None:
        """For tags the classes are sets of tags, which the run's record does not list."""
        metadata = {_TAG_SETS_KEY: json.dumps(self.classes)} if has_tag_sets else None
        pq.write_table(self.table.replace_schema_metadata(metadata), path, write_page_checksum=True)

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def __getitem__(self, column: str) -> np.ndarray:
        if column not in self._arrays:
            self._arrays[column] = self.table[column].to_numpy()
        return self._arrays[column]

    @functools.cached_property
    def is_training(self) -> np.ndarray:
        return np.asarray(pc.equal(self.table["split"], "train").to_numpy())

    def get_cell(self, column: str, row: int | np.integer) -> Any:
        return self.table[column][int(row)].as_py()

    def get_counted_mask(self, is_batch: bool) -> np.ndarray:
        """The labels that the audit's noise rate and its count of suspects cover."""
        return np.asarray((self.is_training | is_batch) & (self["label"] >= 0))

    def get_embeddings(self) -> np.ndarray | None:
        """(rows, width). None for an older run, or one without features."""
        if (column := self.table["embedding"]).null_count:
            return None
        return np.asarray(pc.list_flatten(column).to_numpy()).reshape(len(self), -1)

    def get_posterior(self, row: int) -> np.ndarray:
        """Returns a probability for every class; it is 0 for all but the stored ones."""
        posterior = np.zeros(len(self.classes), np.float32)
        posterior[self.get_cell("target_classes", row)] = self.get_cell("target_probabilities", row)
        return posterior

    def get_source(self, row: int) -> Source:
        return read_source(self.table, row, self.locate_path)

    def add_model_predictions(self, split: str, predicted: np.ndarray) -> "Findings":
        """`predicted` is by position in `split`."""
        rows, values = np.flatnonzero(self["split"] == split), np.full(len(self), -1, np.int32)
        values[rows] = predicted[self["position"][rows]]
        index = SCHEMA.get_field_index("model_predicted")
        return Findings(self.table.set_column(index, SCHEMA.field(index), [values]), self.classes)

    @staticmethod
    def select_rows(flags: np.ndarray, by: np.ndarray | None = None) -> np.ndarray:
        """The flagged rows, most suspect first or else in the order of `by`."""
        rows = np.flatnonzero(flags)
        return rows if by is None else rows[np.argsort(by[rows], kind="stable")]

    def group_by_finding(self) -> dict[str, np.ndarray]:
        """The rows to review for a reason other than a suspect label."""
        return {
            "outliers": self.select_rows(self["outlier"], -self["outlier_score"]),
            "conflicts": self.select_rows(self["conflict"], self["duplicates"]),
            "leaks": self.select_rows(self["leak"]),
            "votes": self.select_rows(pc.binary_length(self.table["votes"]).to_numpy() > 0),
            "unlabelled": self.select_rows(self["label"] < 0),
        }

    def find_rows(self, images: Iterable[str]) -> np.ndarray:
        requested = pa.array(list(images), pa.string())
        return np.flatnonzero(pc.is_in(self.table["image"], requested).to_numpy())

    def get_class_names(self, column: str) -> list[str]:
        names = [*self.classes, ""]
        return [names[index] for index in self[column].tolist()]

    def count_confusions(self) -> list[tuple[int, int, int]]:
        """(given, suggested, how many suspects), most frequent first."""
        rows = self["suspect"] & (self["suggested"] >= 0)
        codes = self["label"][rows].astype(np.int64) * len(self.classes) + self["suggested"][rows]
        pairs, counts = np.unique(codes, return_counts=True)
        order = np.argsort(-counts, kind="stable")
        return [(*divmod(int(pairs[i]), len(self.classes)), int(counts[i])) for i in order]

    def _get_column(self, name: str) -> list[Any]:
        """As users see it. Every NaN is one object, so that equal rows compare as equal."""
        if name in {"label", "suggested", "original", "predicted"}:
            return self.get_class_names(name)
        if name not in {"confidence", "priority"}:
            return list(self.table[name].to_pylist())
        values = self[name] if name == "priority" else self["p_suggested"]
        values = np.where((self["suggested"] < 0) & (name == "confidence"), np.nan, values)
        return [math.nan if value != value else value for value in values.tolist()]

    def list_findings(self) -> list[Finding]:
        columns = map(self._get_column, LABELS_COLUMNS)
        return list(map(Finding._make, zip(*columns, strict=True)))

    def to_frame(self) -> Any:
        more = (
            "original",
            "predicted",
            "p_suggested",
            "reviewed",
            "duplicates",
            "conflict",
            "leak",
            "unfamiliar",
            "votes",
        )
        columns = {name: self._get_column(name) for name in (*LABELS_COLUMNS, *more)}
        try:
            return pa.table(columns).to_pandas()
        except ImportError as error:
            raise CoteachError("to_frame needs pandas; install it") from error

    def format_labels_csv(self) -> str:
        boolean_text = {True: "true", False: "false"}
        rows = (
            [
                row.image,
                row.label,
                row.suggested,
                f"{row.p_wrong:.6f}" if row.label else "",
                boolean_text[row.suspect],
                boolean_text[row.outlier],
                f"{row.outlier_score:.2f}",
                row.split,
                boolean_text[row.ambiguous],
                *("" if math.isnan(v) else f"{v:.6f}" for v in (row.confidence, row.priority)),
            ]
            for row in self.list_findings()
        )
        return format_csv(LABELS_COLUMNS, rows)
