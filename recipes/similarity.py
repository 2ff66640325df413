"""Train an embedding that verifies identities at a fixed false positive rate, and export it."""

import sys
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import HfArgumentParser

from hf_cbamr.cli.main import run
from hf_cbamr.pairs import PairRankLoss, PointwiseROCLoss
from hf_cbamr.research.similarity import RunArguments, train_and_export
from hf_cbamr.training.config import option


@dataclass
class LossArguments:
    loss: str = option(
        "rank",
        "Cross-batch rank weighting, pointwise ROC optimisation, or pytorch-metric-learning's contrastive loss.",
        choices=["rank", "pointwise", "contrastive"],
    )
    sigma: float = option(0.1, "rank: the width of the weight around the target rate.")
    tolerance: float = option(0.0, "pointwise: how far the constraint is loosened.")
    temperature: float = option(0.2, "rank and pointwise: cosines are divided by it.")
    margin: float = option(1.0, "contrastive: the distance beyond which a negative pair costs nothing.")


def build_loss(args: LossArguments, fpr: float) -> tuple[nn.Module, dict[str, Any]]:
    """The loss and the settings that it uses."""
    if args.loss == "rank":
        settings = {"sigma": args.sigma, "temperature": args.temperature}
        return PairRankLoss(fpr, **settings), settings
    if args.loss == "pointwise":
        settings = {"tolerance": args.tolerance, "temperature": args.temperature}
        return PointwiseROCLoss(fpr, **settings), settings
    try:
        from pytorch_metric_learning.losses import ContrastiveLoss
    except ImportError:
        raise ValueError("--loss contrastive needs `pip install pytorch-metric-learning`.") from None
    return ContrastiveLoss(neg_margin=args.margin), {"margin": args.margin}


def main(argv: list[str]) -> None:
    parser = HfArgumentParser((LossArguments, RunArguments), description=__doc__)
    loss_args, args = parser.parse_args_into_dataclasses(argv)
    loss, settings = build_loss(loss_args, args.target_fpr)
    train_and_export(args, loss, {"loss": loss_args.loss, **settings})


if __name__ == "__main__":
    run(main, sys.argv[1:])
