"""The leaks and the noise of the data as it is, where decisions hide them from the audit."""

from collections.abc import Mapping
from dataclasses import replace

from msgspec import structs

from coteach.config.settings import Settings
from coteach.errors import CoteachError
from coteach.pipeline.analyse import analyse_arrays
from coteach.pipeline.analysis import Analysis
from coteach.pipeline.embed import embed_with_extractor
from coteach.pipeline.given_arrays import GivenArray
from coteach.pipeline.results import RunResults
from coteach.progress import suppress_messages


def measure_given_data(
    results: RunResults, settings: Settings, given: Mapping[str, GivenArray]
) -> RunResults:
    """A dropped image can hide a leak, and a merge the mistakes between two classes. The gate
    judges the data, so in those cases it is analysed again without the decisions."""
    analysis, summary = results.analysis, results.record.decisions
    decisions, changes = analysis.prepared.decisions, dict[str, object]()
    resolution, classes = decisions.resolution, decisions.images.matcher.classes
    has_merge = len({resolution.renames.get(name, name) for name in classes}) < len(classes)
    can_leak = analysis.reference or set(analysis.prepared.listing.rows.splits) != {"train"}
    has_drop = can_leak and any(d.action == "drop" for d in resolution.latest.values())
    if not summary or not (has_merge or has_drop):
        return results
    try:
        with suppress_messages():
            undecided = _analyse_undecided(analysis, settings, given)
            if has_drop:
                changes["given_leak_count"] = undecided.duplicates.count_leaks(undecided.dataset)
            if has_merge:
                changes["given_noise_rates"] = undecided.diagnose().summary.get_noise_rates()
    except CoteachError:  # Only the decisions make this data usable, as when they label it.
        return results
    record = structs.replace(results.record, decisions=structs.replace(summary, **changes))
    return replace(results, record=record)


def _analyse_undecided(
    analysis: Analysis, settings: Settings, given: Mapping[str, GivenArray]
) -> Analysis:
    prepared = analysis.prepared.remove_decisions(settings)
    if not analysis.embedding:
        return analyse_arrays(prepared, settings, given, analysis.reference)
    extractor, names = analysis.embedding.extractor, analysis.embedding.class_names
    prepared, embedding = embed_with_extractor(prepared, settings, extractor, names)
    return type(analysis)(prepared, settings.seed, embedding, reference=analysis.reference)
