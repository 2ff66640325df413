"""The benchmarks need data and peers that the tests lack, so this checks at least that they import what exists."""

import ast
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import pytest

ROOT = Path(__file__).parents[1]
SCRIPTS = sorted([*ROOT.glob("benchmarks/**/*.py"), *ROOT.glob("recipes/*.py")])
OUR_PACKAGES = ("hf_cbamr", "support")


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.relative_to(ROOT).as_posix())
def test_a_script_imports_only_names_that_the_package_has(script):
    for node in ast.walk(ast.parse(script.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            for alias in node.names:
                if alias.name.startswith(OUR_PACKAGES):
                    import_module(alias.name)
        elif isinstance(node, ast.ImportFrom) and node.level == 0 and node.module.startswith(OUR_PACKAGES):
            for alias in node.names:
                assert hasattr(import_module(node.module), alias.name) or resolve_name(f"{node.module}.{alias.name}")
