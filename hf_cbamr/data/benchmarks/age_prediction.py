"""AgePrediction: faces in ``{train,test}/<age>/``, pooled and grouped as in UTKFace."""

import re

from ..files import is_image
from ..rows import Listing, Row
from .base import Benchmark, Files
from .utkface import AGE_GROUPS


def _read(files: Files) -> Listing | None:
    rows = {}
    for name, path in files.items():
        match = re.search(r"(?:^|/)(?P<id>(?:train|test)/(?P<age>\d{1,3})/[^/]+)$", name)
        # The download has a second tree, 20-50/, limited to those ages.
        if match and is_image(name) and "20-50" not in name.split("/"):
            rows[match["id"]] = Row(match["id"], path, match["age"])
    return Listing([rows[name] for name in sorted(rows)]) if rows else None


AGE_PREDICTION = Benchmark(
    title="AgePrediction",
    labels=AGE_GROUPS,
    cache_size=512,
    terms="AgePrediction is under the terms on its Kaggle page, https://www.kaggle.com/mariafrenti/age-prediction.",
    homepage="https://www.kaggle.com/mariafrenti/age-prediction",
    citation="mariafrenti. Age prediction. Kaggle.",
    read=_read,
    fetch="the zip from https://www.kaggle.com/mariafrenti/age-prediction",
    archives=r"age|archive",
    kaggle_dataset="mariafrenti/age-prediction",
)
