"""The state of one run under review. Its parts are lazy, since scoring needs few of them."""

import functools
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec import structs

from coteach.auditing.spot_check import SpotCheck
from coteach.data.labels import ClassMatcher
from coteach.data.sources import Source
from coteach.decisions.decision import Decision
from coteach.decisions.editor import Choice, DecisionEditor, SaveResult
from coteach.decisions.fingerprints import add_fingerprints, may_be_same_image
from coteach.errors import CoteachError, quote_name
from coteach.report.page import ReviewStatus, write_review_status
from coteach.review.estimates import EstimateInputs
from coteach.review.finder import EncoderLoader, Finder
from coteach.review.images import ImageLocator
from coteach.review.labels import CurrentLabels, check_class_name
from coteach.review.queues import Query, Queues
from coteach.review.ranking import Ranking
from coteach.review.spot_check import SpotCheckSample
from coteach.review.tags import CurrentTags, TagQueues
from coteach.storage import schema
from coteach.storage.dropped import read_dropped
from coteach.storage.findings import Findings
from coteach.storage.project import open_run_corrections
from coteach.storage.reading import read_record
from coteach.storage.tags import read_tag_findings

DROP, WITHDRAW = "drop", "withdraw"


class Session:
    def __init__(
        self,
        directory: Path,
        findings: Findings,
        sample_size: int = 0,
        log_path: Path | None = None,
        load_encoder: EncoderLoader | None = None,
    ) -> None:
        """`log_path` replaces the log of the run's project."""
        self.directory, self.findings, self.sample_size = directory, findings, sample_size
        self.record, self.log_path = read_record(directory), log_path
        self.file = open_run_corrections(directory, self.record, log_path)
        fingerprint = functools.partial(add_fingerprints, find_source=self._find_source)
        self.store = DecisionEditor(self.file, fingerprint)
        # Row indices are specific to a run, so requests from another run's page are rejected.
        modified = (directory / schema.SAMPLES).stat().st_mtime_ns
        stamp = f"{directory.resolve()} {modified}"
        self.identity = hashlib.sha256(os.fsencode(stamp)).hexdigest()[:16]
        self.is_sampling = sample_size > 0
        self.sample = SpotCheckSample(directory, findings, self.store)
        self.locator = ImageLocator(directory, self.record)
        self.load_encoder, self.finder = load_encoder, Finder(directory, findings, load_encoder)
        self._new_classes: set[str] = set()  # which no decision need name yet

    @functools.cached_property
    def dropped(self) -> dict[str, Source]:
        """The images that were dropped before the run. Their rows follow those of `findings`."""
        return read_dropped(self.directory / schema.DROPPED, self.findings.locate_path)

    def get_source(self, row: int) -> Source:
        if row < len(self.findings):
            return self.findings.get_source(row)
        return list(self.dropped.values())[row - len(self.findings)]

    @functools.cached_property
    def labels(self) -> CurrentLabels:
        labels = CurrentLabels(self.findings, self.store)
        if self.record.is_multi_label:
            labels = CurrentTags(
                self.findings, self.store, read_tag_findings(self.directory), self.record.classes
            )
        labels.refresh()
        return labels

    @property
    def tags(self) -> CurrentTags | None:
        return self.labels if isinstance(self.labels, CurrentTags) else None

    @functools.cached_property
    def ranking(self) -> Ranking:
        return Ranking(self.findings, self.labels, learns=not self.tags)

    @functools.cached_property
    def queues(self) -> Queues:
        kind = TagQueues if self.tags else Queues
        return kind(self.findings, self.labels, self.ranking, list(self.earlier_decisions))

    @functools.cached_property
    def earlier_decisions(self) -> dict[int, Decision]:
        """By row, the decision on a near-duplicate that this row's image has replaced."""
        row_by_name, changed = self.labels.row_by_name, self.store.resolution.changed
        return {
            row_by_name[name]: decision
            for name, decision in changed.items()
            if name in row_by_name and may_be_same_image(decision, self._get_source(name))
        }

    @functools.cached_property
    def sample_rows(self) -> np.ndarray:
        return self.sample.draw_rows(self.sample_size)

    @functools.cached_property
    def is_counted(self) -> np.ndarray:
        is_batch = bool(self.record.audit and self.record.audit.reference_run)
        return self.findings.get_counted_mask(is_batch)

    def prepare(self) -> None:
        """Load everything that requests need. A damaged file fails here, before any write."""
        self.file.update()
        self.refresh()
        self.file.images.build_lookups()  # Otherwise the first save would build them.

    def refresh(self) -> None:
        """Apply the decisions saved since the last call, by this or any other process."""
        if self.labels.refresh():
            self.ranking.update()

    def add_class(self, name: str) -> str:
        """Allow `name` in choices. Returns it, or the class of which it is another spelling."""
        check_class_name(name := " ".join(name.split()))
        renames = self.store.renames
        if known := ClassMatcher([*self.labels.names, *renames, *self._new_classes]).find_class(
            name
        ):
            return renames.get(known, known)
        self._new_classes.add(name)
        return name

    def save_choices(self, choices: Sequence[Choice]) -> SaveResult:
        self.refresh()
        known, renames = (
            {*self.labels.names, *self.store.renames, *self._new_classes},
            self.store.renames,
        )
        # A decision names a class as the data does, so that it outlasts the withdrawal of a rename.
        images = self.file.images
        data_names = {renames[name]: name for name in images.matcher.classes if name in renames}
        data_names |= {name: name for name in images.matcher.classes if name not in renames}

        def find_stored_label(choice: Choice) -> str:
            """Where classes are merged, keeping an image keeps the label that it had."""
            decided, rows = (
                self.store.by_name.get(choice.image),
                images.find_rows(self.store.get_digest(choice.image)),
            )
            own = decided.label if decided and decided.label else images.get_majority_label(rows)
            is_kept = renames.get(own) == choice.label
            return own if is_kept else data_names.get(choice.label, choice.label)

        def complete_choice(choice: Choice) -> Choice:
            if self.tags or choice.tag:
                return self._check_tag_choice(choice)
            if choice.renamed_class:
                return choice
            if choice.action == "label" and choice.label not in known:
                raise CoteachError(f"{quote_name(choice.label)} is not a class of this run")
            label = find_stored_label(choice) if choice.action == "label" else ""
            row, shown = self.labels.row_by_name.get(choice.image), None
            if self.is_sampling and row is not None:
                name = self.labels.get_name(self.labels.get_label(row)) or ""
                shown = name and find_stored_label(structs.replace(choice, label=name))
            return structs.replace(choice, label=label, shown=shown, sample_size=self.sample_size)

        return self.store.save_choices(list(map(complete_choice, choices)))

    def _check_tag_choice(self, choice: Choice) -> Choice:
        if self.tags and not choice.renamed_class:
            if choice.action == "drop":
                return structs.replace(
                    choice, tag="", label="", version=None if choice.tag else choice.version
                )
            absence = f"no {choice.tag}"
            is_value = choice.label == choice.tag or choice.label.startswith(absence)
            if choice.tag in self.tags.columns and is_value:
                return (
                    choice if choice.label == choice.tag else structs.replace(choice, label=absence)
                )
            if not choice.action:
                return choice
        raise CoteachError(f"{quote_name(choice.label)} is not a value of a tag of this run")

    def save_decisions(self, choices: Sequence[tuple[int, int | str]]) -> SaveResult:
        """Save (row, class index or DROP or WITHDRAW) pairs, overwriting earlier decisions."""

        def build_choice(row: int, choice: int | str) -> Choice:
            image = self.findings.get_cell("image", row)
            if isinstance(choice, str):
                return Choice(image, "drop" if choice == DROP else "")
            return Choice(image, "label", self.findings.classes[choice])

        return self.save_choices([build_choice(*pair) for pair in choices])

    def score_spot_check(self) -> SpotCheck | None:
        return self.sample.compute_score()

    def update_report(self) -> None:
        self.refresh()
        check, is_decided = self.score_spot_check(), self.labels.is_decided
        status = ReviewStatus(
            check,
            self.sample.describe_interruption() if check else None,
            int((is_decided & ~self.findings["reviewed"]).sum()),
            self.queues.select_rows(Query()).left,
        )
        write_review_status(self.directory, status)

    def collect_estimate_inputs(self, query: Query) -> EstimateInputs | None:
        """Return the inputs of `estimate_noise`, or None if the run has no estimate to show."""
        audit, labels, findings = self.record.audit, self.labels, self.findings
        has_estimate = audit and audit.has_noise_estimate and self.is_counted.any()
        if self.is_sampling or self.tags or not (audit and has_estimate):
            return None
        verdicts, rows = np.full(len(findings), np.nan), list(labels.decided)
        verdicts[rows] = labels.given[rows] != list(labels.decided.values())
        verdicts[findings["reviewed"]] = np.nan
        return EstimateInputs(
            audit,
            self.ranking.reranker.prior,
            self.ranking.reranker.log_odds.copy(),
            labels.given,
            verdicts,
            findings["reviewed"],
            self.is_counted,
            self.queues.build_filter_mask(query),
            len(set(labels.final_classes.tolist())) < len(findings.classes),
        )

    def _get_source(self, image: str) -> Source:
        return self.locator.locate_source(self.findings.get_source(self.labels.row_by_name[image]))

    def _find_source(self, decision: Decision) -> Source | None:
        is_image = self.record.data.has_images and decision.image in self.labels.row_by_name
        return self._get_source(decision.image) if is_image else None
