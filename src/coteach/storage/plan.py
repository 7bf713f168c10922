"""A run's `FeaturePlan`."""

from pathlib import Path

from coteach.auditing.archive import read_archive
from coteach.features.plan import FeaturePlan
from coteach.storage import schema
from coteach.storage.migrations.plan import assemble_plan
from coteach.storage.record import FeatureSource, Record


def read_plan(directory: Path, record: Record) -> FeaturePlan:
    if record.first_pass_size is None:
        return assemble_plan(directory, record)
    return read_archive(directory / schema.PLAN, FeaturePlan)


def describe_plan(plan: FeaturePlan) -> FeatureSource:
    return FeatureSource(
        plan.backbone,
        plan.image_size,
        plan.short_edge,
        plan.precision,
        plan.pretrained,
        plan.readouts,
        plan.cascade.backbone if plan.cascade else None,
        plan.adapter is not None,
    )
