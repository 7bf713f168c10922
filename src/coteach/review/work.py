"""The kinds of work that a run leaves for its reviewer, and how much of each is open."""

from typing import Any, NamedTuple

import numpy as np

from coteach.report.summary import format_command
from coteach.review.classes import list_unresolved_faults
from coteach.review.queues import Query
from coteach.review.session import Session


class Work(NamedTuple):
    kind: str
    open: int
    total: int


def describe_work(session: Session, query: Query) -> dict[str, Any]:
    """The order is that of the most use: one decision on a class settles many images, and a leak
    distorts every measurement. `query.rows` are those that the reviewer has skipped."""
    audit, pairs = session.record.audit, count_pairs(session)
    faults = audit.class_faults if audit and audit.informed else []

    def count_queue(queue: str) -> Work:
        selection = session.queues.select_rows(Query(queue, rows=query.rows))
        return Work(queue, selection.left, selection.total)

    cards = [
        Work("classes", len(list_unresolved_faults(session)), len(faults)),
        *map(count_queue, ("leaks", "conflicts")),
        Work("pairs", sum(pair[2] > 0 for pair in pairs), len(pairs)),
        *map(count_queue, ("suspects", "outliers", "votes", "changed", "unlabelled", "skipped")),
    ]
    return {
        "cards": [card._asdict() for card in cards if card.total or card.kind != "changed"],
        "pairs": [pair[:3] for pair in pairs if pair[2]],
        "name_matches": audit.name_matches if audit else {},
        "unused_count": session.record.data.skipped,
        "relabel_command": f"{format_command('relabel', session.directory)} --out CLEANED",
    }


def count_pairs(session: Session) -> list[tuple[str, str, int]]:
    """Return each (label, suggestion, open images) of the suspects, with the most open first."""
    if session.tags:
        return session.tags.count_pairs()
    labels, suggested = session.labels, session.ranking.suggested
    is_pair = session.queues.find_suspects() & (suggested >= 0) & (suggested != labels.given)
    codes = labels.given[is_pair].astype(np.int64) * len(labels.names) + suggested[is_pair]
    codes, inverse = np.unique(codes, return_inverse=True)
    counts = np.bincount(inverse, ~labels.is_decided[is_pair], len(codes)).astype(int)
    pairs = (divmod(code, len(labels.names)) for code in codes.tolist())
    named = [
        (labels.names[a], labels.names[b], int(n)) for (a, b), n in zip(pairs, counts, strict=True)
    ]
    return sorted(named, key=lambda pair: -pair[2])
