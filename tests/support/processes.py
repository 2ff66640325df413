"""Training scenarios that give the same result in one process and in two. Run as a module, it saves them."""

import os
import sys
import warnings
from pathlib import Path

import torch

from hf_cbamr import CBAMRTrainer
from hf_cbamr.cli.main import main

from .tiny import LABELS, tiny_model
from .training import config, small_splits, state_of, with_groups

SCENARIOS = {
    "paper": {"rank_by": "similarity", "pointwise_weight": 0.0, "sigma": 0.5},
    "one class per process": {"train_sampling_strategy": "sequential"},
    "accumulation": {"gradient_accumulation_steps": 2},
    "fairness": {"fairness": "roc"},
    "eban": {"loss": "eban"},
}


def trainer_for(splits, folder, name, processes, rows, **options):
    model, processor = tiny_model("timm", Path(folder, os.environ.get("RANK", "only")))
    args = config(Path(folder, f"{name}-{processes}"), per_device_train_batch_size=64 // processes, **options)
    return CBAMRTrainer(model, args, None, with_groups(splits["train"].select(rows)), None, processor)


def run_scenarios(folder, processes):
    splits, results = small_splits("timm", folder), {}
    labels = splits["train"]["label"][:]
    by_class = sorted(range(len(labels)), key=labels.__getitem__)
    for name, options in SCENARIOS.items():
        rows = by_class[:32] + by_class[-32:] if "one class" in name else by_class[-128:]
        trainer = trainer_for(splits, folder, name, processes, rows, max_steps=3, save_strategy="no", **options)
        trainer.train()
        results[name] = state_of(trainer)
    results["evaluation"] = torch.from_numpy(trainer.predict(splits["train"].select(by_class[::6][:21])).predictions)
    return results


def run_uneven_and_resumed(folder):
    splits, states = small_splits("timm", folder), {}
    for name, checkpoint in (("uneven", None), ("resumed", Path(folder, "uneven-2", "checkpoint-3"))):
        trainer = trainer_for(splits, folder, name, 2, range(131), num_train_epochs=2)
        trainer.train(checkpoint)
        states[name] = state_of(trainer)
    try:
        trainer_for(splits, folder, "refused", 2, range(131), accelerator_config={"even_batches": False})
    except ValueError as error:
        states["refusal"] = str(error)
    return states


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder, rank = sys.argv[1], os.environ["RANK"]
    torch.save(run_scenarios(folder, 2) | run_uneven_and_resumed(folder), Path(folder, f"rank-{rank}.pt"))
    base = Path(folder, "0", "base-timm")
    flags = f"--dataset {folder}/photos --model {base} --preset fast --image_size 32 --num_train_epochs 2"
    main(["train", *flags.split(), "--labels", *LABELS, "--output_dir", f"{folder}/recipe"])
