"""Keep training images decoded between epochs, within a bound on memory."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import xxhash
from PIL import Image
from torch.utils.data import get_worker_info

MOST_BYTES = 2 * 2**30
_BYTES_PER_PIXEL = 4  # as Pillow stores RGB


class DecodedImages:
    """Fills once and never evicts: each epoch reads every row, so replacing one would gain nothing."""

    def __init__(self) -> None:
        self._images: dict[Any, Any] = {}
        self.size = 0

    def __reduce__(self) -> tuple:
        return type(self), ()  # a loader's worker fills its own

    def get(self, source: Any, decode: Callable[[Any], Any]) -> Any:
        """`decode` gives a PIL image, an array or a tensor."""
        key = _key_of(source)
        if key in self._images:
            return self._images[key]
        image = decode(source)
        worker = get_worker_info()
        room = MOST_BYTES if worker is None else MOST_BYTES / worker.num_workers
        size = _BYTES_PER_PIXEL * image.width * image.height if isinstance(image, Image.Image) else image.nbytes
        if key is not None and self.size + size <= room:
            self._images[key] = image
            self.size += size
        return image


def _key_of(source: Any) -> Any:
    """None for an image that is decoded already."""
    if isinstance(source, Mapping):
        source = source.get("bytes") or source.get("path")
    if isinstance(source, bytes):
        return xxhash.xxh3_128_digest(source)
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None
