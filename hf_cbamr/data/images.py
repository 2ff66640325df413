"""Decode any ordinary image to upright 8-bit RGB."""

import io
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

MAX_PIXELS = 150_000_000
# Named, because Pillow would otherwise hand some files (EPS) to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "JPEG2000", "AVIF")
_LARGE_SIDE = 512

ImageSource = str | os.PathLike[str] | bytes | Mapping[str, Any] | Image.Image


def open_image(source: ImageSource, min_size: int | None = None) -> Image.Image:
    """Return a new RGB image from a path, bytes, a ``{"path", "bytes"}`` record or a PIL image.

    With ``min_size``, a JPEG whose short side is over 512 pixels and at least four times ``min_size`` is decoded at a
    quarter or an eighth of its size, never below ``min_size``. Raises ValueError, naming the file, if it is unreadable.
    """
    name = _name_of(source)
    if isinstance(source, Mapping):
        source = source.get("bytes") or source.get("path") or b""
    try:
        if isinstance(source, Image.Image):
            if (
                min_size
                and source.format == "JPEG"
                and getattr(source, "tile", None)
                and os.path.isfile(name_on_disk := getattr(source, "filename", ""))
            ):
                return open_image(name_on_disk, min_size)  # Not decoded yet, so it can be decoded as its file is.
            return _to_rgb(ImageOps.exif_transpose(source))
        if not isinstance(source, str | os.PathLike | bytes):
            raise TypeError(f"expected a path, bytes or a PIL image, found {type(source).__name__}")
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
            return _decode(Image.open(file, formats=_FORMATS), min_size)
    except UnidentifiedImageError as error:
        raise ValueError(f"Cannot read {name}: it is empty or not in one of {', '.join(_FORMATS)}.") from error
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        reason = getattr(error, "strerror", None) or str(error)
        raise ValueError(f"Cannot read {name}: {reason.rstrip('.')}.") from error


def _name_of(source: ImageSource) -> str:
    path = source.get("path") if isinstance(source, Mapping) else getattr(source, "filename", source)
    return f"the image {os.fspath(path)}" if isinstance(path, str | os.PathLike) and path else "an image in memory"


def _decode(image: Image.Image, min_size: int | None) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{image.width} x {image.height} is over the limit of {MAX_PIXELS:,} pixels; shrink it")
    if min_size and min(image.size) > _LARGE_SIDE and min(image.size) >= 4 * min_size:
        image.draft(None, (min_size, min_size))
    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    return _to_rgb(image)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        # What lies under a transparent pixel is arbitrary, so show what a viewer shows.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale by the type's range: stretching each image by its own would erase differences in brightness."""
    values = np.asarray(image, dtype=np.float32)
    white = 1 if image.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= white):
        raise ValueError(
            f"its pixel values run from {values.min():g} to {values.max():g}, outside 0 to {white}; "
            "save it with 8 or 16 bits"
        )
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
