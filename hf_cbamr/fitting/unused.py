"""Name the options that a run would otherwise accept and drop."""

import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .options import FitSpec

FOR_DATA_SETS = ("data_dir", "input_column", "split_seed")
_HUB = ("hub_model_id", "hub_token", "hub_private_repo")
_SCHEDULE = (
    *("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "eval_strategy", "eval_steps"),
    *("load_best_model_at_end", "metric_for_best_model", "logging_steps"),
)


def warn_of_unused(given: Iterable[str], reasons: Mapping[str, Iterable[str]]) -> None:
    """`reasons` maps why options have no effect here to their names."""
    for reason, names in reasons.items():
        if dropped := [f"--{name}" for name in names if name in set(given)]:
            warnings.warn(f"{', '.join(dropped)} will have no effect {reason}.", stacklevel=3)


def refuse_idle_weights(spec: "FitSpec") -> None:
    """A weight says what matters to the user, so one that nothing would read stops the run."""
    from ..losses import settings_unused_by  # an ONNX ranker runs without torch

    args = spec.args
    is_read = "cut_weights" not in settings_unused_by(args.loss) or args.load_best_model_at_end
    if not is_read and len({weight for weight in args.cut_weights or () if weight}) > 1:
        raise ValueError(f"--cut_weights would have no effect with the loss {args.loss}. Use --loss cbamr, or --cuts.")
    if "fairness_weight" in spec.settings and not args.fairness:
        raise ValueError("--fairness_weight would have no effect without --fairness. Add that, or leave it out.")


def unused_in_training(spec: "FitSpec", modality: str, is_auto: bool = False) -> dict[str, Any]:
    """The settings of a loss are checked by `CBAMRConfig`."""
    recipe, args = spec.recipe, spec.args
    cases = {
        "without --push_to_hub": (not args.push_to_hub, _HUB),
        "on text": (modality == "text", ("image_size", "augment", "channels_last", "mirror")),
        "with --preset auto, which keeps its own schedule": (is_auto, _SCHEDULE),
        "without --preset auto": (not is_auto, ("time_budget",)),
        "with --frozen, which embeds each input once": (recipe.frozen, ("augment", "channels_last")),
        "with --calibration_size 0, which gives empirical thresholds": (recipe.calibration_size == 0, ("confidence",)),
        "with --cross_fit, which trains on every row": (
            recipe.cross_fit,
            ("calibration_size", "load_best_model_at_end"),
        ),
    }
    return {reason: names for reason, (applies, names) in cases.items() if applies}
