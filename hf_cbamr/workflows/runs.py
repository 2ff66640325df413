"""What the runs of rankers and verifiers share, from the first checks to the upload."""

import copy
import logging
import shutil
from pathlib import Path
from typing import Any

from datasets import DatasetDict
from transformers import TrainingArguments

from ..artifacts.push import check_credentials, push_folder
from ..data.splits import digest_of
from ..training.checkpoints import last_whole_checkpoint
from ..training.hooks import StatefulLossTrainer

logger = logging.getLogger(__name__)


def check_run(args: TrainingArguments, marker: str, overwrite: bool) -> None:
    """Refuse now what would otherwise fail, or destroy a result, only after training."""
    folder = args.output_dir
    if Path(folder, marker).is_file() and not overwrite:
        raise FileExistsError(f"{folder} holds a finished run. Choose another --output_dir, or add --overwrite.")
    if last_whole_checkpoint(folder) and not (args.resume_from_checkpoint or overwrite):
        raise FileExistsError(
            f"{folder} holds checkpoints of an unfinished run. Add --resume_from_checkpoint to go on with it, or "
            "--overwrite to start again."
        )
    if args.push_to_hub:
        if args.hub_revision:
            raise ValueError("An export is pushed to the main branch. Leave out --hub_revision.")
        check_credentials(_repo_id(args), args.hub_token, private=args.hub_private_repo)


def without_upload(args: TrainingArguments) -> Any:
    """A copy for the trainer, which would upload checkpoints and pickles. `push_run` uploads the clean export."""
    args = copy.copy(args)
    args.push_to_hub = False
    return args


def run_trainer(trainer: StatefulLossTrainer, splits: DatasetDict, overwrite: bool) -> dict[str, float]:
    args, checkpoint = trainer.args, trainer.args.resume_from_checkpoint
    # With other splits, a resumed model might have trained on its calibration or test rows.
    trainer.data_signature = {"the splits' digest": digest_of(splits)}
    if checkpoint is True:
        checkpoint = last_whole_checkpoint(args.output_dir)
        logger.info("Resuming from %s.", checkpoint or "the start, as there is no whole checkpoint")
    elif not checkpoint and overwrite and args.should_save:
        for stale in Path(args.output_dir).glob("checkpoint-[0-9]*"):
            shutil.rmtree(stale)
    return trainer.train(checkpoint).metrics


def push_run(args: TrainingArguments) -> str:
    return push_folder(args.output_dir, _repo_id(args), token=args.hub_token, private=args.hub_private_repo)


def _repo_id(args: TrainingArguments) -> str:
    return args.hub_model_id or Path(args.output_dir).absolute().name
