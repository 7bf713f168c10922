"""Formats a run's record as sentences, for the terminal and the report."""

import math
from pathlib import Path

from coteach.auditing.spot_check import Interval, SpotCheck
from coteach.config.readouts import OUTPUT
from coteach.config.settings import BACKBONE_TITLES
from coteach.errors import format_names, quote_name
from coteach.shell import join_command
from coteach.storage import schema
from coteach.storage.locations import find_data_path
from coteach.storage.record import (
    MIN_RELIABILITY,
    AuditSummary,
    DistillationSummary,
    Metrics,
    Record,
)

# Below this accuracy on the labels estimated to be clean, the audit has many false positives.
MIN_TRUSTED_ACCURACY = 0.75
MIN_TRUSTED_AUC = 0.7  # against the given tags, whose mistakes lower it
SUMMARY_FAULT_COUNT = 3

WEAK_AUDIT_ADVICE = "more images, --quality best or another --backbone"
_LEAK_CAUSE = "has a copy, or a member of its group, in training"
NOISY_ACCURACY_CAVEAT = "Wrong labels count as misses, so true accuracy is usually higher."


def shorten_path(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def format_command(*words: object) -> str:
    words = tuple(shorten_path(word) if isinstance(word, Path) else word for word in words)
    return join_command(["coteach", *words])


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_headline(record: Record) -> list[str]:
    """Return sentences on the audit's reliability, its findings, and the model's accuracy."""
    return [
        *(_format_audit(record.audit) if record.audit else []),
        *(_format_splits(record.audit) if record.audit else []),
        *(_format_accuracy(record.metrics) if record.metrics else []),
        *(_format_reviewed_accuracy(record.metrics) if record.metrics else []),
        *(_format_balanced_accuracy(record.metrics) if record.metrics else []),
    ]


def is_audit_weak(audit: AuditSummary) -> bool:
    if audit.tags:
        return compute_mean_auc(audit) < MIN_TRUSTED_AUC
    return audit.held_out_accuracy < MIN_TRUSTED_ACCURACY * (1 - audit.noise_rate)


def compute_mean_auc(audit: AuditSummary) -> float:
    aucs = [tag.held_out_auc for tag in audit.tags if tag.held_out_auc is not None]
    return sum(aucs) / len(aucs) if aucs else 0.5


def _format_tag_audit(audit: AuditSummary) -> list[str]:
    lines = [
        f"About {audit.noise_rate:.1%} of the images have a wrong "
        f"tag{format_noise_interval(audit)}; "
        f"{format_count(audit.suspects, 'image')} flagged as suspect."
    ]
    for kind in ("missing", "spurious"):
        counts = sorted(((getattr(tag, kind), tag.name) for tag in audit.tags), reverse=True)
        if total := round(sum(count for count, _ in counts)):
            names = format_names(
                [n for c, n in counts[:SUMMARY_FAULT_COUNT] if c >= counts[0][0] / 4]
            )
            lines.append(f"About {format_count(total, f'{kind} tag')}, most often {names}.")
    if is_audit_weak(audit):
        lines.append(
            f"The images say little about these tags (mean AUC {compute_mean_auc(audit):.2f}, "
            f"where 0.5 is chance), so these figures are rough. Try {WEAK_AUDIT_ADVICE}."
        )
    return lines


def list_unreliable_classes(record: Record) -> list[str]:
    reliabilities = record.audit.class_reliability if record.audit else []
    pairs = zip(record.classes, reliabilities, strict=False)
    return [name for name, reliability in pairs if reliability <= MIN_RELIABILITY]


def _format_audit(audit: AuditSummary) -> list[str]:
    if audit.seeded:
        return [
            f"Some classes have few labels, so {format_count(audit.seeded, 'image')} that match "
            "the class names stand in, model-labelled. Noise and accuracy are not estimated yet."
        ]
    if not audit.has_labels:
        return []
    if audit.tags:
        return _format_tag_audit(audit)
    source = "The reference run" if audit.reference_run else "A model that has not seen them"
    agreement = f"{source} matches {audit.held_out_accuracy:.1%} of the labels" + (
        f" ({score.balanced_accuracy:.1%} as a mean of the classes)."
        if (score := audit.held_out_score)
        else "."
    )
    found = (
        f"About {audit.noise_rate:.1%} of the labels look wrong{format_noise_interval(audit)}; "
        f"{format_count(audit.suspects, 'image')} flagged as suspect."
    )
    if not audit.informed:
        return [
            agreement,
            "No label could be judged: the model cannot tell these classes apart, or there are "
            f"too few images. Try {WEAK_AUDIT_ADVICE}.",
        ]
    if is_audit_weak(audit):
        trust = (
            "That is too weak to trust: many suspects will be right labels, and the estimate is "
            f"rough. Try {WEAK_AUDIT_ADVICE}."
        )
    else:
        trust = NOISY_ACCURACY_CAVEAT
    return [agreement, trust, found]


def _format_splits(audit: AuditSummary) -> list[str]:
    lines = []
    for split, summary in audit.splits.items():
        is_whole_batch = audit.reference_run and len(audit.splits) == 1
        if audit.informed and not is_whole_batch and summary.unlabelled < summary.images:
            lines.append(
                f"In the {split} split about {summary.noise_rate:.1%} look wrong; "
                f"{format_count(summary.suspects, 'image')} flagged."
            )
        if summary.has_drifted:
            subject = "The new images" if is_whole_batch else f"The {split} images"
            lines.append(
                f"{subject} differ from the training ones (drift {summary.drift:.2f}, where 0.5 is "
                "none), so trust their suggestions less; relabel applies none of them."
            )
    if audit.total_suspect_count > audit.suspects:
        lines.append(f"Over all splits: {format_count(audit.total_suspect_count, 'suspect')}.")
    return lines


def _format_reviewed_accuracy(metrics: Metrics) -> list[str]:
    if not metrics.reviewed_test_count:
        return []
    return [
        f"That is with {format_count(metrics.reviewed_test_count, 'reviewed test label')}; on the "
        f"labels as given it is {metrics.given_test_accuracy:.1%}."
    ]


def _format_balanced_accuracy(metrics: Metrics) -> list[str]:
    if not (metrics.score and metrics.scored_split):
        return []
    if metrics.mean_average_precision is not None:
        return [
            "An image counts as right only if all its tags are. The mean average precision of the "
            f"tags is {metrics.mean_average_precision:.1%}."
        ]
    return [
        f"As a mean of the classes, on the {metrics.scored_split} split"
        f"{', without leaks' if metrics.leaks else ''}: {metrics.score.balanced_accuracy:.1%}."
    ]


def format_annotators(record: Record, limit: int) -> list[str]:
    """Return a line for each of the `limit` least accurate annotators."""
    annotators = record.audit.annotators if record.audit and record.audit.informed else []
    lines = [
        f"Annotator {quote_name(a.name)}: {Interval(a.accuracy, *a.interval)} "
        f"of {format_count(a.votes, 'label')} right"
        + (f"; most often {a.format_confusions()}." if a.confusions else ".")
        for a in annotators[:limit]
    ]
    return lines + [f"{schema.ANNOTATORS} lists all {len(annotators):,}."] * (
        len(annotators) > limit
    )


def format_noise_interval(audit: AuditSummary) -> str:
    if not audit.noise_interval:
        return ""
    low, high = audit.noise_interval
    return f" ({math.floor(1000 * low) / 10}% to {math.ceil(1000 * high) / 10}%)"


def count_findings(audit: AuditSummary) -> dict[str, int]:
    """Return row counts over all splits, with the keys of `Findings.group_by_finding`."""
    counts = _count_training_findings(audit) | audit.finding_counts
    return counts | {"leaks": audit.leaked_images} if audit.reference_run else counts


def _count_training_findings(audit: AuditSummary) -> dict[str, int]:
    return {
        "unlabelled": audit.unlabelled,
        "outliers": audit.outliers,
        "votes": audit.split_votes,
        "conflicts": audit.conflicting_duplicates,
        "leaks": audit.leaks,
    }


def _format_findings(audit: AuditSummary) -> list[str]:
    leaks = (
        "Already in the reference run, or leaks"
        if audit.reference_run
        else "Leaks between training and val or test"
    )
    descriptions = {
        "unlabelled": "Unlabelled, and given a suggestion",
        "outliers": "Seemingly of no class",
        "votes": "With votes that disagree",
        "conflicts": f"Near-duplicates with different labels, in {schema.DUPLICATES}",
        "leaks": f"{leaks}, in {schema.DUPLICATES}",
    }
    training = _count_training_findings(audit)
    return [
        f"{descriptions[name]}: {format_count(count, 'image')}"
        + (
            "."
            if audit.reference_run or count == training[name]
            else f", {training[name]:,} of them in training."
        )
        for name, count in count_findings(audit).items()
        if count and name in descriptions
    ]


def format_class_faults(record: Record, limit: int) -> list[str]:
    """Return the `limit` largest class-level faults, each with a suggested fix."""
    if not (audit := record.audit) or not audit.informed:
        return []
    lines = [
        f"The model cannot tell {quote_name(fault.label)} from {quote_name(fault.other)} "
        f"({format_count(fault.count, 'image')}). Mistakes between them are not in the estimate. "
        f"Are they one class? If so, rename {quote_name(fault.label)} to {quote_name(fault.other)}."
        if fault.kind == "same"
        else f"{format_count(fault.count, 'image')} labelled {quote_name(fault.label)} look like "
        f"{quote_name(fault.other)}. Review them together, with that pair as the page's filter."
        for fault in audit.class_faults[:limit]
    ]
    if (rest := len(audit.class_faults) - limit) > 0:
        lines.append(f"{schema.RECORD} lists {format_count(rest, 'more pair')} of classes.")
    lines[:0] = [
        f"The images labelled {quote_name(label)} match the name {quote_name(other)} better than "
        "their own. If the "
        "names are swapped, rename the classes; no image was flagged for this."
        for label, other in audit.name_matches.items()
    ]
    named = {name for f in audit.class_faults if f.kind == "same" for name in (f.label, f.other)}
    if unreliable := [name for name in list_unreliable_classes(record) if name not in named]:
        lines.append(
            f"Mistakes cannot be told from overlap between classes in {format_names(unreliable)}, "
            "so the model keeps most of those labels. Review some suspects and train again."
        )
    return lines


def _format_accuracy(metrics: Metrics) -> list[str]:
    accuracy = (
        metrics.validation_accuracy if metrics.test_accuracy is None else metrics.test_accuracy
    )
    if not (split := metrics.scored_split):
        is_held_out = metrics.validated_on == "held-out labels"
        return [
            f"Accuracy on images kept out of training, against their given labels: {accuracy:.1%}."
        ] * is_held_out
    if not (leaks := metrics.leaks):
        accuracy = metrics.score.accuracy if metrics.score else accuracy
        return [f"Accuracy on the {split} split: {accuracy:.1%}."]
    if leaks.other_accuracy is None:
        return [
            f"Every {split} image {_LEAK_CAUSE}, so its accuracy ({accuracy:.1%}) "
            "says nothing about new images."
        ]
    return [
        f"Accuracy on the {split} split: {leaks.other_accuracy:.1%}, "
        f"on {format_count(leaks.other_count, 'image')} without leaks.",
        f"With the {format_count(leaks.count, 'leak')} it is {accuracy:.1%}; each {_LEAK_CAUSE}.",
    ]


def format_notes(record: Record) -> list[str]:
    """Return sentences on skipped images, other findings, the features and applied decisions."""
    data, audit = record.data, record.audit
    counts = [(data.skipped, f"Skipped, with reasons in {schema.SKIPPED}")]
    if audit:
        counts += [
            (audit.reviewed, "With a reviewed label"),
            (audit.unfamiliar, "In a group unlike the rest, where relabel applies no suggestion"),
        ]
    lines = [f"{text}: {format_count(count, 'image')}." for count, text in counts if count]
    lines += _format_findings(audit) if audit else []
    if audit and audit.is_instance_dependent:
        lines.append("Mistakes fall mostly on images that resemble another class, as people's do.")
    for name, spellings in list(data.merged_spellings.items())[:10]:
        lines.append(f"Merged into the class {quote_name(name)}: {format_names(spellings)}.")
    if data.unseen_classes:
        treatment = "counted as errors" if record.model else "and so not judged"
        lines.append(f"Classes not in training, {treatment}: {format_names(data.unseen_classes)}.")
    lines[:0] = _format_decisions(record)
    if unmatched := data.unmatched_corrections:
        lines.append(
            f"{format_count(len(unmatched), 'correction')} matched no image, or several: "
            f"{format_names(unmatched)}."
        )
    return lines


def format_features(record: Record, is_detailed: bool) -> list[str]:
    """Return one sentence on the plan of the features."""
    source = record.audit.features if record.audit else None
    if not source and (record.settings["finetune"] or not record.architecture):
        return []
    name, size = (
        (source.backbone, source.size)
        if source
        else (record.architecture, record.preprocessing.size)
    )
    parts = [f"{BACKBONE_TITLES.get(name, name)} at {record.first_pass_size or size} pixels"]
    if is_detailed and record.readouts != (OUTPUT,):
        parts[0] += f" (readouts {', '.join(record.readouts)})"
    if record.is_adapted:
        parts[0] += ", with upper blocks that were adapted to these images"
    if large := record.cascade:
        share = record.cascade_share
        images = f"the most uncertain {100 * share:.2g}%" if share else "the uncertain images"
        parts.append(
            f"{BACKBONE_TITLES.get(large, large)} on {'every image' if share == 1 else images}"
        )
    if record.class_name_share or (
        record.model and record.model.has_prior and not record.is_multi_label
    ):
        parts.append("the meaning of the class names")
    return [f"Built on pretrained networks: {'; '.join(parts)}."]


def _format_decisions(record: Record) -> list[str]:
    data, summary, lines = record.data, record.decisions, []
    path = summary and shorten_path(Path(summary.path))
    if data.decisions:
        origin = f", from {path}" if path and record.settings["history"] else ""
        lines.append(
            f"Carried {format_count(data.decisions, 'review decision')} into this run{origin}."
        )
    outdated = data.outdated_decisions
    examples = format_names(outdated, 3)
    reasons = {
        f"whose image has been given another label since, or whose class is gone ({examples})": len(
            outdated
        )
    }
    if summary:
        changed = summary.changed_images
        reasons[f"whose image has changed ({format_names(changed, 3)})"] = len(changed)
        reasons["made for another set of labels on these images"] = summary.other_task_count
        reasons["on images that are not in this data"] = summary.absent_count
    if total := sum(reasons.values()):
        details = "; ".join(f"{count:,} {reason}" for reason, count in reasons.items() if count)
        origin = f" of {path}" if path and record.settings["history"] else ""
        lines.append(f"Left out {format_count(total, 'decision')}{origin}: {details}.")
    return lines


def format_opening(record: Record) -> str:
    if record.model:
        opening = f"Trained on {format_count(record.data.images['train'], 'image')}"
    else:
        count = sum(record.data.images.values()) - record.data.unjudged
        opening = f"Audited {format_count(count, 'image')}"
    count = len(record.classes)
    opening += f" with {count:,} tags" if record.is_multi_label else f" in {count:,} classes"
    if record.audit and record.audit.reference_run:
        opening += f", against {shorten_path(Path(record.audit.reference_run))}"
    return f"{opening}."


def format_summary(directory: Path, record: Record, check: SpotCheck | None) -> str:
    directory, audit = shorten_path(directory), record.audit
    locations = [f"The run:    {directory}"]
    if record.audit:
        locations.append(f"The report: {directory / schema.REPORT}")
    if record.distillation:
        locations.append(f"Next:       {format_command('export', directory)}")
    elif audit and (audit.total_suspect_count or audit.unlabelled) and record.data.has_images:
        locations.append(f"Next:       {format_command('review', directory)}")
    elif record.model:
        locations.append(f"Next:       {format_command('predict', directory)} IMAGES")
    paragraphs = [
        [format_opening(record), *format_headline(record), *format_spot_check(check)],
        format_distillation(record.distillation) if record.distillation else [],
        format_class_faults(record, SUMMARY_FAULT_COUNT),
        format_annotators(record, SUMMARY_FAULT_COUNT),
        [*format_notes(record), *format_features(record, is_detailed=False)],
        locations,
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def format_distillation(summary: DistillationSummary) -> list[str]:
    """Return a table of the student beside its teacher, and what its accuracies mean."""
    formats = {"accuracy": ".1%", "megabytes": ".1f", "milliseconds": ".1f"}
    lines = [" " * 7 + "".join(f"{name:>14}" for name in formats)]
    for title, figures in (("Teacher", summary.teacher), ("Student", summary.student)):
        values = ((getattr(figures, name), spec) for name, spec in formats.items())
        lines.append(
            title + "".join(f"{'–' if v is None else format(v, s):>14}" for v, s in values)
        )
    lines.append("The size is that of the ONNX file, and the time that of one image on one core.")
    if interval := summary.difference_interval:
        is_held_out = summary.split == "train"
        images = format_count(
            summary.count, f"{'held-out' if is_held_out else summary.split} image"
        )
        difference = (summary.student.accuracy or 0) - (summary.teacher.accuracy or 0)
        lines.append(
            f"Student less teacher, on {images}: {100 * difference:+.1f} points (95% interval "
            f"{100 * interval[0]:+.1f} to {100 * interval[1]:+.1f})."
        )
        if is_held_out:
            lines.append(
                "Held-out images are kept out of training; the teacher is refitted without them. "
                f"{NOISY_ACCURACY_CAVEAT}"
            )
    if summary.unlabelled_count:
        lines.append(
            f"The teacher labelled {format_count(summary.unlabelled_count, 'more image')}."
        )
    return lines


def format_spot_check(check: SpotCheck | None) -> list[str]:
    if check is None:
        return []
    return [
        f"From a spot check of {format_count(check.images, 'random image')}:",
        f"  true accuracy  {check.accuracy}, on images that a model has not trained on",
        f"  wrong labels   {check.noise_rate}",
        "Quote these two: a person checked them. The other figures rest on unchecked labels.",
    ]


def format_review_summary(directory: Path, record: Record, check: SpotCheck | None) -> str:
    lines = ["", *format_spot_check(check)]
    if (corrections := directory / schema.CORRECTIONS).exists():
        flags: list[object] = [
            format_flag(name, value) for name, value in record.given_settings.items()
        ]
        if not record.settings.get("history", True):
            flags += ["--corrections", corrections]
        command = format_command("train", find_data_path(directory, record), *flags)
        if not record.model:
            command = f"{format_command('relabel', directory)} --out CLEANED"
        lines.append(f"Next: {command}")
    return "\n".join(lines)


def format_flag(name: str, value: object) -> str:
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={','.join(map(str, value)) if isinstance(value, list) else value}"
