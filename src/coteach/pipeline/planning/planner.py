"""Spends a budget: on a first pass, then on more pixels or on a large backbone."""

import time
from dataclasses import replace
from typing import NamedTuple

from coteach import cache, progress
from coteach.auditing.selection import Correction, correct_labels
from coteach.config.budget import BUDGETS, MIN_CASCADE_SHARE, estimate_cost
from coteach.config.readouts import AUTO
from coteach.config.settings import Settings
from coteach.data.listing import Listing
from coteach.features.cache import FEATURE_VERSION, get_or_make_value
from coteach.features.cascade.fitting import assign_cells, fit_cascade, select_examples
from coteach.features.cascade.model import Cascade
from coteach.features.conversion import GraphRequest
from coteach.features.extractor import Extractor
from coteach.features.plan import FeaturePlan
from coteach.pipeline.audit import log_first_estimate
from coteach.pipeline.planning.adaptation import MIN_TRIAL_SIZE, AdapterBuilder
from coteach.pipeline.planning.deadline import Deadline
from coteach.pipeline.planning.draft import may_shrink_first_pass
from coteach.pipeline.planning.readouts import choose_readouts
from coteach.pipeline.planning.sample import Sample, list_digests

RULE_VERSION = 6  # Increment when the same data would get another plan.
SHARE_PER_ERROR = 10  # Where the first pass makes few errors, few images can gain from the cascade.


class RunOrigin(NamedTuple):
    start_time: float  # on the monotonic clock; a time limit counts from it
    stored_plan: FeaturePlan | None = None  # of the run that this one repeats
    is_fixed: bool = False  # whether `stored_plan` holds for other data and settings too


class Planning(NamedTuple):
    extractor: Extractor  # of the plan, with the backbones that the planning has loaded
    computed_count: int  # of the images whose first pass the planning has done


def plan_features(
    listing: Listing, settings: Settings, draft: Extractor, origin: RunOrigin | None = None
) -> Planning:
    """Completes the plan of `draft` for this data. A stored or a cached plan is used as it is, if
    it was made for the same images, given labels and settings."""
    start_time, plan, _ = origin or RunOrigin(time.monotonic())
    planner, runtime = _Planner(listing, settings, draft, start_time), draft.runtime
    if not (plan and plan.key == planner.key):
        key = planner.key, runtime.device, runtime.precision
        plan = get_or_make_value(key, FeaturePlan, planner.make_plan)
    return Planning(replace(draft, plan=plan.relocate(draft.plan)), planner.computed_count)


class _Planner:
    def __init__(
        self, listing: Listing, settings: Settings, draft: Extractor, start_time: float
    ) -> None:
        self.listing, self.settings, self.start_time = listing, settings, start_time
        self.draft, self.extractor = draft.plan, draft.update_plan(cascade=None)
        self.sample, self.digests = Sample.draw(listing), list_digests(listing)
        # A test split of the usual size must not change the model.
        train_count = len(list_digests(listing, "train"))
        self.image_count = max(train_count, len(self.digests) // 4, 1)
        self.key, self.computed_count = self._compute_key(), 0
        self.deadline: Deadline | None = None

    def make_plan(self) -> FeaturePlan:
        settings = self.settings
        self._expect_work()
        if settings.time_limit:
            self._start_deadline(settings.time_limit)
        if settings.readouts == AUTO and not settings.noise:  # The clean labels are an answer key.
            self._choose_readouts()
        if self.deadline:  # An interrupted run has cached the first images, and no others.
            self.deadline.check_first_pass(self.extractor.backbone, self._count_missing())
        if self.draft.cascade and may_shrink_first_pass(settings):
            self._choose_size()
        self._expect_work()
        if settings.may_adapt:
            builder = AdapterBuilder(self.extractor.backbone)
            adapter = builder.build(self.sample, is_required=bool(settings.adapt))
            self.extractor = self.extractor.update_plan(adapter=adapter)
            self.computed_count += builder.computed_count
        cascade = self.draft.cascade and self._fit_cascade(self.draft.cascade.backbone)
        readouts = self.extractor.backbone.readouts
        return replace(self.extractor.plan, readouts=readouts, cascade=cascade, key=self.key)

    def _compute_key(self) -> str:
        """It holds no path and nothing of the machine."""
        draft, settings, rows = self.draft, self.settings, self.sample.rows
        requests = [GraphRequest(n, None, draft.pretrained, True) for n in draft.list_backbones()]
        inputs = [
            (RULE_VERSION, FEATURE_VERSION, [request.get_key() for request in requests]),
            (replace(draft, backbone="", cascade=None), self.extractor.value_ranges),
            (settings.quality, settings.readouts, settings.adapt, settings.may_adapt),
            (may_shrink_first_pass(settings), settings.cascade_share, bool(settings.noise)),
            settings.time_limit and (settings.time_limit, len(self.digests)),
            (self.image_count, rows.digests, self.sample.labels.tolist(), rows.groups),
        ]
        return cache.compute_digest(repr(inputs).encode()).hex()

    def _count_missing(self) -> int:
        return self.extractor.backbone.open_shards().count_missing(self.digests)

    def _start_deadline(self, limit: float) -> None:
        """Until the readouts are known, the cached share is taken to be that of their test."""
        backbone, rows = self.extractor.backbone, self.sample.select_test().rows
        self.deadline = Deadline(self.listing, limit, self.start_time)
        if self.settings.readouts == AUTO and len(rows):
            shards = backbone.select_readouts(backbone.available_readouts).open_shards()
            share = shards.count_missing(set(rows.digests)) / len(rows)
            self.deadline.check_first_pass(backbone, share * len(self.digests))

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
            if not self.listing.is_multi_label:
                log_first_estimate(correction.auditor)
        share = self.settings.cascade_share or self._choose_share(name, correction)
        if share >= 1:
            return Cascade(name, share=1)
        if share <= 0 or not (correction or self.listing.declared_classes):
            return None
        labels = correction.labels if correction else assign_cells(features.values)
        large = self.extractor.load_backbone(name, self.draft.image_size)
        return fit_cascade(large, share, sample.rows, features.values, labels)

    def _choose_share(self, name: str, correction: Correction | None) -> float:
        """The share of the images that the gate may select."""
        share, min_share = self._get_budget_share(name), MIN_CASCADE_SHARE
        if deadline := self.deadline:
            large = self.extractor.load_backbone(name, self.draft.image_size)
            count = deadline.compute_image_count(self.extractor.backbone, large)
            share, min_share = count / len(self.digests), 0
        if share >= 1 or not correction:
            return share
        share -= len(select_examples(correction.labels)) / self.image_count
        useful_share = max(SHARE_PER_ERROR * correction.error_rate, MIN_CASCADE_SHARE)
        return round(max(min(share, useful_share), min_share), 4)

    def _get_budget_share(self, name: str) -> float:
        draft, budget = self.draft, BUDGETS.get(self.settings.quality) or BUDGETS["default"]
        return budget.compute_share(
            self.image_count,
            full_cost=estimate_cost(draft.backbone, draft.image_size),
            first_pass_cost=self.extractor.backbone.cost,
            cascade_cost=estimate_cost(name, draft.image_size),
        )

    def _expect_work(self) -> None:
        """The large backbone is taken to lack the images that the first pass lacked."""
        missing_count = self._count_missing()
        cost = missing_count * self.extractor.backbone.cost
        if cascade := self.draft.cascade:
            share = self.settings.cascade_share or self._get_budget_share(cascade.backbone)
            image_count = share * (missing_count + self.computed_count)
            cost += image_count * estimate_cost(cascade.backbone, self.draft.image_size)
        progress.expect_work(cost)
