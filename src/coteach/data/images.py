"""Bytes to upright RGB pixels. Every command decodes through `decode_image`."""

import contextlib
import io
import logging
import math
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

import numpy as np
import pi_heif
from PIL import (
    ExifTags,
    Image,
    ImageDraw,
    ImageOps,
    PngImagePlugin,
    TiffImagePlugin,
    UnidentifiedImageError,
)

from coteach.config import limits
from coteach.data.deep_images import (
    Kind,
    ValueRange,
    check_pixel_count,
    convert_deep_image,
    find_deep_kind,
)
from coteach.data.sources import Source, open_source, read_bytes
from coteach.errors import (
    FILE_NOT_FOUND,
    CoteachError,
    StorageError,
    UnreadableImageError,
    format_parameter,
    summarise_error,
)

pi_heif.register_heif_opener()
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # Editors write megabytes of XMP.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # A damaged file is reported as skipped.
# Pillow warns of damaged EXIF, which is ignored, and of sizes that are within our own limit.
warnings.filterwarnings("ignore", module=r"PIL\.(TiffImagePlugin|Image)$")

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "HEIF", "PPM")
EXTENSIONS = frozenset(
    [".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"]
    + [".avif", ".heic", ".heif", ".ppm", ".pgm"]
)
OTHER_EXTENSIONS = frozenset(
    [".jp2", ".j2k", ".jxl", ".tga", ".pcx", ".ico", ".psd", ".svg", ".exr", ".hdr", ".pbm", ".dds"]
    + [".dcm", ".dicom", ".nii", ".fits", ".svs", ".ndpi", ".czi", ".nd2"]
    + [".dng", ".raw", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".rw2", ".raf"]
)
MIN_WHITE_LEVEL = 230
MIN_SHOWN_BOX_SIDE = 100

_PNG_METADATA = re.compile(rb"eXIf|Raw profile type exif|XML:com\.adobe\.xmp")

ValueRanges = tuple[tuple[Kind, ValueRange], ...]
Box = tuple[int, int, int, int]  # left, top, right, bottom


class Geometry(NamedTuple):
    size: tuple[int, int]  # of the stored pixels
    orientation: int  # EXIF's, from 1 to 8


@dataclass(frozen=True)
class Preprocessing:
    """Resize the whole image to `size`, or resize its short edge and crop the centre."""

    size: int
    short_edge: int | None = None
    value_ranges: ValueRanges = ()  # for images of more than 8 bits

    def __post_init__(self) -> None:
        if self.short_edge and self.short_edge < self.size:
            raise CoteachError(
                f"{format_parameter('short_edge')} must be at least the image size, {self.size}"
            )

    def decode(self, content: bytes, raw_side: int = 0, box: str = "") -> Image.Image:
        return decode_region(
            content, self.short_edge or self.size, raw_side, self.value_ranges, box
        )

    def get_resize_geometry(self, size: tuple[int, int]) -> tuple[tuple[int, int], Box]:
        """Return the resized (width, height) of an image of `size`, and the region to resize."""
        if not self.short_edge:
            return (self.size, self.size), (0, 0, *size)
        # A very elongated image would grow without bound, so it is first cropped to 4:1.
        width, height = (min(side, 4 * min(size)) for side in size)
        left, top = (size[0] - width) // 2, (size[1] - height) // 2
        scale = self.short_edge / min(size)
        return (round(width * scale), round(height * scale)), (
            left,
            top,
            left + width,
            top + height,
        )

    def resize(self, image: Image.Image) -> Image.Image:
        size, box = self.get_resize_geometry(image.size)
        return image.resize(size, Image.Resampling.BICUBIC, box, reducing_gap=3)

    def crop_centre(self, pixels: np.ndarray) -> np.ndarray:
        top, left = ((side - self.size) // 2 for side in pixels.shape[:2])
        return pixels[top : top + self.size, left : left + self.size]

    def __call__(self, content: bytes, raw_side: int = 0) -> np.ndarray:
        return self.crop_centre(np.asarray(self.resize(self.decode(content, raw_side))))


def decode_image(
    content: bytes, min_side: int, raw_side: int = 0, value_ranges: ValueRanges = ()
) -> Image.Image:
    """Return the image in RGB. A JPEG is decoded at a reduced size, down to `min_side` pixels."""
    with _translate_errors():
        if raw_side:
            planes = np.frombuffer(content, np.uint8).reshape(3, raw_side, raw_side)
            return Image.fromarray(planes.transpose(1, 2, 0))
        if kind := find_deep_kind(content):
            image = convert_deep_image(content, kind, dict(value_ranges).get(kind))
        else:
            image = _open_image(io.BytesIO(content))
            image.draft(None, (min_side, min_side))
            image.load()
            if image.format in {"JPEG", "MPO"}:
                _check_jpeg_complete(image, content)
        apply_orientation(image)
        return _convert_to_rgb(image)


def decode_region(
    content: bytes, min_side: int, raw_side: int, value_ranges: ValueRanges, box: str
) -> Image.Image:
    """Decode as `decode_image` does, and crop to `box` unless that is empty."""
    if not box:
        return decode_image(content, min_side, raw_side, value_ranges)
    left, top, right, bottom = map(float, box.split(","))
    min_side = math.ceil(min_side / min(right - left, bottom - top))
    image = decode_image(content, min_side, raw_side, value_ranges)
    return image.crop(_locate_box(box, image.size))


def _locate_box(box: str, size: tuple[int, int]) -> Box:
    """Convert `box` to pixel coordinates, with a width and a height of at least one."""
    left, top, right, bottom = (
        float(fraction) * side for fraction, side in zip(box.split(","), size * 2, strict=True)
    )
    return int(left), int(top), math.ceil(right), math.ceil(bottom)


def _outline_box(image: Image.Image, box: str, side: int) -> Image.Image:
    """Outline the box in the image, which is cropped if the box would otherwise be too small."""
    left, top, right, bottom = _locate_box(box, image.size)
    margin = max(right - left, bottom - top) * max(1, side // (2 * MIN_SHOWN_BOX_SIDE))
    region = (
        max(left - margin, 0),
        max(top - margin, 0),
        min(right + margin, image.width),
        min(bottom + margin, image.height),
    )
    width = max(1, round(2 * max(region[2] - region[0], region[3] - region[1]) / side))
    for colour, offset in (("black", 2 * width), ("yellow", width)):
        outline = left - offset, top - offset, right + offset - 1, bottom + offset - 1
        ImageDraw.Draw(image).rectangle(outline, outline=colour, width=width)
    return image.crop(region)


def apply_orientation(image: Image.Image) -> None:
    with contextlib.suppress(Exception):  # Damaged EXIF loses the orientation, not the image.
        ImageOps.exif_transpose(image, in_place=True)


def encode_image(original: Image.Image) -> bytes:
    """Encode an image losslessly, with its EXIF orientation applied."""
    image = original.convert("RGBA") if original.has_transparency_data else original.copy()
    image.getexif().update(original.getexif())
    apply_orientation(image)
    image.info = {}  # libtiff cannot write a camera's EXIF.
    image.save(buffer := io.BytesIO(), "TIFF", compression="tiff_adobe_deflate")
    return buffer.getvalue()


def check_header(source: Source, content: bytes = b"") -> None:
    """Make the checks that need only the header. `content` is the image, if already read."""
    if source.raw_side:
        return
    with _translate_errors(), io.BytesIO(content) if content else open_source(source) as file:
        is_tiff = file.read(2) in {b"II", b"MM"}
        try:
            _open_image(file).close()
        except UnidentifiedImageError:
            if not (
                is_tiff and find_deep_kind(content or read_bytes(source))
            ):  # Pillow opens only some.
                raise


def read_geometry(source: Source) -> Geometry:
    """Return the stored size and the orientation, if possible without decoding the pixels."""
    with _translate_errors(), open_source(source) as file:
        try:
            image = _open_image(file)
        except UnidentifiedImageError:  # Pillow opens only some TIFF files.
            return Geometry(decode_image(read_bytes(source), 1).size, 1)
        size, orientation = image.size, 1
        if isinstance(image, TiffImagePlugin.TiffImageFile):  # Its `size` is the upright one.
            size = image.tag_v2[ExifTags.Base.ImageWidth], image.tag_v2[ExifTags.Base.ImageLength]
        # Pillow decodes a PNG to find metadata that follows the pixels.
        if image.format != "PNG" or _PNG_METADATA.search(read_bytes(source)):
            with contextlib.suppress(Exception):  # as in `apply_orientation`
                orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return Geometry(size, orientation if orientation in range(1, 9) else 1)


def make_thumbnail(source: Source, side: int, value_ranges: ValueRanges = ()) -> bytes:
    """Return a JPEG whose width and height are at most `side` pixels."""
    min_side, buffer = 8 * side if source.box else side, io.BytesIO()
    image = decode_image(read_bytes(source), min_side, source.raw_side, value_ranges)
    image = _outline_box(image, source.box, side) if source.box else image
    width, height = (max(1, round(n * min(1, side / max(image.size)))) for n in image.size)
    image.resize((width, height), reducing_gap=2).save(buffer, "JPEG", quality=82)
    return buffer.getvalue()


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except (UnreadableImageError, StorageError):
        raise
    except FileNotFoundError as error:
        raise UnreadableImageError(FILE_NOT_FOUND) from error
    except UnidentifiedImageError as error:
        raise UnreadableImageError("not an image in a known format") from error
    except Image.DecompressionBombError:
        check_pixel_count(limits.MAX_PIXELS + 1)
    except Exception as error:  # The decoders' errors share no base class.
        raise UnreadableImageError(f"damaged image: {summarise_error(error)}") from error


def _open_image(file: BinaryIO) -> Image.Image:
    image = Image.open(file, formats=FORMATS)
    if image.width * image.height > limits.MAX_PIXELS:
        image.close()
    check_pixel_count(image.width * image.height)
    return image


def _check_jpeg_complete(image: Image.Image, content: bytes) -> None:
    """libjpeg fills missing data with mid grey, and Pillow ignores its warning."""
    if image.getpixel((image.width - 1, image.height - 1)) in {128, (128, 128, 128)}:
        import simplejpeg

        try:
            simplejpeg.decode_jpeg(content, min_height=1, min_width=1, strict=True)
        except ValueError as error:
            if "premature end" in str(error).lower():
                raise UnreadableImageError("damaged image: its data ends early") from error


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    """Transparency becomes white, or black behind content that is all white."""
    if image.has_transparency_data:
        image = image.convert("RGBA")
        visible = image.convert("L").histogram(image.getchannel("A"))
        is_white = sum(visible[MIN_WHITE_LEVEL:]) > 0.98 * sum(visible)
        image = Image.alpha_composite(
            Image.new("RGBA", image.size, "black" if is_white else "white"), image
        )
    return image if image.mode == "RGB" else image.convert("RGB")
