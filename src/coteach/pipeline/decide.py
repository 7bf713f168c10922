"""The decisions that a run applies: those of its project, and any that the user passes."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from coteach.config.settings import Settings
from coteach.data.listing import Listing
from coteach.data.tags import parse_tags
from coteach.decisions.images import ImageIndex
from coteach.decisions.log import DecisionLog
from coteach.decisions.log_format import HEADER, Entries, format_entries
from coteach.decisions.resolution import Resolution, Resolver
from coteach.pipeline.corrections import Corrections, CorrectionsImporter
from coteach.progress import logger
from coteach.storage import schema
from coteach.storage.directory import get_default_directory
from coteach.storage.locations import get_log_path, get_relative_path
from coteach.storage.project import import_run_edits, try_read_record
from coteach.storage.record import DecisionSummary


@dataclass(frozen=True)
class AppliedDecisions:
    log: DecisionLog  # in memory only, under `history=False`
    log_path: Path
    images: ImageIndex
    resolution: Resolution
    unmatched_corrections: list[str]

    def summarise(self, listing: Listing, directory: Path) -> DecisionSummary:
        """`listing` is the data before the decisions, and `directory` is that of the run."""
        resolution, images = self.resolution, self.images
        by_name, rows_by_name = resolution.expand_to_copies(images), defaultdict(list)
        for row, name in enumerate(images.names if by_name else ()):
            if name in by_name and not listing.rows.problems[row]:
                rows_by_name[name].append(row)
        counts: dict[str, Counter[str]] = {"label": Counter(), "drop": Counter()}
        for name, rows in rows_by_name.items():
            decision = by_name[name]
            given = listing.rows.reviewed[rows[0]] or images.get_majority_label(rows)
            old, new = (resolution.renames.get(n, n) for n in (given, decision.verdict[1]))
            if (
                given and old != new and decision.copy_count == 1
            ):  # A spare copy is not mislabelled.
                counts[decision.action][listing.rows.splits[rows[0]]] += 1
        for digest, verdicts in resolution.group_tag_verdicts().items():
            tags = parse_tags(images.labels[row := images.find_rows(digest)[0]])
            is_changed = any((tag in tags) != is_present for tag, is_present in verdicts.items())
            if is_changed and images.names[row] not in by_name:
                counts["label"][listing.rows.splits[row]] += 1
        return DecisionSummary(
            path=str(self.log_path),
            relative_path=get_relative_path(self.log_path, directory),
            changed_images=sorted(resolution.changed),
            other_task_count=resolution.other_task_count,
            absent_count=resolution.absent_count,
            corrected_counts=dict(counts["label"]),
            dropped_counts=dict(counts["drop"]),
        )

    def format_log(self) -> str:
        """A log of exactly these decisions, under this data's names."""
        task = self.images.task
        decisions = [
            d if d.task == task.id else structs.replace(d, task=task.id)
            for d in (self.resolution.latest | self.resolution.tags).values()
        ]
        return f"{HEADER}\n{format_entries(Entries(decisions, [task]))}"


def resolve_decisions(
    listing: Listing, settings: Settings, corrections: Corrections | None, out: Path | None
) -> AppliedDecisions:
    images, log_path = ImageIndex.from_listing(listing), get_log_path(settings.decisions)
    log = DecisionLog(log_path if settings.history else None)
    if settings.decisions and corrections is None and not log_path.exists():
        logger.warning(f"{log_path} does not exist, so no decision applies; the first creates it.")
    parents = [path.parent for path in (get_default_directory(listing.path), out) if path]
    import_run_edits(log, images, parents, listing)
    sources = [] if corrections is None else [corrections]
    if settings.history and out and (out / schema.CORRECTIONS).exists():
        is_own_run = (record := try_read_record(out)) and record.decisions
        sources = sources if is_own_run else [out / schema.CORRECTIONS, *sources]
    importer = CorrectionsImporter(listing, images, log, log_path, parents)
    unmatched = {n for source in sources for n in importer.import_source(source, settings.encoding)}
    resolution = Resolver(log, images).resolve()
    return AppliedDecisions(log, log_path, images, resolution, sorted(unmatched))
