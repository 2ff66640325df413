"""The defaults that depend on other settings: when to evaluate and save, and which checkpoint is the best."""

from collections.abc import Mapping
from typing import Any

from transformers import IntervalStrategy, TrainingArguments
from transformers.trainer_utils import SaveStrategy

_DEPENDENT = (
    "save_strategy",
    "save_steps",
    "eval_strategy",
    "eval_steps",
    "load_best_model_at_end",
    "metric_for_best_model",
    "greater_is_better",
    "dataloader_persistent_workers",
)


def first_set_metric(metric: str, eval_dataset: Any) -> str:
    """Of several evaluation sets, the first one chooses. The others may be there only to be watched."""
    if isinstance(eval_dataset, Mapping):
        return f"{next(iter(eval_dataset))}_{metric}"
    return metric


def choose_defaults(args: Any, metric: str, *, has_eval_dataset: bool) -> None:
    """Fill in what the user left open, and note it in `args.chosen_defaults`, so that it can be chosen again."""
    for name in _DEPENDENT:
        if is_default(args, name):
            setattr(args, name, getattr(type(args), name))
    given = {name: getattr(args, name) for name in _DEPENDENT}
    _choose_schedule(args, has_eval_dataset)
    _choose_best_model(args, metric)
    if args.dataloader_num_workers == 0:
        args.dataloader_persistent_workers = False
    args.chosen_defaults = {name: getattr(args, name) for name in _DEPENDENT if getattr(args, name) != given[name]}


def is_default(args: Any, name: str) -> bool:
    """Whether the setting still has the value that was chosen for it."""
    chosen = args.chosen_defaults or {}
    return name in chosen and chosen[name] == getattr(args, name)


def _choose_schedule(args: Any, has_eval_dataset: bool) -> None:
    """Evaluate and save together, in steps if the user counts either in steps, so that the best can be kept."""
    counts_saves = args.save_steps != TrainingArguments.save_steps
    counts_logs = args.logging_steps != TrainingArguments.logging_steps
    if args.eval_strategy == "steps" and not args.eval_steps and counts_logs:
        args.eval_steps = args.logging_steps  # as in a stock Trainer
    if args.save_strategy is None:
        in_steps = counts_saves or args.eval_steps or args.eval_strategy == "steps"
        args.save_strategy = "steps" if in_steps else "epoch"
        if args.eval_steps and not counts_saves:
            args.save_steps = args.eval_steps
    if args.eval_strategy is None and not has_eval_dataset:
        args.eval_strategy = "no"
    if args.eval_strategy is None:
        in_steps = args.save_strategy == "steps" or (args.eval_steps and args.save_strategy != "epoch")
        args.eval_strategy = "steps" if in_steps else "epoch"
    if args.eval_strategy == "steps" and not args.eval_steps:
        args.eval_steps = args.save_steps if args.save_strategy == "steps" else args.logging_steps
    args.save_strategy = SaveStrategy(args.save_strategy)
    args.eval_strategy = IntervalStrategy(args.eval_strategy)


def _choose_best_model(args: Any, metric: str) -> None:
    if args.load_best_model_at_end is None:
        args.load_best_model_at_end = _evaluates_each_checkpoint(args) and not args.prediction_loss_only
    if args.metric_for_best_model is None and (args.eval_strategy != "no" or args.load_best_model_at_end):
        wants_loss = args.prediction_loss_only or args.greater_is_better is False
        args.metric_for_best_model = loss_beside(metric) if wants_loss else metric
    if args.greater_is_better is None and args.metric_for_best_model is not None:
        args.greater_is_better = not args.metric_for_best_model.endswith("loss")


def _evaluates_each_checkpoint(args: Any) -> bool:
    if args.eval_strategy == "no":
        return False
    if args.save_strategy == args.eval_strategy == "steps":
        are_both_shares = args.save_steps < 1 and args.eval_steps < 1
        if are_both_shares:
            return args.save_steps * 1e6 % (args.eval_steps * 1e6) == 0
        return min(args.save_steps, args.eval_steps) >= 1 and args.save_steps % args.eval_steps == 0
    return args.save_strategy in (args.eval_strategy, "best")


def loss_beside(metric: str) -> str:
    """The name of the loss on the same evaluation set as this recall."""
    return f"{metric.rpartition('tpr@')[0]}loss"
