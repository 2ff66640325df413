"""Training settings as text, and back."""

import argparse
import json
from collections.abc import Mapping
from typing import Any

from transformers import HfArgumentParser

from ..training.config import CBAMRConfig
from .presets import RecipeArguments


class OneOrMore(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, values[0] if len(values) == 1 else values)


def settings_parser(**options: Any) -> argparse.ArgumentParser:
    """A setting appears in its result only if it was given, which leaves the others to the preset."""
    parser = HfArgumentParser((RecipeArguments, CBAMRConfig), allow_abbrev=False, conflict_handler="resolve", **options)
    for name in ("target_fpr", "target_fnr"):
        flags, text = (f"--{name}", f"--{name.replace('_', '-')}"), parser._option_string_actions[f"--{name}"].help
        parser.add_argument(*flags, type=float, nargs="+", action=OneOrMore, metavar="RATE", help=text)
    for action in parser._actions:
        action.default = argparse.SUPPRESS
    return parser


def as_flags(options: Mapping[str, Any]) -> list[str]:
    flags, actions = [], settings_parser()._option_string_actions
    for name, value in options.items():
        is_switch = f"--{name}" not in actions or actions[f"--{name}"].nargs == 0
        if isinstance(value, list | tuple):
            flags += [f"--{name}", *map(str, value)]
        elif value is True and (is_switch or actions[f"--{name}"].nargs or name == "resume_from_checkpoint"):
            flags.append(f"--{name}")
        elif value is not None and not (value is False and is_switch):
            text = json.dumps(value) if isinstance(value, dict | bool) else str(value)
            flags += [f"--{name}={text}"] if text.startswith("-") else [f"--{name}", text]
    return flags


def typed_settings(texts: Mapping[str, str]) -> dict[str, Any]:
    return vars(settings_parser().parse_args(as_flags(texts)))
