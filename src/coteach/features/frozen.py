"""A frozen backbone, ready to run. Its ONNX graph is cached, so a warm run never builds it."""

import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from coteach import cache
from coteach.config.readouts import OUTPUT, TOKENS, parse_readouts
from coteach.data.images import Preprocessing, ValueRanges
from coteach.features.adapter import Adapter
from coteach.features.cache import GRAPH_VERSION, FeatureShards, format_feature_key
from coteach.features.conversion import GraphRequest, describe_backbone
from coteach.inference.engines import Engine, OnnxEngine

if TYPE_CHECKING:
    from coteach.models.adaptation import AdaptedBackbone


@dataclass(frozen=True)
class FrozenBackbone:
    request: GraphRequest
    preprocessing: Preprocessing
    readout_width: int
    weights_digest: str
    runtime: str  # "onnx", or a torch device type
    precision: str
    graph: bytes | None  # None while it is being converted in the background
    available_readouts: tuple[str, ...]
    token_width: int  # 0 if it has no blocks to adapt
    readouts: tuple[str, ...] = (OUTPUT,)
    adapter: Adapter | None = None  # Its features follow the readouts.

    @property
    def name(self) -> str:
        return self.request.name

    @property
    def frozen_width(self) -> int:
        return sum(self.token_width if n == TOKENS else self.readout_width for n in self.readouts)

    @property
    def width(self) -> int:
        return self.frozen_width + (self.readout_width if self.adapter else 0)

    def select_readouts(self, readouts: Sequence[str]) -> Self:
        return replace(self, readouts=parse_readouts(",".join(readouts), self.available_readouts))

    def select_tokens(self) -> Self:
        return replace(self, readouts=(TOKENS,), adapter=None)

    def append_tokens(self) -> Self:
        return replace(self, readouts=(*self.readouts, TOKENS), adapter=None)

    def get_feature_key(self) -> str:
        key = format_feature_key(self.weights_digest, self.preprocessing, self.precision)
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
        if not self.token_width:
            return graph
        indices = list(map([*self.available_readouts, TOKENS].index, self.readouts))
        return prune_graph(graph, indices, self.width)

    def switch_to_graph(self) -> Self:
        """The backbone as `predict` runs it on a CPU."""
        metadata, graph = self.request.get_or_convert()
        return replace(self, runtime="onnx", precision=metadata["precision"], graph=graph)

    def create_engine(self, image_count: int) -> Engine:
        if self.runtime == "onnx":
            return OnnxEngine(self.get_graph(), image_count)
        from coteach.models.hardware import choose_device
        from coteach.models.torch_engine import TorchEngine

        module = self._load_adapted() if self.adapter else self.request.load_module(self.readouts)
        return TorchEngine(module, choose_device(self.runtime), self.precision)

    def _load_adapted(self) -> "AdaptedBackbone":
        from coteach.models.adaptation import AdaptedBackbone

        assert self.adapter is not None
        backbone = self.request.load_module(self.append_tokens().readouts)
        return AdaptedBackbone(backbone, self.adapter.weights)

    def _convert_adapter(self) -> cache.Artifact:
        import torch

        from coteach.models.graphs import trace_module

        example = torch.zeros(2, self.append_tokens().width)
        return {}, trace_module(self._load_adapted().adapted, "inputs", example).SerializeToString()


def load_frozen_backbone(
    name: str,
    size: int | None,
    short_edge: int | None = None,
    precision: str = "auto",
    pretrained: bool = True,
    device: str = "auto",
    value_ranges: ValueRanges = (),
) -> FrozenBackbone:
    request = GraphRequest(name, size, pretrained, try_int8=precision != "float32")
    graph: bytes | None
    if artifact := _find_cpu_graph(request, precision, device):
        metadata, graph = artifact
        runtime, chosen_precision = "onnx", metadata["precision"]
    else:
        metadata, graph, runtime, chosen_precision = _prepare_with_torch(request, precision, device)
    preprocessing, width = (
        Preprocessing(int(metadata["size"]), short_edge, value_ranges),
        int(metadata["width"]),
    )
    return FrozenBackbone(
        request,
        preprocessing,
        width,
        metadata["weights"],
        runtime,
        chosen_precision,
        graph,
        tuple(metadata["readouts"].split(",")),
        int(metadata["token_width"]),
    )


def _find_cpu_graph(request: GraphRequest, precision: str, device: str) -> cache.Artifact | None:
    """The converted graph, where it is what would run anyway. This spares importing torch."""
    may_have_gpu = "torch" in sys.modules or any(map(shutil.which, ("nvidia-smi", "rocm-smi")))
    is_cpu = device == "cpu" or precision == "int8" or (device == "auto" and not may_have_gpu)
    if not is_cpu or precision not in {"auto", "int8", "float32"}:
        return None
    found = cache.find_graph(request.get_key())
    # Without int8, torch may have a faster bfloat16. It is used where it is loaded already.
    is_best = found and (found[0]["precision"] == "int8" or precision == "float32")
    return found if is_best or "torch" not in sys.modules else None


def _prepare_with_torch(
    request: GraphRequest, precision: str, device: str
) -> tuple[dict[str, str], bytes | None, str, str]:
    """The metadata, the graph if there is one yet, the runtime and the precision."""
    from coteach.models.hardware import choose_device, choose_precision

    chosen = choose_device("cpu" if precision == "int8" else device)
    runtime, chosen_precision = chosen.type, choose_precision(precision, chosen)
    if runtime == "cpu":
        metadata, graph = request.get_or_convert()
        is_int8 = metadata["precision"] == "int8" and precision in {"auto", "int8"}
        if is_int8 or chosen_precision == "float32":
            return metadata, graph, "onnx", metadata["precision"]
        return metadata, graph, runtime, chosen_precision
    if artifact := cache.find_graph(request.get_key()):
        return *artifact, runtime, chosen_precision
    metadata = describe_backbone(request.load_module())
    request.convert_in_background()  # A GPU needs the graph only when the run is saved.
    return metadata, None, runtime, chosen_precision
