"""The `hf-cbamr` command. A workflow is imported only when it runs, so that `--help` is instant."""

import argparse
import io
import logging
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from ..version import __version__

COMMANDS = {
    "Get labels": {
        "plan": "say how many labelled rows a budget needs",
        "select": "choose rows to label, and certify a ranker from a few labels",
    },
    "Make a ranker": {
        "train": "train, calibrate, evaluate and export a ranker",
        "calibrate": "set thresholds for a ranker, any classifier, or a table of scores",
    },
    "Check it": {
        "evaluate": "measure a ranker, or a table of scores, and write a report",
        "audit": "list likely wrong labels",
        "compare": "compare losses or settings over seeds and folds",
    },
    "Ship it": {
        "export": "write a ranker as an ONNX file, which runs without torch",
        "push": "upload a ranker, or the metric, to the Hub",
        "register-metric": 'make evaluate.load("tpr_at_fpr") work from any folder',
    },
    "Use it": {
        "predict": "grade images, texts or scores",
        "serve": "answer requests over HTTP",
        "monitor": "watch a ranker in service for changed inputs and broken budgets",
    },
}
NAMES = [name for stage in COMMANDS.values() for name in stage]


def run(command: Callable[[list[str]], None], argv: Sequence[str] | None = None) -> None:
    """Run a command; a mistake of the user's ends in its message. HF_CBAMR_DEBUG=1 brings the traceback back."""
    logger, handler = logging.getLogger("hf_cbamr"), logging.StreamHandler()
    if os.environ.get("RANK", "0") == "0":
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label that the terminal lacks must not end a run
    shown = set[str]()

    def format_once(message: Warning | str, *details: Any, **more: Any) -> str:
        is_new = str(message) not in shown
        shown.add(str(message))
        return f"warning: {message}\n" * is_new

    format_warning, warnings.formatwarning = warnings.formatwarning, format_once
    try:
        command(list(sys.argv[1:] if argv is None else argv))
    except (ValueError, OSError) as error:
        if os.environ.get("HF_CBAMR_DEBUG"):
            raise
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    finally:
        logger.removeHandler(handler)
        warnings.formatwarning = format_warning


def main(argv: Sequence[str] | None = None) -> None:
    argv = list(sys.argv[1:] if argv is None else argv)
    stages = (
        "\n".join([f"{stage}:", *(f"  {name:<16} {summary}" for name, summary in commands.items())])
        for stage, commands in COMMANDS.items()
    )
    parser = argparse.ArgumentParser(
        "hf-cbamr",
        usage="%(prog)s COMMAND [options]",
        description="\n\n".join(["Grade ordered classes at a certified false positive rate.", *stages]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    parser.add_argument("command", choices=NAMES, metavar="COMMAND", help=argparse.SUPPRESS)
    name = parser.parse_args(argv[:1]).command
    run(getattr(import_module(f"{__package__}.commands"), name.replace("-", "_")), argv[1:])
