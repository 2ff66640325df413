"""Training settings as text, and back."""

import argparse
import json
from collections.abc import Collection, Iterable, Mapping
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
    for action in every._actions:
        if action.dest not in names:
            continue
        flags = action.option_strings
        own: dict[str, Any] = {"default": argparse.SUPPRESS, "help": action.help}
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
    return [word for name, value in options.items() for word in _words_of(name, value)]


def typed_settings(texts: Mapping[str, str]) -> dict[str, Any]:
    """Settings that were written as NAME=VALUE."""
    parser = settings_parser(texts, exit_on_error=False)
    try:
        parsed = parser.parse_args([f"--{name}={text}" for name, text in texts.items()])
    except argparse.ArgumentError as error:
        raise ValueError(f"A setting has a value that it cannot take: {error}.") from None
    return vars(parsed)


def _words_of(name: str, value: Any) -> list[str]:
    flag = f"--{name}"
    if value is None or (value is False and name not in SETTINGS):  # only a setting's flag takes `false`
        return []
    if value is True:
        return [flag]
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping):
        return [flag, *map(str, value)]
    text = json.dumps(value) if isinstance(value, dict | bool) else str(value)
    return [f"{flag}={text}"] if text.startswith("-") else [flag, text]


def _checkpoint(value: str) -> str | bool | None:
    return {"true": True, "latest": True, "false": None}.get(value.lower(), value)
