"""UTKFace: faces named ``age_gender_race_timestamp.jpg.chip.jpg``, in seven age groups."""

import re
import warnings
from pathlib import Path

from ..files import is_image, list_files
from ..rows import Listing, Row, some_of

_GENDERS = {"0": "male", "1": "female"}
_RACES = {"0": "white", "1": "black", "2": "asian", "3": "indian", "4": "other"}


def read(folder: Path) -> Listing | None:
    images = [name for name in list_files(folder) if is_image(name)]
    # Kaggle's copy holds the faces three times; the outermost UTKFace folder is the publisher's.
    homes = {name.rpartition("/")[0] for name in images}
    if named := [home for home in homes if home.rpartition("/")[2].lower() == "utkface"]:
        home = min(named, key=lambda home: (len(home), home))
        images = [name for name in images if name.rpartition("/")[0] == home]
    paths = {name.rpartition("/")[2]: f"{folder}/{name}" for name in images}
    rows = [_row(name, path) for name, path in sorted(paths.items()) if re.match(r"\d{1,3}_", name)]
    if rows and (strays := sorted(paths.keys() - {row.id for row in rows})):
        warnings.warn(f"Ignored {len(strays):,} images whose names give no age: {some_of(strays)}.", stacklevel=2)
    return Listing(rows, group_names=("gender", "race")) if rows else None


def _row(name: str, path: str) -> Row:
    age, *fields, _ = name.split("_")
    # With a field missing, there is no telling which of the two is left.
    known = len(fields) == 2 and all(fields)
    return Row(name, path, age, groups=(_GENDERS.get(fields[0]), _RACES.get(fields[1])) if known else (None, None))
