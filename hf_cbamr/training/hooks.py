"""A `Trainer` for losses with state. Every private method of `Trainer` that the package overrides is here."""

import tempfile
import warnings
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import DistributedType
from torch import nn
from torch.utils.data import DataLoader, Sampler
from transformers import EarlyStoppingCallback, PreTrainedModel, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME

from ..artifacts.push import check_credentials
from ..artifacts.staging import SEEN_FILE
from ..artifacts.writing import writing_to
from ..inference.exported import Exported
from ..inference.publishing import push_folder
from ..memory import is_out_of_memory
from ..models.devices import without_hub_kernels
from ..models.lora import has_adapters, load_adapter_weights
from ..models.plain import NO_HUB_CODE, quiet
from ..models.preprocessing import Preprocessor
from ..models.processes import is_shared, refuse_mismatch, stopping_together
from ..provenance.seen import SeenRows
from . import checkpoints
from .batch_splitting import BatchSplittingTrainer, advice_on_memory
from .collator import Collator, EpochClock, model_input_names
from .history import learnt_at, learnt_by, rows_of
from .inspection import undecoded

# Processes that differ in these would take other steps on other rows.
_SHARED_ARGUMENTS = (
    *("per_device_train_batch_size", "gradient_accumulation_steps", "num_train_epochs", "max_steps", "learning_rate"),
    *("seed", "data_seed", "eval_strategy", "eval_steps", "save_strategy", "save_steps", "load_best_model_at_end"),
)


def refuse_sharding(args: TrainingArguments) -> None:
    """Scoring the cache needs the whole head on each process, and gathering needs equal batches."""
    sharded = {DistributedType.FSDP, DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM}
    state = getattr(args.distributed_state, "distributed_type", None)
    if args.fsdp or args.deepspeed_plugin or args.parallelism_config or state in sharded:
        raise ValueError(
            "FSDP, DeepSpeed and tensor or context parallelism are not supported: the loss needs the whole head on "
            "every process. Use plain data parallelism (accelerate launch --multi_gpu), with activation "
            "checkpointing if memory is short."
        )
    if args.world_size > 1 and (
        not args.accelerator_config.even_batches or args.train_sampling_strategy == "batch_rebalance"
    ):
        raise ValueError(
            "Pairs span all processes, which needs batches of equal size. Leave even_batches on, and choose another "
            "train_sampling_strategy than batch_rebalance."
        )


def repo_id_of(args: TrainingArguments) -> str:
    return args.hub_model_id or Path(args.output_dir).absolute().name


class StatefulLossTrainer(BatchSplittingTrainer):
    """Keeps `loss_modules` with each checkpoint, resumes from the last whole one, and stops a diverged run.

    The loss is not part of the model, whose buffers the first process would overwrite on the others.
    """

    # `compute_loss` returns a mean, whether or not the model accepts `num_items_in_batch`.
    loss_is_scaled_for_ga = False
    _label_columns: list[str] | None

    def __init__(self, model: nn.Module | None, args: TrainingArguments, *others: Any, **options: Any) -> None:
        refuse_sharding(args)
        if args.n_gpu > 1:
            warnings.warn(
                f"Training on 1 of {args.n_gpu} GPUs: nn.DataParallel cannot hand over embeddings. To use all, start "
                "with `accelerate launch --multi_gpu`.",
                stacklevel=3,
            )
            args._n_gpu = 1
        self.loss_modules = nn.ModuleDict()
        self.train_collator: Callable | None = None
        self.train_sampler: Sampler | None = None
        self.data_signature: dict[str, Any] = {}
        self.given_rows: SeenRows | None = None  # what it learns from, where a workflow knows that better
        self._own_rows = SeenRows()
        self._checkpoints_to_keep = args.save_total_limit
        if args.push_to_hub and (args.hub_revision or args.hub_strategy in ("checkpoint", "all_checkpoints")):
            raise ValueError(
                "Only the model is uploaded, to the main branch: checkpoints hold local paths and embeddings of "
                "training rows. Leave out hub_revision and hub_strategy."
            )
        super().__init__(model, args, *others, **options)
        without_hub_kernels(self.model)
        if args.world_size > 1 and not is_shared(Path(args.output_dir)):
            args.save_on_each_node = True
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise ValueError(
                "Accelerate is configured for FSDP or DeepSpeed, which are not supported. Use --multi_gpu."
            )

    def _install_collators(
        self, processor: Any, label_columns: list[str] | None, augment: str, **train_options: Any
    ) -> None:
        """Batch raw or ready rows. `train_options` are fields of the training `Collator`."""
        plain = augmenting = None
        if processor is not None:
            plain, augmenting = Preprocessor(processor), Preprocessor(processor, augment)
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        collator = Collator(model_input_names(self.model), plain, label_columns)
        self.data_collator: Callable = collator
        self.train_collator = replace(collator, preprocessor=augmenting, seed=seed, **train_options)
        self.add_callback(EpochClock(self.train_collator))

    def _loss_signature(self) -> dict[str, Any]:
        """The settings that a resumed run must share with its checkpoint."""
        return {}

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, *others: Any, **options: Any) -> Any:
        """As `Trainer.train`; `resume_from_checkpoint=True` passes over a checkpoint that a crash cut short."""
        checkpoint = resume_from_checkpoint or None
        if checkpoint is True:
            checkpoint = checkpoints.last_common_checkpoint(self.args.output_dir)
            if checkpoint is None:
                raise ValueError(f"{self.args.output_dir} holds no whole checkpoint to resume from. Start afresh.")
        checkpoint = None if checkpoint is None else str(checkpoint)
        with stopping_together() if self.args.world_size > 1 else nullcontext():
            if checkpoint and not checkpoints.is_whole(checkpoint):
                raise ValueError(
                    f"{checkpoint} is not a whole checkpoint. Resume with True to take the last whole one."
                )
            if checkpoint:
                checkpoints.check_loss_state(self._loss_signature() | self.data_signature, checkpoint)
        if self.given_rows is None:
            self._own_rows = self._rows_to_learn(checkpoint)
            if self.model_init is None:
                self.model.seen_rows = learnt_by(self.model) + self._own_rows
        if self.args.world_size > 1:
            refuse_mismatch(self._shared_facts(checkpoint))
        saves = self.args.should_save and self.args.save_strategy != "no"
        with writing_to(Path(self.args.output_dir)) if saves else nullcontext():
            # Trainer's own rotation would also delete a user's folders, such as checkpoint-2-best.
            self._checkpoints_to_keep, self.args.save_total_limit = self.args.save_total_limit, None
            try:
                output = super().train(checkpoint, *others, **options)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                reads_images = getattr(self.model, "main_input_name", None) != "input_ids"
                raise ValueError(advice_on_memory(self.args, self._most_rows, reads_images)) from error
            finally:
                self.args.save_total_limit = self._checkpoints_to_keep
            if self._checkpoints_to_keep == 1 and (best := self.state.best_model_checkpoint):
                self._rotate(Path(best).parent, {Path(best)})
        if getattr(getattr(self.train_collator, "preprocessor", None), "has_truncated", False):
            warnings.warn("Some texts were longer than the model takes, and were cut in training.", stacklevel=2)
        self._stop_if_diverged()
        return output

    def _shared_facts(self, checkpoint: str | None) -> dict[str, Any]:
        rows = self._own_rows if self.given_rows is None else self.given_rows
        return {
            "the number of training rows": len(self.train_dataset) if isinstance(self.train_dataset, Sized) else None,
            "the digest of the rows that train": rows.digest(in_order=True),
            "the checkpoint to resume": checkpoint and Path(checkpoint).name,
            **{name: getattr(self.args, name) for name in _SHARED_ARGUMENTS},
            **self._loss_signature(),
        }

    def _rows_to_learn(self, checkpoint: str | None) -> SeenRows:
        rows = rows_of(self.train_dataset, "train", self._label_columns)
        stops_early = any(isinstance(one, EarlyStoppingCallback) for one in self.callback_handler.callbacks)
        if self.eval_dataset is not None and (self.args.load_best_model_at_end or stops_early or self.model_init):
            rows += rows_of(self.eval_dataset, "validation", self._label_columns)
        return rows + learnt_at(checkpoint) if checkpoint else rows

    def _learnt_rows(self) -> SeenRows:
        return learnt_by(self.model).distinct() if self.given_rows is None else self.given_rows

    def call_model_init(self, trial: Any = None) -> nn.Module:
        without_hub_kernels(model := super().call_model_init(trial))
        model.seen_rows = learnt_by(model) + self._own_rows
        return model

    def _stop_if_diverged(self) -> None:
        faults = [tensor.isnan().any() for tensor in self.model.state_dict().values() if tensor.is_floating_point()]
        if torch.stack([*faults, *(weight.isinf().any() for weight in self.model.parameters())]).any():
            raise self._diverged("weights")

    def _diverged(self, what: str) -> ValueError:
        return ValueError(
            f"Training diverged: by step {self.state.global_step} the model's {what} are no longer finite. Lower "
            "learning_rate, set max_grad_norm, or use bf16 in place of fp16."
        )

    @contextmanager
    def _batching(self, collator: Callable, drop_last: bool) -> Iterator[None]:
        """Only training augments, and only training may drop a last batch."""
        before = self.data_collator, self.args.dataloader_drop_last
        self.data_collator, self.args.dataloader_drop_last = collator, drop_last
        try:
            yield
        finally:
            self.data_collator, self.args.dataloader_drop_last = before

    def get_train_dataloader(self) -> DataLoader:
        # Batch normalisation cannot train on a single row. `auto_find_batch_size` changes only the private size.
        rows = len(self.train_dataset) if isinstance(self.train_dataset, Sized) else 0
        is_filled_up = self.args.world_size > 1
        drop_last = self.args.dataloader_drop_last or (
            rows > 1 and rows % self._train_batch_size == 1 and not is_filled_up
        )
        with self._batching(self.train_collator or self.data_collator, drop_last):
            return super().get_train_dataloader()

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        if not (eval_dataset is None or isinstance(eval_dataset, str) or eval_dataset is self.eval_dataset):
            # With persistent workers, Trainer would hand back its loader of the usual rows.
            with self._batching(self.data_collator, False):
                return super().get_test_dataloader(undecoded(eval_dataset))
        with self._batching(self.data_collator, False):
            return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader:
        """Unlike evaluation, prediction also takes rows without labels."""
        collator = self.data_collator
        with self._batching(
            replace(collator, needs_labels=False) if isinstance(collator, Collator) else collator, False
        ):
            return super().get_test_dataloader(undecoded(test_dataset))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """A checkpoint starts with this call, and gets the loss's state and the record of rows with it."""
        self._stop_if_diverged()
        folder = Path(output_dir or self.args.output_dir)
        if self.args.should_save:
            folder.mkdir(parents=True, exist_ok=True)
            if is_checkpoint := _internal_call and output_dir is not None:
                (folder / TRAINER_STATE_NAME).unlink(missing_ok=True)  # one that is written over must not look whole
            (folder / SEEN_FILE).write_bytes(self._learnt_rows().to_bytes())
            if is_checkpoint and not self.args.save_only_model:
                checkpoints.save_loss_state(self.loss_modules, self._loss_signature() | self.data_signature, folder)
        token, self.args.hub_token = self.args.hub_token, None  # the arguments are pickled beside the weights
        # transformers saves a model on the first process only, even with `save_on_each_node`.
        model: Any = self.model
        model.should_save_on_this_rank = bool
        try:
            with quiet():
                super().save_model(output_dir, _internal_call=True)
        finally:
            del model.should_save_on_this_rank
            self.args.hub_token = token
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub("Model save")

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card_options: Any,
    ) -> str | None:
        """Upload the model as an export without thresholds, and no file of `output_dir`. Returns the repository's URL.

        A new repository is private, unless `private` or `hub_private_repo` is False. The upload always blocks.
        """
        if revision or self.args.hub_revision:
            raise ValueError("An export is pushed to the main branch. Leave out the revision.")
        if not self.is_world_process_zero():
            return None
        options = {"token": token or self.args.hub_token, "commit_message": commit_message}
        options["private"] = self.args.hub_private_repo if private is None else private
        with tempfile.TemporaryDirectory() as folder:
            self._export().save_pretrained(folder)
            return push_folder(folder, repo_id_of(self.args), **options)

    def _export(self) -> Exported:
        """A copy of the model as it would be published."""
        raise NotImplementedError

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        """Fail now if a push would be refused. The repository is created by the first one."""
        self.push_in_progress = None
        if self.is_world_process_zero():
            private = self.args.hub_private_repo if private is None else private
            self.hub_model_id = check_credentials(repo_id_of(self.args), token or self.args.hub_token, private=private)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self.args.hub_strategy != "end":
            self.push_to_hub(f"Training in progress, step {self.state.global_step}")

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        super()._save_checkpoint(model, trial)
        folder, best = Path(self._get_output_dir(trial)), self.state.best_model_checkpoint
        self._rotate(folder, {folder / f"checkpoint-{self.state.global_step}", *([Path(best)] if best else [])})

    def _rotate(self, folder: Path, protected: set[Path]) -> None:
        """Delete the oldest checkpoints that this package wrote, down to `save_total_limit`."""
        if self.args.should_save and (limit := self._checkpoints_to_keep or 0) > 0:
            own = [one for one in checkpoints.list_checkpoints(folder) if checkpoints.is_ours(one)]
            others = [one for one in own if one not in protected]
            for one in others[: max(0, len(own) - limit)]:
                checkpoints.remove_checkpoint(one)

    def _get_train_sampler(self, train_dataset: Any = None) -> Sampler | None:
        return self.train_sampler if self.train_sampler is not None else super()._get_train_sampler(train_dataset)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()  # the file that marks the checkpoint whole comes next

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if not self._load_pretrained(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        checkpoints.load_loss_state(self.loss_modules, resume_from_checkpoint)

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()
        best = self.state.best_model_checkpoint
        if not self._load_pretrained(best):
            super()._load_best_model()
        if not self.args.save_only_model:
            checkpoints.load_loss_state(self.loss_modules, best)
        self.accelerator.wait_for_everyone()  # the first process may now delete checkpoints

    def _load_pretrained(self, checkpoint: str) -> bool:
        """`Trainer` skips weights that are saved under other names (ViT, DINOv2); `from_pretrained` maps them."""
        if not isinstance(self.model, PreTrainedModel):
            return False
        with quiet():
            if has_adapters(self.model):
                load_adapter_weights(self.model, checkpoint)
            else:
                self.model.load_state_dict(type(self.model).from_pretrained(checkpoint, **NO_HUB_CODE).state_dict())
        return True
