"""The benchmarks need data and peers that the tests lack, so this checks at least that they import what exists."""

import ast
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "script", sorted([*ROOT.glob("benchmarks/*.py"), *ROOT.glob("recipes/*.py")]), ids=lambda path: path.stem
)
def test_a_script_imports_only_names_that_the_package_has(script):
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("hf_cbamr"):
            for name in node.names:
                assert hasattr(import_module(node.module), name.name) or resolve_name(f"{node.module}.{name.name}")
