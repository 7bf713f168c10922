"""The part of a plan that the settings decide. Weights are resolved before any feature is
computed."""

from coteach.config.budget import BUDGETS
from coteach.config.readouts import AUTO, OUTPUT
from coteach.config.settings import Settings
from coteach.errors import CoteachError
from coteach.features.cache import get_or_make_value
from coteach.features.cascade.model import Cascade
from coteach.features.conversion import GraphRequest
from coteach.features.plan import FeaturePlan
from coteach.models.weights import resolve_weights
from coteach.progress import logger


def draft_plan(settings: Settings) -> FeaturePlan:
    """Downloads what is missing. The draft's cascade only names the large backbone."""
    request = GraphRequest(*settings.get_backbone_and_size(), settings.pretrained, False)
    if settings.pretrained:
        resolve_weights(request.name)
    size = request.size or _get_default_size(request)
    first_pass_size, cascade = settings.first_pass_size or size, None
    if name := _resolve_cascade(settings):
        cascade = Cascade(request._replace(name=name).absolute_name)
        if may_shrink_first_pass(settings):
            first_pass_size = BUDGETS[settings.quality].first_pass_size
    return FeaturePlan(
        backbone=request.absolute_name,
        image_size=size,
        first_pass_size=min(first_pass_size, size),
        short_edge=settings.short_edge,
        precision="float32" if settings.precision == "float32" else "auto",
        pretrained=settings.pretrained,
        readouts=(OUTPUT,) if settings.readouts == AUTO else (settings.readouts,),
        cascade=cascade,
    )


def may_shrink_first_pass(settings: Settings) -> bool:
    given = settings.backbone, settings.image_size, settings.first_pass_size, settings.adapt
    return settings.quality in BUDGETS and not any(given)


def resolve_fine_tuned_weights(settings: Settings) -> None:
    if settings.finetune and _has_published_weights(settings):
        resolve_weights(settings.get_backbone_and_size()[0])


def _resolve_cascade(settings: Settings) -> str | None:
    """The large backbone, unless it is optional and cannot be had."""
    name, budget = settings.cascade, BUDGETS.get(settings.quality)
    if not settings.has_named_cascade:
        if not (budget and name == AUTO and settings.may_extend_features):
            return None
        name = budget.cascade
    try:
        if settings.pretrained:
            resolve_weights(name)
    except CoteachError as error:
        if settings.has_named_cascade:
            raise
        logger.warning(f"Going on without {name}: {error}.")
        return None
    return name


def _get_default_size(request: GraphRequest) -> int:
    def read_size() -> int:
        from coteach.models.backbones import get_default_image_size  # It imports torch.

        return get_default_image_size(request.name)

    return get_or_make_value(["image size", request.get_key()], int, read_size)


def _has_published_weights(settings: Settings) -> bool:
    from coteach.models.backbones import PAPER_BACKBONES  # It imports torch.

    return settings.pretrained and settings.backbone not in PAPER_BACKBONES
