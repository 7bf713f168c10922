"""The conversion of a frozen backbone into the cache. It also runs as a background process."""

import functools
import gc
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from coteach import cache
from coteach.data.probes import load_probe_images
from coteach.features.cache import GRAPH_VERSION
from coteach.progress import logger

if TYPE_CHECKING:
    from coteach.models.onnx_builder import Scaling
    from coteach.models.trunk import Backbone


class GraphRequest(NamedTuple):
    name: str
    size: int | None
    pretrained: bool
    try_int8: bool

    @property
    def absolute_name(self) -> str:
        """`name`, as an absolute path if it is a local file."""
        return os.path.abspath(self.name) if os.path.isfile(self.name) else self.name

    def get_key(self) -> list[object]:
        path, origin = Path(self.name), self.name
        digest = cache.compute_digest(path.read_bytes()).hex() if path.is_file() else None
        return [
            GRAPH_VERSION,
            [path.name, digest] if digest else origin,
            self.pretrained,
            self.size,
            self.try_int8,
        ]

    def load_module(self, readouts: Sequence[str] | None = None) -> "Backbone":
        from coteach.models.backbones import load_inference_backbone

        return load_inference_backbone(self.name, self.size, self.pretrained, readouts)

    def get_or_convert(self) -> cache.Artifact:
        """Waits for any conversion that another process has started."""
        return cache.get_or_build_graph(self.get_key(), self._convert)

    def convert_in_background(self) -> None:
        """A failure is silent: `get_or_convert` then repeats the conversion, and reports it."""
        environment = {"COTEACH_CACHE": str(cache.get_cache_root()), "CUDA_VISIBLE_DEVICES": ""}
        run_command = functools.partial(
            subprocess.run,
            [sys.executable, "-P", "-m", __name__, json.dumps(self)],
            env=os.environ | environment,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        threading.Thread(target=run_command, daemon=True).start()

    def _convert(self) -> cache.Artifact:
        from coteach.models import graphs, quantisation, vit_graph

        logger.info(f"Preparing {self.name} for this machine (once).")
        backbone = self.load_module()
        if sum(v.nbytes for v in backbone.state_dict().values()) > graphs.MAX_EMBEDDED_BYTES:
            raise graphs.OnnxExportError(
                f"{self.name} is over the limit of 2 GiB for a frozen backbone"
            )
        metadata = describe_backbone(backbone)
        scaling = quantisation.get_verified_scaling(self.name, backbone.size)
        if self.try_int8 and self.pretrained and scaling:
            return metadata | {"precision": "int8"}, vit_graph.build_vit_graph(backbone, scaling)
        probes = _run_probes(backbone, int(metadata["width"])) if self.try_int8 else None
        build_int8: Callable[[Scaling], bytes | None]
        if vit_graph.is_plain_vit(backbone):
            build_int8 = build_float32 = functools.partial(vit_graph.build_vit_graph, backbone)
        else:
            model = graphs.trace_backbone(backbone)
            del backbone
            gc.collect()  # The exporter's reference cycles hold two copies of the weights.
            build_int8 = functools.partial(quantisation.quantise_graph, model)
            build_float32 = model.SerializeToString
        if probes and (graph := quantisation.select_int8_graph(build_int8, *probes)):
            return metadata | {"precision": "int8"}, graph
        return metadata | {"precision": "float32"}, build_float32()


def _run_probes(backbone: "Backbone", width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the probe images and the first `width` of their features."""
    import torch

    probes = load_probe_images(backbone.size)
    with torch.inference_mode():
        return probes, backbone(torch.from_numpy(probes)).numpy()[:, :width]


def describe_backbone(backbone: "Backbone") -> dict[str, str]:
    """The keys are stored in the cache, and `weights` is part of the key of cached features."""
    import safetensors.numpy

    state = {
        key: value.contiguous().numpy()
        for key, value in backbone.state_dict().items()
        if not key.startswith("last_block.")
    }
    digest = cache.compute_digest(safetensors.numpy.save(state)).hex()
    return {
        "size": str(backbone.size),
        "width": str(backbone.frozen_width // len(backbone.readouts)),
        "token_width": str(backbone.token_width),
        "readouts": ",".join(backbone.readouts),
        "weights": digest,
    }


if __name__ == "__main__":
    GraphRequest(*json.loads(sys.argv[1])).get_or_convert()
