"""The three kinds of input, each with its way to be decoded, told apart from others, and described."""

import io
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from . import fingerprints, input_statistics
from .fingerprints import Fingerprint
from .images import decode_image, open_image
from .texts import text_parts

_SIDE_TO_DESCRIBE = 128


class Modality(str, ABC):
    """A kind of input. As a string it is its own name, which a data set's column and ranker.json have too.

    Attributes:
        plural: What messages call several inputs.
        is_file: Whether an input is a file. A string is then its path and its id, and threads decode it.
        varies_in_length: Whether a batch is padded, so that inputs of like length should share one.
        is_tabular: Whether an input is a row of numbers, so that its data set is a table of scores.
        needs_margin: Whether a batch or a device may round its scores, so that thresholds must leave room.
    """

    plural: str
    is_file = False
    varies_in_length = False
    is_tabular = False
    needs_margin = True

    @property
    def statistic_names(self) -> tuple[str, ...]:
        """The names of the first of `statistics`, which a monitor compares."""
        return input_statistics.NAMES[self]

    @property
    def floors(self) -> tuple[tuple[int, int], ...]:
        """The statistics that make an input unusual on their own, each with the sign that makes low values bad."""
        return input_statistics.FLOORS[self]

    @abstractmethod
    def decode(self, item: Any, *, as_pair: bool = False) -> Any:
        """The input in one form, however it was given. Raises ValueError if it is unreadable."""

    @abstractmethod
    def fingerprint(self, item: Any) -> Fingerprint:
        """What the input shares with its copies. Raises ValueError if it is unreadable."""

    @abstractmethod
    def statistics(self, decoded: Any) -> np.ndarray:
        """A few numbers that describe the input apart from its class."""

    @abstractmethod
    def examples(self, *, as_pairs: bool = False) -> list[Any]:
        """Two made-up inputs, to try a model on."""

    def subject_in(self, item: Any) -> str | None:
        """Whose the input is, if it says so itself."""
        return None


class _Images(Modality):
    plural = "images"
    is_file = True

    def decode(self, item: Any, *, as_pair: bool = False) -> Image.Image:
        return open_image(item)

    def fingerprint(self, item: Any) -> Fingerprint:
        """The item is a path, a file's bytes, or a record of the two."""
        source = item
        if isinstance(item, Mapping):
            source = item.get("bytes") or item.get("path")
        if not source or not isinstance(source, bytes | str | os.PathLike):
            raise ValueError("It names no image.")
        image = decode_image(item, 4 * fingerprints.SKETCH_SIDE)
        content = source if isinstance(source, bytes) else Path(source).read_bytes()
        return fingerprints.of_image(fingerprints.digest(content), image)

    def statistics(self, decoded: Image.Image | np.ndarray) -> np.ndarray:
        """It also takes what a model sees: levels from 0 to 255, in (channels, height, width)."""
        if isinstance(decoded, Image.Image):
            resized = decoded.resize((_SIDE_TO_DESCRIBE, _SIDE_TO_DESCRIBE))
            decoded = np.asarray(resized).transpose(2, 0, 1)
        return input_statistics.of_pixels(decoded)

    def examples(self, *, as_pairs: bool = False) -> list[Any]:
        return [_as_png(Image.linear_gradient("L")), _as_png(Image.radial_gradient("L"))]

    def subject_in(self, item: Any) -> str | None:
        """DICOM's patient."""
        with suppress(ValueError):
            return decode_image(item).info.get("patient") or None
        return None


class _Texts(Modality):
    plural = "texts"
    varies_in_length = True

    def decode(self, item: Any, *, as_pair: bool = False) -> str | tuple[str, ...]:
        parts = text_parts(item, needs_pair=as_pair)
        return tuple(parts) if as_pair else " ".join(parts)

    def fingerprint(self, item: Any) -> Fingerprint:
        """The item is a text, or a tuple of a text and its pair, which may be None."""
        text, *pair = item if isinstance(item, tuple) else (item,)
        if not text:
            raise ValueError("It is empty.")
        try:
            return fingerprints.of_text("\0".join([text, *filter(None, pair)]))
        except UnicodeEncodeError:
            raise ValueError("It holds half of a character, as when a text is cut inside an emoji.") from None

    def statistics(self, decoded: str | tuple[str, ...]) -> np.ndarray:
        return input_statistics.of_text(decoded)

    def examples(self, *, as_pairs: bool = False) -> list[Any]:
        texts = ["One.", "And a longer one."]
        if as_pairs:
            return [(text, "Two.") for text in texts]
        return texts


class _Scores(Modality):
    plural = "scores"
    is_tabular = True
    needs_margin = False

    def decode(self, item: Any, *, as_pair: bool = False) -> np.ndarray:
        """The numbers of one row."""
        try:
            values = np.atleast_1d(item)
            if values.dtype == np.float32:
                values = values.astype(str)  # as a table would hold it: float32's 0.1 lies above 0.1
            values = values.astype(np.float64)
        except (TypeError, ValueError, OverflowError):
            values = np.array([np.nan])
        if not np.isfinite(values).all():
            raise ValueError(f"Scores must be finite numbers; found {item!r:.60}.")
        return values

    def fingerprint(self, item: Any) -> Fingerprint:
        raise ValueError("Scores have no fingerprint, because rows with equal scores need not be copies.")

    def statistics(self, decoded: Any) -> np.ndarray:
        return np.empty(0)

    def examples(self, *, as_pairs: bool = False) -> list[Any]:
        return [0.0, 1.0]


IMAGE: Modality = _Images("image")
TEXT: Modality = _Texts("text")
SCORES: Modality = _Scores("scores")


def modality_named(name: str) -> Modality:
    for modality in (IMAGE, TEXT, SCORES):
        if modality == name:
            return modality
    raise ValueError(f"The modality must be image, text or scores, but is {name!r}.")


def _as_png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()
