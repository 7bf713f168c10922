"""Every decision on a run's images, newest first, with search."""

import functools
import unicodedata
from typing import Any

from coteach.data.tags import parse_tags
from coteach.decisions.decision import SPOT_CHECK, Decision
from coteach.review.session import Session


def search_history(session: Session, text: str, limit: int) -> dict[str, Any]:
    """Each word of `text` must be in the image's name, a label or the action. A spot check lists
    only its own decisions."""
    store, labels = session.store, session.labels
    decisions = [d for name, d in store.by_name.items() if name == d.image] + store.list_renames()
    decisions += store.resolution.tags.values()
    if session.is_sampling:
        decisions = [d for d in decisions if d.source == SPOT_CHECK]
    find_name = functools.cache(lambda name: name and labels.names[labels.find_class(name)])

    def get_labels(d: Decision) -> tuple[str, str]:
        """Return the data's label and the decided one."""
        if d.tag:
            return d.tag if d.tag in parse_tags(d.answered) else f"no {d.tag}", d.label
        return (
            (d.renamed_class, d.label)
            if d.renamed_class
            else (find_name(d.answered), find_name(d.verdict[1]))
        )

    dropped_rows = {name: row for row, name in enumerate(session.dropped, len(session.findings))}

    def describe_decision(d: Decision) -> dict[str, Any]:
        return {
            "image": d.image,
            "row": labels.row_by_name.get(d.image, dropped_rows.get(d.image)),
            "given": get_labels(d)[0] or None,
            "action": d.action,
            "label": get_labels(d)[1],
            "tag": d.tag,
            "renamed_class": d.renamed_class,
            "source": d.source,
            "time": d.time,
            "version": store.get_version(d.image, d.renamed_class, d.tag),
        }

    def is_match(d: Decision) -> bool:
        given, decided = get_labels(d)
        is_kept = given == decided
        action = "dropped" if d.action == "drop" else "kept" if is_kept else "changed"
        action = "renamed" if d.renamed_class else action
        fields = d.image, d.answered, d.label, decided, action, d.source
        searched = " ".join(map(fold_text, fields))
        return all(word in searched for word in words)

    words = list(map(fold_text, text.split()))
    matches = list(filter(is_match, decisions)) if words else decisions
    matches.sort(key=lambda d: d.time.timestamp() if d.time else 0, reverse=True)
    return {"entries": list(map(describe_decision, matches[:limit])), "total": len(matches)}


def fold_text(text: str) -> str:
    """Without case, accents, spaces or punctuation."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text).casefold())) or text
