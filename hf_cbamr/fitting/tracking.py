"""Log to the trackers of `--report_to` a fit that no Trainer took part in."""

from typing import Any

from transformers import DefaultFlowCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.integrations import get_reporting_integration_callbacks
from transformers.trainer_callback import CallbackHandler


def report_fit(args: TrainingArguments, model: Any, step: int, figures: dict[str, float]) -> None:
    """Take the trackers through a Trainer's events, with one entry in the log."""
    if not args.report_to:
        return
    callbacks = [DefaultFlowCallback, *get_reporting_integration_callbacks(args.report_to)]
    trackers = CallbackHandler(callbacks, model, None, None, None)
    state = TrainerState(
        global_step=step,
        max_steps=step,
        is_local_process_zero=args.local_process_index == 0,
        is_world_process_zero=args.process_index == 0,
    )
    control = TrainerControl()
    trackers.on_init_end(args, state, control)
    trackers.on_train_begin(args, state, control)
    trackers.on_log(args, state, control, figures)
    trackers.on_train_end(args, state, control)
