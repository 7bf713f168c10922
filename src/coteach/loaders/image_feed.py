"""Batches of augmented images."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from coteach.data.sources import Source
from coteach.distributed import gather_objects, get_world_size, map_on_ranks, ranks
from coteach.errors import CoteachError
from coteach.loaders.feeds import Batch
from coteach.loaders.loader import ImageLoader
from coteach.loaders.transforms import PackedImages, crop_centres, crop_randomly
from coteach.parallel import map_ordered

MAX_RESIDENT_HOST_BYTES = 600 * 2**20
MAX_RESIDENT_DEVICE_SHARE = 0.125  # of free GPU memory. Loading needs twice that.
MAX_CONSECUTIVE_FAILURES, SIZE_SAMPLE_COUNT = 200, 64


def get_resident_budget(device: torch.device) -> int:
    """Returns bytes. Every rank gathers all images through host memory, so the ranks divide it."""
    if device.type != "cuda":
        return MAX_RESIDENT_HOST_BYTES
    return int(MAX_RESIDENT_DEVICE_SHARE * torch.cuda.mem_get_info(device)[0] / get_world_size())


class ImageFeed:
    """A set that fits is decoded once and stays on the device. Otherwise each rank decodes its
    share of every batch. An unreadable image is recorded, and the next readable one of the same
    split replaces it, with its own label."""

    def __init__(
        self,
        sources: Sequence[Source],
        splits: Sequence[np.ndarray],
        loader: ImageLoader,
        flip: bool,
        pad: int,
        batch_size: int,
    ) -> None:
        self.sources, self.loader, self.flip, self.pad = sources, loader, flip, pad
        self.evaluation_batch = batch_size
        self.unreadable: dict[int, str] = {}
        self._next_rows = np.arange(len(sources))
        for rows in splits:
            self._next_rows[rows] = np.roll(rows, -1)
        self._resident: PackedImages | None = None
        # The ranks must agree, and their free memory can differ.
        budget = min(gather_objects(get_resident_budget(loader.device)))
        if _fits_in_memory(loader, sources, budget):
            images, self.unreadable = _load_on_ranks(loader, sources)
            is_readable = ~np.isin(np.arange(len(sources)), list(self.unreadable))
            self._resident = (
                images.select(np.cumsum(is_readable) - 1) if is_readable.any() else images
            )

    def iterate_batches(
        self, batch_indices: Sequence[np.ndarray], views: int = 0, seed: int = 0
    ) -> Iterator[Batch]:
        if self._resident is not None:
            for rows in batch_indices:
                readable = self._replace_unreadable(rows)
                draws = _draw_augmentations(rows, views, seed)
                yield Batch(readable, self._crop_views(self._resident.select(readable), draws))
            return
        prefetch_count = self.loader.get_prefetch_count(
            self.evaluation_batch // get_world_size() + 1
        )
        loaded = map_ordered(self._load_local_rows, batch_indices, prefetch_count)
        for rows, (local_rows, images) in zip(batch_indices, loaded, strict=True):
            draws = _draw_augmentations(rows, views, seed)[ranks.get_rank_slice(len(rows))]
            crops = self._crop_views(images, draws)
            readable = ranks.gather_rows(torch.from_numpy(local_rows), len(rows)).numpy()
            sharded = [ranks.ShardedRows(crop, len(rows)) for crop in crops]
            yield Batch(readable, sharded if get_world_size() > 1 else crops)

    def _crop_views(self, images: PackedImages, draws: np.ndarray) -> list[torch.Tensor]:
        size = self.loader.preprocessing.size
        views = [crop_randomly(images, size, self.pad, self.flip, d) for d in draws.swapaxes(0, 1)]
        return views or [crop_centres(images, size)]

    def _load_local_rows(self, rows: np.ndarray) -> tuple[np.ndarray, PackedImages]:
        while True:
            local_rows = self._replace_unreadable(rows[ranks.get_rank_slice(len(rows))])
            images, failures = self.loader.load_batch([self.sources[row] for row in local_rows])
            if not failures:
                return local_rows, images
            self.unreadable.update({int(local_rows[n]): reason for n, reason in failures.items()})

    def _replace_unreadable(self, rows: np.ndarray) -> np.ndarray:
        if not self.unreadable:
            return rows
        return np.array([self._find_readable(row) for row in rows.tolist()], rows.dtype)

    def _find_readable(self, row: int) -> int:
        for _ in range(MAX_CONSECUTIVE_FAILURES):
            if row not in self.unreadable:
                return row
            last, row = row, int(self._next_rows[row])
        raise CoteachError(
            f"{MAX_CONSECUTIVE_FAILURES} consecutive images failed to decode "
            f"(last: {self.sources[last].path}: {self.unreadable[last]})"
        )


def _fits_in_memory(loader: ImageLoader, sources: Sequence[Source], budget: int) -> bool:
    size, short_edge = loader.preprocessing.size, loader.preprocessing.short_edge
    pixel_count = 1.5 * short_edge**2 if short_edge else size**2  # Most photos are under 3:2.
    if 3 * pixel_count * len(sources) > budget > 0:  # Small images take less.
        sample, _ = loader.load_resident(sources[:: 1 + len(sources) // SIZE_SAMPLE_COUNT])
        pixel_count = sample.shapes[:, :2].prod(1).mean() if len(sample.shapes) else pixel_count
    return 3 * pixel_count * len(sources) <= budget


def _load_on_ranks(
    loader: ImageLoader, sources: Sequence[Source]
) -> tuple[PackedImages, dict[int, str]]:
    """Each rank reads and decodes one slice, and gets all of them."""
    if get_world_size() == 1:
        return loader.load_resident(sources)

    def load_rows(rows: Sequence[int]) -> tuple[np.ndarray, np.ndarray, dict[int, str]]:
        images, failures = loader.load_resident([sources[row] for row in rows])
        pixels = images.pixels[: images.shapes[:, :2].prod(1).sum()].cpu().numpy().ravel()
        return pixels, images.shapes, {rows[index]: reason for index, reason in failures.items()}

    pixels, shapes, failures = zip(*map_on_ranks(load_rows, range(len(sources))), strict=True)
    parts = [torch.from_numpy(part).to(loader.device) for part in pixels]
    images = PackedImages.pack(parts, np.concatenate(shapes), loader.device)
    return images, {row: reason for part in failures for row, reason in part.items()}


def _draw_augmentations(rows: np.ndarray, views: int, seed: int) -> np.ndarray:
    """Returns (rows, views, 3) for the global batch, which is independent of the world size."""
    return np.random.default_rng([seed, rows[0]]).random((len(rows), views, 3))
