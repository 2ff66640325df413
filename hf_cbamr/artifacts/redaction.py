"""Take out of an export's evidence what must not be published: local paths, and figures of small groups."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

LEAST_GROUP_SIZE = 10
_LOCAL_FLAGS = ("--output_dir", "--logging_dir", "--run_name", "--resume_from_checkpoint", "--hub_token")
_NAME_FLAGS = ("--labels", "--cuts")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?")


def public_name(source: str) -> str:
    """A local file or folder by its last name only. A Hub id stays whole."""
    if os.path.exists(os.path.expanduser(source)):
        return Path(os.path.abspath(os.path.expanduser(source))).name
    return source if _HUB_ID.fullmatch(source) else PureWindowsPath(source).name


def public_command(command: str, names: Mapping[str, str | None]) -> str:
    """A command without its folders. `names` has the public values of the flags that may hold a Hub id."""
    words, flag = [], ""
    for word in shlex.split(command):
        flag, equals, value = word.partition("=") if word.startswith("--") else (flag, "", word)
        if flag in _LOCAL_FLAGS:
            continue
        if value and flag not in _NAME_FLAGS:
            value = names.get(flag) or PureWindowsPath(value).name or value
        words.append(flag + equals + value if word.startswith("--") else value)
    return shlex.join(words)


def redact_results(results: Mapping[str, Any]) -> dict[str, Any]:
    """The content of a ranker's results.json, as it may be published."""
    public = dict(results)
    if run := results.get("run"):
        names = {"--dataset": run["dataset"], "--model": run["base_model"], "--teacher": run["settings"].get("teacher")}
        public["run"] = run | {"command": public_command(run["command"], names)}
        if "model" in results.get("auto", ()):  # as release 2 wrote it
            public["auto"] = results["auto"] | {"model": run["base_model"]}
    if small := _small_groups(results):
        public["rates"] = [rate for rate in results["rates"] if (rate["column"], str(rate["group"])) not in small]
        if groups := (delivered := results.get("delivered", {})).get("by_group"):
            kept = [one for one in groups if (one["column"], str(one["group"])) not in small]
            public["delivered"] = delivered | {"by_group": kept}
        public["fairness"] = {
            column: _without_groups(summary, {group for own, group in small if own == column})
            for column, summary in results["fairness"].items()
        }
    return public


def _small_groups(results: Mapping[str, Any]) -> set[tuple[str, str]]:
    """Without a count of subjects, the larger side of a cut stands in for it."""
    sizes: dict[tuple[str, str], int] = {}
    for rate in (rate for rate in results.get("rates", ()) if rate["column"] is not None):
        key = rate["column"], str(rate["group"])
        sizes[key] = max(sizes.get(key, 0), rate["negatives"], rate["positives"])
    for column, summary in results.get("fairness", {}).items():
        sizes |= {(column, group): count for group, count in summary.get("subjects", {}).items()}
    return {key for key, size in sizes.items() if size < LEAST_GROUP_SIZE}


def _without_groups(summary: Mapping[str, Any], small: set[str]) -> dict[str, Any]:
    if not small:
        return dict(summary)
    kept = [row for row in summary["comparisons"] if not small & {row["group"], row["reference"]}]
    subjects = {group: count for group, count in summary.get("subjects", {}).items() if group not in small}
    notes = [f"Groups of fewer than {LEAST_GROUP_SIZE} subjects are not published."]
    return {"fpr": summary["fpr"], "notes": notes, "comparisons": kept, "subjects": subjects}
