"""Decode any ordinary image to upright 8-bit RGB."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError, features

from .dicom import is_dicom, read_dicom

MAX_PIXELS = 150_000_000
# Named, because Pillow would otherwise hand some files (EPS) to outside programs.
_FORMATS = ["JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "JPEG2000"]
if "avif" in features.modules:  # since Pillow 11.2
    _FORMATS.append("AVIF")
_HEIF_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
_LARGE_SIDE = 512
_MOST_ASPECT = 32

ImageSource = str | os.PathLike[str] | bytes | Mapping[str, Any] | Image.Image


def open_image(source: ImageSource, min_size: int | None = None, window: Sequence[float] | None = None) -> Image.Image:
    """Return a new RGB image from a path, bytes, a ``{"path", "bytes"}`` record or a PIL image.

    With ``min_size``, a JPEG whose short side is over 512 pixels and at least four times ``min_size`` is decoded at a
    quarter or an eighth of its size, never below ``min_size``. An image of more than 8 bits runs from black to white
    over ``window``, or else over its type's range. Raises ValueError, naming the file, if it is unreadable.
    """
    with _naming_errors(source):
        return to_rgb(_decode(source, min_size), window)


def decode_image(source: ImageSource, min_size: int | None = None) -> Image.Image:
    """`open_image` in the image's own mode and depth."""
    with _naming_errors(source):
        return _decode(source, min_size)


def has_image_content(path: str) -> bool:
    """Whether the file starts as an image does. DICOM's index of a disc, DICOMDIR, holds none."""
    if os.path.basename(path).upper() == "DICOMDIR":
        return False
    try:
        with open(path, "rb") as file:
            return is_dicom(file) or _is_heif(file) or bool(Image.open(file, formats=_FORMATS))
    except (OSError, ValueError, Image.DecompressionBombError):
        return False


def within_aspect(image: Image.Image) -> Image.Image:
    """Cut off ends that a centre crop would drop anyway, before resizing by the short side makes them huge."""
    longest = _MOST_ASPECT * min(image.size)
    width = min(image.width, longest)
    height = min(image.height, longest)
    left = (image.width - width) // 2
    top = (image.height - height) // 2
    return image.crop((left, top, left + width, top + height)) if left or top else image


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def deep_values(source: ImageSource) -> np.ndarray | None:
    """The pixels of an image of more than 8 bits."""
    image = decode_image(source, 1)
    return np.asarray(image, dtype=np.float32) if is_deep(image) else None


@contextmanager
def _naming_errors(source: ImageSource) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError as error:
        raise ValueError(
            f"Cannot read {_name_of(source)}: it is empty or not in one of {', '.join(_FORMATS)}."
        ) from error
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        reason = getattr(error, "strerror", None) or str(error)
        raise ValueError(f"Cannot read {_name_of(source)}: {reason.rstrip('.')}.") from error


def _name_of(source: ImageSource) -> str:
    path = source.get("path") if isinstance(source, Mapping) else getattr(source, "filename", source)
    return f"the image {os.fspath(path)}" if isinstance(path, str | os.PathLike) and path else "an image in memory"


def _decode(source: Any, min_size: int | None) -> Image.Image:
    if isinstance(source, Mapping):
        source = source.get("bytes") or source.get("path") or b""
    if isinstance(source, Image.Image):
        if not (min_size and _is_unread_jpeg(source)):
            return _finite(ImageOps.exif_transpose(source))
        source = source.filename  # type: ignore[attr-defined]  # so that it is reduced as its file is
    if not isinstance(source, str | os.PathLike | bytes):
        raise TypeError(f"expected a path, bytes or a PIL image, found {type(source).__name__}")
    with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
        if is_dicom(file):
            return _finite(read_dicom(file, MAX_PIXELS))
        return _finite(_load(open_undecoded(file), min_size))


def _is_unread_jpeg(image: Image.Image) -> bool:
    """Whether it was opened from a file that is still there, and not decoded yet."""
    if not isinstance(image, ImageFile.ImageFile) or image.format != "JPEG":
        return False
    return bool(image.tile and image.filename) and os.path.isfile(image.filename)


def _is_heif(file: IO[bytes]) -> bool:
    start = file.read(32)
    file.seek(0)
    return start[4:12] in _HEIF_BRANDS and b"avif" not in start


def open_undecoded(file: IO[bytes]) -> Image.Image:
    """The image with only its header read."""
    if not _is_heif(file):
        return Image.open(file, formats=_FORMATS)
    try:
        import pi_heif
    except ImportError:
        raise ValueError("it is HEIC, which needs `pip install pi-heif`") from None
    pi_heif.register_heif_opener()
    return Image.open(file, formats=["HEIF"])


def _has_more_frames(image: Image.Image) -> bool:
    """A camera's previews, and a TIFF's smaller copies of its first page, are no further frames."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return False
    first = image.tell()
    width, height = image.size
    image.seek(1 if first == 0 else 0)
    has_same_shape = abs(image.width * height - image.height * width) <= width + height
    is_thumbnail = has_same_shape and image.width < 0.6 * width
    image.seek(first)
    return not is_thumbnail


def _finite(image: Image.Image) -> Image.Image:
    if image.mode == "F" and not np.isfinite(np.asarray(image)).all():
        raise ValueError("some of its pixels are not numbers; fill them in")
    return image


def _load(image: Image.Image, min_size: int | None) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{image.width} x {image.height} is over the limit of {MAX_PIXELS:,} pixels; shrink it")
    if _has_more_frames(image):
        raise ValueError("it has several frames or pages; save the one to grade as a file of its own")
    if min_size and min(image.size) > _LARGE_SIDE and min(image.size) >= 4 * min_size:
        image.draft(None, (min_size, min_size))
    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    return image


def to_rgb(image: Image.Image, window: Sequence[float] | None = None) -> Image.Image:
    if is_deep(image):
        image = _to_eight_bits(image, window or image.info.get("span"))
    if image.has_transparency_data:
        # What lies under a transparent pixel is arbitrary, so show what a viewer shows.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image, window: Sequence[float] | None) -> Image.Image:
    values = np.asarray(image, dtype=np.float32)
    range_of_type = (0, 1) if image.mode == "F" else (0, 65535)
    black, white = window or range_of_type
    if window is None and not (values.min() >= 0 and values.max() <= white):
        raise ValueError(
            f"its pixel values run from {values.min():g} to {values.max():g}, outside 0 to {white}; "
            "save it with 8 or 16 bits, or train on such images"
        )
    levels = np.rint((values - black) * (255 / (white - black)))
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8))
