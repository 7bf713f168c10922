"""An earlier run, whose auditor scores a new batch."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from coteach.auditing.auditor import LabelAuditor
from coteach.auditing.tags.auditor import MultiLabelAuditor
from coteach.config.runtime import Runtime
from coteach.data.dataset import Dataset
from coteach.data.images import ValueRanges
from coteach.errors import CoteachError, format_parameter
from coteach.features.extractor import Extractor, build_extractor
from coteach.models.weights import resolve_weights
from coteach.pipeline.scoring import SplitScores
from coteach.storage import schema
from coteach.storage.findings import Findings
from coteach.storage.migrations.images import read_run_images
from coteach.storage.plan import read_plan
from coteach.storage.reading import read_record
from coteach.storage.record import Record


class KnownImages(NamedTuple):
    """Both are by row of all the batch's splits.

    Attributes:
        names: An image of the run that is identical, a near-duplicate, or in the same group.
        posteriors: The run's posterior, for a copy that it has under another label.
    """

    names: dict[int, str]
    posteriors: dict[int, np.ndarray]


@dataclass(frozen=True)
class ReferenceRun:
    directory: Path
    record: Record
    auditor: LabelAuditor | MultiLabelAuditor  # with class indices

    @classmethod
    def load(cls, directory: Path) -> Self:
        record = read_record(directory)
        if record.audit and (earlier := record.audit.reference_run):
            raise CoteachError(f"{directory} was itself judged by {earlier}; pass that run instead")
        if isinstance(auditor := load_auditor(directory, record), LabelAuditor):
            auditor = auditor.rename_classes(range(len(record.classes)))
        return cls(directory.absolute(), record, auditor)

    def load_extractor(self, runtime: Runtime, value_ranges: ValueRanges) -> Extractor:
        if not (self.record.audit and self.record.audit.features):
            raise CoteachError(
                f"{self.directory} was audited on your own arrays; pass the new batch's as "
                f"{format_parameter('features')} or {format_parameter('probabilities')}"
            )
        plan = read_plan(self.directory, self.record)
        for name in plan.list_backbones() if plan.pretrained else ():
            resolve_weights(name)
        return build_extractor(plan, replace(runtime, precision=plan.precision), value_ranges)

    def find_known_images(self, dataset: Dataset, by_split: dict[str, SplitScores]) -> KnownImages:
        images = read_run_images(self.directory, self.record)
        by_group = dict(zip(images.groups, images.index.names, strict=True))
        by_digest = dict(zip(images.index.digests, images.index.names, strict=True))
        rows = list(itertools.chain.from_iterable(s.rows for s in dataset.splits.values()))
        copies = {n: by_digest[row.digest] for n, row in enumerate(rows) if row.digest in by_digest}
        names = {
            n: by_group[row.group]
            for n, row in enumerate(rows)
            if row.group and row.group in by_group
        }
        positions, near = dataset.divide_by_split(np.arange(dataset.used)), dict[int, int]()
        for split, (judged, scores, *_) in by_split.items():
            is_copy = scores.copy_of >= 0
            near |= zip(
                positions[split][judged[is_copy]].tolist(), scores.copy_of[is_copy], strict=True
            )
        if not near and not copies:
            return KnownImages(names, {})
        findings = Findings.read(self.directory, self.record.classes)
        fitted = findings.select_rows(findings.is_training, findings["position"])
        copies = {n: findings.get_cell("image", fitted[row]) for n, row in near.items()} | copies
        known_rows = {findings.get_cell("image", r): r for r in findings.find_rows(copies.values())}
        if self.record.is_multi_label:
            return KnownImages(names | copies, {})
        labels = np.concatenate([samples.labels for samples in dataset.splits.values()])
        posteriors = {
            position: findings.get_posterior(row)
            for position, name in copies.items()
            if (row := known_rows.get(name)) is not None
            and 0 <= labels[position] != findings["label"][row] >= 0
        }
        return KnownImages(names | copies, posteriors)


def load_auditor(directory: Path, record: Record) -> LabelAuditor | MultiLabelAuditor:
    if not (directory / schema.AUDITOR).exists():
        raise CoteachError(f"{directory} has no saved auditor; audit or train on its data again")
    kind = MultiLabelAuditor if record.is_multi_label else LabelAuditor
    return kind.load(directory / schema.AUDITOR)
