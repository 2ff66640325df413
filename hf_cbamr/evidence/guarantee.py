"""What a calibration promises, in words. Every place that uses thresholds takes them from here."""

from ..metrics import Calibration

ASSUMPTIONS = (
    "New inputs come from the same population as the calibration rows. Another camera, site or season needs new "
    "thresholds: `hf-cbamr calibrate` sets them without training.",
    "The calibration subjects are independent, are labelled correctly, and neither trained nor chose the model.",
    "The rate is that of all negatives together. One group, or the class just below a cut, can have a higher one.",
    "Where rows share a subject, the rate is the share of subjects with any false positive.",
    "Nothing is promised about the true positive rate: it is measured.",
)


def percent(rate: float) -> str:
    """A rate with three significant digits, and more where three would turn it into 100%."""
    return f"{100 * rate:.{3 if rate < 0.999 else 6}g}%"


def is_certified(calibration: Calibration | None) -> bool:
    return calibration is not None and bool(calibration.certified.all())


def state_guarantee(calibration: Calibration | None) -> str:
    if calibration is None:
        return "Not calibrated: these scores have no thresholds, so no false positive rate is promised."
    rate = percent(calibration.fpr)
    if calibration.confidence is None:
        return (
            f"Empirical thresholds, not a guarantee: they gave a false positive rate of at most {rate} on the rows "
            "that set them, and the true rate can well be higher."
        )
    confidence = percent(calibration.confidence)
    if is_certified(calibration):
        return f"Certified: with {confidence} confidence, the false positive rate is at most {rate} at every cut."
    shortfalls = [
        f"cut {cut} has {count:,} and keeps {percent(kept)}" if count else f"cut {cut} has none and flags nothing"
        for cut, (count, kept) in enumerate(zip(calibration.negatives, calibration.certified_fpr, strict=True))
        if not calibration.certified[cut]
    ]
    others = f" The other cuts keep {rate}." if calibration.certified.any() else ""
    return (
        f"Not certified at {len(shortfalls)} of {len(calibration.certified)} cuts: a false positive rate of {rate} "
        f"with {confidence} confidence needs {calibration.negatives_needed:,} independent negatives; "
        f"{'; '.join(shortfalls)}.{others}"
    )
