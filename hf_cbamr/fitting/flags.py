"""Training settings as text, and back."""

import argparse
import json
from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any

from transformers import HfArgumentParser

from ..training.config import CBAMRConfig
from .options import RecipeArguments

SETTINGS = {field.name for arguments in (RecipeArguments, CBAMRConfig) for field in fields(arguments)}


class _OneOrMore(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, values[0] if len(values) == 1 else values)


def settings_parser(names: Collection[str], **options: Any) -> argparse.ArgumentParser:
    """A parser of the settings among `names`. One that is not given is left out of its result, and to the preset."""
    every = HfArgumentParser((RecipeArguments, CBAMRConfig), add_help=False)
    parser = argparse.ArgumentParser(allow_abbrev=False, **options)
    for action in (action for action in every._actions if action.dest in names):
        flags, own = action.option_strings, {"default": argparse.SUPPRESS, "help": action.help}
        if action.dest in ("target_fpr", "target_fnr"):
            parser.add_argument(*flags, type=float, nargs="+", action=_OneOrMore, metavar="RATE", **own)
        elif action.dest == "resume_from_checkpoint":
            own["help"] = "Go on from a checkpoint folder; without one, from the last whole one in output_dir, if any."
            parser.add_argument(*flags, nargs="?", const=True, type=_checkpoint, **own)
        else:
            action.default = argparse.SUPPRESS
            parser._add_action(action)
    return parser


def as_flags(options: Mapping[str, Any]) -> list[str]:
    """The words that give these options to a command."""
    flags = []
    for name, value in options.items():
        if value is True:
            flags.append(f"--{name}")
        elif hasattr(value, "__iter__") and not isinstance(value, str | Mapping):
            flags += [f"--{name}", *map(str, value)]
        elif value is not None and (value is not False or name in SETTINGS):
            text = json.dumps(value) if isinstance(value, dict | bool) else str(value)
            flags += [f"--{name}={text}"] if text.startswith("-") else [f"--{name}", text]
    return flags


def typed_settings(texts: Mapping[str, str]) -> dict[str, Any]:
    """Settings that were written as NAME=VALUE."""
    try:
        return vars(settings_parser(texts, exit_on_error=False).parse_args([f"--{n}={v}" for n, v in texts.items()]))
    except argparse.ArgumentError as error:
        raise ValueError(f"A setting has a value that it cannot take: {error}.") from None


def _checkpoint(value: str) -> str | bool | None:
    return {"true": True, "latest": True, "false": None}.get(value.lower(), value)
