"""The `hf-cbamr` command. A subcommand is imported only when it runs, so that `--help` is instant."""

import argparse
import io
import logging
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from .. import __version__

COMMANDS = {
    "train": "train, calibrate, evaluate and export a ranker",
    "predict": "grade images or texts with a ranker",
    "evaluate": "measure a ranker, or a table of scores, and write a report",
    "calibrate": "set thresholds for a ranker, any classifier, or a table of scores",
    "compare": "compare losses or settings over seeds and folds",
    "export": "write a ranker as an ONNX file, which runs without torch",
    "monitor": "watch a ranker in service for changed inputs and broken budgets",
    "audit": "list likely wrong labels",
    "push": "upload an exported ranker, or the metric, to the Hub",
    "register-metric": 'make evaluate.load("tpr_at_fpr") work from any folder',
}


def _plain_warning(message: Warning | str, *details: Any, **more: Any) -> str:
    return f"warning: {message}\n"


def run(command: Callable[[list[str]], None], argv: Sequence[str] | None = None) -> None:
    """Run a command; a mistake of the user's ends in its message. HF_CBAMR_DEBUG=1 brings the traceback back."""
    logger, handler = logging.getLogger("hf_cbamr"), logging.StreamHandler()
    if os.environ.get("RANK", "0") == "0":
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label that the terminal lacks must not end a run
    format_warning, warnings.formatwarning = warnings.formatwarning, _plain_warning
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
    parser = argparse.ArgumentParser("hf-cbamr", description="Rank ordered classes at a fixed false positive rate.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = parser.parse_args(argv[:1]).command
    run(import_module(f"{__package__}.{name.replace('-', '_')}").main, argv[1:])
