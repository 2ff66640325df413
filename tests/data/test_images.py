import io

import numpy as np
import pytest
from PIL import ExifTags, Image
from support.pictures import write_picture

from hf_cbamr.modalities import images
from hf_cbamr.modalities.images import open_image


def encoded(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("size", [(200, 200), (512, 900), (880, 880)])
def test_ordinary_images_get_the_pixels_of_a_full_decode_from_any_source(tmp_path, size):
    path = write_picture(tmp_path / "a.jpg", size=size)
    min_size = 32 if min(size) <= 512 else 224
    with Image.open(path) as plain:
        for source in (path, str(path), path.read_bytes(), {"path": str(path), "bytes": None}, plain):
            assert np.array_equal(open_image(source, min_size), plain)


@pytest.mark.parametrize(("min_size", "size"), [(None, (2400, 1600)), (224, (600, 400)), (200, (300, 200))])
def test_a_huge_jpeg_is_decoded_smaller_but_never_below_the_size_asked(min_size, size):
    image = open_image(encoded(Image.new("RGB", (2400, 1600), (200, 100, 50)), "JPEG"), min_size)
    assert image.size == size
    assert image.getpixel((5, 5)) == pytest.approx((200, 100, 50), abs=2)


def test_exif_rotation_is_applied_once_and_the_callers_image_is_untouched():
    pixels = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    content = encoded(Image.fromarray(pixels), "PNG", exif=exif)
    mine = Image.open(io.BytesIO(content))
    for source in (content, mine, open_image(content)):
        assert np.array_equal(open_image(source), np.rot90(pixels, -1))
    assert np.array_equal(mine, pixels) and mine.getexif()[ExifTags.Base.Orientation] == 6


def test_the_result_is_never_the_callers_object():
    mine = Image.new("RGB", (2, 2))
    open_image(mine).putpixel((0, 0), (9, 9, 9))
    assert mine.getpixel((0, 0)) == (0, 0, 0)


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "expected"),
    [
        ("1", 1, "BMP", (255, 255, 255)),
        ("L", 77, "PNG", (77, 77, 77)),
        ("P", (10, 20, 30), "GIF", (10, 20, 30)),
        ("RGBA", (10, 20, 30, 255), "PNG", (10, 20, 30)),
        ("RGBA", (10, 20, 30, 0), "PNG", (255, 255, 255)),
        ("LA", (0, 128), "PNG", (127, 127, 127)),
        ("CMYK", (255, 0, 0, 0), "JPEG", (0, 255, 255)),
        ("I;16", 100 * 257, "PNG", (100, 100, 100)),
        ("I;16", 100 * 257, "PPM", (100, 100, 100)),
        ("I;16B", 100 * 257, "TIFF", (100, 100, 100)),
        ("F", 0.2, "TIFF", (51, 51, 51)),
    ],
)
def test_every_mode_becomes_the_colour_that_a_viewer_shows(mode, colour, kind, expected):
    image = open_image(encoded(Image.new(mode, (8, 8), colour), kind))
    assert (image.mode, image.getpixel((1, 1))) == ("RGB", expected)


def test_values_with_no_known_white_are_refused_rather_than_clipped():
    with pytest.raises(ValueError, match="from 900 to 900"):
        open_image(Image.new("F", (2, 2), 900))


@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b"<html>Gone</html>"])
@pytest.mark.parametrize("name", ["bad.jpg", "bad.png"])
def test_a_damaged_file_is_named(tmp_path, name, damage):
    path = write_picture(tmp_path / name, size=(64, 64))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=name):
        open_image(path)


def test_too_many_pixels_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 63)
    with pytest.raises(ValueError, match=r"big\.png: 8 x 8 is over the limit"):
        open_image(write_picture(tmp_path / "big.png"))
