"""Images of more than 8 bits a channel, and the range of values that becomes black to white."""

import io
import math
import re
from collections.abc import Sequence
from typing import Literal

import numpy as np
from PIL import ExifTags, Image

from coteach.config import limits
from coteach.errors import UnreadableImageError

Kind = Literal["integer", "float"]
ValueRange = tuple[float, float]

CLIPPED_FRACTION = 0.001  # at each end of the range
MAX_SAMPLED_VALUES = 50_000  # per image
SENTINEL_GAP = 10  # A value this many ranges away from all others marks "no data", or is a fault.

_PNM_HEADER = re.compile(rb"P[256](?:(?:\s|#[^\n]*\n)+(?P<max>\d+)){3}\s")
_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def find_deep_kind(content: bytes) -> Kind | None:
    """Detect over 8 bits a channel from the header. Pillow truncates or rejects such images."""
    if content.startswith(b"\x89PNG"):
        return "integer" if content[24:25] == b"\x10" else None  # IHDR's bit depth
    if header := _PNM_HEADER.match(content):
        return "integer" if int(header["max"]) > 255 else None
    if not content.startswith(_TIFF_MAGIC):
        return None
    import tifffile

    page = tifffile.TiffFile(io.BytesIO(content)).pages.first
    if page.dtype is None or page.dtype.itemsize == 1:
        return None
    return "float" if page.dtype.kind == "f" else "integer"


def read_deep_values(content: bytes) -> tuple[np.ndarray, np.ndarray | None, int]:
    """Return (H, W, 1 or 3) intensities, alpha from 0 to 1, and the orientation."""
    has_alpha, is_inverted = None, False
    if content.startswith(_TIFF_MAGIC):
        import tifffile

        page = tifffile.TiffFile(io.BytesIO(content)).pages.first
        check_pixel_count(page.imagewidth * page.imagelength)
        values = np.moveaxis(page.asarray(), 0, -1) if page.axes == "SYX" else page.asarray()
        has_alpha, is_inverted = (
            any(page.extrasamples),
            page.photometric == tifffile.PHOTOMETRIC.MINISWHITE,
        )
        orientation = int(page.tags.valueof(ExifTags.Base.Orientation, 1))
    else:
        import imagecodecs

        image = Image.open(io.BytesIO(content))
        check_pixel_count(image.width * image.height)
        if (header := _PNM_HEADER.match(content)) and image.mode == "RGB":
            values = np.frombuffer(content, ">u2", 3 * image.width * image.height, header.end())
            values = values.reshape(image.height, image.width, 3)
        else:
            values = imagecodecs.png_decode(content) if image.format == "PNG" else np.asarray(image)
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    values, alpha = np.atleast_3d(values), None
    if values.shape[2] in (2, 4) and has_alpha is not False:
        alpha = values[..., -1] / (float(values[..., -1].max()) or 1)
    values = values[..., : 3 if values.shape[2] >= 3 else 1]
    if is_inverted:
        values = -values if values.dtype.kind == "f" else 2**page.bitspersample - 1 - values
    return values, alpha, orientation


def check_pixel_count(count: int) -> None:
    if count > limits.MAX_PIXELS:
        raise UnreadableImageError(f"over the limit of {limits.MAX_PIXELS // 10**6} megapixels")


def sample_values(values: np.ndarray) -> np.ndarray:
    """Sample finite values, without a sentinel such as −9999 or a hot pixel."""
    sample = values.ravel()[:: 1 + values.size // MAX_SAMPLED_VALUES].astype(float)
    sample = sample[np.isfinite(sample)]
    for _ in range(2 * (len(levels := np.unique(sample)) > 4)):
        if levels[1] - levels[0] > SENTINEL_GAP * (levels[-2] - levels[1]):
            levels = levels[1:]
        elif levels[-1] - levels[-2] > SENTINEL_GAP * (levels[-2] - levels[1]):
            levels = levels[:-1]
        sample = sample[(sample >= levels[0]) & (sample <= levels[-1])]
    return sample


def estimate_value_range(samples: Sequence[np.ndarray], kind: Kind) -> ValueRange:
    """Values that start near zero get the conventional range that holds them: 0 to 1, or a bit
    depth. Others, such as z-scores or temperatures, get their own."""
    values = np.concatenate([*samples, np.empty(0)])
    if not len(values):
        return 0, 1
    low, high = np.quantile(values, [CLIPPED_FRACTION, 1 - CLIPPED_FRACTION]).tolist()
    if low == high:  # Sparse or constant images.
        low, high = min(float(values.min()), 0), float(values.max())
    if low < 0 or low > 0.75 * high:
        return low, high if high > low else low + 1
    if kind == "float" and high <= 1.05:
        return 0, 1 if high > 0.25 else high or 1
    if kind == "float":
        return 0, 255 if 64 < high <= 255 else high
    return 0, 4 ** max(4, math.ceil(math.log(high + 1, 4) - 1e-9)) - 1


def convert_deep_image(content: bytes, kind: Kind, value_range: ValueRange | None) -> Image.Image:
    """Convert to 8 bits. If `value_range` is None, it is estimated from the image."""
    values, alpha, orientation = read_deep_values(content)
    low, high = value_range or estimate_value_range([sample_values(values)], kind)
    scaled = np.nan_to_num(
        (values.astype(np.result_type(values, np.float32)).clip(low, high) - low)
        * (255 / (high - low))
    )
    channels = scaled if alpha is None else np.dstack([scaled, 255 * alpha.clip(0, 1)])
    pixels = channels.round().astype(np.uint8)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image.getexif()[ExifTags.Base.Orientation] = orientation
    return image
