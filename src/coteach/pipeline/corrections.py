"""The table that a user passes as `corrections`, as decisions in the project's log."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from msgspec import structs

from coteach.data.labels import ClassMatcher
from coteach.data.listing import Listing
from coteach.data.sources import Source
from coteach.data.tables.base import Table
from coteach.decisions.decision import Decision
from coteach.decisions.fingerprints import add_fingerprints
from coteach.decisions.images import ImageIndex, get_project_path
from coteach.decisions.log import DecisionLog
from coteach.decisions.passed_table import compute_origin, compute_table_id, import_table
from coteach.decisions.table import is_audit_table, match_names, open_corrections, parse_corrections
from coteach.files import expand_path
from coteach.pipeline.read import DataFrame
from coteach.storage import schema
from coteach.storage.findings import Findings
from coteach.storage.migrations.images import read_run_images
from coteach.storage.project import list_runs, open_corrections_file, open_run_log, try_read_record
from coteach.storage.record import Record

type Corrections = str | os.PathLike[str] | DataFrame | Mapping[Any, Any]


class CorrectionsImporter:
    """`images` is the index of `listing`, and `parents` may hold runs of the project."""

    def __init__(
        self,
        listing: Listing,
        images: ImageIndex,
        log: DecisionLog,
        log_path: Path,
        parents: list[Path],
    ) -> None:
        self.listing, self.images, self.log = listing, images, log
        self.log_path, self.parents = log_path, parents

    def import_source(self, source: Corrections, encoding: str) -> list[str]:
        """Returns the names that match no image."""
        path = expand_path(source).resolve() if isinstance(source, str | os.PathLike) else None
        record = try_read_record(path.parent) if path and path.exists() else None
        table_path = get_project_path(str(path), self.log_path.parent) if path else None
        settled: list[Decision] = []
        is_complete = True
        if path and record and path.name == schema.CORRECTIONS:
            settled, rows = self._import_run_corrections(path.parent, record, table_path)
        elif is_audit_table(table := open_corrections(path or source, encoding)):
            own_run = (path.parent, record) if path and record else None
            rows, is_complete = self._select_edits(table, own_run), False
        else:
            rows = parse_corrections(table)
        table_id = compute_table_id(rows, table_path)
        fingerprint = functools.partial(add_fingerprints, find_source=self._find_source)
        rows = import_table(rows, table_id, self.log, self.images, fingerprint, is_complete)
        return [
            row.image
            for row in settled + rows
            if row.action and not row.renamed_class and not self.images.find_rows(row.digest)
        ]

    def _import_run_corrections(
        self, directory: Path, record: Record, table_path: str | None
    ) -> tuple[list[Decision], list[Decision]]:
        """Returns the rows that need no more reading, and those to read as any table's.

        The run's rows keep its task, and its edits also reach its own project's log.
        """
        own_log = open_run_log(directory, record) if self.log.path else DecisionLog(None)
        file = open_corrections_file(directory, record, own_log, self.listing)
        file.keeps_state &= bool(self.log.path)
        file.import_edits()
        self.log.refresh()
        missing = file.list_missing_rows(self.log)
        if own_log.path == self.log.path and not own_log.is_isolated:
            self.log.try_append(missing, [file.images.task])
            # Names that the run's own data does not have are tried on this data.
            return [r for r in file.rows if r.digest], [r for r in file.rows if not r.digest]
        table_id = compute_table_id([], table_path)
        missing = [structs.replace(d, origin=compute_origin(table_id, d)) for d in missing]
        self.log.try_append(missing, [file.images.task])
        return [], file.rows

    def _select_edits(self, table: Table, own_run: tuple[Path, Record] | None) -> list[Decision]:
        """The rows of a run's `labels.csv`, or of a copy, whose label the run did not write."""
        rows, images = parse_corrections(table), self.images
        runs = [own_run] if own_run else list_runs(self.log_path, self.parents, schema.SAMPLES)
        written = _collect_written_labels(runs)
        scores = table.read_optional_cells("p_wrong")
        names = match_names({row.image for row in rows}, images.row_by_name)
        decided = {(d.digest, d.label) for d in self.log.decisions.values()}

        def is_edited(row: Decision, score: str) -> bool:
            if row.action != "label":
                return row.action == "drop"
            if labels := written.get((row.image, _round_score(score))):
                return not ClassMatcher(labels).find_class(row.label)
            if row.image not in names:
                return False
            # Its run is gone, so only a label that the image has never had is an edit.
            digest = images.digests[images.row_by_name[names[row.image]]]
            label = images.matcher.find_class(row.label) or row.label
            return label not in images.find_classes(digest) and (digest, label) not in decided

        edited = [row for row, score in zip(rows, scores, strict=True) if is_edited(row, score)]
        if not own_run:
            return edited
        audited = read_run_images(*own_run, self.listing).index  # The names may have changed since.
        digests = {name: audited.digests[row] for name, row in audited.row_by_name.items()}
        return [structs.replace(row, digest=digests.get(row.image, b"")) for row in edited]

    def _find_source(self, decision: Decision) -> Source | None:
        rows = self.images.find_rows(decision.digest)
        return self.listing.rows.sources[rows[0]] if rows and self.listing.has_images else None


def _collect_written_labels(runs: Iterable[tuple[Path, Record]]) -> dict[tuple[str, str], set[str]]:
    """The label of each row of `labels.csv`, by its other cells `image` and `p_wrong`."""
    written = defaultdict(set)
    for directory, record in runs:
        for row in Findings.read(directory, record.classes).list_findings():
            written[row.image, _round_score(f"{row.p_wrong:.6f}" if row.label else "")].add(
                row.label
            )
    return written


def _round_score(cell: str) -> str:
    """A spreadsheet may have changed the number's format."""
    try:
        return f"{float(cell):.4f}"
    except ValueError:
        return cell
