"""A `FeaturePlan`, ready to run: as cached features, as an ONNX graph, or as a PyTorch module."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

from coteach.config.readouts import OUTPUT
from coteach.config.runtime import Runtime
from coteach.data.images import Preprocessing, ValueRanges
from coteach.data.sources import Source
from coteach.features.cascade.extraction import append_features
from coteach.features.conversion import GraphRequest
from coteach.features.extraction import Features, extract_features
from coteach.features.frozen import FrozenBackbone, load_frozen_backbone
from coteach.features.plan import FeaturePlan

if TYPE_CHECKING:
    from coteach.features.modules import FeatureModule


@dataclass(frozen=True)
class Extractor:
    """Backbones are loaded on first use, and shared with the copies that `replace` makes."""

    plan: FeaturePlan
    runtime: Runtime
    value_ranges: ValueRanges
    _loaded: dict[tuple[str, int], FrozenBackbone] = field(default_factory=dict)

    @functools.cached_property
    def backbone(self) -> FrozenBackbone:
        plan = self.plan
        backbone = self.load_backbone(plan.backbone, plan.first_pass_size)
        return replace(backbone.select_readouts(plan.readouts), adapter=plan.adapter)

    @property
    def large_backbone(self) -> FrozenBackbone | None:
        cascade = self.plan.cascade
        return self.load_backbone(cascade.backbone, self.plan.image_size) if cascade else None

    @property
    def width(self) -> int:
        return self.backbone.width + (self.large_backbone.width if self.large_backbone else 0)

    @property
    def measured_width(self) -> int | None:
        return self.backbone.frozen_width if self.plan.cascade or self.plan.adapter else None

    @property
    def runs_graph(self) -> bool:
        """Whether the features are exactly those that the run's `model.onnx` computes."""
        return all(b.runs_graph for b in (self.backbone, self.large_backbone) if b)

    def update_plan(self, **changes: object) -> Self:
        return replace(self, plan=replace(self.plan, **changes))  # type: ignore[arg-type]

    def load_backbone(self, name: str, size: int) -> FrozenBackbone:
        """The backbone at `size` pixels, behind the plan's input."""
        plan = self.plan
        if (name, size) not in self._loaded:
            self._loaded[name, size] = load_frozen_backbone(
                name, size, self.runtime, pretrained=plan.pretrained
            )
        preprocessing = Preprocessing(plan.image_size, plan.short_edge, self.value_ranges)
        return replace(self._loaded[name, size], preprocessing=preprocessing)

    def switch_to_graph(self) -> Self:
        used = filter(None, (self.backbone, self.large_backbone))
        keys = [(backbone.name, backbone.size) for backbone in used]
        return replace(self, _loaded={key: self._loaded[key].switch_to_graph() for key in keys})

    def extract_features(
        self, sources: Sequence[Source], digests: Sequence[bytes] | None = None
    ) -> Features:
        features = extract_features(sources, self.backbone, digests)
        if (cascade := self.plan.cascade) and (large := self.large_backbone):
            return append_features(features, cascade, large, sources, digests)
        return features

    def get_graph(self) -> bytes:
        """ONNX, from `pixels` to `features`. With a gate it takes one image at a time."""
        if (cascade := self.plan.cascade) and (large := self.large_backbone):
            from coteach.features.cascade.graph import join_graphs

            return join_graphs(self.backbone.get_graph(), large.get_graph(), cascade)
        return self.backbone.get_graph()

    def load_module(self) -> "FeatureModule":
        """It needs no conversion."""
        from coteach.features.cascade.module import join_modules
        from coteach.features.modules import load_module

        plan, size = self.plan, self.plan.image_size
        request = GraphRequest(plan.backbone, plan.first_pass_size, plan.pretrained, False)
        small = load_module(request, size, plan.readouts, plan.adapter)
        if not plan.cascade:
            return small
        large = load_module(request._replace(name=plan.cascade.backbone, size=size), size, [OUTPUT])
        return join_modules(small, large, plan.cascade)


def build_extractor(
    plan: FeaturePlan, runtime: Runtime | None = None, value_ranges: ValueRanges = ()
) -> Extractor:
    """Without `runtime`, it runs on the CPU in the plan's precision."""
    return Extractor(plan, runtime or Runtime(precision=plan.precision), value_ranges)
