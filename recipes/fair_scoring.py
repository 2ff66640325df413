"""Learn a score for Adult or COMPAS under a fairness constraint, and measure its gaps on the test rows."""

import argparse

from hf_cbamr.cli.main import run


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", required=True, choices=["adult", "compas"])
    parser.add_argument("--constraint", default="roc", choices=["none", "auc", "roc"])
    parser.add_argument("--output_dir", required=True, help="Gets results.json, roc.png and group_roc.png.")
    parser.add_argument("--data_dir", help="The folder of the publisher's files. Default: $HF_CBAMR_DATA.")
    parser.add_argument("--seed", type=int, default=0, help="Seeds the training; the split is fixed.")
    parser.add_argument("--overwrite", action="store_true", help="Replace results already in --output_dir.")
    arguments = parser.parse_args(argv)

    from hf_cbamr.research.fair_scoring import run_experiment  # After parsing, so that --help is quick.

    for name, value in run_experiment(**vars(arguments)).items():
        if isinstance(value, float):
            print(f"{name:28}{value:7.3f}")


if __name__ == "__main__":
    run(main)
