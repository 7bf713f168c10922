"""Images through a network: the one path for features, `predict` and `evaluate`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from coteach import progress
from coteach.data.images import Preprocessing
from coteach.data.sources import Source
from coteach.errors import UnreadableImageError
from coteach.loaders.decoding import Item, decode_item, prefetch_items
from coteach.parallel import count_compute_threads, map_ordered

if TYPE_CHECKING:
    import onnxruntime

Outcome = np.ndarray | UnreadableImageError

# Values inside a run's graph. The joined one is the probabilities, and then the outlier score.
OUTLIER_PREFIX, OUTLIER_SCORE, JOINED_OUTPUT = "outliers/", "outliers/score", "outliers/joined"


class Engine(Protocol):
    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """Maps (B, size, size, 3) bytes to (B, D) floats."""

    def iterate_batches(
        self, preprocessing: Preprocessing, sources: Sequence[Source | bytes]
    ) -> Iterator[list[Outcome]]: ...


class OnnxEngine:
    """Runs one image per thread, which keeps its activations in one core's cache. With fewer
    images than threads, each image uses several."""

    def __init__(
        self, graph: bytes | Path, image_count: int, thread_count: int | None = None
    ) -> None:
        self.thread_count = thread_count or count_compute_threads()
        self.session = create_session(graph, max(1, self.thread_count // max(image_count, 1)))

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        return np.asarray(self.session.run(None, {"pixels": np.ascontiguousarray(pixels)})[-1])

    def iterate_batches(
        self, preprocessing: Preprocessing, sources: Sequence[Source | bytes]
    ) -> Iterator[list[Outcome]]:
        def process_item(item: Item) -> list[Outcome]:
            try:
                pixels, _ = decode_item(item, preprocessing)
            except UnreadableImageError as error:
                return [error.with_traceback(None)]
            return list(self(preprocessing.crop_centre(pixels)[None]))

        return map_ordered(process_item, prefetch_items(sources), thread_count=self.thread_count)


def create_session(graph: bytes | Path, thread_count: int) -> "onnxruntime.InferenceSession":
    """Return a CPU session in which each call uses `thread_count` threads."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(
        graph,
        options,
        ["CPUExecutionProvider"],
        # Whether it applies depends on the other readouts, and it changes the rounding.
        disabled_optimizers=["SkipLayerNormFusion"],
    )


def append_output(graph: bytes, name: str) -> bytes:
    """Concatenated protobuf messages merge, which spares `predict` importing `onnx`."""
    message = name.encode()
    for field in (1, 12, 7):  # ValueInfoProto.name, GraphProto.output, ModelProto.graph
        message = bytes([field << 3 | 2, len(message)]) + message
    return graph + message


def run_inference(
    engine: Engine,
    preprocessing: Preprocessing,
    sources: Sequence[Source | bytes],
    title: str,
    image_cost: float = 0,
) -> Iterator[Outcome]:
    """Yields the engine's output, or the decoding error, for each source in order."""
    with progress.show_bar(title, len(sources), image_cost) as advance:
        for batch in engine.iterate_batches(preprocessing, sources):
            advance(len(batch))
            yield from batch
