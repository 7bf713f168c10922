"""The current label of each row, after all decisions."""

import numpy as np

from coteach.data.labels import ClassMatcher, parse_label_cell
from coteach.decisions.editor import DecisionEditor
from coteach.errors import CoteachError, quote_name
from coteach.storage.findings import Findings

NO_LABEL, DROPPED = -1, -2


def check_class_name(name: str) -> None:
    if parse_label_cell(name) != [name] or name.lower() == "drop":
        raise CoteachError(f"{quote_name(name)} cannot be the name of a class")


class CurrentLabels:
    """Classes are indices into `names`, which extends the run's with those that decisions add.

    Attributes:
        final_classes: By class, the class that it has been merged into or renamed to.
        given: By row, the audited label after any rename.
        decided: By row, oldest first, the class that was decided, or DROPPED.
        is_decided: By row, whether it has a decision.
    """

    def __init__(self, findings: Findings, store: DecisionEditor) -> None:
        self.findings, self.store = findings, store
        self.names = list(findings.classes)
        self.row_by_name = {n: row for row, n in enumerate(findings.table["image"].to_pylist())}
        self._indices = {name: index for index, name in enumerate(self.names)}
        self._matcher = ClassMatcher(self.names)
        self._revision, self._renames = -1, dict[str, str]()
        self.final_classes, self.given = np.arange(len(self.names)), findings["label"]
        self.decided: dict[int, int] = {}
        self.is_decided = np.zeros(len(findings), bool)

    def refresh(self) -> bool:
        """Apply new decisions, and return whether there were any. The attributes are replaced and
        never mutated, so that another thread can keep reading the old values."""
        self.store.refresh()
        if self._revision == self.store.revision:
            return False
        if self._renames != self.store.renames:
            self._renames = self.store.renames
            self.final_classes = np.array(list(map(self.find_class, self.findings.classes)))
            self.given = self.rename_classes(self.findings["label"])
        by_name = self.store.by_name
        classes = {n: self.find_class(n) for n in {d.label for d in by_name.values()} if n}
        self.decided = {
            row: classes[decision.label] if decision.action == "label" else DROPPED
            for name, decision in by_name.items()
            if (row := self.row_by_name.get(name)) is not None
        }
        self.is_decided = np.zeros(len(self.findings), bool)
        self.is_decided[list(self.decided)] = True
        self._revision = self.store.revision
        return True

    def find_class(self, name: str) -> int:
        """Return the index of class `name` after any rename, adding the class if it is new."""
        if name not in self._indices and name not in self._renames.values():
            name = self._matcher.find_class(name) or name
        return self.add_class(self._renames.get(name, name))

    def add_class(self, name: str) -> int:
        if name not in self._indices:
            self._indices[name] = len(self.names)
            self.names.append(name)
        return self._indices[name]

    def rename_classes(self, classes: np.ndarray) -> np.ndarray:
        """Map the run's class indices to the current ones."""
        return np.asarray(np.r_[self.final_classes, NO_LABEL].astype(np.int32)[classes])

    def get_name(self, label: int) -> str | None:
        return self.names[label] if label >= 0 else None

    def get_label(self, row: int) -> int:
        return self.decided.get(row, int(self.given[row]))

    def compute_labels(self) -> np.ndarray:
        labels = self.given.copy()
        labels[list(self.decided)] = list(self.decided.values())
        return labels

    def find_members(self, label: int) -> np.ndarray:
        """Return the rows that have `label`, or had it before their decision."""
        return np.flatnonzero((self.compute_labels() == label) | (self.given == label))

    def list_classes(self) -> list[int]:
        """Return the classes that can be assigned to an image."""
        return sorted({*self.final_classes.tolist(), *self.decided.values()} - {DROPPED})

    def list_class_names(self) -> list[str]:
        return [self.names[label] for label in self.list_classes()]
