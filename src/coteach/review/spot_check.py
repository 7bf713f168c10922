"""A spot check's random sample, its score, and its completion status."""

import contextlib
import json
from pathlib import Path

import numpy as np

from coteach.auditing.spot_check import SpotCheck, score_spot_check, shuffle_by_name
from coteach.data.decisions import SPOT_CHECK, Decision
from coteach.data.labels import ClassMatcher
from coteach.files import write_file
from coteach.report.page import write_spot_check
from coteach.report.summary import format_command
from coteach.review.decisions import DecisionStore
from coteach.storage import schema
from coteach.storage.findings import Findings


class SpotCheckSample:
    def __init__(self, directory: Path, findings: Findings, store: DecisionStore) -> None:
        self.directory, self.findings, self.store = directory, findings, store

    def get_decisions(self) -> dict[str, Decision]:
        self.store.refresh()
        return {name: d for name, d in self.store.by_name.items() if d.source == SPOT_CHECK}

    def draw_rows(self, size: int) -> np.ndarray:
        """Return the sample's rows. Their order depends only on image names, so every prefix is
        also a random sample."""
        names = self.findings.table["image"].to_pylist()
        dropped = {d.image for d in self.get_decisions().values()} - set(names)
        is_eligible = np.r_[
            (self.findings["original"] >= 0) & self.findings.is_training,
            np.ones(len(dropped), bool),
        ]
        order = np.array(shuffle_by_name([*names, *dropped]))
        sample = order[is_eligible[order]][:size]
        return sample[sample < len(names)]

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

    def update_report(self) -> None:
        self.write_score(self.compute_score())

    def write_score(self, check: SpotCheck | None) -> None:
        write_spot_check(self.directory, check, self.describe_interruption() if check else None)

    def record_size(self, size: int) -> None:
        with contextlib.suppress(OSError):  # The run directory may be read-only.
            write_file(self.directory / schema.SPOT_CHECK, json.dumps({"size": size}))

    def describe_interruption(self) -> str | None:
        """Return a notice if the most recent spot check has pending images, or else None."""
        try:
            size = int(json.loads((self.directory / schema.SPOT_CHECK).read_bytes())["size"])
        except (OSError, ValueError, KeyError, TypeError):
            return None
        rows = self.draw_rows(size)
        if (done_count := len(rows) - len(self.find_pending(rows))) == len(rows):
            return None
        return (
            f"A spot check was stopped after {done_count:,} of {len(rows):,} images. "
            f"To carry on: {format_command('review', self.directory, '--spot-check', size)}"
        )
