"""UTKFace: faces named ``age_gender_race_timestamp.jpg.chip.jpg``, in seven age groups."""

import re
import warnings

from ..files import is_image
from ..rows import Listing, Row, some_of
from .base import Benchmark, Files

AGE_GROUPS = ("0-3", "4-12", "13-19", "20-30", "31-45", "46-60", "61+")
_GENDERS = {"0": "male", "1": "female"}
_RACES = {"0": "white", "1": "black", "2": "asian", "3": "indian", "4": "other"}


def _read(files: Files) -> Listing | None:
    images = [name for name in files if is_image(name)]
    # Kaggle's copy holds the faces three times; the outermost UTKFace folder is the publisher's.
    homes = {name.rpartition("/")[0] for name in images}
    named = [home for home in homes if home.rpartition("/")[2].lower() == "utkface"]
    if named:
        home = min(named, key=lambda home: (len(home), home))
        images = [name for name in images if name.rpartition("/")[0] == home]
    paths = {name.rpartition("/")[2]: files[name] for name in images}
    rows = [_row(name, path) for name, path in sorted(paths.items()) if re.match(r"\d{1,3}_\d*_", name)]
    if not rows:
        return None
    strays = sorted(paths.keys() - {row.id for row in rows})
    if strays:
        warnings.warn(f"Ignored {len(strays):,} images whose names give no age: {some_of(strays)}.", stacklevel=2)
    return Listing(rows, group_names=UTKFACE.groups)


def _row(name: str, path: str) -> Row:
    age, *fields, _ = name.split("_")
    # With a field missing, there is no telling which of the two is left.
    if len(fields) != 2 or not all(fields):
        return Row(name, path, age, groups=(None, None))
    gender, race = fields
    return Row(name, path, age, groups=(_GENDERS.get(gender), _RACES.get(race)))


UTKFACE: Benchmark = Benchmark(
    title="UTKFace",
    labels=AGE_GROUPS,
    cache_size=1024,
    terms="UTKFace (Zhang, Song and Qi, 2017) is for non-commercial research only.",
    homepage="https://susanqq.github.io/UTKFace/",
    citation="Zhang, Song and Qi. Age Progression/Regression by Conditional Adversarial Autoencoder. CVPR, 2017.",
    allows_public_models=True,
    read=_read,
    fetch="UTKFace.tar.gz from https://huggingface.co/datasets/py97/UTKFace-Cropped",
    archives=r"utk|archive",
    groups=("gender", "race"),
    kaggle_dataset="jangedoo/utkface-new",
    hub_dataset=("py97/UTKFace-Cropped", "UTKFace.tar.gz"),
)
