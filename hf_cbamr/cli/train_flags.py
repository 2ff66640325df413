"""The flags that `train` and `compare` share. Flags override a YAML file, which overrides the preset."""

import argparse
import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml
from datasets import DatasetDict
from transformers import HfArgumentParser

from ..data.benchmarks import BENCHMARKS
from ..training.config import CBAMRConfig
from ..training.machine import default_workers, has_bf16_units, set_threads
from ..training.presets import PRESETS, RecipeArguments, preset_settings
from ..training.run import modality_of_data
from .data_flags import add_data_arguments, load_from_arguments

SETTINGS = {field.name for arguments in (RecipeArguments, CBAMRConfig) for field in fields(arguments)}
_PROCESS_SETTINGS = ("use_cpu", "ddp_backend", "ddp_timeout")


def build_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = HfArgumentParser(
        (RecipeArguments, CBAMRConfig),
        prog=f"hf-cbamr {command}",
        usage="%(prog)s --dataset DATASET [--preset PRESET] [options]",
        description=description,
        formatter_class=argparse.HelpFormatter,
        allow_abbrev=False,
        conflict_handler="resolve",
    )
    parser.add_argument(
        "--resume_from_checkpoint",
        nargs="?",
        const="latest",
        type=lambda value: "latest" if value.lower() == "true" else value,
        help="Go on from a checkpoint folder; without one, from the last whole checkpoint in output_dir, if any.",
    )
    # A setting then appears only if the user gave it, which leaves the others to the preset.
    for action in parser._actions:
        action.default = argparse.SUPPRESS
    parser.add_argument("--preset", choices=list(PRESETS), default="default", help="A named set of these options.")
    parser.add_argument("--config", metavar="FILE", help="A YAML file of these options, by the same names.")
    add_data_arguments(parser)
    return parser


def as_flags(parser: argparse.ArgumentParser, options: dict[str, Any], origin: str) -> list[str]:
    """Options as flags, so that they are typed and checked like flags (YAML reads 1e-4 as a string)."""
    actions = {flag: action for action in parser._actions for flag in action.option_strings}
    flags = []
    for name, value in options.items():
        flag = f"--{name}"
        if flag not in actions:
            raise ValueError(
                f"{origin} has the unknown option {name!r}. The names are those of `{parser.prog} --help`."
            )
        if value is None or (value is False and (actions[flag].nargs == 0 or name == "resume_from_checkpoint")):
            continue
        if actions[flag].nargs == 0:
            flags.append(flag)
        elif isinstance(value, list):
            flags += [flag, *map(str, value)]
        else:
            flags.append(f"{flag}={json.dumps(value) if isinstance(value, dict) else value}")
    return flags


def _read_yaml(path: str) -> dict[str, Any]:
    content = Path(path).read_bytes()
    try:
        options = yaml.safe_load(content) or {}
        if not isinstance(options, dict):
            raise ValueError(f"{path} must hold `name: value` lines, such as `learning_rate: 0.001`.")
        if "labels" in options:  # as written: YAML reads the names no and 01 as False and 1
            options["labels"] = yaml.load(content, yaml.BaseLoader)["labels"] or None
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None
    return options


def parse(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    namespace = parser.parse_args(argv)
    if namespace.config:
        namespace = parser.parse_args(as_flags(parser, _read_yaml(namespace.config), namespace.config) + argv)
    return namespace


def chosen_settings(namespace: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(namespace).items() if name in SETTINGS}


def load_run(
    namespace: argparse.Namespace, command_defaults: dict[str, Any] | None = None
) -> tuple[DatasetDict, dict[str, Any]]:
    """The data, and the settings that the flags, the benchmark and the preset come to for it."""
    chosen = (command_defaults or {}) | chosen_settings(namespace)
    processes = CBAMRConfig(**{name: chosen[name] for name in _PROCESS_SETTINGS if name in chosen})
    set_threads(processes, chosen.get("num_threads"))
    share = preset_settings(namespace.preset, "image", chosen).get("calibration_size", RecipeArguments.calibration_size)
    # One process of each machine downloads, unpacks and checks; the others then find that cached.
    with processes.distributed_state.local_main_process_first():
        splits = load_from_arguments(namespace, calibration_size=share)

    defaults: dict[str, Any] = {"dataloader_num_workers": default_workers(processes)}
    if benchmark := BENCHMARKS.get(namespace.dataset):
        defaults["cache_size"] = benchmark.cache_size
    modality, bf16_units = modality_of_data(splits["train"]), has_bf16_units(processes)
    return splits, preset_settings(namespace.preset, modality, defaults | chosen, has_bf16_units=bf16_units)
