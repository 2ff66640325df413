"""`hf-cbamr register-metric`."""

import argparse

from ..evaluate_module import register_metric


def main(argv: list[str]) -> None:
    argparse.ArgumentParser("hf-cbamr register-metric", description=register_metric.__doc__).parse_args(argv)
    register_metric()
    print('evaluate.load("tpr_at_fpr") now works from any folder.')
