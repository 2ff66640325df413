"""Compare the pair losses with pytorch-metric-learning's contrastive loss on ORL identities unseen in training.

Each trains the recipe's head with two learning rates and two values of its own scale, and each split's validation
identities choose among the four. The faces are read from $HF_CBAMR_DATA/orl.
"""

import argparse
import contextlib
import copy
import io
import tempfile
from collections import defaultdict
from itertools import product

import numpy as np
import torch
from _timing import print_table
from datasets import concatenate_datasets
from pytorch_metric_learning.losses import ContrastiveLoss

from hf_cbamr.pairs import PairRankLoss, PointwiseROCLoss, evaluate_pairs, load_identities
from hf_cbamr.pairs.identities import locate
from hf_cbamr.pairs.whitening import whiten
from hf_cbamr.research.similarity import build_trainer, untrained_verifier
from hf_cbamr.research.similarity_options import RunArguments
from hf_cbamr.training.frozen import Features

LEARNING_RATES = (1e-3, 3e-4)
LOSSES = {
    "`PairRankLoss`": [PairRankLoss(temperature=value) for value in (0.2, 0.1)],
    "`PointwiseROCLoss`": [PointwiseROCLoss(temperature=value) for value in (0.2, 0.1)],
    "`ContrastiveLoss`": [ContrastiveLoss(neg_margin=value) for value in (1.0, 1.3)],
}


def figures(embeddings: np.ndarray | torch.Tensor, rows: Features) -> tuple[float, float]:
    point = evaluate_pairs(embeddings, rows.targets, num_resamples=0)
    return point.tpr, point.auc


def measure(head: torch.nn.Module, rows: Features) -> tuple[float, float]:
    return figures(head.cpu()(rows.features), rows)


def tune(head: torch.nn.Module, splits: dict[str, Features], losses: list, args: RunArguments) -> torch.nn.Module:
    heads = []
    for loss, learning_rate in product(losses, LEARNING_RATES):
        args.learning_rate = learning_rate
        trained = copy.deepcopy(head)
        with contextlib.redirect_stdout(io.StringIO()):
            build_trainer(trained, splits, args, copy.deepcopy(loss), data_collator=dict).train()
        heads.append(trained)
    return max(heads, key=lambda trained: measure(trained, splits["validation"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splits", type=int, default=6, help="the number of random splits of the 40 people")
    num_splits = parser.parse_args().splits
    source = locate("orl", None)
    results = defaultdict(list)
    faces = concatenate_datasets(list(load_identities(source).values()))
    pixels = np.array([np.ravel(image) for image in faces["image"]])
    position = {name: row for row, name in enumerate(faces["id"])}

    with tempfile.TemporaryDirectory() as folder:
        args = RunArguments(folder, dataset="orl", save_strategy="no", disable_tqdm=True)
        _, backbone = untrained_verifier(args, faces)
        head = backbone.head
        embedded = backbone.features(faces)
        for seed in range(num_splits):
            rows = {
                name: [position[i] for i in split["id"]] for name, split in load_identities(source, seed=seed).items()
            }
            splits = {name: Features(embedded.features[own], embedded.targets[own]) for name, own in rows.items()}
            results["Untrained"].append(measure(head, splits["test"]))
            centred = pixels[rows["test"]] - pixels[rows["train"]].mean(axis=0)
            results["Raw pixels less the mean face"].append(figures(centred, splits["test"]))
            start = copy.deepcopy(head)
            whiten(start, splits["train"])
            results["Whitened, before training"].append(measure(start, splits["test"]))
            for name, losses in LOSSES.items():
                results[name].append(measure(tune(start, splits, losses, args), splits["test"]))

    table = []
    for name, values in results.items():
        tprs, aucs = np.transpose(values)
        wins = np.count_nonzero(tprs > np.array(results["Untrained"])[:, 0])
        spread = f"{tprs.min():.2f} to {tprs.max():.2f}"
        table.append([name, f"{tprs.mean():.3f}", spread, f"{wins} of {num_splits}", f"{aucs.mean():.3f}"])
    print_table(["Embedding", "Mean TPR at FPR 1%", "Range", "Splits above untrained", "Mean AUC"], table)


if __name__ == "__main__":
    main()
