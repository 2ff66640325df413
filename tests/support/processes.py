"""Training scenarios that give the same result in one process and in two. Run as a module, it saves them."""

import os
import sys
import warnings
from pathlib import Path

import torch

from hf_cbamr import CBAMRTrainer
from hf_cbamr.cli.main import main

from .stock import Task, outcome_of
from .tiny import LABELS, tiny_model
from .training import config, small_splits, state_of, with_groups

SCENARIOS = {
    "paper": {"rank_by": "similarity", "pointwise_weight": 0.0, "sigma": 0.5},
    "one class per process": {"train_sampling_strategy": "sequential"},
    "accumulation": {"gradient_accumulation_steps": 2},
    "fairness": {"fairness": "roc"},
    "eban": {"loss": "eban"},
}
OF_SEVERAL_PROCESSES = {"ddp_backend": "gloo", "ddp_timeout": 300, "ddp_bucket_cap_mb": 1}
OF_SEVERAL_PROCESSES |= {"ddp_find_unused_parameters": False, "ddp_broadcast_buffers": False, "ddp_static_graph": True}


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
    untrained = trainer_for(splits, folder, "evaluation", processes, by_class)  # free of training's rounding
    output = untrained.predict(splits["train"].select(by_class[::6][:21]))
    results["evaluation"] = [torch.from_numpy(output.predictions), output.metrics["test_auc"]]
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


def run_beside_a_stock_trainer(folder):
    fields = OF_SEVERAL_PROCESSES | {"per_device_train_batch_size": 4, "eval_strategy": "steps", "eval_steps": 2}
    return {"stock and ours": [outcome_of(Task().trainer(is_ours, folder, fields)) for is_ours in (False, True)]}


def export_from_every_process(folder):
    splits = small_splits("timm", folder)
    ranker = trainer_for(splits, folder, "exported", 2, range(131)).to_ranker(splits["test"], allow_uncertified=True)
    torch.distributed.barrier()  # equally fast machines arrive together
    ranker.save_pretrained(Path(folder, "ranker"))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder, rank = sys.argv[1], os.environ["RANK"]
    results = run_scenarios(folder, 2) | run_uneven_and_resumed(folder) | run_beside_a_stock_trainer(folder)
    torch.save(results, Path(folder, f"rank-{rank}.pt"))
    export_from_every_process(folder)
    base = Path(folder, "0", "base-timm")
    flags = f"--dataset {folder}/photos --model {base} --preset fast --image_size 32 --num_train_epochs 2"
    main(["train", *flags.split(), "--labels", *LABELS, "--output_dir", f"{folder}/recipe"])
