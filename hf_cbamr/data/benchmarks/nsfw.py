"""NSFW: three of the five classes in a folder that the user already has. Nothing is ever downloaded."""

import re

from ..files import is_image
from ..rows import Listing, Row
from .base import Benchmark, Files

_LABELS = ("neutral", "sexy", "porn")
_CLASS = f"(?P<label>{'|'.join(_LABELS)})"
# The scraper fills raw_data/<class>/IMAGES and copies it to data/{train,test}/<class>: read only one of the two.
_LAYOUTS = (rf"(?:train|test)/{_CLASS}/[^/]+", rf"{_CLASS}/IMAGES/[^/]+", rf"{_CLASS}/[^/]+")


def _read(files: Files) -> Listing | None:
    images = [name for name in files if is_image(name)]
    for layout in _LAYOUTS:
        pattern = re.compile(rf"(?:^|/)(?P<id>{layout})$")
        rows = {}
        for name in images:
            match = pattern.search(name)
            if match:
                rows[match["id"]] = Row(match["id"], files[name], match["label"])
        if rows:
            return Listing([rows[name] for name in sorted(rows)])
    return None


NSFW = Benchmark(
    title="NSFW",
    labels=_LABELS,
    cache_size=1024,
    terms="The NSFW link lists (alex000kim/nsfw_data_scraper) are under the MIT licence; the images are their owners'.",
    homepage="https://github.com/alex000kim/nsfw_data_scraper",
    citation="alex000kim. NSFW Data Scraper. GitHub.",
    read=_read,
    fetch="your own data/ or raw_data/ folder, in the layout of https://github.com/alex000kim/nsfw_data_scraper",
    archives=r"nsfw|data|train|test|archive",
)
