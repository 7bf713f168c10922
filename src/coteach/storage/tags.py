"""`tags.npz` and `tags.csv`: the findings on each pair of an image and a tag."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from coteach.auditing.archive import read_archive
from coteach.data.safe_csv import format_csv
from coteach.storage import schema
from coteach.storage.findings import Findings


@dataclass(frozen=True)
class TagFindings:
    """Each is (rows of the findings, tags). Field names are stored keys."""

    given: np.ndarray  # 1, 0, or −1 for unknown
    posterior: np.ndarray
    suspect: np.ndarray

    @property
    def p_wrong(self) -> np.ndarray:
        return np.asarray(np.abs(self.given - self.posterior) * (self.given >= 0))

    def format_csv(self, findings: Findings, tags: Sequence[str]) -> str:
        """A row for each given or suspected pair, the most suspect first."""
        rows, columns = np.nonzero((self.given > 0) | self.suspect)
        order = np.argsort(-(p_wrong := self.p_wrong[rows, columns]), kind="stable")
        rows, columns = rows[order], columns[order]
        cells = zip(
            findings.table["image"].take(rows).to_pylist(),
            (tags[column] for column in columns.tolist()),
            np.where(self.given[rows, columns] > 0, "true", "false").tolist(),
            (f"{value:.6f}" for value in p_wrong[order].tolist()),
            np.where(self.suspect[rows, columns], "true", "false").tolist(),
            findings["split"][rows].tolist(),
            strict=True,
        )
        return format_csv(["image", "tag", "given", "p_wrong", "suspect", "split"], cells)


def read_tag_findings(directory: Path) -> TagFindings:
    return read_archive(directory / schema.TAG_FINDINGS, TagFindings)
