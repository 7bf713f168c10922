"""Resizing, padding, cropping and flipping of a whole batch at once, on its device."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor


class PackedImages(NamedTuple):
    """Images of any sizes in one buffer."""

    pixels: Tensor  # (pixel count, 3) bytes
    offsets: np.ndarray  # (N,): each image's first pixel
    shapes: np.ndarray  # (N, 4): height, width, and the same once resized

    @classmethod
    def pack(cls, parts: Sequence[Tensor], shapes: np.ndarray, device: torch.device) -> Self:
        sizes = shapes[:, :2].prod(1)
        # Resizing reads every row at the widest image's width, which can overrun the last image.
        padding = torch.zeros(3 * shapes[:, 1].max(initial=0), dtype=torch.uint8, device=device)
        return cls(torch.cat([*parts, padding]).view(-1, 3), np.cumsum(sizes) - sizes, shapes)

    def select(self, indices: np.ndarray) -> Self:
        return self._replace(offsets=self.offsets[indices], shapes=self.shapes[indices])


def crop_centres(images: PackedImages, size: int) -> Tensor:
    """Returns (N, size, size, 3) bytes."""
    corners = (images.shapes[:, 2:] - size) // 2
    return _crop(images, size, corners, np.zeros(len(corners), bool))


def crop_randomly(
    images: PackedImages, size: int, pad: int, flip: bool, draws: np.ndarray
) -> Tensor:
    """`draws` is (N, 3) uniform numbers: for the top, for the left, and for the flip."""
    corners = (draws[:, :2] * (images.shapes[:, 2:] + 2 * pad - size + 1)).astype(int) - pad
    return _crop(images, size, corners, (draws[:, 2] < 0.5) & flip)


def _crop(images: PackedImages, size: int, corners: np.ndarray, is_flipped: np.ndarray) -> Tensor:
    """`corners` are in the resized images. Pixels outside an image are zero."""
    pixels, device = images.pixels, images.pixels.device
    if not len(corners):
        return pixels.new_empty(0, size, size, 3)
    if pixels.is_cuda:  # The loader allocated it on its copy stream.
        pixels.record_stream(torch.cuda.current_stream())
    directions = 1 - 2 * is_flipped
    table = np.column_stack([images.offsets, images.shapes, corners, directions])
    table[:, 6] += is_flipped * (size - 1)
    columns = torch.from_numpy(table).to(device, non_blocking=pixels.is_cuda).T[..., None]
    offset, height, width, resized_height, resized_width, top, left, direction = columns  # (N, 1)
    steps = torch.arange(size, device=device)
    ys, xs = top + steps, left + direction * steps  # (N, size)
    if (images.shapes[:, :2] == images.shapes[:, 2:]).all():
        is_inside = ((ys >= 0) & (ys < height))[:, :, None] & ((xs >= 0) & (xs < width))[:, None]
        indices = (offset + ys * width)[:, :, None] + xs[:, None]
        return pixels[indices.masked_fill_(~is_inside, -1)]  # The last pixel is zero.
    max_height, max_width = images.shapes[:, :2].max(0).tolist()
    row_starts = offset + torch.arange(max_height, device=device).minimum(height - 1) * width
    padded = pixels.view(-1).unfold(0, 3 * max_width, 3)[row_starts].unflatten(2, (max_width, 3))
    vertical = _compute_bicubic_weights(ys, height, resized_height, max_height)
    return _resample(
        padded, vertical, _compute_bicubic_weights(xs, width, resized_width, max_width)
    )


def _compute_bicubic_weights(
    positions: Tensor, length: Tensor, resized_length: Tensor, max_length: int
) -> Tensor:
    """Returns Pillow's antialiased bicubic filter at `positions`, as (N, size, max_length)."""
    scale, inputs = length / resized_length, torch.arange(max_length, device=positions.device)
    support = scale.clamp(min=1)
    centres = (positions + 0.5) * scale / support
    # Padding is moved outside the filter's support.
    coordinates = ((inputs + 0.5) / support).masked_fill(inputs >= length, -1e4)
    t = (coordinates[:, None] - centres[..., None]).abs_().clamp_(max=2)
    # Keys' cubic with a = −0.5, as a sum of truncated powers.
    inner, outer = (1 - t).clamp_(min=0), 2 - t
    weights = 0.5 * outer.square() * (outer - 1) + inner.square() * (1 - 2 * inner)
    is_inside = (positions >= 0) & (positions < resized_length)
    return weights * (is_inside / weights.sum(2).clamp(min=1e-6))[..., None]


def _resample(images: Tensor, vertical: Tensor, horizontal: Tensor) -> Tensor:
    """Two matrix products, each rounded to bytes as Pillow's two passes are."""
    dtype = torch.float16 if images.is_cuda else torch.float32
    count, height = images.shape[:2]
    planes = images.transpose(2, 3).to(dtype, memory_format=torch.contiguous_format)  # (N, H, 3, W)
    planes = (planes.flatten(1, 2) @ horizontal.to(dtype).mT).round_().clamp_(0, 255)
    planes = (vertical.to(dtype) @ planes.view(count, height, -1)).round_().clamp_(0, 255)
    pixels = planes.unflatten(2, (3, -1)).transpose(2, 3)
    return pixels.to(torch.uint8, memory_format=torch.contiguous_format)
