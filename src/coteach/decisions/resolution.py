"""Which of a log's decisions apply to a data set, under the data's own names."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from msgspec import structs

from coteach.data.dataset import DROPPED
from coteach.data.labels import normalise_label
from coteach.data.listing import Listing
from coteach.data.tags import format_tags, parse_tags
from coteach.decisions.decision import Decision, Key
from coteach.decisions.images import ImageIndex
from coteach.decisions.log import DecisionLog
from coteach.decisions.task import PREFIX_BYTES, Task, TaskMatch, match_task


@dataclass
class Resolution:
    """Each decision that is neither withdrawn nor replaced is in `latest`, or has a reason.

    Attributes:
        latest: The decisions in force, oldest first.
        tags: Likewise, those on single tags.
        withdrawn: The keys on which a decision has been withdrawn.
        renames: Each renamed or merged class's final name.
        outdated: Their class is gone, or the data has given the image a third label since.
        changed: Their image is gone, and this key is the name of the one that has replaced it.
        other_task_count: Made on other labels of these images.
        absent_count: Made on images that are not in the data.
    """

    latest: dict[Key, Decision] = field(default_factory=dict)
    tags: dict[Key, Decision] = field(default_factory=dict)
    withdrawn: set[Key] = field(default_factory=set)
    renames: dict[str, str] = field(default_factory=dict)
    outdated: list[Decision] = field(default_factory=list)
    changed: dict[str, Decision] = field(default_factory=dict)
    other_task_count: int = 0
    absent_count: int = 0

    def group_tag_verdicts(self) -> dict[bytes, dict[str, bool]]:
        """By image and tag, whether it is present. A newer decision on the whole image prevails."""
        verdicts: dict[bytes, dict[str, bool]] = defaultdict(dict)
        for decision in self.tags.values():
            whole = self.latest.get((decision.digest, "", ""))
            if not (whole and whole.time and decision.time and whole.time > decision.time):
                verdicts[decision.digest][decision.tag] = decision.label == decision.tag
        return verdicts

    def expand_to_copies(self, images: ImageIndex) -> dict[str, Decision]:
        """The decision for each name. Identical copies share one, unless it drops a single copy."""
        decisions = [d for d in self.latest.values() if not d.renamed_class]
        shared = {
            images.names[row]: d
            for d in decisions
            if d.copy_count == 1
            for row in images.find_rows(d.digest)
        }
        return shared | {d.image: d for d in decisions if d.copy_count > 1}


class Resolver:
    """Compares one state of a log with one data set."""

    def __init__(self, log: DecisionLog, images: ImageIndex) -> None:
        self.log, self.images = log, images
        rows = log.decisions.values()
        self.withdrawn_ids = log.withdrawn_ids
        # The order of the file depends on how it was merged, so it must not matter.
        self.decisions = sorted(
            (d for d in rows if not d.withdraws), key=lambda d: (d.time, d.id, d.task)
        )
        self._matches: dict[str, TaskMatch | None] = {}
        self._class_names: dict[tuple[str, str], str | None] = {}

    def resolve(self) -> Resolution:
        result, images = Resolution(), self.images
        # For each image or class, its decisions from the oldest.
        histories: dict[tuple[bytes, str], list[Decision]] = defaultdict(list)
        foreign: dict[Key, Decision] = {}
        for stored in self.decisions:
            decision = self.translate(stored)
            if stored.id in self.withdrawn_ids:
                if located := decision and self._locate(decision):
                    result.withdrawn.add(located.key)
            elif decision:
                histories[decision.key[0], decision.key[2]].append(decision)
            else:
                foreign[stored.key] = stored
        result.other_task_count = sum(bool(images.find_rows(d.digest)) for d in foreign.values())
        result.absent_count = len(foreign) - result.other_task_count
        candidates = [d for history in histories.values() for d in self._select_newest(history)]
        candidates.sort(key=lambda d: (d.time, d.id))
        result.renames = _chain_renames(d for d in candidates if d.renamed_class and d.label)
        missing = []
        for decision in candidates:
            if not (located := self._locate(decision)):
                missing.append(decision)
            elif located.tag:
                result.tags[located.key] = located
            elif self._is_current(located, result.renames):
                result.latest[located.key] = located
            else:
                result.outdated.append(located)
        for decision in missing:
            row = images.find_namesake(decision.image)
            if row is None or decision.tag or (images.digests[row], "") in histories:
                result.absent_count += 1
            else:
                result.changed[images.names[row]] = decision
        return result

    def build_withdrawal(self, decision: Decision) -> Decision:
        """Withdraws `decision` and the older ones on its subject, which would otherwise return.
        One from another clone that the log does not have yet stays in force after a merge."""

        def is_replaced(stored: Decision) -> bool:
            other = self.translate(stored)
            other = other and (self._locate(other) or other)
            assert stored.time and decision.time
            return bool(other and other.key == decision.key and stored.time <= decision.time)

        return decision.build_withdrawal(filter(is_replaced, self._by_subject[decision.key[0]]))

    @functools.cached_property
    def _by_subject(self) -> dict[bytes, list[Decision]]:
        by_subject = defaultdict(list)
        for decision in self.decisions:
            by_subject[decision.key[0]].append(decision)
        return by_subject

    def translate(self, decision: Decision) -> Decision | None:
        """`decision` with the data's names for its classes; None if it belongs to another task.
        A label whose class is gone becomes empty."""
        task, images = decision.task, self.images
        if decision.tag:  # Its name is its task.
            return decision if images.has_same_column(decision.column) else None
        if task == images.task.id and decision.column == images.column:
            return decision
        if not (match := self.match_task(task)) or not images.has_same_column(decision.column):
            return None
        if task == images.task.id:
            return decision
        if decision.renamed_class and not (match.is_confirmed or images.find_rows(decision.digest)):
            return None

        def find_name(name: str) -> str:
            return name and (self._find_class(task, match, name) or "")

        label, old_class = find_name(decision.label), find_name(decision.renamed_class)
        if decision.renamed_class and not old_class:
            return None
        if old_class and decision.adds_class and label == old_class:
            label = decision.label  # It changes only the spelling.
        answered, shown = find_name(decision.answered), find_name(decision.shown)
        return structs.replace(
            decision, label=label, answered=answered, shown=shown, renamed_class=old_class
        )

    def match_task(self, task_id: str) -> TaskMatch | None:
        if task_id not in self._matches:
            self._matches[task_id] = self.compare_task(self.log.tasks.get(task_id, Task()))
        return self._matches[task_id]

    def compare_task(self, task: Task) -> TaskMatch | None:
        images = self.images
        if task.id and task.id == images.task.id:
            return TaskMatch({}, is_confirmed=True)
        labels, classes = images.label_by_prefix, set(images.matcher.classes)
        return match_task(task, labels, classes, self._decided_labels, self._rename_pairs)

    @functools.cached_property
    def _decided_labels(self) -> set[tuple[bytes, str]]:
        return {(d.digest[:PREFIX_BYTES], d.label) for d in self.decisions if not d.renamed_class}

    @functools.cached_property
    def _rename_pairs(self) -> set[tuple[str, str]]:
        renames = [d for d in self.decisions if d.renamed_class and d.id not in self.withdrawn_ids]
        return {(d.renamed_class, d.label) for d in renames} | {*_chain_renames(renames).items()}

    def _find_class(self, task_id: str, match: TaskMatch, name: str) -> str | None:
        """None if the name of one of the task's classes now means another."""
        if (key := (task_id, name)) not in self._class_names:
            found = self.images.matcher.find_class(name) or name
            is_reused = name in self.log.tasks.get(task_id, Task()).prefixes and (
                found in match.classes.values()
            )
            self._class_names[key] = match.classes.get(name, None if is_reused else found)
        return self._class_names[key]

    def _select_newest(self, history: list[Decision]) -> Iterable[Decision]:
        """The newest decision on all of an image's copies, and on each single copy."""
        if len(history) == 1:
            return history
        by_copy: dict[str, Decision] = {}
        for decision in history:
            name = (self._locate(decision) or decision).image
            if decision.copy_count > 1:
                by_copy[name] = decision
            else:
                by_copy[""] = decision
                by_copy.pop(name, None)
        drops = [d for name, d in by_copy.items() if name]
        if drops and len(drops) >= drops[-1].copy_count:  # Every copy, so also any later one.
            by_copy[""] = structs.replace(drops[-1], copy_count=1)
            return [d for d in by_copy.values() if d is not drops[-1]]
        return by_copy.values()

    def _locate(self, decision: Decision) -> Decision | None:
        """`decision` under its image's present name; None if the image is not in the data."""
        if (row := self.images.find_copy(decision)) is None:
            return decision if decision.renamed_class else None
        name = self.images.names[row]
        return decision if name == decision.image else structs.replace(decision, image=name)

    def _is_current(self, decision: Decision, renames: dict[str, str]) -> bool:
        images, label = self.images, decision.label
        if decision.renamed_class:
            return bool(label)
        rows = images.find_rows(decision.digest)
        is_unchanged = images.labels[rows[0]] == decision.answered and not images.reviewed[rows[0]]
        if is_unchanged and self._is_class(label):  # the usual case, which must be quick
            return True
        match = self.match_task(decision.task)
        is_confirmed = bool(match and match.is_confirmed)
        given = {renames.get(images.labels[row], images.labels[row]) for row in rows}
        answered = renames.get(decision.answered, decision.answered)
        if decision.action == "drop":
            return is_confirmed or answered in given
        is_class = self._is_class(label) or label in renames or label in renames.values()
        if not label or not (is_class or decision.adds_class):
            return False
        if renames.get(label, label) in given or ("" in given and (is_class or is_confirmed)):
            return True
        if not decision.was_reviewed and any(images.reviewed[row] for row in rows):
            # In the output of `relabel`, a reviewed label that no decision gave was typed since.
            prefix = decision.digest[:PREFIX_BYTES]
            return any((prefix, images.labels[row]) in self._decided_labels for row in rows)
        is_answered_gone = bool(decision.answered) and not self._is_class(answered)
        return answered in given or (is_confirmed and is_answered_gone)

    @functools.cached_property
    def _is_class(self) -> Callable[[str], bool]:
        return functools.cache(lambda name: self.images.matcher.find_class(name) is not None)


def _chain_renames(decisions: Iterable[Decision]) -> dict[str, str]:
    final_names: dict[str, str] = {}
    for decision in decisions:
        old, new = decision.renamed_class, decision.label
        if old != new:
            final_names = {old: new} | {a: new if b == old else b for a, b in final_names.items()}
    return final_names


def apply_resolution(listing: Listing, resolution: Resolution, images: ImageIndex) -> Listing:
    """`images` is the index of `listing`."""
    decided = _apply_decisions(listing, resolution.expand_to_copies(images))
    return _apply_tag_decisions(_rename_classes(decided, resolution.renames), resolution, images)


def _apply_decisions(listing: Listing, decisions: dict[str, Decision]) -> Listing:
    if not decisions:
        return listing
    rows = listing.rows
    reviewed, problems = list(rows.reviewed), list(rows.problems)
    for row, name in enumerate(rows.names):
        if decision := decisions.get(name):
            reviewed[row] = decision.verdict[1]
            problems[row] = problems[row] or ("" if reviewed[row] else DROPPED)
    return replace(listing, rows=replace(rows, reviewed=reviewed, problems=problems))


def _apply_tag_decisions(listing: Listing, resolution: Resolution, images: ImageIndex) -> Listing:
    if not (listing.is_multi_label and resolution.tags):
        return listing
    rows, settled = listing.rows, dict[str, frozenset[str]]()
    labels, reviewed = list(rows.labels), list(rows.reviewed)
    unknown = dict(listing.unknown_tags)
    all_tags = frozenset(tag for label in set(labels) for tag in parse_tags(label))
    for digest, verdicts in resolution.group_tag_verdicts().items():
        for row in images.find_rows(digest):
            if not labels[row]:  # The undecided tags of an unlabelled image stay unknown.
                unknown[rows.names[row]] = all_tags
            column = reviewed if reviewed[row] else labels
            tags = set(parse_tags(column[row])) - set(verdicts)
            column[row] = format_tags([*tags, *(tag for tag in verdicts if verdicts[tag])])
            settled[rows.names[row]] = frozenset(verdicts)
    rows = replace(rows, labels=labels, reviewed=reviewed)
    return replace(listing, rows=rows, reviewed_tags=settled, unknown_tags=unknown)


def _rename_classes(listing: Listing, renames: dict[str, str]) -> Listing:
    """The data as if it had always had the new names, so its labels stay open to the audit."""
    if not renames:
        return listing
    rows, is_exact = listing.rows, listing.case_sensitive
    by_key = {normalise_label(old, is_exact): new for old, new in renames.items()}

    @functools.cache
    def rename(label: str) -> str:
        return by_key.get(normalise_label(label, is_exact), label)

    listing = replace(listing, declared_classes=list(map(rename, listing.declared_classes)))
    labels, reviewed = (list(map(rename, column)) for column in (rows.labels, rows.reviewed))
    return replace(
        listing,
        rows=replace(rows, labels=labels, reviewed=reviewed),
        class_order=list(dict.fromkeys(map(rename, listing.class_order))),
    )
