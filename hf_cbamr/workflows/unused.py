"""Name the options that a run would otherwise accept and drop."""

import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..training.config import CBAMRConfig
    from .presets import RecipeArguments

FOR_DATA_SETS = ("data_dir", "input_column", "split_seed")
_HUB = ("hub_model_id", "hub_token", "hub_private_repo", "hub_revision")
_NEVER_USED = (
    *("do_train", "do_eval", "do_predict", "hub_strategy", "hub_always_push", "remove_unused_columns"),
    *("label_names", "length_column_name"),
)
_SCHEDULE = (
    *("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "eval_strategy", "eval_steps"),
    *("load_best_model_at_end", "metric_for_best_model", "logging_steps"),
)


def warn_of_unused(given: Iterable[str], reasons: Mapping[str, Iterable[str]]) -> None:
    """`reasons` maps why options have no effect here to their names."""
    for reason, names in reasons.items():
        if dropped := [f"--{name}" for name in names if name in set(given)]:
            warnings.warn(f"{', '.join(dropped)} will have no effect {reason}.", stacklevel=3)


def unused_in_training(
    recipe: "RecipeArguments", args: "CBAMRConfig", modality: str, is_auto: bool = False
) -> dict[str, Any]:
    """The settings of a loss are checked by `CBAMRConfig`."""
    cases = {
        "in this command": (True, _NEVER_USED),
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
