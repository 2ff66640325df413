"""Decode a DICOM file as a viewer shows it, through pydicom."""

from typing import IO, Any

import numpy as np
from PIL import Image

_FAR = 1e12
_OPTIONAL_TAGS = (
    *("NumberOfFrames", "RescaleSlope", "RescaleIntercept", "ModalityLUTSequence"),
    *("WindowCenter", "WindowWidth", "VOILUTFunction", "VOILUTSequence"),
)


def is_dicom(file: IO[bytes]) -> bool:
    start = file.read(132)
    file.seek(0)
    return start[128:] == b"DICM"


def read_dicom(file: IO[bytes], most_pixels: int) -> Image.Image:
    """8 bits if the file has a window. Otherwise its rescaled values as floats, with their possible range as `span`."""
    try:
        from pydicom import dcmread
    except ImportError:
        raise ValueError("it is DICOM, which needs `pip install pydicom python-gdcm`") from None
    scan = dcmread(file)
    for tag in _OPTIONAL_TAGS:  # Anonymisers leave tags empty, which pydicom would take for values.
        if tag in scan and scan[tag].is_empty:
            del scan[tag]
    if int(scan.get("NumberOfFrames") or 1) > 1:
        raise ValueError(f"it has {scan.NumberOfFrames} frames; save the one to grade as a file of its own")
    if (scan.get("Rows") or 0) * (scan.get("Columns") or 0) > most_pixels:
        raise ValueError(f"it is over the limit of {most_pixels:,} pixels; shrink it")
    image = _as_shown(scan)
    image.info["patient"] = str(scan.get("PatientID") or "").strip()
    return image


def _as_shown(scan: Any) -> Image.Image:
    from pydicom.pixels import apply_color_lut, apply_modality_lut

    pixels = scan.pixel_array
    bits = scan.get("BitsStored", 16)
    if scan.PhotometricInterpretation == "PALETTE COLOR":
        pixels = apply_color_lut(pixels, scan)
        bits = 8 * pixels.itemsize
    if pixels.ndim == 3:
        return Image.fromarray((pixels >> (bits - 8)).astype(np.uint8))

    lowest = -(2 ** (bits - 1)) if scan.get("PixelRepresentation") else 0
    highest = lowest + 2**bits - 1
    values = apply_modality_lut(pixels, scan)
    span = apply_modality_lut(np.array([lowest, highest]), scan)
    is_inverted = scan.PhotometricInterpretation == "MONOCHROME1"
    has_window = scan.get("WindowCenter") is not None and scan.get("WindowWidth")
    if scan.get("VOILUTSequence") or has_window:
        brightness = _through_window(values, span, scan)
        if is_inverted:
            brightness = 1 - brightness
        return Image.fromarray(np.rint(255 * brightness).astype(np.uint8))
    if is_inverted:  # within its range, so that it shares a window with files that are not
        values = span.sum() - values.astype(float)
    image = Image.fromarray(values.astype(np.float32))
    image.info["span"] = float(span.min()), float(span.max())
    return image


def _through_window(values: np.ndarray, span: np.ndarray, scan: Any) -> np.ndarray:
    """From 0 to 1, over all that the file's window or look-up table can give."""
    from pydicom.pixels import apply_voi_lut

    possible_values = np.array([-_FAR, _FAR])
    if scan.get("VOILUTSequence"):
        values = values.astype(np.int64)
        possible_values = np.arange(span.min(), span.max() + 1, dtype=np.int64)
    with np.errstate(over="ignore"):
        possible_levels = apply_voi_lut(possible_values, scan)
    return (apply_voi_lut(values, scan) - float(possible_levels.min())) / float(np.ptp(possible_levels))
