"""`Run.to_dataset`: a run's images with cleaned targets, for a custom training loop."""

from collections.abc import Callable
from typing import Any

import pyarrow.compute as pc
import torch
from PIL import Image

from coteach.data.images import ValueRanges, decode_region
from coteach.data.sources import read_bytes
from coteach.errors import CoteachError, quote_name
from coteach.storage.findings import Findings

_FULL_SIZE = 2**30


class CleanedDataset(torch.utils.data.Dataset[tuple[Any, torch.Tensor]]):
    """The labelled images of one split, as `Run.to_dataset` returns them.

    An item is a pair: the RGB image, or the result of `transform` on it, and a float tensor with a
    probability for each class. Indexing raises `CoteachError` if the image is no longer readable.

    Args:
        findings: The run's findings, which hold the sources and the targets.
        split: "train", "val" or "test".
        transform: A function that is applied to each PIL image, or None.
        value_ranges: The run's scale for images of more than 8 bits.

    Attributes:
        classes: The class names, in the order of a target's entries.
        names: The name of each item's image.
        transform: The `transform` argument, which may be replaced.

    Raises:
        CoteachError: The run stores no targets, or `split` has no labelled images.
    """

    def __init__(
        self,
        findings: Findings,
        split: str,
        transform: Callable[[Image.Image], Any] | None,
        value_ranges: ValueRanges,
    ) -> None:
        if findings.table["target_classes"].null_count:
            raise CoteachError("this run stores no targets; audit or train on its data again")
        is_chosen = pc.equal(findings.table["split"], split).to_numpy() & (findings["label"] >= 0)
        if not is_chosen.any():
            raise CoteachError(f"this run has no labelled images in the split {quote_name(split)}")
        rows = findings.select_rows(is_chosen, findings["position"])
        self._findings = Findings(findings.table.take(rows), findings.classes)
        self.classes, self.transform, self._value_ranges = (
            list(findings.classes),
            transform,
            value_ranges,
        )
        self.names: list[str] = self._findings.table["image"].to_pylist()

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> tuple[Any, torch.Tensor]:
        findings, target = self._findings, torch.zeros(len(self.classes))
        source = findings.get_source(range(len(self))[index])
        image = decode_region(
            read_bytes(source), _FULL_SIZE, source.raw_side, self._value_ranges, source.box
        )
        probabilities = torch.tensor(findings.get_cell("target_probabilities", index))
        target[findings.get_cell("target_classes", index)] = probabilities / probabilities.sum()
        return self.transform(image) if self.transform else image, target
