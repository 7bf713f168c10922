"""The backbones that a run may use. Their weights are resolved before any feature is computed."""

from dataclasses import dataclass

from coteach.config.readouts import AUTO
from coteach.config.settings import Settings
from coteach.data.listing import Listing
from coteach.errors import CoteachError
from coteach.models.weights import resolve_weights
from coteach.pipeline.cascade import has_trial_size
from coteach.pipeline.selection import are_images_large
from coteach.progress import logger


@dataclass(frozen=True)
class Candidates:
    """The backbones whose weights are on this machine.

    Attributes:
        settings: Those of the frozen features, which differ from a fine-tuning run's own.
        backbones: At least one, each with its image size; None means the backbone's default.
        cascade_backbones: In the order in which they are tried.
    """

    settings: Settings
    backbones: list[tuple[str, int | None]]
    cascade_backbones: list[str]


def may_choose_features(settings: Settings) -> bool:
    """The labels before injected noise are an answer key, so they may not guide a choice."""
    return settings.readouts == AUTO and not settings.noise


def resolve_candidates(listing: Listing, settings: Settings) -> Candidates:
    """Downloads what is missing. An optional backbone that cannot be had is left out."""
    frozen = _get_frozen_settings(settings)
    backbones = [first := frozen.get_backbone_and_size()]
    if may_choose_features(settings):
        backbones += [(name, first[1]) for name in settings.get_alternative_backbones()]
        if (detail := settings.get_detail_backbone()) and are_images_large(listing, detail[1]):
            backbones.append(detail)
    cascade = list(settings.get_cascade_backbones())
    if cascade and not settings.has_named_cascade and not has_trial_size(listing):
        cascade = []
    errors: dict[str, CoteachError] = {}
    for name in dict.fromkeys([*dict(backbones), *cascade]) if frozen.pretrained else ():
        try:
            resolve_weights(name)
        except CoteachError as error:
            errors[name] = error
            if errors.keys() >= dict(backbones).keys() or name == settings.cascade:
                raise
    for name, failure in errors.items():
        logger.warning(f"Going on without {name}: {failure}.")
    return Candidates(
        frozen,
        [backbone for backbone in backbones if backbone[0] not in errors],
        [name for name in cascade if name not in errors],
    )


def resolve_fine_tuned_weights(settings: Settings) -> None:
    if settings.finetune and _has_published_weights(settings):
        resolve_weights(settings.get_backbone_and_size()[0])


def _has_published_weights(settings: Settings) -> bool:
    from coteach.models.backbones import PAPER_BACKBONES  # It imports torch.

    return settings.pretrained and settings.backbone not in PAPER_BACKBONES


def _get_frozen_settings(settings: Settings) -> Settings:
    """A fine-tuning run needs features for the audit alone, which needs a pretrained backbone."""
    if not settings.finetune:
        return settings
    if not _has_published_weights(settings):
        return Settings(quality=settings.quality)
    return Settings(
        quality=settings.quality, backbone=settings.backbone, image_size=settings.image_size
    )
