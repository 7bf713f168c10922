"""Changes to the decisions on a run's images, which detect concurrent ones and can be reverted."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from msgspec import Struct, structs

from coteach.decisions.corrections_file import CorrectionsFile
from coteach.decisions.decision import SPOT_CHECK, TIME_RESOLUTION, Decision
from coteach.decisions.resolution import Resolution, Resolver
from coteach.errors import CoteachError, quote_name

Subject = tuple[bytes, str]  # an image's digest, with any tag; or else a class that is renamed


class Choice(Struct, frozen=True):
    image: str
    action: Literal["label", "drop", ""]  # empty: withdraw the decision
    label: str = ""
    version: str | None = None  # of the decision that the person saw; None overwrites any
    shown: str | None = None  # the label that a spot check showed
    renamed_class: str = ""
    sample_size: int = 0  # of that spot check
    tag: str = ""


class Conflict(NamedTuple):
    """A choice that was not saved, because `saved` has been decided since its `version`."""

    choice: Choice  # with the present version, so that sending it again overwrites `saved`
    saved: Decision | None


class SaveResult(NamedTuple):
    step: int  # for `revert_step`
    saved_count: int
    conflicts: list[Conflict]


class _Change(NamedTuple):
    choice: Choice
    before: list[Decision]
    after: list[Decision]


class DecisionEditor:
    """Follows the log and `corrections.csv`, which other tabs, processes and editors also write.

    Attributes:
        by_name: The decision on each image, with identical copies.
        revision: Increases whenever `resolution` changes.
    """

    def __init__(
        self,
        file: CorrectionsFile,
        add_fingerprints: Callable[[list[Decision]], list[Decision]] = list,
    ) -> None:
        self.file, self.revision, self._add_fingerprints = file, 0, add_fingerprints
        self.resolution = Resolution()
        self.by_name: dict[str, Decision] = {}
        self._steps: list[dict[Subject, _Change]] = []

    @property
    def renames(self) -> dict[str, str]:
        return self.resolution.renames

    def refresh(self) -> None:
        if (resolution := self.file.resolve()) is not self.resolution:
            self.resolution, self.revision = resolution, self.revision + 1
            self.by_name = resolution.expand_to_copies(self.file.images)

    def get_digest(self, image: str) -> bytes:
        images = self.file.images
        if image not in images.row_by_name:
            raise CoteachError(f"{quote_name(image)} is not an image of this run")
        return images.digests[images.row_by_name[image]]

    def get_version(self, image: str, renamed_class: str = "", tag: str = "") -> str:
        return _compute_version(self._find_decisions(self._get_subject(image, renamed_class, tag)))

    def list_renames(self) -> list[Decision]:
        return [d for d in self.resolution.latest.values() if d.renamed_class]

    def save_choices(self, choices: Sequence[Choice]) -> SaveResult:
        """They are on disk when this returns, except for the conflicts."""
        subjects = [self._get_subject(c.image, c.renamed_class, c.tag) for c in choices]
        _check_copies_agree(choices, subjects)
        conflicts = []
        with self._transact() as changes:
            notes = {row.image: row.notes for row in self.file.rows if row.notes}
            for choice, subject in zip(choices, subjects, strict=True):
                before = self._find_decisions(subject)
                is_stale = choice.version not in (None, _compute_version(before))
                if is_stale and (conflict := self._find_conflict(choice)):
                    conflicts.append(conflict)
                else:
                    current = changes[subject].after if subject in changes else before
                    after = self._apply_choice(choice, current, notes.get(choice.image, {}))
                    changes[subject] = _Change(choice, before, after)
        return SaveResult(len(self._steps) - 1, len(choices) - len(conflicts), conflicts)

    def revert_step(self, step: int) -> SaveResult:
        """Restores what `step` replaced, where nothing has been decided since. Reverting the
        result's own step is a redo."""
        reverted, conflicts = self._steps[step], list[Conflict]()
        with self._transact() as changes:
            for subject, (choice, before, after) in reverted.items():
                current = self._find_decisions(subject)
                if _compute_version(current) == _compute_version(after):
                    restored = [d if d in current else structs.replace(d, id="") for d in before]
                    changes[subject] = _Change(choice, current, restored)
                    continue
                action, label = before[0].verdict if before else ("", "")
                undoing = structs.replace(choice, action=action, label=label)
                conflicts += filter(None, [self._find_conflict(undoing)])
        return SaveResult(len(self._steps) - 1, len(changes), conflicts)

    @contextlib.contextmanager
    def _transact(self) -> Iterator[dict[Subject, _Change]]:
        """Saves the changes that the block adds, in which a decision without an id is new."""
        changes: dict[Subject, _Change] = {}
        with self.file.lock(), self.file.log.lock():
            self.refresh()
            yield changes
            rows, withdrawn, now, task = [], [], datetime.now(UTC), self.file.images.task
            for _, before, after in changes.values():
                # Another machine's clock may be ahead of this one.
                time = max([now, *(d.time + TIME_RESOLUTION for d in before if d.time)])
                new = [structs.replace(d, time=time, task=task.id) for d in after if not d.id]
                rows += [d.assign_id() for d in new]
                keys = {d.key for d in after}
                withdrawn += [d for d in before if d.key not in keys]
            if withdrawn:
                rows += map(Resolver(self.file.log, self.file.images).build_withdrawal, withdrawn)
            self.file.log.append(self._add_fingerprints(rows), [task])
            self._steps.append(changes)
            self.refresh()
            self.file.write_view(self.resolution, is_edit=True)

    def _get_subject(self, image: str, renamed_class: str, tag: str) -> Subject:
        return (b"", renamed_class) if renamed_class else (self.get_digest(image), tag)

    def _find_decisions(self, subject: Subject) -> list[Decision]:
        images, (digest, name_key) = self.file.images, subject
        names = dict.fromkeys(["", *(images.names[row] for row in images.find_rows(digest))])
        decisions = self.resolution.tags if digest and name_key else self.resolution.latest
        found = (decisions.get((digest, name, name_key)) for name in names)
        return list(filter(None, found))

    def _find_conflict(self, choice: Choice) -> Conflict | None:
        """None if the saved decision agrees with `choice`."""
        saved = self.by_name.get(choice.image)
        if choice.renamed_class or choice.tag:
            subject = self._get_subject(choice.image, choice.renamed_class, choice.tag)
            saved = next(iter(self._find_decisions(subject)), None)
        if (saved.verdict if saved else ("", "")) == (choice.action, choice.label):
            return None
        version = self.get_version(choice.image, choice.renamed_class, choice.tag)
        return Conflict(structs.replace(choice, version=version), saved)

    def _apply_choice(
        self, choice: Choice, current: list[Decision], notes: dict[str, str]
    ) -> list[Decision]:
        """The decisions on the choice's subject afterwards."""
        name, images = choice.image, self.file.images
        own = [d for d in current if d.image == name and d.copy_count > 1]
        if not choice.action:  # Restoring one copy leaves the label that all copies share.
            return [d for d in current if d not in own and (own or d.copy_count > 1)]
        decision = Decision(
            name, choice.label, choice.action, renamed_class=choice.renamed_class, tag=choice.tag
        )
        if (row := images.row_by_name.get(name)) is not None:
            decision = images.identify(decision, row)
        replaced = own + [d for d in current if d.copy_count == decision.copy_count == 1]
        # A spot check's image stays in its sample, with the label that it first showed.
        before = next((d for d in replaced if d.image == name), Decision(name))
        is_newly_sampled = choice.shown is not None and before.source != SPOT_CHECK
        decision = structs.replace(
            decision,
            source=SPOT_CHECK if is_newly_sampled else before.source,
            shown=choice.shown if is_newly_sampled else before.shown,
            sample_size=choice.sample_size or before.sample_size,
            adds_class=bool(choice.label and not choice.tag)
            and choice.label not in images.matcher.classes,
            notes={column: text for column, text in notes.items() if text},
        )
        return [*(d for d in current if d not in replaced), decision]


def _compute_version(decisions: Sequence[Decision]) -> str:
    """Of the verdicts and not their times, so that undoing a step restores the version too."""
    verdicts = sorted((d.key[1], d.verdict) for d in decisions)
    return hashlib.sha256(ascii(verdicts).encode()).hexdigest()[:12] if verdicts else ""


def _check_copies_agree(choices: Sequence[Choice], subjects: Sequence[Subject]) -> None:
    first_choices: dict[Subject, Choice] = {}
    for choice, subject in zip(choices, subjects, strict=True):
        if choice.action == "label":
            first = first_choices.setdefault(subject, choice)
            if first.label != choice.label:
                raise CoteachError(
                    f"{quote_name(first.image)} and {quote_name(choice.image)} are identical, so "
                    "they share one label"
                )
