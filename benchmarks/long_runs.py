"""F&H, CBA-MR, and CBA-MR as a second stage after F&H, in whole fine-tunings of ResNet-18 on UTKFace at 64 pixels.

Every line takes the same steps: a warm-up, a constant rate, and a decay over the last fifth. A second stage takes over
from F&H where the decay begins. Each loss tries the same learning rates in short runs, judged on validation rows.
The study resumes, and several processes can share its folder. The data is read from $HF_CBAMR_DATA.
"""

import argparse
import math
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from _timing import print_table
from datasets import DatasetDict, concatenate_datasets
from filelock import FileLock, Timeout
from safetensors.torch import load_file
from scipy import special, stats
from transformers import set_seed

from hf_cbamr import CBAMRConfig, CBAMRTrainer
from hf_cbamr.data.options import DataOptions
from hf_cbamr.data.splits import read_column
from hf_cbamr.losses import output_names
from hf_cbamr.metrics import multipartite_auc, partial_auc, tpr_at_fpr
from hf_cbamr.models.devices import has_bf16_units
from hf_cbamr.models.loading import load_model
from hf_cbamr.training.checkpoints import last_whole_checkpoint

LEARNING_RATES = (1e-3, 3e-3)
TUNING_EPOCHS = 2
BATCH = 64
DECAY = 0.2
FPRS = (0.003, 0.01, 0.03)
FROM_THE_START: dict[str, dict[str, Any]] = {
    "fh": {"loss": "fh", "head": "per_cut"},
    "cbamr-shared": {"loss": "cbamr", "head": "shared", "rank_by": "similarity", "pointwise_weight": 0.0},
    "cbamr-per_cut": {"loss": "cbamr", "head": "per_cut"},
}
AFTER_FH: dict[str, dict[str, Any]] = {
    "second-shared": {"loss": "cbamr", "head": "shared", "sigma": 0.1, "pointwise_weight": 0.0},
    "second-per_cut": {"loss": "cbamr", "head": "per_cut", "sigma": 0.1, "pointwise_weight": 1.0},
}
AS_ONE_SCORE: dict[str, Callable] = {
    "F&H, sum of probabilities": lambda scores: special.expit(scores).sum(1),
    "F&H, mean of logits": lambda scores: scores.mean(1),
}


@dataclass
class Study:
    folder: Path
    splits: DatasetDict
    epochs: int

    def scores(self, name: str, split: str = "test") -> np.ndarray:
        return np.load(self.folder / f"{name}.npz")[split]

    def is_done(self, name: str) -> bool:
        return (self.folder / f"{name}.npz").exists()

    def best_rate(self, line: str) -> float | None:
        if not all(self.is_done(f"{line}-{rate}") for rate in LEARNING_RATES):
            return None
        labels = read_column(self.splits["validation"], "label")
        areas = [partial_auc(labels, self.scores(f"{line}-{rate}", "validation"), 0.1) for rate in LEARNING_RATES]
        return LEARNING_RATES[np.argmax(areas)]

    def train(self, name: str, settings: dict, rate: float, seed: int, epochs: int, start: Path | None = None) -> None:
        if not self.is_done(name):
            with suppress(Timeout), FileLock(self.folder / f"{name}.lock", timeout=0):
                self._train(name, settings, rate, seed, epochs, start)

    def _train(self, name: str, settings: dict, rate: float, seed: int, epochs: int, start: Path | None) -> None:
        rows = self.splits["train"]
        folder = self.folder / name
        set_seed(seed)
        names = output_names(settings["loss"], rows.features["label"].names, settings["head"])
        model, processor = load_model("timm/resnet18.a1_in1k", modality="image", output_names=names, image_size=64)
        if start:
            _take_over(model, start)
        steps = epochs * math.ceil(len(rows) / BATCH)
        args = CBAMRConfig(
            str(folder),
            **settings,
            target_fpr=0.03,
            seed=seed,
            data_seed=seed + 1000 if start else seed,
            learning_rate=rate,
            weight_decay=0.05,
            max_grad_norm=0.0,
            bf16=has_bf16_units(CBAMRConfig()),
            num_train_epochs=epochs,
            per_device_train_batch_size=BATCH,
            lr_scheduler_type="linear" if start else "warmup_stable_decay",
            lr_scheduler_kwargs={} if start else {"num_decay_steps": round(DECAY * steps), "decay_type": "linear"},
            warmup_steps=0.05,
            save_total_limit=round(DECAY * epochs) + 1,  # a second stage starts from the oldest
        )
        trainer = CBAMRTrainer(model, args, train_dataset=rows, processing_class=processor)
        trainer.train(last_whole_checkpoint(folder))
        ranker = trainer.to_ranker()
        wanted = ("validation", "test") if "-seed" in name else ("validation",)
        scores = {split: ranker.score(self.splits[split]) for split in wanted}
        partial = folder / "scores.npz"
        np.savez(partial, **scores)
        partial.replace(self.folder / f"{name}.npz")
        if not name.startswith("fh-seed"):
            shutil.rmtree(folder)

    def run(self, seeds: int, lines: list[str]) -> None:
        """Whatever no other process has taken, and does not wait for what one has."""
        for line in (line for line in FROM_THE_START if line in lines):
            for rate in LEARNING_RATES:
                self.train(f"{line}-{rate}", FROM_THE_START[line], rate, 0, TUNING_EPOCHS)
        for seed in range(seeds):
            for line in lines:
                if line in FROM_THE_START:
                    self._train_from_the_start(line, seed)
                else:
                    self._train_after_fh(line, seed)

    def _train_from_the_start(self, line: str, seed: int) -> None:
        rate = self.best_rate(line)
        if rate:
            self.train(f"{line}-seed{seed}", FROM_THE_START[line], rate, seed, self.epochs)

    def _train_after_fh(self, line: str, seed: int) -> None:
        first_stage = f"fh-seed{seed}"
        rate = self.best_rate("fh")
        if rate and self.is_done(first_stage):
            checkpoints = (self.folder / first_stage).glob("checkpoint-*")
            start = min(checkpoints, key=lambda path: int(path.name.removeprefix("checkpoint-")))
            self.train(f"{line}-seed{seed}", AFTER_FH[line], rate, seed, round(DECAY * self.epochs), start)

    def figures(self, line: str, seeds: int, read: Callable = np.asarray) -> np.ndarray:
        """Per seed, in percent: the test TPRs, the test AUC, and the mean TPR up to 10% on validation rows."""
        labels, checks = (read_column(self.splits[split], "label") for split in ("test", "validation"))
        rows = []
        for name in filter(self.is_done, (f"{line}-seed{seed}" for seed in range(seeds))):
            scores, checked = (read(self.scores(name, split)) for split in ("test", "validation"))
            rates = [tpr_at_fpr(labels, scores, fpr).tpr for fpr in FPRS]
            rows.append([*rates, multipartite_auc(labels, scores), partial_auc(checks, checked, 0.1) / 0.1])
        return 100 * np.array(rows).reshape(-1, len(FPRS) + 2)

    def report(self, seeds: int) -> None:
        table = []
        for head, ways in (("shared", AS_ONE_SCORE), ("per_cut", {"F&H": np.asarray})):
            lines = {name: self.figures("fh", seeds, read) for name, read in ways.items()}
            base = max(lines.values(), key=lambda own: own[:, -1].sum())
            lines["CBA-MR"] = self.figures(f"cbamr-{head}", seeds)
            lines["F&H, then CBA-MR"] = self.figures(f"second-{head}", seeds)
            for line, own in lines.items():
                count = min(len(own), len(base))
                if count:
                    lead = (own[:count] - base[:count])[:, : len(FPRS)].mean(1)
                    half = stats.t.ppf(0.975, count - 1) * stats.sem(lead) if count > 1 else np.nan
                    shown = f"{lead.mean():+.1f} ± {half:.1f}, ahead in {(lead > 0).sum()}"
                    means = (f"{x:.1f}" for x in own.mean(0))
                    table.append([head, line, len(own), *means, "" if own is base else shown])
        rates = (f"TPR@{fpr:g}" for fpr in FPRS)
        print_table(["Score", "Loss", "Seeds", *rates, "AUC", "Validation", "Lead over F&H"], table)
        print("Learning rates:", {line: self.best_rate(line) for line in FROM_THE_START})
        print("Rows:", self.splits.num_rows)


def _take_over(model: torch.nn.Module, checkpoint: Path) -> None:
    """A shared score starts as the mean of the cuts'."""
    saved = load_file(checkpoint / "model.safetensors")
    own = model.timm_model.state_dict()
    saved = {name.removeprefix("timm_model."): tensor for name, tensor in saved.items()}
    model.timm_model.load_state_dict({k: v if v.shape == own[k].shape else v.mean(0, True) for k, v in saved.items()})


def main() -> None:
    lines = ["fh", *AFTER_FH, "cbamr-shared", "cbamr-per_cut"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/long-runs"))
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--lines", nargs="*", choices=lines, default=lines, help="With none, only report.")
    args = parser.parse_args()
    splits = DataOptions("utkface").load(calibration_size=0.3)
    splits["test"] = concatenate_datasets([splits["test"], splits.pop("calibration")])
    args.output_dir.mkdir(parents=True, exist_ok=True)
    study = Study(args.output_dir, splits, args.epochs)
    study.run(args.seeds, args.lines)
    study.report(args.seeds)


if __name__ == "__main__":
    main()
