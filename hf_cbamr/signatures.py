"""Give a workflow one typed signature, from which its checks in Python and its flags both follow."""

import inspect
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import MISSING, fields
from difflib import get_close_matches
from functools import wraps
from inspect import Parameter
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, Literal, ParamSpec, TypeVar, Union, get_args, get_origin, get_type_hints

import numpy as np

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
PathLike = str | os.PathLike[str]
Names = str | Sequence[str]
Rates = float | Sequence[float | None]

_KINDS: dict[Any, Any] = {
    bool: (bool, np.bool_),
    int: Integral,
    float: Real,
    str: (str, os.PathLike),
    NoneType: NoneType,
}


def workflow(
    *option_classes: type, without: Collection[str] = (), types: Mapping[str, Any] | None = None
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Spell out a function's `**options` as the fields of `option_classes`, and refuse wrong names and types.

    `without` are the fields that it cannot use, and `types` widens what some of them take.
    """

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        own = inspect.signature(function)
        parameters = {name: one for name, one in own.parameters.items() if one.kind != one.VAR_KEYWORD}
        for options in option_classes:
            hints = get_type_hints(options) | dict(types or {})  # a field's own `type` is changed by HfArgumentParser
            for field in (one for one in fields(options) if one.init and one.name not in (*parameters, *without)):
                default = None if field.default is MISSING else field.default
                parameters[field.name] = Parameter(
                    field.name, Parameter.KEYWORD_ONLY, default=default, annotation=hints[field.name]
                )
        signature = own.replace(parameters=list(parameters.values()))

        @wraps(function)
        def checked(*positional: Arguments.args, **named: Arguments.kwargs) -> Result:
            check_call(function.__name__, signature, positional, named)
            return function(*positional, **named)

        vars(checked).update(__signature__=signature, option_classes=option_classes)
        return checked

    return decorate


def check_call(name: str, signature: inspect.Signature, positional: Sequence[Any], named: Mapping[str, Any]) -> None:
    for unknown in sorted(named.keys() - signature.parameters.keys()):
        close = "".join(f" Did you mean {one}?" for one in get_close_matches(unknown, signature.parameters, 1, 0.8))
        raise ValueError(f"{name} has no option {unknown!r}.{close} The names are those of `hf-cbamr {name} --help`.")
    try:
        given = signature.bind(*positional, **named).arguments
    except TypeError as error:
        raise ValueError(f"{name}: {error}. See help(workflows.{name}).") from None
    for option, value in given.items():
        parameter = signature.parameters[option]
        if parameter.kind != parameter.VAR_POSITIONAL and not _fits(value, parameter.annotation):
            wanted = re.sub(r"[a-z_.]+\.", "", inspect.formatannotation(parameter.annotation))
            raise ValueError(f"{option} must be {wanted}, but is {value!r:.80}.")


def described(documented: Any) -> dict[str, str]:
    """The description of each argument or attribute in a docstring."""
    entries = re.findall(r"^    \*?(\w+): (.*(?:\n        .*)*)", inspect.getdoc(documented) or "", re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in entries}


def alternatives(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _fits(value: Any, annotation: Any) -> bool:
    if len(options := alternatives(annotation)) > 1:
        return any(_fits(value, option) for option in options)
    origin, inner = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Literal:
        return isinstance(value, str) and value in inner
    if origin in (list, Sequence):
        is_list = isinstance(value, Iterable) and not isinstance(value, str | Mapping | set)
        return is_list and all(_fits(item, inner[0]) for item in (value if inner else ()))
    return isinstance(value, _KINDS.get(origin, origin)) if isinstance(origin, type) and origin is not Any else True
