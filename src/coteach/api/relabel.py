"""`Run.relabel`: which labels change in the rewritten data."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from coteach.config.loading import load_settings
from coteach.data.boxes import LAYOUTS as BOX_LAYOUTS
from coteach.data.digests import add_digests
from coteach.data.listing import Listing, ReadOptions
from coteach.data.tags import format_tags, parse_tags
from coteach.data.writers import write_dataset
from coteach.data.writers.changes import Change
from coteach.decisions.corrections_file import CorrectionsFile
from coteach.decisions.images import ImageIndex
from coteach.decisions.resolution import Resolver, apply_resolution
from coteach.errors import CoteachError, UsageError, format_names, format_parameter
from coteach.pipeline.deduplicate import CopySets
from coteach.pipeline.read import read_data
from coteach.progress import logger
from coteach.storage import schema
from coteach.storage.findings import Findings
from coteach.storage.locations import find_relocation
from coteach.storage.record import Record
from coteach.storage.tags import read_tag_findings

PARTLY_REVIEWED = "some tags reviewed"  # Unlike "reviewed", it leaves the image open to the audit.


class RelabelOptions(NamedTuple):
    """The arguments of `Run.relabel`, which documents them."""

    threshold: float | None
    copy: bool
    drop_duplicates: bool
    drop_leaks: bool


def relabel_data(
    record: Record, file: CorrectionsFile, out: Path, relabel_options: RelabelOptions
) -> dict[str, int]:
    """`file` holds the corrections of the run that `record` describes."""
    directory, (threshold, copy, drop_duplicates, drop_leaks) = file.path.parent, relabel_options
    parameter = format_parameter("threshold")
    if threshold is not None and not 0 < threshold <= 1:
        raise UsageError(f"{parameter} must be above 0 and at most 1, not {threshold}")
    if (drop_duplicates or drop_leaks) and record.data.layout in BOX_LAYOUTS:
        raise CoteachError(
            "dropping a copied box would turn its object into background; "
            f"remove the images in {schema.DUPLICATES} instead"
        )
    listing, options = _read_run_data(directory, record, file.images)
    images = ImageIndex.from_listing(listing)
    if unmatched := [
        row.image
        for row in file.rows
        if row.action and not row.renamed_class and not images.find_rows(row.digest)
    ]:
        logger.warning(f"These corrections match no image, or several: {format_names(unmatched)}")
    decisions = Resolver(file.log, images).resolve()
    decided = apply_resolution(listing, decisions, images)
    if outdated := [decision.image for decision in decisions.outdated]:
        logger.warning(
            "These images have been given another label since their decision: "
            f"{format_names(outdated)}"
        )
    if changed := [name for name in sorted(decisions.changed) if name not in unmatched]:
        logger.warning(f"These images have changed since their decision: {format_names(changed)}")
    changes = {}
    if threshold is not None and listing.is_multi_label:
        changes = _suggest_tags(directory, record, file.images, decided, threshold)
    elif threshold is not None:
        suggestions = _select_suggestions(Findings.read(directory, record.classes), threshold)
        is_batch = bool(record.audit and record.audit.reference_run)
        changes = _filter_applicable_suggestions(
            suggestions, file.images, listing, set(outdated), is_batch, decisions.renames
        )
    decided_names = decisions.expand_to_copies(images)
    for row, given_label in zip(decided.rows, listing.rows.labels, strict=True):
        if row.name in decided_names:
            changes[row.name] = Change(row.reviewed, "reviewed")
        elif change := changes.get(row.name):
            label = decisions.renames.get(change.label, change.label)
            changes[row.name] = change._replace(label=label)
        elif row.label != given_label:
            changes[row.name] = Change(row.label, "renamed")
    for row in decided.rows if listing.is_multi_label else ():
        settled, change = decided.reviewed_tags.get(row.name, frozenset()), changes.get(row.name)
        if settled and (not change or change.source == "renamed"):
            change = Change(
                row.reviewed or row.label, "reviewed" if row.reviewed else PARTLY_REVIEWED
            )
        if change and row.name not in decided_names:
            unknown = listing.unknown_tags.get(row.name, frozenset()) - settled
            changes[row.name] = change._replace(unknown_tags=unknown)
    if drop_duplicates or drop_leaks:
        sets = CopySets.read(directory, record, file.images, images, changes)
        changes |= sets.drop_copies(drop_duplicates, drop_leaks)
    if not changes:
        logger.warning(f"No label changes: review the run first, or pass {parameter}.")
    write_dataset(listing, options, changes, out, copy, decisions.renames)
    counts = Counter(change.source if change.label else "dropped" for change in changes.values())
    counts["reviewed"] += counts[PARTLY_REVIEWED]
    kinds = ["reviewed", "model-labelled", "dropped"] + ["renamed"] * bool(counts["renamed"])
    return {kind: counts[kind] for kind in kinds}


def _read_run_data(
    directory: Path, record: Record, audited: ImageIndex
) -> tuple[Listing, ReadOptions]:
    """The run's data as it is now, read as the run read it."""
    locate_path, settings = find_relocation(directory, record).locate_path, dict(record.settings)
    if settings.get("image_directory"):
        settings["image_directory"] = locate_path(settings["image_directory"])
    options = replace(
        ReadOptions.from_settings(load_settings(**settings)), need_images=record.data.has_images
    ).inherit(record.data.columns, settings, record.data.case_sensitive)
    listing, _ = add_digests(read_data(locate_path(record.data.path), options))
    if not listing.has_images:  # The arrays that identified its rows are not here.
        known = dict(zip(audited.names, audited.digests, strict=True))
        digests = [known.get(name, b"") for name in listing.rows.names]
        listing = replace(listing, rows=replace(listing.rows, digests=digests))
    return listing, options


def _suggest_tags(
    directory: Path, record: Record, audited: ImageIndex, decided: Listing, threshold: float
) -> dict[str, Change]:
    """Flips the confident suspect pairs of training images, where no person has decided them and
    the data still has what was audited."""
    findings, pairs = Findings.read(directory, record.classes), read_tag_findings(directory)
    is_confident = pairs.suspect & (pairs.p_wrong >= threshold) & ~findings["unfamiliar"][:, None]
    rows = {
        audited.digests[audited.row_by_name[findings.get_cell("image", row)]]: row
        for row in np.flatnonzero(is_confident.any(1) & findings.is_training).tolist()
    }
    changes = {}
    for image in decided.rows:
        if (row := rows.get(image.digest)) is None or image.reviewed or image.split != "train":
            continue
        tags = set(parse_tags(image.label))
        flipped = {
            tag
            for column in np.flatnonzero(is_confident[row])
            if ((tag := record.classes[column]) in tags) == pairs.given[row, column]
        } - decided.reviewed_tags.get(image.name, frozenset())
        if flipped:
            changes[image.name] = Change(format_tags(tags ^ flipped), "model-labelled")
    return changes


def _select_suggestions(findings: Findings, threshold: float) -> dict[str, str]:
    suggested = findings["suggested"]
    is_confident = (
        (findings["p_suggested"] >= threshold)
        & (suggested >= 0)
        & ~findings["reviewed"]
        & ~findings["unfamiliar"]
    )
    rows = np.flatnonzero(is_confident & (findings["suspect"] | (findings["label"] < 0)))
    return {findings.get_cell("image", row): findings.classes[suggested[row]] for row in rows}


def _filter_applicable_suggestions(
    suggestions: dict[str, str],
    audited: ImageIndex,
    listing: Listing,
    outdated: set[str],
    is_batch: bool,
    renames: dict[str, str],
) -> dict[str, Change]:
    """A suggestion replaces only the label that was audited, and never one that a person gave."""
    images = ImageIndex.from_listing(listing)
    changes: dict[str, Change] = {}
    for name, suggestion in suggestions.items():
        digest = audited.digests[audited.row_by_name[name]]
        rows = [listing.rows[index] for index in images.find_rows(digest)]
        is_known = is_batch or suggestion in renames.values()
        label = images.matcher.find_class(suggestion) or (suggestion if is_known else None)
        now, then = ({renames.get(n, n) for n in i.find_classes(digest)} for i in (images, audited))
        is_unchanged = now == then
        if label and is_unchanged and not any(row.reviewed or row.name in outdated for row in rows):
            votes = Counter(row.name for row in rows)
            changed = (
                row
                for row in rows
                if row.split == "train" and (row.label != label or votes[row.name] > 1)
            )
            changes |= {row.name: Change(label, "model-labelled") for row in changed}
    return changes
