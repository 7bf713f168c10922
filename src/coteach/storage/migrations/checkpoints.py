"""The inputs under which a checkpoint or a stage-1 file of an earlier format can be continued."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from coteach.config.readouts import OUTPUT
from coteach.config.settings import NO_CASCADE, Settings
from coteach.data.dataset import Dataset, build_dataset
from coteach.data.listing import Listing
from coteach.data.sources import Source


def get_checkpoint_version(metadata: Mapping[str, Any]) -> int:
    """Formats 1 and 2 stored no version. Format 2 added the key `sorted_rows`."""
    return int(metadata.get("format_version", 2 if metadata.get("sorted_rows") else 1))


def migrate_inputs(
    version: int,
    dataset: Dataset,
    settings: Settings,
    get_listing: Callable[[], Listing],
    unreadable: dict[Source, str],
) -> tuple[Dataset, Settings]:
    """The data set, and the settings of its features, as a run of format `version` had them.

    Format 1 trained in the order in which the data was read, and only on the backbone's own output.
    Format 2 had no smaller first pass and no class names. Both audited with the backbone that they
    fine-tuned, if it was pretrained.
    """
    if version > 2:
        return dataset, settings
    if (
        settings.finetune
        and settings.pretrained
        and not str(settings.backbone).startswith("paper-")
    ):
        settings = replace(
            settings, audit_backbone=settings.backbone, audit_image_size=settings.image_size
        )
    cascade = settings.cascade if settings.has_named_cascade else NO_CASCADE
    settings = replace(settings, cascade=cascade, class_names=False)
    if version == 2:
        return dataset, settings
    return build_dataset(get_listing(), unreadable), replace(settings, readouts=OUTPUT)
