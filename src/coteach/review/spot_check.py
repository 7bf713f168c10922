"""A spot check's random sample, its score, and its completion status."""

import functools
from pathlib import Path

import numpy as np

from coteach.auditing.spot_check import SpotCheck, score_spot_check, shuffle_by_name
from coteach.data.labels import ClassMatcher
from coteach.decisions.decision import SPOT_CHECK, Decision
from coteach.decisions.editor import DecisionEditor
from coteach.report.summary import format_command
from coteach.storage.findings import Findings


class SpotCheckSample:
    def __init__(self, directory: Path, findings: Findings, store: DecisionEditor) -> None:
        self.directory, self.findings, self.store = directory, findings, store

    def get_decisions(self) -> dict[str, Decision]:
        self.store.refresh()
        return {name: d for name, d in self.store.by_name.items() if d.source == SPOT_CHECK}

    def draw_rows(self, size: int) -> np.ndarray:
        """Return the sample's rows: the decided ones, and then others in a random order. That
        order depends on the images' content alone, so a later run continues the same sample."""
        findings, decisions = self.findings, self.get_decisions()
        rows = findings.find_rows(decisions)
        is_eligible = (findings["original"] >= 0) & findings.is_training
        # A sampled image that an earlier run's decision dropped still takes its place.
        names = set(findings.table["image"].take(rows).to_pylist())
        size -= len({d.image for d in decisions.values()} - names)
        order = self._order[is_eligible[self._order]]
        return order[np.argsort(~np.isin(order, rows), kind="stable")][: max(size, 0)]

    @functools.cached_property
    def _order(self) -> np.ndarray:
        images, names = self.store.file.images, self.findings.table["image"].to_pylist()
        return np.array(
            shuffle_by_name([images.digests[images.row_by_name[n]].hex() for n in names])
        )

    def find_pending(self, rows: np.ndarray) -> np.ndarray:
        return rows[~np.isin(rows, self.findings.find_rows(self.get_decisions()))]

    def compute_score(self) -> SpotCheck | None:
        """Score the decided sample, or return None if it is empty. A dropped image, which later
        runs do not contain, stays in the sample and counts as an error."""
        findings, names = self.findings, [*self.findings.classes, ""]
        decisions = {name: d for name, d in self.get_decisions().items() if name == d.image}
        rows = {findings.get_cell("image", row): row for row in findings.find_rows(decisions)}
        sample = [d for name, d in decisions.items() if name in rows or d.action == "drop"]
        if not sample:
            return None
        matcher, renames = ClassMatcher(findings.classes), self.store.renames

        def find_final_name(name: str) -> str:
            name = matcher.find_class(name) or name
            return renames.get(name, name)

        predicted = [
            names[findings["predicted"][rows[d.image]]] if d.image in rows else "" for d in sample
        ]
        return score_spot_check(
            [find_final_name(d.verdict[1]) for d in sample],
            [find_final_name(d.shown or d.answered) or None for d in sample],
            [find_final_name(name) or None for name in predicted],
        )

    def describe_interruption(self) -> str | None:
        """Return a notice if the most recent spot check has pending images, or else None."""
        newest = max(self.get_decisions().values(), key=lambda d: d.time or 0, default=None)
        if not (size := newest.sample_size if newest else 0):
            return None
        rows = self.draw_rows(size)
        if (done_count := len(rows) - len(self.find_pending(rows))) == len(rows):
            return None
        return (
            f"A spot check was stopped after {done_count:,} of {len(rows):,} images. "
            f"To carry on: {format_command('review', self.directory, '--spot-check', size)}"
        )
