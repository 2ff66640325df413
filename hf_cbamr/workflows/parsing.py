"""Training settings as text, and back."""

import argparse
import json
from collections.abc import Mapping
from typing import Any

from transformers import HfArgumentParser

from ..training.config import CBAMRConfig
from .presets import RecipeArguments


def settings_parser(**options: Any) -> argparse.ArgumentParser:
    """A setting appears in its result only if it was given, which leaves the others to the preset."""
    parser = HfArgumentParser((RecipeArguments, CBAMRConfig), allow_abbrev=False, conflict_handler="resolve", **options)
    for action in parser._actions:
        action.default = argparse.SUPPRESS
    return parser


def as_flags(options: Mapping[str, Any]) -> list[str]:
    flags = []
    for name, value in options.items():
        if isinstance(value, list | tuple):
            flags += [f"--{name}", *map(str, value)]
        elif value is True:
            flags.append(f"--{name}")
        elif value is not None:
            text = json.dumps(value) if isinstance(value, dict | bool) else str(value)
            flags += [f"--{name}={text}"] if text.startswith("-") else [f"--{name}", text]
    return flags


def typed_settings(texts: Mapping[str, str]) -> dict[str, Any]:
    return vars(settings_parser().parse_args(as_flags(texts)))
