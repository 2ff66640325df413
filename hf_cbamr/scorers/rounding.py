"""How far scores may move with the batch and the device, which the thresholds' margin allows for."""

from typing import Any

import numpy as np

from ..metrics.calibration import Calibration

# Of the largest score: about a hundred roundings of float32, and what another device's kernels may add up to.
LEAST_ROUNDING = 1e-5
DEVICE_ROUNDING = 1e-4
# A margin is this many times the largest difference in scores that was measured.
ROUNDING_FACTOR = 10


def check_device_scores(found: np.ndarray, on_cpu: np.ndarray, device: Any, calibration: Calibration | None) -> None:
    """Refuse a device whose scores for the same inputs differ by more than the thresholds allow."""
    if calibration is None:
        return
    gap = np.abs(found - on_cpu).max()
    margin = max(calibration.margin, DEVICE_ROUNDING * np.abs(on_cpu).max(initial=1))
    if not gap <= margin:  # or is NaN
        raise ValueError(
            f"On {device}, the scores differ from the CPU's by {gap:.2g}, and the thresholds allow {margin:.2g}. "
            "Unset what forces a lower precision, such as NVIDIA_TF32_OVERRIDE, or use --device cpu."
        )
