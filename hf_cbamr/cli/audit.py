"""List likely wrong labels, copies whose labels disagree, and outliers."""

import argparse

from .. import workflows
from .flags import add_data_arguments, given_options


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="hf-cbamr audit", description=__doc__)
    add = parser.add_argument
    add("--output_dir", required=True, help="for audit.csv and audit.html")
    add("--model", help="the frozen backbone (default: DINOv2-small for images, MiniLM-L6 for text)")
    add("--image_size", type=int, help="the side of its input in pixels (default: the model's own)")
    add("--overwrite", action="store_true", help="replace an earlier audit there; what you typed in it is kept")
    add("--device", help="such as cpu or cuda:1 (default: the accelerator, if there is one)")
    add_data_arguments(parser)
    options = given_options(parser.parse_args(argv))
    print(workflows.audit(options.pop("dataset", None), **options))
