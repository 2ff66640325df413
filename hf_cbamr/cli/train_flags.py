"""The flags that `train` and `compare` share. Flags override a YAML file, which overrides the preset."""

import argparse
from pathlib import Path
from typing import Any

import yaml

from ..workflows.parsing import as_flags, settings_parser
from ..workflows.presets import PRESETS
from .flags import add_data_arguments, given_options


def build_parser(command: str, description: str) -> argparse.ArgumentParser:
    usage = "%(prog)s --dataset DATASET [--preset PRESET] [options]"
    parser = settings_parser(
        prog=f"hf-cbamr {command}", usage=usage, description=description, formatter_class=argparse.HelpFormatter
    )
    parser.add_argument(
        "--resume_from_checkpoint",
        "--resume-from-checkpoint",
        nargs="?",
        const=True,
        type=lambda value: {"true": True, "latest": True, "false": None}.get(value.lower(), value),
        help="Go on from a checkpoint folder; without one, from the last whole checkpoint in output_dir, if any.",
    )
    parser.add_argument("--preset", choices=list(PRESETS), help="A named set of these options.")
    parser.add_argument("--config", metavar="FILE", help="A YAML file of these options, by the same names.")
    add_data_arguments(parser)
    return parser


def parse(parser: argparse.ArgumentParser, argv: list[str]) -> dict[str, Any]:
    """The options that were given. A file's become flags, to be typed and checked alike: YAML reads 1e-4 as text."""
    if path := parser.parse_args(argv).config:
        options, actions = _read_yaml(path), parser._option_string_actions
        if unknown := [name for name in options if f"--{name}" not in actions]:
            raise ValueError(
                f"{path} has the unknown option {unknown[0]!r}. The names are those of `{parser.prog} --help`."
            )
        argv = as_flags(options) + argv
    options = given_options(parser.parse_args(argv))
    options.pop("config", None)
    return {"dataset": None} | options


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
