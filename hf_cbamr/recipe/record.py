"""Describe a run in results.json and on its card, from its options and from the spec that was fitted."""

import shlex

from ..artifacts.redaction import public_command, public_name
from ..artifacts.staging import to_json
from ..data.benchmarks import BENCHMARKS
from ..data.options import DataOptions
from ..evidence.results import RunInfo
from ..models.devices import describe_hardware
from .fitting import Fitted
from .flags import as_flags
from .settings import RunOptions

_ALWAYS = ("loss", "target_fpr", "target_fnr", "cuts", "seed", "fairness", "pixel_window")
_OF_A_TRAINER = ("optim", "learning_rate", "weight_decay", "num_train_epochs", "per_device_train_batch_size")
_OF_CBAMR = ("sigma", "rank_by", "cache_size", "pointwise_weight")


def describe_run(options: RunOptions, fitted: Fitted) -> RunInfo:
    data, recipe, args = options.data, fitted.spec.recipe, fitted.spec.args
    trainer = tuple(name for name in _OF_A_TRAINER if name != "num_train_epochs" or args.max_steps < 0)
    names = _ALWAYS + (trainer if fitted.steps else ()) + (_OF_CBAMR if args.loss == "cbamr" else ())
    recorded = {name: getattr(getattr(args, name), "value", getattr(args, name)) for name in names}
    recorded |= {"head": fitted.ranker.head, "image_size": recipe.image_size, "steps": fitted.steps}
    recorded |= {
        "depth": recipe.depth,
        "trainable_blocks": recipe.trainable_blocks,
        "teacher": recipe.teacher and public_name(recipe.teacher),
    }
    recorded |= {name: fitted.precision == name for name in ("bf16", "fp16")}
    public = {
        "--dataset": public_name(data.name),
        "--model": public_name(recipe.model),
        "--teacher": recorded["teacher"],
    }
    of_data = {name: value for name, value in vars(data).items() if name != "dataset"}
    of_data = {name: value for name, value in of_data.items() if value != getattr(DataOptions, name)}
    # With the settings that `auto` chose, the command repeats the run without a clock.
    chosen = {name: value for name, value in fitted.extra.get("auto", {}).get("settings", {}).items() if value}
    chosen |= {"hub_token": None} | ({"time_budget": None} if chosen else {})
    flags = as_flags({"dataset": data.name, "preset": options.preset, **of_data, **options.chosen, **chosen})
    return RunInfo(
        public_command(shlex.join(["hf-cbamr", "train", *flags]), public),
        public_name(data.name),
        public_name(recipe.model),
        recipe.pretrained,
        terms=BENCHMARKS[data.name].terms if data.name in BENCHMARKS else None,
        hardware=describe_hardware(args.device, args.world_size),
        settings=to_json({name: value for name, value in recorded.items() if value is not None}),
    )
