"""A frozen backbone, ready to run. Its ONNX graph is cached, so a warm run never builds it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from coteach import cache
from coteach.config.budget import estimate_cost
from coteach.config.readouts import OUTPUT, TOKENS, get_depth_share, parse_readouts
from coteach.config.runtime import Runtime, resolve_runtime
from coteach.data.images import Preprocessing
from coteach.features.adapter import Adapter
from coteach.features.cache import GRAPH_VERSION, FeatureShards, format_feature_key
from coteach.features.conversion import GraphRequest, describe_backbone
from coteach.features.resizing import prepend_resizing
from coteach.inference.engines import Engine, OnnxEngine


@dataclass(frozen=True)
class FrozenBackbone:
    request: GraphRequest
    size: int
    preprocessing: Preprocessing  # A larger input is shrunk to `size`.
    readout_width: int
    weights_digest: str
    runtime: Runtime  # with the precision resolved
    graph: bytes | None  # None while it is being converted in the background
    available_readouts: tuple[str, ...]
    token_width: int  # 0 if it has no blocks to adapt
    readouts: tuple[str, ...] = (OUTPUT,)
    adapter: Adapter | None = None  # Its features follow the readouts.

    @property
    def name(self) -> str:
        return self.request.name

    @property
    def precision(self) -> str:
        return self.runtime.precision

    @property
    def runs_graph(self) -> bool:
        """Whether ONNX Runtime computes the features, as it does in `predict`, and not torch."""
        return self.runtime.device == "cpu" and self.precision in {"int8", "float32"}

    @property
    def frozen_width(self) -> int:
        return sum(self.token_width if n == TOKENS else self.readout_width for n in self.readouts)

    @property
    def width(self) -> int:
        return self.frozen_width + (self.readout_width if self.adapter else 0)

    @property
    def depth_share(self) -> float:
        return get_depth_share(self.readouts, self.available_readouts)

    @property
    def cost(self) -> float:
        return estimate_cost(self.name, self.size) * self.depth_share

    def select_readouts(self, readouts: Sequence[str]) -> Self:
        return replace(self, readouts=parse_readouts(",".join(readouts), self.available_readouts))

    def select_tokens(self) -> Self:
        return replace(self, readouts=(TOKENS,), adapter=None)

    def append_tokens(self) -> Self:
        return replace(self, readouts=(*self.readouts, TOKENS), adapter=None)

    def get_feature_key(self) -> str:
        key = format_feature_key(self.weights_digest, self.preprocessing, self.precision)
        key = key if self.size == self.preprocessing.size else f"{key} shrunk to {self.size}"
        key = key if self.readouts == (OUTPUT,) else " ".join([key, *self.readouts])
        return f"{key} {self.adapter.key}" if self.adapter else key

    def open_shards(self) -> FeatureShards:
        kind = TOKENS if self.readouts == (TOKENS,) else "features"
        return FeatureShards(self.get_feature_key(), self.width, kind)

    def get_graph(self) -> bytes:
        """ONNX, from `pixels` to `features`."""
        from coteach.features.pruning import append_graph, prune_graph

        if self.adapter:
            key = [GRAPH_VERSION, self.adapter.key, self.frozen_width, self.token_width]
            _, adapted = cache.get_or_build_graph(key, self._convert_adapter)
            return append_graph(self.append_tokens().get_graph(), adapted)
        graph = self.graph or self.request.get_or_convert()[1]
        if self.token_width:
            indices = list(map([*self.available_readouts, TOKENS].index, self.readouts))
            graph = prune_graph(graph, indices, self.width)
        input_size = self.preprocessing.size
        return graph if input_size == self.size else prepend_resizing(graph, input_size)

    def switch_to_graph(self) -> Self:
        """The backbone as `predict` runs it on a CPU."""
        metadata, graph = self.request.get_or_convert()
        runtime = replace(self.runtime, device="cpu", precision=metadata["precision"])
        return replace(self, runtime=runtime, graph=graph)

    def create_engine(self, image_count: int) -> Engine:
        if self.runs_graph:
            return OnnxEngine(self.get_graph(), image_count, self.runtime.thread_count)
        from coteach.features.modules import load_module
        from coteach.models.hardware import get_torch_device
        from coteach.models.torch_engine import TorchEngine

        loaded = load_module(self.request, self.preprocessing.size, self.readouts, self.adapter)
        return TorchEngine(loaded.module, get_torch_device(self.runtime), self.precision)

    def _convert_adapter(self) -> cache.Artifact:
        import torch

        from coteach.models.adaptation import AdaptedFeatures
        from coteach.models.graphs import trace_module

        assert self.adapter is not None
        backbone = self.request.load_module(self.append_tokens().readouts)
        module = AdaptedFeatures(backbone, self.adapter.weights)
        return {}, trace_module(
            module, "inputs", torch.zeros(2, backbone.width)
        ).SerializeToString()


def load_frozen_backbone(
    name: str,
    size: int | None,
    runtime: Runtime | None = None,
    *,
    pretrained: bool = True,
) -> FrozenBackbone:
    """On a CPU this converts the backbone, once; a GPU needs its graph only to save the run."""
    runtime = runtime or resolve_runtime()
    request = GraphRequest(name, size, pretrained, try_int8=runtime.precision != "float32")
    graph: bytes | None = None
    if runtime.device == "cpu":
        metadata, graph = request.get_or_convert()
    elif artifact := cache.find_graph(request.get_key()):
        metadata, graph = artifact
    else:
        metadata = describe_backbone(request.load_module())
        request.convert_in_background()
    return FrozenBackbone(
        request=request,
        size=int(metadata["size"]),
        preprocessing=Preprocessing(int(metadata["size"])),
        readout_width=int(metadata["width"]),
        weights_digest=metadata["weights"],
        runtime=replace(runtime, precision=_choose_precision(runtime, metadata.get("precision"))),
        graph=graph,
        available_readouts=tuple(metadata["readouts"].split(",")),
        token_width=int(metadata["token_width"]),
    )


def _choose_precision(runtime: Runtime, graph_precision: str | None) -> str:
    """Imports torch only if it may be faster than the graph: on a GPU, or without int8."""
    if runtime.precision == "float32":
        return "float32"
    if (runtime.device, graph_precision) == ("cpu", "int8") and runtime.precision in {
        "auto",
        "int8",
    }:
        return "int8"
    from coteach.models.hardware import choose_precision, get_torch_device

    return choose_precision(runtime.precision, get_torch_device(runtime))
