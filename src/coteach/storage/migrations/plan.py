"""The feature plan of a run that has no `plan.npz`, from its record and its other files."""

from pathlib import Path

from coteach.auditing.archive import read_archive
from coteach.features.adapter import Adapter
from coteach.features.cascade.model import Cascade
from coteach.features.plan import FeaturePlan
from coteach.storage.migrations import ADAPTER, CASCADE
from coteach.storage.record import FeatureSource, Record


def assemble_plan(directory: Path, record: Record) -> FeaturePlan:
    shape, pretrained = record.preprocessing, not record.model or record.model.pretrained
    source = (record.audit and record.audit.features) or FeatureSource(
        record.architecture, shape.size, shape.short_edge, "auto", pretrained, record.readouts
    )
    return FeaturePlan(
        backbone=source.backbone,
        image_size=source.size,
        first_pass_size=source.size,
        short_edge=source.short_edge,
        precision=source.precision,
        pretrained=source.pretrained,
        readouts=source.readouts,
        adapter=read_archive(directory / ADAPTER, Adapter) if record.is_adapted else None,
        cascade=read_archive(directory / CASCADE, Cascade) if record.cascade else None,
    )
