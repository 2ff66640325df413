"""Released names, signatures and flags keep working. A line leaves `public_api.txt` only with a step in CHANGELOG.md.

After adding to the API, print the current lines with `python tests/test_public_api.py`.
"""

import argparse
import dataclasses
import inspect
import re
import runpy
from importlib import import_module
from pathlib import Path
from unittest import mock

from transformers import TrainingArguments

from hf_cbamr.cli.main import COMMANDS

ROOT = Path(__file__).parents[1]
MODULES = [
    "hf_cbamr",
    "hf_cbamr.metrics",
    "hf_cbamr.fairness",
    "hf_cbamr.pairs",
    "hf_cbamr.label_ranking",
    "hf_cbamr.workflows",
]
INHERITED = {field.name for field in dataclasses.fields(TrainingArguments)}


def parameter_lines(name, function, skip=()):
    """A line per parameter, so that adding an optional one changes no line."""
    yield name
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if (
            parameter.name != "self"
            and parameter.name[0] != "_"
            and parameter.name not in skip
            and "VAR" not in parameter.kind.name
        ):
            place = "*" if skip or parameter.kind == parameter.KEYWORD_ONLY else position
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            yield f"{name}({place}: {parameter.name}{default})"


def object_lines(name, value):
    if inspect.isclass(value) and issubclass(value, Warning):
        yield name
        return
    is_config = inspect.isclass(value) and issubclass(value, TrainingArguments)
    yield from parameter_lines(name, value, INHERITED if is_config else ())
    if inspect.isclass(value):
        foreign = [base for base in value.__mro__ if not base.__module__.startswith("hf_cbamr")]
        for attribute, member in inspect.getmembers(value, inspect.isroutine):
            is_ours = getattr(member, "__module__", "") or ""
            overrides = attribute != "forward" and any(hasattr(base, attribute) for base in foreign)
            if attribute[0] != "_" and is_ours.startswith("hf_cbamr") and not overrides:
                yield from parameter_lines(f"{name}.{attribute}", member)


def flag_lines(name, start):
    class Built(Exception):
        pass

    def hand_over(parser, *args, **kwargs):
        raise Built(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_known_args", hand_over):
            start()
    except Built as built:
        for action in built.args[0]._actions:
            if action.dest not in INHERITED | {"help"}:
                flags = [flag for flag in action.option_strings if "-" not in flag[2:]] or [action.dest]
                yield from (f"{name} {flag}" for flag in flags)
                yield from (f"{name} {flags[0]} {choice}" for choice in action.choices or ())


def current_lines():
    for module in map(import_module, MODULES):
        for name in module.__all__:
            yield from object_lines(f"{module.__name__}.{name}", getattr(module, name))
    for command in COMMANDS:
        module = import_module(f"hf_cbamr.cli.{command.replace('-', '_')}")
        yield from flag_lines(f"hf-cbamr {command}", lambda module=module: module.main([]))
    for recipe in ("fair_scoring", "similarity", "label_ranking"):
        path = f"recipes/{recipe}.py"
        yield from flag_lines(path, lambda path=path: runpy.run_path(str(ROOT / path), run_name="__main__"))


def test_the_public_surface_is_the_pinned_one():
    pinned, current = set((ROOT / "tests/public_api.txt").read_text().splitlines()), set(current_lines())
    assert sorted(pinned - current) == [], "these were released and must keep working"
    assert sorted(current - pinned) == [], "these would be public for good: pin them, or make them private"


def test_every_public_name_is_documented():
    reference = (ROOT / "docs/api.md").read_text()
    names = [name for module in MODULES for name in import_module(module).__all__]
    assert [name for name in names if not re.search(rf"`{name}\b", reference)] == []


if __name__ == "__main__":
    print("\n".join(current_lines()))
