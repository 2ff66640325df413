"""The named benchmarks: each one's classes, terms, and a reader for what its publisher ships."""

from .age_prediction import AGE_PREDICTION
from .dr import DR
from .elpv import ELPV
from .nsfw import NSFW
from .retinamnist import RETINAMNIST
from .utkface import UTKFACE

BENCHMARKS = {
    "utkface": UTKFACE,
    "dr": DR,
    "nsfw": NSFW,
    "age_prediction": AGE_PREDICTION,
    "elpv": ELPV,
    "retinamnist": RETINAMNIST,
}
