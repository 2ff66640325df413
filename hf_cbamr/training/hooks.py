"""A `Trainer` for losses with state. Every private method of `Trainer` that the package overrides is here."""

import warnings
from collections.abc import Sized
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, Sampler
from transformers import EarlyStoppingCallback, PreTrainedModel, TrainingArguments
from transformers.optimization import GreedyLR
from transformers.trainer import TRAINER_STATE_NAME

from ..artifacts.push import surviving_failed_push
from ..artifacts.staging import SEEN_FILE
from ..artifacts.writing import writing_to
from ..memory import is_out_of_memory
from ..models.devices import without_hub_kernels
from ..models.lora import complete_adapter_file, has_adapters, load_adapter_weights
from ..models.plain import quiet, storable
from ..models.processes import is_shared, refuse_mismatch, stopping_together
from ..provenance.history import learnt_at, learnt_by, rows_of
from ..provenance.seen import SeenRows
from . import checkpoints
from .batch_splitting import BatchSplittingTrainer, advice_on_memory
from .defaults import loss_beside
from .inspection import undecoded
from .overriding import overriding
from .parallel import refuse_sharding, shared_arguments
from .uploading import UploadingTrainer


class StatefulLossTrainer(BatchSplittingTrainer, UploadingTrainer):
    """Keeps `loss_modules` with each checkpoint, resumes from the last whole one, and stops a diverged run.

    The loss is not part of the model, whose buffers the first process would overwrite on the others.
    """

    _label_columns: list[str] | None
    lr_scheduler: Any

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
        self.train_sampler: Sampler | None = None
        self.data_signature: dict[str, Any] = {}
        self.given_rows: SeenRows | None = None  # what it learns from, where a workflow knows that better
        self._own_rows = SeenRows()
        self._checkpoints_to_keep = args.save_total_limit
        super().__init__(model, args, *others, **options)
        without_hub_kernels(self.model)
        if args.world_size > 1 and not is_shared(Path(args.output_dir)):
            args.save_on_each_node = True
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise ValueError(
                "Accelerate is configured for FSDP or DeepSpeed, which are not supported. Use --multi_gpu."
            )

    def _loss_signature(self) -> dict[str, Any]:
        """The settings that a resumed run must share with its checkpoint."""
        return {}

    def _begin_run(self) -> None:
        """Called when the model and the arguments of a run are final, and before any checkpoint is loaded."""

    def _describe_saved_model(self, folder: Path) -> None:
        """Add what else is needed to open the weights in `folder`."""

    def train(
        self,
        resume_from_checkpoint: str | Path | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> Any:
        """As `Trainer.train`; `resume_from_checkpoint=True` passes over a checkpoint that a crash cut short."""
        checkpoint = self._checkpoint_to_resume(resume_from_checkpoint)
        if self.given_rows is None:
            self._own_rows = self._rows_to_learn(checkpoint)
            if self.model_init is None:
                self.model.seen_rows = learnt_by(self.model) + self._own_rows
        if self.args.world_size > 1:
            refuse_mismatch(self._shared_facts(checkpoint))
        self._checkpoints_to_keep = self.args.save_total_limit
        with ExitStack() as run:
            if self.args.should_save and self.args.save_strategy != "no":
                run.enter_context(writing_to(Path(self.args.output_dir)))
            # Trainer's own rotation would also delete a user's folders, such as checkpoint-2-best.
            run.enter_context(overriding(self.args, save_total_limit=None))
            run.callback(self._stop_workers)
            try:
                output = super().train(checkpoint, trial, ignore_keys_for_eval)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                reads_images = self.model.main_input_name != "input_ids"
                raise ValueError(advice_on_memory(self.args, self._most_rows, reads_images)) from error
            best = self.state.best_model_checkpoint
            if self._checkpoints_to_keep == 1 and best:
                self._rotate(Path(best).parent, {Path(best)})
        self._stop_if_diverged()
        return output

    def _checkpoint_to_resume(self, wanted: str | Path | bool | None) -> str | None:
        if wanted is True:
            wanted = checkpoints.last_common_checkpoint(self.args.output_dir)
            if wanted is None:
                raise ValueError(f"{self.args.output_dir} holds no whole checkpoint to resume from. Start afresh.")
        checkpoint = str(wanted) if wanted else None
        with stopping_together() if self.args.world_size > 1 else nullcontext():
            if checkpoint:
                self._check_checkpoint(checkpoint)
        return checkpoint

    def _check_checkpoint(self, checkpoint: str) -> None:
        if not checkpoints.is_whole(checkpoint):
            raise ValueError(f"{checkpoint} is not a whole checkpoint. Resume with True to take the last whole one.")
        # A workflow must know that its rows are those of the checkpoint, and only the loss's file says so.
        if self.data_signature or checkpoints.has_loss_state(checkpoint):
            checkpoints.check_loss_state(self._loss_signature() | self.data_signature, checkpoint)

    def _stop_workers(self) -> None:
        """Accelerate keeps each loader with its persistent workers. One that is used again starts new ones."""
        for prepared in self.accelerator._dataloaders:
            loader = prepared.base_dataloader
            if loader._iterator is not None:
                loader._iterator._shutdown_workers()
                loader._iterator = None

    def _shared_facts(self, checkpoint: str | None) -> dict[str, Any]:
        rows = self._own_rows if self.given_rows is None else self.given_rows
        return {
            "the number of training rows": len(self.train_dataset) if isinstance(self.train_dataset, Sized) else None,
            "the digest of the rows that train": rows.digest(in_order=True),
            "the checkpoint to resume": checkpoint and Path(checkpoint).name,
            **shared_arguments(self.args),
            **self._loss_signature(),
        }

    def _rows_to_learn(self, checkpoint: str | None) -> SeenRows:
        rows = rows_of(undecoded(self.train_dataset), "train", self._label_columns)
        stops_early = any(isinstance(one, EarlyStoppingCallback) for one in self.callback_handler.callbacks)
        if self.eval_dataset is not None and (self.args.load_best_model_at_end or stops_early or self.model_init):
            rows += rows_of(undecoded(self.eval_dataset), "validation", self._label_columns)
        return rows + learnt_at(checkpoint) if checkpoint else rows

    def _learnt_rows(self) -> SeenRows:
        return learnt_by(self.model).distinct() if self.given_rows is None else self.given_rows

    def call_model_init(self, trial: Any = None) -> nn.Module:
        model = super().call_model_init(trial)
        without_hub_kernels(model)
        model.seen_rows = learnt_by(model) + self._own_rows
        return model

    def _stop_if_diverged(self) -> None:
        tensors = self.model.state_dict().values()
        faults = [tensor.isnan().any() for tensor in tensors if tensor.is_floating_point()]
        faults += [weight.isinf().any() for weight in self.model.parameters()]  # a mask among the buffers may be so
        if torch.stack(faults).any():
            raise self._diverged("weights")

    def _diverged(self, what: str) -> ValueError:
        return ValueError(
            f"Training diverged: by step {self.state.global_step} the model's {what} are no longer finite. Lower "
            "learning_rate, set max_grad_norm, or use bf16 in place of fp16."
        )

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """A checkpoint starts with this call, and gets the loss's state and the record of rows with it."""
        self._stop_if_diverged()
        folder = Path(output_dir or self.args.output_dir)
        is_checkpoint = _internal_call and output_dir is not None
        if self.args.should_save:
            folder.mkdir(parents=True, exist_ok=True)
            if is_checkpoint:
                (folder / TRAINER_STATE_NAME).unlink(missing_ok=True)  # one that is written over must not look whole
            (folder / SEEN_FILE).write_bytes(self._learnt_rows().to_bytes())
            if is_checkpoint and not self.args.save_only_model:
                checkpoints.save_loss_state(self.loss_modules, self._loss_signature() | self.data_signature, folder)
        with (
            overriding(self.args, hub_token=None),  # the arguments are pickled beside the weights
            # transformers saves a model on the first process only, even with `save_on_each_node`.
            overriding(self.model, should_save_on_this_rank=bool),
            storable(self.model),
            quiet(),
        ):
            super().save_model(output_dir, _internal_call=True)
        if self.args.should_save and has_adapters(self.model):
            complete_adapter_file(self.model, folder)
        elif self.args.should_save:
            self._describe_saved_model(folder)
        if self.args.push_to_hub and not _internal_call:
            with surviving_failed_push():
                self.push_to_hub("Model save")

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self.args.hub_strategy != "end":
            with surviving_failed_push():
                self.push_to_hub(f"Training in progress, step {self.state.global_step}")

    def _hp_search_setup(self, trial: Any) -> None:
        """Every run passes through here. A search changes the arguments only after `model_init`."""
        super()._hp_search_setup(trial)
        self._begin_run()

    def _init_training_state(self, *others: Any, **options: Any) -> Any:
        progress = super()._init_training_state(*others, **options)
        if self.state.best_metric is not None and self.args.metric_for_best_model is not None:
            checkpoints.update_best(self.state, self.args)
        return progress

    def _evaluate(self, trial: Any, ignore_keys_for_eval: list[str] | None, skip_scheduler: bool = False) -> Any:
        """A scheduler that waits for a minimum follows the loss, as it would without our default metric."""
        scheduler = self.lr_scheduler
        seeks_minimum = isinstance(scheduler, ReduceLROnPlateau | GreedyLR) and scheduler.mode == "min"
        if skip_scheduler or not (seeks_minimum and self._chooses_by_recall()):
            return super()._evaluate(trial, ignore_keys_for_eval, skip_scheduler)
        metrics = super()._evaluate(trial, ignore_keys_for_eval, skip_scheduler=True)
        scheduler.step(metrics[f"eval_{loss_beside(self.args.metric_for_best_model)}"])
        return metrics

    def _chooses_by_recall(self) -> bool:
        """Whether the recall chooses the checkpoint, and the user did not ask for that."""
        return False

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        super()._save_checkpoint(model, trial)
        folder = Path(self._get_output_dir(trial))
        protected = {folder / f"checkpoint-{self.state.global_step}"}
        if self.state.best_model_checkpoint:
            protected.add(Path(self.state.best_model_checkpoint))
        self._rotate(folder, protected)

    def _rotate(self, folder: Path, protected: set[Path]) -> None:
        """Delete the oldest checkpoints that this package wrote, down to `save_total_limit`."""
        limit = self._checkpoints_to_keep or 0
        if self.args.should_save and limit > 0:
            own = [one for one in checkpoints.list_checkpoints(folder) if checkpoints.is_ours(one)]
            others = [one for one in own if one not in protected]
            for one in others[: max(0, len(own) - limit)]:
                checkpoints.remove_checkpoint(one)

    def _get_dataloader(self, *others: Any, **options: Any) -> DataLoader:
        """Trainer reuses only the training loader and those with a key. Any other's workers must end with its pass."""
        is_reused = bool(options.get("is_training") or options.get("dataloader_key"))
        with overriding(self.args, dataloader_persistent_workers=self.args.dataloader_persistent_workers and is_reused):
            return super()._get_dataloader(*others, **options)

    def _get_train_sampler(self, train_dataset: Any = None) -> Sampler | None:
        return self.train_sampler if self.train_sampler is not None else super()._get_train_sampler(train_dataset)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()  # the file that marks the checkpoint whole comes next

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if not self._load_weights(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        if checkpoints.has_loss_state(resume_from_checkpoint):
            checkpoints.load_loss_state(self.loss_modules, resume_from_checkpoint)
        elif self.loss_modules.state_dict():
            warnings.warn(f"{resume_from_checkpoint} has no state of the loss, so that starts afresh.", stacklevel=2)

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()
        best = self.state.best_model_checkpoint
        if not self._load_weights(best):
            super()._load_best_model()
        if checkpoints.has_loss_state(best):
            checkpoints.load_loss_state(self.loss_modules, best)
        self.accelerator.wait_for_everyone()  # the first process may now delete checkpoints

    def _load_weights(self, checkpoint: str) -> bool:
        """Load what `Trainer` would get wrong. False if the checkpoint is one for `Trainer` itself."""
        if has_adapters(self.model):
            load_adapter_weights(self.model, checkpoint)
            return True
        if isinstance(self.model, PreTrainedModel):
            checkpoints.load_renamed_weights(self.model, checkpoint)
            return True
        return False
