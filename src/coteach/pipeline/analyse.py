"""Features, the audit and the findings: the stage that `train`, `audit` and `compare` share."""

from collections.abc import Mapping

from coteach.auditing.index import FeatureIndex
from coteach.config.runtime import Runtime
from coteach.config.settings import Settings
from coteach.errors import CoteachError, format_parameter
from coteach.pipeline.analysis import Analysis
from coteach.pipeline.embed import FeatureSet, embed_images, embed_with_extractor
from coteach.pipeline.given_arrays import GivenArray
from coteach.pipeline.planning.planner import RunOrigin
from coteach.pipeline.prepare import PreparedData
from coteach.pipeline.reference import ReferenceRun
from coteach.pipeline.tag_analysis import TagAnalysis


def get_analysis_type(prepared: PreparedData) -> type[Analysis]:
    return TagAnalysis if prepared.listing.is_multi_label else Analysis


def analyse_images(
    prepared: PreparedData,
    settings: Settings,
    runtime: Runtime,
    reference: ReferenceRun | None = None,
    origin: RunOrigin | None = None,
) -> Analysis:
    """Computes the features: those that suit the data, or those of `reference`."""
    if reference:
        extractor = reference.load_extractor(runtime, prepared.value_ranges)
        prepared, embedding = embed_with_extractor(prepared, settings, extractor)
    else:
        prepared, embedding = embed_images(prepared, settings, runtime, origin)
    return get_analysis_type(prepared)(prepared, settings.seed, embedding, reference=reference)


def analyse_arrays(
    prepared: PreparedData,
    settings: Settings,
    given: Mapping[str, GivenArray],
    reference: ReferenceRun | None = None,
) -> Analysis:
    """`given` holds the user's "features", "probabilities", or both."""
    listing, dataset, features, probabilities = prepared.listing, prepared.dataset, None, {}
    if array := given.get("features"):
        by_split = dataset.divide_by_split(values := array.align_rows(listing, dataset))
        index = FeatureIndex.build(values if reference else by_split["train"])
        features = FeatureSet(by_split, index)
    if array := given.get("probabilities"):
        if listing.is_multi_label:
            raise CoteachError(f"tags are audited on images or {format_parameter('features')}")
        class_order = () if listing.is_ordered else listing.class_order
        array = array.align_classes(dataset.classes, class_order)
        probabilities = dataset.divide_by_split(array.align_rows(listing, dataset))
    return get_analysis_type(prepared)(prepared, settings.seed, features, probabilities, reference)
