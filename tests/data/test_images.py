import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageDraw, ImageOps, PngImagePlugin
from support import make_image, read_rows, write_class_directories

import coteach
from coteach.data.images import Preprocessing, decode_image
from coteach.errors import UnreadableImageError

PHOTO = make_image(0, 0, (48, 32))


def encode_image(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def assert_decodes_to(content, expected, tolerance=4):
    decoded = np.asarray(decode_image(content, 512), float)
    assert decoded.shape == (expected.height, expected.width, 3)
    assert np.abs(decoded - np.asarray(expected.convert("RGB"))).mean() < tolerance


def make_huge_png(side):
    content = bytearray(encode_image(PHOTO))
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(kind, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(encode_image(PHOTO, exif=exif))))
    assert_decodes_to(encode_image(PHOTO, kind, exif=exif), upright)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("exif", [b"Exif\0\0junk", b"Exif\0\0II*\0\x08\0\0\0\xff\xffbroken"])
def test_damaged_exif(kind, exif):
    assert_decodes_to(encode_image(PHOTO, kind, exif=exif), PHOTO)


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("L", "JPEG"), ("P", "PNG"), ("1", "PNG")],
)
def test_colour_modes(mode, kind):
    assert_decodes_to(encode_image(PHOTO.convert(mode), kind), PHOTO.convert(mode))


@pytest.mark.parametrize(
    ("mode", "colour", "options"),
    [
        ("RGBA", (9, 9, 9, 0), {}),
        ("LA", (9, 0), {}),
        ("P", 0, {"transparency": 0}),
        ("RGB", (9, 9, 9), {"transparency": (9, 9, 9)}),
    ],
)
def test_transparency_shows_white(mode, colour, options):
    assert_decodes_to(
        encode_image(Image.new(mode, (8, 8), colour), **options),
        Image.new("RGB", (8, 8), "white"),
        0.1,
    )


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("bits", [10, 12, 16])
def test_sixteen_bits(kind, bits):
    ramp = np.linspace(0, 1, 256).reshape(16, 16)
    deep = Image.fromarray((ramp * (2**bits - 1)).astype(np.uint16))
    assert_decodes_to(encode_image(deep, kind), Image.fromarray((ramp * 255).astype(np.uint8)), 1)


@pytest.mark.parametrize("bits", [10, 12, 16])
def test_sixteen_bit_colour(bits):
    def make_chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    full = ImageOps.autocontrast(PHOTO)
    deep = (np.asarray(full) / 255 * (2**bits - 1)).astype(">u2")
    content = b"\x89PNG\r\n\x1a\n" + make_chunk(
        b"IHDR", struct.pack(">IIBBBBB", 48, 32, 16, 2, 0, 0, 0)
    )
    content += make_chunk(
        b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in deep))
    ) + make_chunk(b"IEND", b"")
    assert_decodes_to(content, full, 1)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF"])
def test_formats(kind):
    assert_decodes_to(encode_image(PHOTO, kind), PHOTO, 6)


def test_heic(request):
    assert_decodes_to((request.path.parents[1] / "fixtures/photo.heic").read_bytes(), PHOTO, 6)


def test_an_animation_gives_its_first_frame():
    assert_decodes_to(
        encode_image(PHOTO, "GIF", save_all=True, append_images=[make_image(2, 0, (48, 32))]),
        PHOTO,
        6,
    )


def test_a_fifty_megapixel_photo_is_decoded_small():
    assert decode_image(encode_image(Image.new("L", (8660, 5774), 99), "JPEG"), 224).width < 1100


@pytest.mark.parametrize("side", [12_500, 100_000])
def test_too_many_pixels_are_refused_undecoded(side):
    with pytest.raises(UnreadableImageError, match="limit of 150 megapixels"):
        decode_image(make_huge_png(side), 224)


@pytest.mark.parametrize("size", [(900, 100), (100, 900)])
def test_the_default_preprocessing_sees_the_edges(size):
    image = Image.new("RGB", size)
    image.paste("white", (0, 0, 90, 90))
    assert Preprocessing(32)(encode_image(image))[0, 0].min() > 200


def test_unreadable_files_are_skipped_with_reasons(tmp_path, tiny, finished_run):
    root = tmp_path / "photos"
    write_class_directories(root, per_class=8)
    whole = encode_image(make_image(0, 1, (200, 200)), "JPEG")
    files = {
        "empty.jpg": b"",
        "page.jpg": b"<html>404</html>",
        "cut.jpg": whole[:1500],
        "huge.png": make_huge_png(20_000),
    }
    for name, content in (
        files | {"UPPER.JPG": whole, "really-jpeg.png": whole, "no-extension": whole}
    ).items():
        (root / "red" / name).write_bytes(content)
    with (root / "red/vast.jpg").open("wb") as file:
        file.truncate(2**29)
    run = coteach.audit(root, tmp_path / "run", **tiny)
    reasons = {
        row["image"]: row["reason"].split(":")[0]
        for row in read_rows(run.directory / "skipped.csv")
    }
    assert reasons == {
        "red/empty.jpg": "empty file",
        "red/page.jpg": "not an image in a known format",
        "red/cut.jpg": "damaged image",
        "red/huge.png": "over the limit of 150 megapixels",
        "red/vast.jpg": "over the limit of 256 MiB a file",
    }
    assert len(run.labels) == 27 == coteach.inspect(root, decode_all=True)["used"]
    trained = coteach.load(finished_run)
    assert trained.evaluate(root)["skipped"] == 5 == sum(not p.label for p in trained.predict(root))


def test_it_stops_if_most_files_fail(tmp_path, tiny):
    write_class_directories(tmp_path / "photos", per_class=3)
    for number in range(20):
        (tmp_path / f"photos/red/page{number}.jpg").write_text(f"<html>{number}")
    with pytest.raises(coteach.CoteachError, match="20 of 29 images.*not an image"):
        coteach.train(tmp_path / "photos", tmp_path / "run", **tiny)
    assert not (tmp_path / "run").exists()


def encode_tiff(values, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, values, **options)
    return buffer.getvalue()


def set_pixels(values, region, value):
    values = values.copy()
    values[region] = value
    return values


GREY = ImageOps.autocontrast(PHOTO.convert("L"))
UNIT = np.asarray(GREY, np.float32) / 255
DEEP_CASES = {
    "a hot pixel": (set_pixels((UNIT * 1023).astype("u2"), (0, 0), 65535), {}),
    "white is zero": (((1 - UNIT) * 65535).astype("u2"), {"photometric": "miniswhite"}),
    "just over one": (set_pixels(UNIT, (0, 0), 1.02), {}),
    "a z-score": ((UNIT - UNIT.mean()) / UNIT.std(), {}),
    "no data": (set_pixels(UNIT, (0, slice(9)), -9999), {}),
    "NaN": (set_pixels(UNIT, (0, slice(9)), np.nan), {}),
    "float64 from 0 to 255": (UNIT.astype(float) * 255, {}),
    "a large offset": (UNIT.astype(float) + 1e9, {}),
    "Hounsfield units": ((UNIT * 2000 - 1000).astype("i2"), {}),
    "planar colour": (
        np.stack([UNIT * 4095] * 3).astype("u2"),
        {"photometric": "rgb", "planarconfig": "separate", "compression": "lzw"},
    ),
}


@pytest.mark.parametrize("name", DEEP_CASES)
def test_deep_tiffs(name):
    values, options = DEEP_CASES[name]
    assert_decodes_to(encode_tiff(values, **options), GREY, 3)


@pytest.mark.usefixtures("empty_feature_cache")
def test_one_scale_serves_a_data_set_its_predictions_and_its_later_runs(tmp_path, tiny):
    def write_images(seeds):
        for seed in seeds:
            for name, level in (("dim", 2), ("bright", 8)):
                values = np.asarray(make_image(0, seed).convert("L"), np.float32) * level - 50
                (tmp_path / "data" / name).mkdir(parents=True, exist_ok=True)
                (tmp_path / f"data/{name}/{seed}.tif").write_bytes(encode_tiff(values))

    write_images(range(20))
    run = coteach.train(tmp_path / "data", tmp_path / "first", method="ce", **tiny)
    assert run.evaluate(tmp_path / "data")["accuracy"] == 1
    dim, bright = (
        run.preprocessing((tmp_path / f"data/{n}/0.tif").read_bytes()) for n in ("dim", "bright")
    )
    assert bright.mean() > 3 * dim.mean()
    write_images(range(20, 25))
    later = coteach.train(tmp_path / "data", tmp_path / "later", method="ce", **tiny)
    assert later.preprocessing == run.preprocessing and later.record.metrics.features_computed == 10


def test_a_jpeg_cut_short_and_closed_is_damaged():
    content = encode_image(make_image(0, 0, (400, 300)), "JPEG")
    with pytest.raises(UnreadableImageError, match="ends early"):
        decode_image(content[: len(content) // 2] + b"\xff\xd9", 32)
    grey = Image.new("RGB", (64, 64), (128, 128, 128))
    assert_decodes_to(encode_image(grey, "JPEG"), grey)


def test_megabytes_of_metadata():
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("history", "x" * 3 * 2**20, zip=True)
    assert_decodes_to(encode_image(PHOTO, pnginfo=metadata), PHOTO)


def test_a_white_shape_on_transparency_stays_visible():
    image = Image.new("RGBA", (32, 32), (255, 255, 255, 0))
    ImageDraw.Draw(image).rectangle((8, 8, 24, 24), "white")
    assert_decodes_to(encode_image(image), image.getchannel("A"))


def test_an_elongated_image_reaches_the_report(tmp_path, tiny):
    write_class_directories(tmp_path / "data", per_class=6)
    make_image(0, 0, (5000, 10)).save(tmp_path / "data/strip.png")
    run = coteach.audit(tmp_path / "data", tmp_path / "run", **tiny)
    assert "strip.png" in (run.directory / "report.html").read_text()


def test_a_sixteen_bit_colour_ppm():
    values = np.dstack([UNIT * 1023] * 3).astype(">u2")
    assert_decodes_to(b"P6\n# camera\n48 32\n65535\n" + values.tobytes(), GREY, 1)
