"""Write a ranker as an ONNX file, which `predict` and `Ranker` run without torch."""

import argparse

from .. import workflows
from .flags import add_data_arguments, add_rows_are_new, given_options


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="hf-cbamr export", description=__doc__)
    add = parser.add_argument
    add("ranker", help="a run's folder or a Hub id")
    add("--format", choices=("onnx",), help="default: onnx")
    add("--output_dir", required=True, help="where to write the new ranker")
    add("--quantize", action="store_true", help="compute in int8; needs --dataset for new thresholds")
    add("--max_recall_loss", type=float, help="the recall that --quantize may cost (default: 0.02, or 2 points)")
    add("--overwrite", action="store_true", help="replace the ranker that is there")
    add("--revision", help="a branch, tag or commit of a ranker on the Hub")
    add_rows_are_new(parser)
    add_data_arguments(parser)
    print(workflows.export(**given_options(parser.parse_args(argv))))
