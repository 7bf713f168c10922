"""Counts and audit findings by class, and the choices that rename, merge or relabel a class."""

from typing import Any

import numpy as np

from coteach.data.labels import ClassMatcher, parse_label_cell
from coteach.decisions.editor import Choice
from coteach.errors import CoteachError
from coteach.review.session import Session

FAULT_SAMPLE_SIZE = 8


def describe_classes(session: Session) -> dict[str, Any]:
    labels, ranking = session.labels, session.ranking
    current, is_suspect = labels.compute_labels(), ranking.is_suspect & ~labels.is_decided
    sizes, suspect_counts = (
        np.bincount(part[part >= 0], minlength=len(labels.names))
        for part in (current, current[is_suspect])
    )
    return {
        "classes": [
            {"name": labels.names[c], "images": int(sizes[c]), "suspects": int(suspect_counts[c])}
            for c in labels.list_classes()
        ],
        "faults": _list_unresolved_faults(session),
    }


def build_rename_choice(session: Session, name: str, new_name: str) -> Choice:
    """Return the choice that renames class `name`, or merges it if `new_name` exists."""
    labels, new_name = session.labels, " ".join(new_name.split())
    names = [labels.names[c] for c in labels.list_classes()]
    if name not in names:
        raise CoteachError(f"there is no class {name!r} any more; reload the page")
    if parse_label_cell(new_name) != [new_name] or new_name.lower() == "drop":
        raise CoteachError(f"{new_name!r} cannot be the name of a class")
    new_name = ClassMatcher(set(names) - {name}).find_class(new_name) or new_name
    if new_name == name:
        raise CoteachError(f"the class is already called {name!r}")
    if new_name not in names and ClassMatcher(session.store.renames).find_class(new_name):
        raise CoteachError(f"{new_name!r} has been renamed; withdraw that in the history first")
    # The rename is keyed by an image's digest, and a typical image is the least likely deleted.
    label = labels.find_class(name)
    rows = [*session.ranking.find_examples(label, []), *labels.find_members(label)[:1]]
    image = session.findings.get_cell("image", rows[0] if rows else 0)
    return Choice(image, "label", new_name, renamed_class=name)


def build_block_choices(session: Session, label: str, other: str) -> list[Choice]:
    """Return choices that relabel each undecided suspect of `label` predicted as `other`."""
    rows = _find_block(session, label, other)
    images = session.findings.table["image"].take(rows).to_pylist()
    return [Choice(image, "label", other, version="") for image in images]


def _find_block(session: Session, label: str, other: str) -> np.ndarray:
    labels, ranking = session.labels, session.ranking
    return np.flatnonzero(
        ranking.is_suspect
        & ~labels.is_decided
        & session.findings.is_training
        & (labels.given == labels.find_class(label))
        & (ranking.suggested == labels.find_class(other))
    )


def _list_unresolved_faults(session: Session) -> list[dict[str, Any]]:
    audit, labels, faults = session.record.audit, session.labels, []
    for fault in audit.class_faults if audit and audit.informed else ():
        first, second = labels.find_class(fault.label), labels.find_class(fault.other)
        label, other = labels.names[first], labels.names[second]
        if fault.kind == "same":
            count = fault.count
            rows = [row for c in (first, second) for row in session.ranking.find_examples(c, [])]
        else:  # Sample the block evenly, from the highest p_wrong to the lowest.
            block = _find_block(session, label, other)
            count, indices = len(block), np.linspace(0, len(block) - 1, FAULT_SAMPLE_SIZE)
            rows = block[np.unique(indices.astype(int))].tolist() if count else []
        if count and first != second:
            faults.append(
                {"kind": fault.kind, "label": label, "other": other, "count": count, "rows": rows}
            )
    return faults
