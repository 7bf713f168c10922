"""Builds the API's responses: the run's overview, and the next images of a queue."""

from typing import Any

import numpy as np
from msgspec import structs
from scipy import special

from coteach.auditing.layout import Layout
from coteach.data.tags import parse_tags
from coteach.decisions.decision import SPOT_CHECK
from coteach.report.map_image import format_class_colour
from coteach.report.names import abbreviate_names
from coteach.review.labels import DROPPED, NO_LABEL
from coteach.review.queues import (
    BROWSING_QUEUES,
    MAX_ITEMS,
    RANKED_QUEUES,
    SET_QUEUES,
    Query,
    Selection,
)
from coteach.review.retraining import find_obstacle
from coteach.review.session import Session
from coteach.review.tags import CurrentTags

MAP_EXTENT = 10_000
MAX_SET_MEMBERS = 12  # on one screen; the rest of a set follows on the next
MAX_DETAILED_ITEMS = 4  # A screen with more items is a grid, which shows no examples.


def build_overview(session: Session) -> dict[str, Any]:
    labels, is_sampling = session.labels, session.is_sampling
    classes = labels.list_class_names()
    return {
        "run": session.identity,
        "name": session.directory.resolve().name,
        "classes": classes,
        "short_names": list(abbreviate_names(classes).items()),
        "renames": session.store.renames,
        "queues": [SPOT_CHECK] if is_sampling else session.queues.list_queues(),
        "is_sampling": is_sampling,
        "tags": session.tags and list(session.tags.tags),
        "spot_check_notice": None if is_sampling else session.sample.describe_interruption(),
        "retrain_obstacle": find_obstacle(session.record),
    }


def build_screen(session: Session, query: Query) -> dict[str, Any]:
    if session.is_sampling:
        return _build_spot_check_screen(session, query)
    if session.tags and query.queue == "suspects" and query.limit > MAX_DETAILED_ITEMS:
        return _build_tag_screen(session, session.tags, query)
    selection = session.queues.select_rows(query)
    if query.queue in SET_QUEUES:
        items = [_describe_set(session, row, query.queue) for row in selection.rows[:1]]
    else:
        rows = _drop_identical_copies(session, selection.rows)
        items = [_describe_item(session, row, query) for row in rows]
    return _describe_selection(session, selection, items)


def _build_tag_screen(session: Session, tags: CurrentTags, query: Query) -> dict[str, Any]:
    """One tag at a time: the filter's, or else the one with the most open images."""
    pairs = tags.count_pairs()
    for value in [query.label] if query.label else [pair[0] for pair in pairs]:
        selection = session.queues.select_rows(structs.replace(query, label=value))
        if rows := _drop_identical_copies(session, selection.rows):
            items = [_describe_image(session, row) | tags.describe_pair(row, value) for row in rows]
            return _describe_selection(session, selection, items)
    return _describe_selection(session, session.queues.select_rows(query)._replace(rows=[]), [])


def describe_row(session: Session, row: int) -> dict[str, Any] | None:
    """One image, for the zoom. Returns None for an image that was dropped before the run."""
    if row >= len(session.findings):
        return None
    if session.is_sampling:
        return _describe_image(session, row)
    return _describe_item(session, row, Query("typical", limit=MAX_ITEMS))


def describe_map(session: Session, layout: Layout) -> dict[str, Any]:
    """Columns, without the dropped images. `labels` index `classes`, and −1 is no label."""
    labels, log_odds = session.labels, session.ranking.reranker.log_odds
    is_kept = (current := labels.compute_labels()[layout.rows]) != DROPPED
    rows, points = layout.rows[is_kept], np.rint(MAP_EXTENT * layout.points[is_kept]).astype(int)
    p_wrong = special.expit(log_odds[rows]) * ~labels.is_decided[rows]
    return {
        "rows": rows.tolist(),
        "xs": points[:, 0].tolist(),
        "ys": points[:, 1].tolist(),
        "labels": current[is_kept].tolist(),
        "percents_wrong": np.rint(100 * p_wrong).astype(int).tolist(),
        "classes": [(name, format_class_colour(c)) for c, name in enumerate(labels.names)],
        "extent": MAP_EXTENT,
        "image_count": len(session.findings),
        "sampled_count": len(layout.rows),
    }


def _build_spot_check_screen(session: Session, query: Query) -> dict[str, Any]:
    """Filters and skips are ignored, because they would bias the sample. The model's predictions
    are omitted, because they would bias the reviewer."""
    pending = session.sample.find_pending(session.sample_rows)
    rows = _drop_identical_copies(session, pending[: query.limit].tolist())
    items = [_describe_image(session, row) for row in rows]
    for item in items if query.limit <= MAX_DETAILED_ITEMS else ():
        label = session.labels.get_label(item["row"])
        item["label_examples"] = session.ranking.find_examples(label, [item["row"]])
    score = None if len(pending) else session.sample.compute_score()
    selection = Selection(rows, len(session.sample_rows), len(pending), 0)
    return _describe_selection(session, selection, items) | {
        "result": score and {"accuracy": str(score.accuracy), "noise_rate": str(score.noise_rate)}
    }


def _describe_selection(
    session: Session, selection: Selection, items: list[dict[str, Any]]
) -> dict[str, Any]:
    counts = {"total": selection.total, "left": selection.left, "skipped": selection.skipped}
    return counts | {
        "items": items,
        "class_count": len(session.labels.list_class_names()),
        "renames": session.store.renames,
    }


def _drop_identical_copies(session: Session, rows: list[int]) -> list[int]:
    """Keep one row per digest, because identical files share a decision."""
    by_digest: dict[bytes, int] = {}
    for row in rows:
        by_digest.setdefault(session.store.get_digest(session.findings.get_cell("image", row)), row)
    return list(by_digest.values())


def _describe_image(session: Session, row: int) -> dict[str, Any]:
    """In the result, `label` is the current label, and `given` is the data set's."""
    findings, labels = session.findings, session.labels
    image, label = findings.get_cell("image", row), labels.get_label(row)
    return {
        "row": row,
        "image": image,
        "label": labels.get_name(label),
        "given": labels.get_name(int(labels.rename_classes(findings["original"][row]))),
        "is_dropped": label == DROPPED,
        "is_decided": bool(labels.is_decided[row]),
        "split": findings.get_cell("split", row),
        "version": session.store.get_version(image),
    }


def _describe_item(session: Session, row: int, query: Query) -> dict[str, Any]:
    findings, labels, ranking = session.findings, session.labels, session.ranking
    label, p_wrong = labels.get_label(row), ranking.get_p_wrong(row)
    suggested = ranking.get_suggestion(row, query.queue in RANKED_QUEUES)
    is_expected_wrong = label < 0 or ranking.is_suspect[row] or (p_wrong or 0) >= 0.5
    duplicates = session.queues.find_duplicates(row)
    has_consensus = findings["conflict"][row] and not findings["outlier"][row]
    if has_consensus and (consensus := ranking.find_consensus(duplicates)) != label:
        suggested, is_expected_wrong = consensus, True
    if earlier := session.earlier_decisions.get(row):
        decided = labels.find_class(earlier.label) if earlier.label else label
        suggested, is_expected_wrong = (suggested, False) if decided == label else (decided, True)
    audit = session.record.audit
    item = _describe_image(session, row) | {
        "suggested": None if labels.is_decided[row] else labels.get_name(suggested),
        # Whether the suggestion is a tile's default choice.
        "is_expected_wrong": bool(is_expected_wrong) and query.queue not in BROWSING_QUEUES,
        "p_wrong": p_wrong if audit and audit.informed else None,
        "confidence": findings.get_cell("p_suggested", row) if label == NO_LABEL else None,
        "earlier_decision": earlier and (earlier.verdict[1] or earlier.action),
    }
    item |= {
        name: findings.get_cell(name, row) for name in ("outlier", "votes", "conflict", "leak")
    }
    if tags := session.tags:
        proposed, is_single = tags.propose_tags(row), query.limit <= MAX_DETAILED_ITEMS
        item["tags"] = tags.describe_tags(row, proposed, tags.find_likeliest_tags(row) & is_single)
        name = labels.get_name(tags.find_set(proposed))
        item["suggested"] = (
            name if is_single or (name != item["label"] and not item["outlier"]) else None
        )
    elif query.limit <= MAX_DETAILED_ITEMS:
        twins = [other for other in duplicates[:MAX_SET_MEMBERS] if other != row]
        item["twins"] = [_describe_image(session, other) for other in twins]
        item["label_examples"] = ranking.find_examples(label, [row])
        item["suggested_examples"] = ranking.find_examples(suggested, [row])
    return item


def _describe_set(session: Session, row: int, queue: str) -> dict[str, Any]:
    """The members start with one per label (per split for a leak), followed by undecided ones."""
    labels, rows = session.labels, np.array(session.queues.find_duplicates(row))
    rows = rows[np.argsort(labels.is_decided[rows], kind="stable")]
    keys = session.findings["split"][rows] if queue == "leaks" else labels.compute_labels()[rows]
    is_first = np.isin(np.arange(len(rows)), np.unique(keys, return_index=True)[1])
    order = np.lexsort((~session.findings.is_training[rows], labels.is_decided[rows], ~is_first))
    members = [_describe_image(session, row) for row in rows[order[:MAX_SET_MEMBERS]].tolist()]
    contents = {(session.store.get_digest(m["image"]), m["label"]) for m in members if m["label"]}
    suggested = labels.get_name(session.ranking.find_consensus(rows.tolist()))
    if tags := session.tags:
        proposed = np.isin(tags.tags, parse_tags(suggested or ""))
        for member in members:
            member["tags"] = tags.describe_tags(
                member["row"], proposed, (tags.current[rows] > 0).any(0)
            )
    return {
        "row": row,
        "members": members,
        "size": len(rows),
        "suggested": suggested,
        "can_differ": len(contents) == len({digest for digest, _ in contents}),
    }
