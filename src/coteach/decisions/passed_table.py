"""A table that is passed as `corrections`. The log records which of its rows were read before."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from msgspec import structs

from coteach.decisions.decision import Decision, compute_id, make_portable
from coteach.decisions.edits import TableReader, get_row_key
from coteach.decisions.images import ImageIndex
from coteach.decisions.log import DecisionLog
from coteach.decisions.resolution import Resolver
from coteach.decisions.task import PREFIX_BYTES, Task

Fingerprinter = Callable[[list[Decision]], list[Decision]]


def compute_table_id(rows: Sequence[Decision], relative_path: str | None) -> str:
    """A dict or a frame is known by its content, so that repeating a call decides nothing anew."""
    parts = sorted(make_portable(row.image) + "\0" + row.label.casefold() for row in rows)
    return compute_id("f", *([relative_path] if relative_path else parts))[:8]


def compute_origin(table_id: str, row: Decision) -> str:
    key = get_row_key(structs.replace(row, image=make_portable(row.image)))
    return f"{table_id}:{compute_id('r', key)[:12]}"


def import_table(
    rows: Sequence[Decision],
    table_id: str,
    log: DecisionLog,
    images: ImageIndex,
    add_fingerprints: Fingerprinter,
    is_complete: bool = True,
) -> list[Decision]:
    """Appends the table's edits to `log`, and returns its rows with their digests.

    If `is_complete`, a row that has been deleted from the table withdraws its decision.
    """
    resolver, keys = Resolver(log, images), [compute_origin(table_id, row) for row in rows]
    earlier = {
        d.origin: d
        for d in resolver.decisions
        if d.origin.startswith(table_id) and images.find_rows(d.digest) and resolver.translate(d)
    }
    # A row that its table has withdrawn is new when it returns. One withdrawn elsewhere is not.
    retracted = {i for d in log.decisions.values() if d.origin for i in d.withdraws.split()}
    baseline = {key: d for key, d in earlier.items() if d.id not in retracted}
    edits = TableReader(resolver, baseline, datetime.now(UTC)).find_edits(rows, keys)

    def select_rows(indices: list[int]) -> list[Decision]:
        return [structs.replace(edits.rows[index], origin=keys[index]) for index in indices]

    imported, task = _bind_to_data(select_rows(edits.imported), log, images)
    withdrawals = [
        structs.replace(
            resolver.build_withdrawal(resolver.translate(old) or old), origin=old.origin
        )
        for old in edits.deleted
        if is_complete
    ]
    decided = add_fingerprints(select_rows(edits.decided))
    log.try_append([*imported, *decided, *withdrawals], [images.task, task])
    return edits.rows


def _bind_to_data(
    rows: list[Decision], log: DecisionLog, images: ImageIndex
) -> tuple[list[Decision], Task]:
    """Rows from elsewhere carry no task but the labels that they answered. Those that apply to
    this data take its task, so that they follow its classes from now on."""
    foreign = [row for row in rows if not row.task]
    task = Task.from_labels({d.digest[:PREFIX_BYTES]: d.answered for d in foreign if d.answered})
    scratch = DecisionLog(None)
    scratch.stage([d for d in log.decisions.values() if d.renamed_class], log.tasks.values())
    scratch.stage([structs.replace(row, task=task.id) for row in foreign], [task])
    applied = {d.id: d for d in Resolver(scratch, images).resolve().latest.values()}

    def bind_row(row: Decision) -> Decision:
        if row.task:
            return row
        if row.id in applied:
            return structs.replace(applied[row.id], task=images.task.id, origin=row.origin)
        return structs.replace(row, task=task.id)

    return list(map(bind_row, rows)), task
