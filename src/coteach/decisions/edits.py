"""From a table of corrections to rows of the log: which rows are new, edited or deleted."""

import difflib
import functools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from msgspec import structs

from coteach.data.labels import normalise_label
from coteach.decisions.decision import TIME_RESOLUTION, Decision
from coteach.decisions.resolution import Resolver
from coteach.decisions.table import match_names
from coteach.errors import CoteachError, quote_name
from coteach.progress import logger

MIN_NEW_CLASS_USES = 3


class Edits(NamedTuple):
    rows: list[Decision]  # the table's, each with its digest and its id where it has them
    decided: list[int]  # indices of the rows that were typed or altered
    imported: list[int]  # indices of the rows that were decided elsewhere, at a known time
    deleted: list[Decision]  # of the baseline


def get_row_key(row: Decision) -> str:
    """Identifies a row between two readings of a table, whatever its label."""
    return f"{row.image}\0{row.digest.hex()}\0{row.renamed_class}"


class TableReader:
    """Compares a table with its `baseline`: the decision that each row key last stood for."""

    def __init__(
        self, resolver: Resolver, baseline: Mapping[str, Decision], edit_time: datetime
    ) -> None:
        self.resolver, self.images = resolver, resolver.images
        self.baseline, self.edit_time = baseline, edit_time
        self._known: dict[bytes, list[Decision]] = defaultdict(list)
        for stored in resolver.decisions:
            self._known[stored.digest].append(stored)
            if (translated := resolver.translate(stored)) and translated is not stored:
                self._known[stored.digest].append(translated)

    def find_edits(self, rows: Sequence[Decision], keys: Sequence[str]) -> Edits:
        """`keys` has the key of each row in `baseline`."""
        rows = self._canonicalise_labels(self._forget_copied_digests(rows))
        typed_names = {row.image for row in rows if row.image and not row.digest}
        names = match_names(typed_names, self.images.row_by_name) if typed_names else {}
        edits = Edits([], [], [], [])
        last_index = {key: index for index, key in enumerate(keys) if rows[index].action}
        for index, (row, key) in enumerate(zip(rows, keys, strict=True)):
            old, was_written = self.baseline.get(key), bool(row.digest and row.answered)
            if old and not row.digest:  # A name keeps meaning the image that it first meant.
                row = structs.replace(row, image=old.image, digest=old.digest)
            elif not row.digest and row.image in names:
                row = self._identify(row, self.images.row_by_name[names[row.image]])
            if row.digest and not row.box and last_index.get(key) == index:
                # The times of new decisions keep the order of their rows.
                time = self.edit_time - (len(rows) - 1 - index) * TIME_RESOLUTION
                row = self._compare_row(row, old, was_written, time, edits)
            edits.rows.append(row)
        kept = {row.id for row in edits.rows} | self.resolver.withdrawn_ids
        edits.deleted.extend(
            old
            for key, old in self.baseline.items()
            if key not in last_index and old.id not in kept
        )
        self._check_new_classes(edits)
        return edits

    def forget_withdrawn(self, rows: Sequence[Decision], keys: Sequence[str]) -> list[Decision]:
        """A withdrawn row that has been put back into the table is read as one that was typed."""

        def is_restored(row: Decision, key: str) -> bool:
            known = () if key in self.baseline else self._known[row.digest]
            return any(d.time == row.time and d.id in self.resolver.withdrawn_ids for d in known)

        return [
            structs.replace(row, time=None, answered="") if is_restored(row, key) else row
            for row, key in zip(rows, keys, strict=True)
        ]

    def _compare_row(
        self,
        row: Decision,
        old: Decision | None,
        was_written: bool,
        edit_time: datetime,
        edits: Edits,
    ) -> Decision:
        known = [d for d in self._known[row.digest] if d.renamed_class == row.renamed_class]
        agreeing = [d for d in known if d.verdict == row.verdict]
        if old and (old.verdict == row.verdict or any(d.id == old.id for d in agreeing)):
            if _get_annotations(old) == _get_annotations(row):
                return structs.replace(old, label=row.label, notes=row.notes)
            assert old.time is not None
            edits.decided.append(len(edits.rows))
            time = old.time + TIME_RESOLUTION
            return structs.replace(old, notes=row.notes, source=row.source, time=time).assign_id()
        if row.time and not (old and old.time == row.time):
            if same := [d for d in agreeing if d.time == row.time]:
                return structs.replace(row, id=same[0].id, task=same[0].task)
            if all(d.time != row.time for d in known):
                edits.imported.append(len(edits.rows))
                return row.assign_id()
        elif agreeing and was_written and not old:  # A spreadsheet has reformatted the time.
            return structs.replace(row, id=agreeing[-1].id, time=agreeing[-1].time)
        # It answers the label that the data has now, and is newer than the row that it alters.
        if (index := self.images.find_copy(row)) is not None:
            row = self._identify(row, index)
        elif old:
            row = structs.replace(old, label=row.label, action=row.action, notes=row.notes)
        earlier = [time + TIME_RESOLUTION for time in (row.time, old and old.time) if time]
        edits.decided.append(len(edits.rows))
        return structs.replace(row, time=max([edit_time, *earlier])).assign_id()

    def _identify(self, row: Decision, index: int) -> Decision:
        adds_class = row.action == "label" and not self.images.matcher.find_class(row.label)
        return self.images.identify(structs.replace(row, adds_class=adds_class), index)

    def _forget_copied_digests(self, rows: Sequence[Decision]) -> list[Decision]:
        """A copy of a row with another name typed over it still has the first row's digest."""
        names: dict[object, str] = {}
        for row in (*self.baseline.values(), *rows):
            names.setdefault((row.digest, row.time, row.renamed_class), row.image)

        def is_copy(row: Decision) -> bool:
            if not (row.digest and row.time) or row.copy_count > 1:
                return False
            is_first = names[row.digest, row.time, row.renamed_class] == row.image
            return not is_first and all(d.image != row.image for d in self._known[row.digest])

        return [
            structs.replace(row, digest=b"", time=None) if is_copy(row) else row for row in rows
        ]

    def _canonicalise_labels(self, rows: Sequence[Decision]) -> list[Decision]:
        """Each label as the data spells it. The label `drop` becomes that action."""
        find_class = functools.cache(self.images.matcher.find_class)

        def canonicalise_label(row: Decision) -> Decision:
            if row.action != "label" or row.renamed_class:  # A rename may change only the spelling.
                return row
            if label := find_class(row.label):
                return row if label == row.label else structs.replace(row, label=label)
            is_drop = row.label.lower() == "drop"
            return structs.replace(row, action="drop", label="") if is_drop else row

        return list(map(canonicalise_label, rows))

    def _check_new_classes(self, edits: Edits) -> None:
        """A correction may start a new class, but a typo must not."""
        classes = {normalise_label(name): name for name in self.images.matcher.classes}
        uses = Counter(row.label for row in edits.rows if row.action == "label")
        rows = (edits.rows[index] for index in edits.decided)
        labels = {row.label for row in rows if row.adds_class and not row.renamed_class}
        renamed = {d.label for d in (*self.resolver.decisions, *edits.rows) if d.renamed_class}
        for label in sorted(labels - renamed):
            similar = difflib.get_close_matches(normalise_label(label), classes, 1, 0.8)
            if similar and uses[label] < MIN_NEW_CLASS_USES:
                raise CoteachError(
                    f"a correction has the label {quote_name(label)}; did you mean "
                    f"{quote_name(classes[similar[0]])}? "
                    f"A new class so similar to another needs {MIN_NEW_CLASS_USES} images"
                )
            logger.warning(f"The corrections add the class {quote_name(label)}.")


def _get_annotations(row: Decision) -> tuple[str, dict[str, str]]:
    return row.source, {column: text for column, text in row.notes.items() if text}
