"""Spends a budget: on a first pass, then on more pixels or on a large backbone."""

import time
from dataclasses import replace
from typing import NamedTuple

from coteach import progress
from coteach.auditing.selection import Correction, correct_labels
from coteach.config.budget import BUDGETS, estimate_cost
from coteach.config.loading import PLAN_SETTINGS
from coteach.config.readouts import AUTO
from coteach.config.settings import Settings
from coteach.data.listing import Listing
from coteach.features.cache import FEATURE_VERSION, get_or_make_value
from coteach.features.cascade.fitting import fit_cascade, select_examples
from coteach.features.cascade.model import Cascade
from coteach.features.conversion import GraphRequest
from coteach.features.extractor import Extractor
from coteach.features.plan import FeaturePlan
from coteach.pipeline.planning.adaptation import MIN_TRIAL_SIZE, AdapterBuilder
from coteach.pipeline.planning.deadline import Deadline
from coteach.pipeline.planning.draft import may_shrink_first_pass
from coteach.pipeline.planning.readouts import choose_readouts
from coteach.pipeline.planning.sample import Sample, list_digests
from coteach.progress import logger

RULE_VERSION = 6  # Increment when the same data would get another plan.
SHARE_PER_ERROR = 10  # Where the first pass makes few errors, few images can gain from the cascade.
_INPUT_SETTINGS = [*PLAN_SETTINGS, "backbone", "quality", "time_limit", "noise"]


class Planning(NamedTuple):
    extractor: Extractor  # of the plan, with the backbones that the planning has loaded
    computed_count: int  # of the images whose first pass the planning has done


def plan_features(
    listing: Listing, settings: Settings, draft: Extractor, start_time: float | None = None
) -> Planning:
    """Completes the plan of `draft` for this data, or finds it in the cache. `settings.time_limit`
    counts from `start_time`, on the monotonic clock."""
    planner = _Planner(listing, settings, draft, start_time or time.monotonic())
    plan = get_or_make_value(planner.get_key(), FeaturePlan, planner.make_plan)
    return Planning(replace(draft, plan=plan), planner.computed_count)


class _Planner:
    def __init__(
        self, listing: Listing, settings: Settings, draft: Extractor, start_time: float
    ) -> None:
        self.listing, self.settings, self.start_time = listing, settings, start_time
        self.draft, self.extractor = draft.plan, draft.update_plan(cascade=None)
        self.sample, self.train_count = Sample.draw(listing), len(list_digests(listing, "train"))
        self.computed_count = 0
        self.deadline: Deadline | None = None

    def get_key(self) -> object:
        draft, runtime, rows = self.draft, self.extractor.runtime, self.sample.rows
        requests = [GraphRequest(n, None, draft.pretrained, True) for n in draft.list_backbones()]
        return [
            (RULE_VERSION, FEATURE_VERSION, draft, [request.get_key() for request in requests]),
            (runtime.device, runtime.precision, self.extractor.value_ranges),
            [getattr(self.settings, name) for name in _INPUT_SETTINGS],
            (self.train_count, rows.digests, self.sample.labels.tolist(), rows.groups),
        ]

    def make_plan(self) -> FeaturePlan:
        settings = self.settings
        self._expect_work()
        if settings.time_limit:
            self._start_deadline(settings.time_limit)
        if settings.readouts == AUTO and not settings.noise:  # The clean labels are an answer key.
            self._choose_readouts()
        if self.draft.cascade and may_shrink_first_pass(settings):
            self._choose_size()
        if settings.may_adapt:
            builder = AdapterBuilder(self.extractor.backbone)
            adapter = builder.build(self.sample, is_required=bool(settings.adapt))
            self.extractor = self.extractor.update_plan(adapter=adapter)
            self.computed_count += builder.computed_count
        cascade = self.draft.cascade and self._fit_cascade(self.draft.cascade.backbone)
        return replace(
            self.extractor.plan, readouts=self.extractor.backbone.readouts, cascade=cascade
        )

    def _start_deadline(self, limit: float) -> None:
        backbone, rows = self.extractor.backbone, self.sample.select_test().rows
        if self.settings.readouts == AUTO:
            backbone = backbone.select_readouts(backbone.available_readouts)
        missing_count = backbone.open_shards().count_missing(set(rows.digests))
        self.deadline = Deadline(self.listing, limit, self.start_time)
        uncached_share = missing_count / len(rows) if len(rows) else 1
        self.deadline.check_first_pass(self.extractor.backbone, uncached_share)

    def _choose_readouts(self) -> None:
        keep_tokens = self.settings.may_adapt and len(self.sample.labels) >= MIN_TRIAL_SIZE
        readouts, count = choose_readouts(self.sample, self.extractor.backbone, keep_tokens)
        self.extractor, self.computed_count = self.extractor.update_plan(readouts=readouts), count

    def _choose_size(self) -> None:
        """Classes that the early blocks tell apart differ in detail, not in the kind of object. So
        the blocks that are skipped pay for more pixels."""
        backbone, size = self.extractor.backbone, self.draft.image_size
        if backbone.depth_share == 1 or backbone.size == size:
            return
        resized = self.extractor.update_plan(first_pass_size=size)
        if not self.deadline or self.deadline.allows_pass(resized.backbone):
            self.extractor, self.computed_count = resized, 0
            self._expect_work()

    def _fit_cascade(self, name: str) -> Cascade | None:
        backbone, deadline = self.extractor.backbone, self.deadline
        sample, features = self.sample.extract_features(backbone)
        self.computed_count += features.computed
        if deadline and not deadline.allows_cascade(backbone):
            return None
        correction = None
        if sample.has_classes:
            progress.start_step("Estimating the noise")
            correction = correct_labels(features.values, sample.labels, sample.rows.get_group_ids())
            if correction.auditor.informed_:
                rate, low, high = correction.auditor.noise_interval_
                logger.info(
                    f"A first estimate: about {rate:.0%} of the labels look wrong "
                    f"({low:.0%} to {high:.0%})."
                )
        share = self.settings.cascade_share or self._choose_share(name, correction)
        if share >= 1:
            return Cascade(name)
        if not correction or share * self.train_count < 1:
            return None
        large = self.extractor.load_backbone(name, self.draft.image_size)
        return fit_cascade(large, share, sample.rows, features.values, correction.labels)

    def _choose_share(self, name: str, correction: Correction | None) -> float:
        """The share of the images that the gate may select."""
        share = self._get_budget_share(name)
        if deadline := self.deadline:
            large = self.extractor.load_backbone(name, self.draft.image_size)
            count = deadline.compute_image_count(self.extractor.backbone, large)
            share = count / len(deadline.digests)
        if share >= 1 or not correction:
            return share
        share -= len(select_examples(correction.labels)) / self.train_count
        return round(min(share, SHARE_PER_ERROR * correction.error_rate), 4)

    def _get_budget_share(self, name: str) -> float:
        draft, budget = self.draft, BUDGETS.get(self.settings.quality) or BUDGETS["default"]
        return budget.compute_share(
            max(self.train_count, 1),
            full_cost=estimate_cost(draft.backbone, draft.image_size),
            first_pass_cost=self.extractor.backbone.cost,
            cascade_cost=estimate_cost(name, draft.image_size),
        )

    def _expect_work(self) -> None:
        cost = self.extractor.backbone.cost
        if cascade := self.draft.cascade:
            share = self.settings.cascade_share or self._get_budget_share(cascade.backbone)
            cost += share * estimate_cost(cascade.backbone, self.draft.image_size)
        progress.expect_work(cost * len(list_digests(self.listing)))
