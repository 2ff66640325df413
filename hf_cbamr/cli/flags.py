"""Flags from a workflow's signature and docstring, so that the command and the function cannot differ."""

import argparse
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, get_args, get_origin

from ..signatures import alternatives, described

_LISTS_OF_NAMES = ("labels", "bins", "group_columns", "score_columns", "cuts")


def parser_for(workflow: Callable[..., Any], *, without: Collection[str] = ()) -> argparse.ArgumentParser:
    summary = (inspect.getdoc(workflow) or "").partition("\nArgs:")[0]
    parser = argparse.ArgumentParser(f"hf-cbamr {workflow.__name__}", description=summary, allow_abbrev=False)
    add_flags(parser, workflow, without)
    return parser


def add_flags(parser: argparse.ArgumentParser, workflow: Callable[..., Any], without: Collection[str]) -> None:
    """Add an argument for each parameter. One that is not given is left out, so that its default is the workflow's."""
    own = described(workflow)
    shared = {name: text for options in vars(workflow)["option_classes"] for name, text in described(options).items()}
    data = parser.add_argument_group("data") if shared else parser
    for name, parameter in inspect.signature(workflow).parameters.items():
        if name in without or name.startswith("_"):
            continue
        text, is_required = (shared | own)[name].replace("%", "%%"), parameter.default is parameter.empty
        if parameter.kind != parameter.KEYWORD_ONLY and name != "dataset":
            count = "*" if parameter.kind == parameter.VAR_POSITIONAL else None if is_required else "?"
            parser.add_argument(name, nargs=count, help=text)
            continue
        if parameter.default and not is_required:
            shown = " ".join(map(str, parameter.default)) if isinstance(parameter.default, tuple) else parameter.default
            text = f"{text.removesuffix('.')} (default: {shown})."
        options: dict[str, Any] = _options_for(parameter.annotation) | {"help": text, "required": is_required}
        (parser if name in own else data).add_argument(f"--{name}", default=argparse.SUPPRESS, **options)


def given_options(namespace: argparse.Namespace) -> dict[str, Any]:
    """The flags that were given. Lists of names may be written ``a,b,c`` as well as ``a b c``."""
    options = {name: value for name, value in vars(namespace).items() if value is not None}
    for name in _LISTS_OF_NAMES:
        if len(options.get(name, ())) == 1:
            options[name] = [part.strip() for part in options[name][0].split(",")]
    return options


def _options_for(annotation: Any) -> dict[str, Any]:
    kinds = alternatives(annotation)
    if bool in kinds:
        return {"action": "store_true"}
    if choices := next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), None):
        return {"choices": choices}
    items = next((alternatives(get_args(kind)[0]) for kind in kinds if get_origin(kind) is Sequence), None)
    options: dict[str, Any] = {"type": next((kind for kind in (float, int) if kind in (items or kinds)), str)}
    return options | ({"nargs": "+", "action": "extend" if items == (str,) else "store"} if items else {})
