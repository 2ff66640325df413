"""Make `evaluate.load("tpr_at_fpr")` work from any folder."""

import functools
import importlib.util
import re
from pathlib import Path
from typing import Any

NAME = "tpr_at_fpr"


def metric_folder() -> Path:
    """The `evaluate` module: inside the package in a wheel, beside it in a checkout."""
    packaged = Path(__file__).parent / "_evaluate" / NAME
    return packaged if packaged.is_dir() else Path(__file__).parents[1] / "metrics" / NAME


def space_files() -> dict[str, bytes]:
    """The metric with the modules that it imports, so that it loads without this package."""
    script = (metric_folder() / f"{NAME}.py").read_text(encoding="utf-8")
    files = {"README.md": (metric_folder() / "README.md").read_bytes()}
    for module in re.findall(r"from hf_cbamr\.metrics\.(\w+)", script):
        path = Path(__file__).parent / "metrics" / f"{module}.py"
        files[path.name] = path.read_bytes()
    files[f"{NAME}.py"] = script.replace("from hf_cbamr.metrics.", "from .").encode()
    return files


def metric_class() -> type:
    spec = importlib.util.spec_from_file_location(NAME, metric_folder() / f"{NAME}.py")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.TprAtFpr


def register_metric() -> None:
    """Make `evaluate.load("tpr_at_fpr")` work from any folder, in this process and in later ones.

    `evaluate` has no plugin registry. This process is served directly. Later ones find the copy that this leaves in
    `evaluate`'s module cache, after `evaluate` has asked the Hub for the name.

    Examples:
        ```python
        register_metric()
        metric = evaluate.load("tpr_at_fpr")
        metric.compute(predictions=[0.1, 0.6, 0.4, 0.9], references=[0, 0, 1, 1], fpr=0.5)
        ```
    """
    from evaluate import loading

    script = str(metric_folder() / f"{NAME}.py")
    cached = loading.LocalEvaluationModuleFactory(script)
    cached.name = f"evaluate-metric/{NAME}"
    cached.get_module()

    find_module = loading.evaluation_module_factory
    is_already_ours = getattr(find_module, "serves", None) == NAME
    if is_already_ours:
        return

    @functools.wraps(find_module)
    def find_ours_first(path: str, *args: Any, **kwargs: Any) -> Any:
        return find_module(script if path == NAME else path, *args, **kwargs)

    setattr(find_ours_first, "serves", NAME)  # noqa: B010 (mypy refuses the plain assignment)
    loading.evaluation_module_factory = find_ours_first
