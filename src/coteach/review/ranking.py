"""Ranks images by p_wrong and by typicality, given the decisions so far."""

import numpy as np
from scipy import special

from coteach.auditing.reranking import Reranker
from coteach.review.labels import NO_LABEL, CurrentLabels
from coteach.storage.findings import Findings

EXAMPLE_COUNT, MAX_EXAMPLE_P_WRONG = 4, 0.2


class Ranking:
    def __init__(self, findings: Findings, labels: CurrentLabels, learns: bool = True) -> None:
        """`learns` lets a decision move the images that resemble its own."""
        self.findings, self.labels, self._learns = findings, labels, learns
        self.embeddings = findings.get_embeddings()
        self._given: np.ndarray | None = None
        self._typical_rows: dict[int, np.ndarray] = {}
        self.update()

    def update(self) -> None:
        findings, labels = self.findings, self.labels
        if self._given is not labels.given:  # Classes have been renamed or merged.
            self._given, self._typical_rows = labels.given, {}
            self.suggested = labels.rename_classes(findings["suggested"])
            is_resolved = findings["suspect"] & (self.suggested == labels.given)
            self.is_suspect = findings["suspect"] & ~is_resolved
            p_wrong = np.where(is_resolved, 0, findings["p_wrong"])
            self.reranker = Reranker(p_wrong, labels.given, self.embeddings)
        if not self._learns:
            return
        # The audit's p_wrong already includes the decisions made before it.
        is_reviewed = findings["reviewed"]
        self.reranker.update({row: c for row, c in labels.decided.items() if not is_reviewed[row]})

    def get_p_wrong(self, row: int) -> float | None:
        is_pending = self.labels.given[row] >= 0 and not self.labels.is_decided[row]
        return float(special.expit(self.reranker.log_odds[row])) if is_pending else None

    def get_suggestion(self, row: int, use_runner_up: bool) -> int:
        """Return a class other than the row's label, or NO_LABEL. With `use_runner_up`, fall back
        to the most probable other class where the audit agrees with the label."""
        findings, label = self.findings, self.labels.get_label(row)
        if findings["outlier"][row]:
            return NO_LABEL
        options = [self.suggested[row], self.reranker.suggested[row]]
        if use_runner_up:
            classes = np.array(findings.get_cell("target_classes", row) or [], int)
            order = np.argsort(findings.get_cell("target_probabilities", row) or [])[::-1]
            options += self.labels.rename_classes(classes[order]).tolist()
        return next((int(c) for c in options if c not in (label, NO_LABEL)), NO_LABEL)

    def find_consensus(self, rows: list[int]) -> int:
        """Return the most probable class of a duplicate set. A decision outweighs the audit."""
        weights = np.zeros(len(self.labels.names) + 1)  # The last entry is for NO_LABEL.
        for row in rows:
            label, p_wrong = max(self.labels.get_label(row), NO_LABEL), self.get_p_wrong(row)
            is_reviewed = p_wrong is None or self.findings["reviewed"][row]
            weights[label] += len(rows) if is_reviewed else 1 - (p_wrong or 0)
            weights[self.get_suggestion(row, True)] += p_wrong or 0
        return int(weights[:-1].argmax()) if weights[:-1].any() else NO_LABEL

    def sort_by_typicality(self, label: int, rows: np.ndarray) -> np.ndarray:
        """Sort `rows` by decreasing similarity to the centroid of the class's non-suspect images,
        or by outlier score if the run has no embeddings."""
        if self.embeddings is None:
            return rows[np.argsort(self.findings["outlier_score"][rows], kind="stable")]
        is_member = self.labels.given == label
        is_core = is_member & ~self.is_suspect
        centroid = self.embeddings[is_core if is_core.any() else is_member].sum(0, dtype=np.float32)
        return rows[np.argsort(-(self.embeddings[rows] @ centroid), kind="stable")]

    def find_examples(
        self, label: int, excluded_rows: list[int], count: int = EXAMPLE_COUNT
    ) -> list[int]:
        """Return the most typical non-suspect rows of `label`, without near-duplicates."""
        if label < 0:
            return []
        findings, sets = self.findings, self.findings["duplicates"]
        if label not in self._typical_rows:
            rows = np.flatnonzero(self.labels.given == label)
            rows = rows[
                ~self.is_suspect[rows] & ~(findings["outlier"] | findings["conflict"])[rows]
            ]
            self._typical_rows[label] = self.sort_by_typicality(label, rows)
        examples, used_sets = list[int](), set(sets[excluded_rows].tolist())
        for row in map(int, self._typical_rows[label]):
            is_repeat = row in excluded_rows or (sets[row] >= 0 and sets[row] in used_sets)
            is_sound = (self.get_p_wrong(row) or 0) < MAX_EXAMPLE_P_WRONG
            if not is_repeat and is_sound and self.labels.get_label(row) == label:
                examples.append(row)
                used_sets.add(sets[row])
            if len(examples) == count:
                break
        return examples
