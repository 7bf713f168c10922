"""Counts and audit findings by class, and the choices that rename, merge or relabel a class."""

from typing import Any

import numpy as np

from coteach.data.labels import ClassMatcher
from coteach.decisions.editor import Choice
from coteach.errors import CoteachError, quote_name
from coteach.review.labels import check_class_name
from coteach.review.session import Session

FAULT_SAMPLE_SIZE, SIDE_SIZE = 8, 12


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
        "faults": list_unresolved_faults(session),
    }


def build_rename_choice(session: Session, name: str, new_name: str) -> Choice:
    """Return the choice that renames class `name`, or merges it if `new_name` exists."""
    labels, new_name = session.labels, " ".join(new_name.split())
    names = [labels.names[c] for c in labels.list_classes()]
    if name not in names:
        raise CoteachError(f"there is no class {quote_name(name)} any more; reload the page")
    check_class_name(new_name)
    new_name = ClassMatcher(set(names) - {name}).find_class(new_name) or new_name
    if new_name == name:
        raise CoteachError(f"the class is already called {quote_name(name)}")
    renames = session.store.renames
    earlier = None if new_name in names else ClassMatcher(renames).find_class(new_name)
    if earlier and renames[earlier] != name:
        raise CoteachError(
            f"{quote_name(new_name)} has been renamed to {quote_name(renames[earlier])}; "
            "withdraw that in the history first"
        )
    new_name = earlier or new_name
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


def _list_typical_rows(session: Session, label: int) -> list[int]:
    rows = np.flatnonzero(session.labels.compute_labels() == label)
    return list(session.ranking.sort_by_typicality(label, rows)[:SIDE_SIZE].tolist())


def list_unresolved_faults(session: Session) -> list[dict[str, Any]]:
    audit, labels, faults = session.record.audit, session.labels, []
    for fault in audit.class_faults if audit and audit.informed else ():
        first, second = labels.find_class(fault.label), labels.find_class(fault.other)
        label, other = labels.names[first], labels.names[second]
        if fault.kind == "same":
            count = fault.count
            sides = [_list_typical_rows(session, c) for c in (first, second)]
            rows = [row for side in sides for row in side[: FAULT_SAMPLE_SIZE // 2]]
        else:  # Sample the block evenly, from the highest p_wrong to the lowest.
            block, sides = _find_block(session, label, other), []
            count, indices = len(block), np.linspace(0, len(block) - 1, FAULT_SAMPLE_SIZE)
            rows = block[np.unique(indices.astype(int))].tolist() if count else []
        if count and first != second:
            faults.append(
                {
                    "kind": fault.kind,
                    "label": label,
                    "other": other,
                    "count": count,
                    "rows": rows,
                    "sides": sides,
                }
            )
    return faults
