"""What a retraining has changed. Both runs are scored against the same labels: the new run's."""

import numpy as np
import pyarrow.compute as pc

from coteach.review.session import Session
from coteach.storage.record import Record


def compare_runs(old: Session, new: Session) -> list[tuple[str, str, str]]:
    """Return (name, old value, new value) for each figure that both runs have."""
    before, after = _format_counts(old.record), _format_counts(new.record)
    changes = [(name, before[name], after[name]) for name in before if name in after]
    indices = pc.index_in(new.findings.table["image"], old.findings.table["image"])
    old_rows = indices.fill_null(-1).to_numpy()
    classes = np.array([*map(old.labels.find_class, new.findings.classes), -1])
    labels, split = (
        classes[new.findings["label"]],
        new.record.metrics and new.record.metrics.scored_split,
    )
    is_common = (old_rows >= 0) & (labels >= 0)
    figures = {
        "Training labels matched by a model that has not seen them": (
            "predicted",
            new.findings.is_training,
        ),
        f"Accuracy on the {split} split": ("model_predicted", ~new.findings["leak"]),
    }
    for title, (column, is_scored) in figures.items():
        predictions = (
            old.labels.rename_classes(old.findings[column][old_rows]),
            classes[new.findings[column]],
        )
        if (rows := is_common & is_scored & (np.minimum(*predictions) >= 0)).any():
            old_text, new_text = (f"{(part == labels)[rows].mean():.1%}" for part in predictions)
            changes.append((f"{title}, both on today's labels", old_text, new_text))
    return changes


def _format_counts(record: Record) -> dict[str, str]:
    values = {
        "Decisions applied": f"{record.data.decisions:,}",
        "Training images": f"{record.data.images['train']:,}",
        "Classes": f"{len(record.classes):,}",
    }
    if (audit := record.audit) and audit.has_noise_estimate:
        values["Labels that look wrong"] = f"{audit.noise_rate:.1%}"
        values["Suspects in training"] = f"{audit.suspects:,}"
    return values
