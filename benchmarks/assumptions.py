"""Check CBA-MR's two assumptions on a real run: slow embedding drift, and rank changes that are white noise.

It takes the flags of `hf-cbamr train`. Fixed training rows are scored after every step of three windows.
"""

import sys
import tempfile
from typing import Any

import numpy as np
import torch
from _timing import print_table
from scipy import stats
from torch.nn.functional import cosine_similarity
from transformers import PrinterCallback, TrainerCallback

from hf_cbamr import CBAMRTrainer, workflows
from hf_cbamr.cli.train_flags import parse_training
from hf_cbamr.fitting.settings import RunOptions, build_model
from hf_cbamr.models.forward import evaluating

ROWS = 96
WINDOW = 50
LAGS = 5
STARTS = (0.05, 0.4, 0.75)


class Probe(TrainerCallback):
    def __init__(self, trainer: CBAMRTrainer) -> None:
        rows = trainer.train_dataset.shuffle(0).select(range(ROWS)).to_list()
        self.trainer = trainer
        self.inputs = trainer._model_inputs(trainer.data_collator(rows))
        self.windows: dict[int, list[tuple[torch.Tensor, torch.Tensor]]] = {}

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        for start in (round(share * state.max_steps) for share in STARTS):
            if start <= state.global_step <= start + WINDOW:
                with evaluating(self.trainer.model):
                    outputs = self.trainer._adapter(self.trainer.model, self.trainer._prepare_inputs(self.inputs))
                self.windows.setdefault(start, []).append((outputs[0].cpu(), outputs[1].cpu()))


def white_noise(changes: np.ndarray) -> tuple[float, float]:
    """The mean lag-1 autocorrelation of series (steps, rows), and the share that Ljung-Box rejects at 5%."""
    centred = (changes - changes.mean(0))[:, changes.std(0) > 0]
    count = len(centred)
    lags = np.arange(1, LAGS + 1)
    correlations = np.array([(centred[lag:] * centred[:-lag]).sum(0) / (centred**2).sum(0) for lag in lags])
    statistic = count * (count + 2) * (correlations**2 / (count - lags[:, None])).sum(0)
    return correlations[0].mean(), np.mean(stats.chi2.sf(statistic, LAGS) < 0.05)


def main() -> None:
    options = parse_training(workflows.train, sys.argv[1:]) | {"save_strategy": "no", "output_dir": tempfile.mkdtemp()}
    run = RunOptions.of(options.pop("dataset"), options.pop("preset", "default"), options)
    train = run.read_rows().draw_splits(0.0)["train"]
    spec = run.choose_spec(train)
    model, processor = build_model(spec, train)
    trainer = CBAMRTrainer(model, spec.trainer_args(), train_dataset=train, processing_class=processor)
    trainer.remove_callback(PrinterCallback)
    probe = Probe(trainer)
    trainer.add_callback(probe)
    trainer.train()

    table = []
    for start, window in probe.windows.items():
        scores, embeddings = (torch.stack(part) for part in zip(*window, strict=True))
        drifts = [1 - cosine_similarity(embeddings[gap:], embeddings[:-gap], dim=-1).mean() for gap in (1, 10, WINDOW)]
        ranks = stats.rankdata(scores.numpy(), axis=1)
        correlation, rejected = white_noise(np.diff(ranks, axis=0).reshape(WINDOW, -1))
        table.append(
            [f"{start} to {start + WINDOW}", *(f"{d:.4f}" for d in drifts), f"{correlation:+.2f}", f"{rejected:.0%}"]
        )
    header = [f"Steps, of {trainer.state.max_steps}", "Drift over 1 step", "10 steps", f"{WINDOW} steps"]
    print_table([*header, "Lag-1 correlation of rank changes", "Not white noise"], table)


if __name__ == "__main__":
    main()
