"""What both trainers share: any model, any rows and any of a stock `Trainer`'s functions, around a loss of our own."""

import warnings
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import TrainingArguments
from transformers.trainer_pt_utils import LabelSmoother

from ..models.adapter import ModelAdapter
from ..models.plain import is_timm_model
from ..models.preprocessing import Preprocessor
from .collator import (
    GROUPS,
    PIXELS,
    Collator,
    EpochClock,
    UsersCollator,
    find_label_column,
    has_labels,
    model_input_names,
    own_randomness,
    takes_any_input,
    used_columns,
)
from .defaults import first_set_metric
from .evaluation import Evaluation, OutputView, with_own_metrics
from .hooks import StatefulLossTrainer
from .inspection import example_batch, first_set, undecoded
from .overriding import overriding
from .saved_config import write_config
from .setup import named_processor, prepare_processor
from .teacher import TEACHER_COLUMN


@dataclass(frozen=True)
class InputSettings:
    """How a trainer's own collator prepares rows."""

    augment: str
    pixel_window: list[float] | None = None
    group_column: str | None = None
    groups: Sequence[Any] = ()


def data_seed(args: TrainingArguments) -> int:
    return args.seed if args.data_seed is None else args.data_seed


class AdaptedTrainer(StatefulLossTrainer):
    """It learns its inputs and labels from the first rows that it meets, which may be those of `predict`."""

    data_collator: Callable
    processing_class: Any

    def __init__(
        self,
        model: nn.Module | None,
        args: TrainingArguments,
        data_collator: Callable | None,
        train_dataset: Any,
        eval_dataset: Any,
        processing_class: Any,
        *others: Any,
        own_processor: Any = None,
        **options: Any,
    ) -> None:
        self._label_columns = args.label_names
        self._first_rows: Any = None
        self._knows_labels = False
        self.train_collator: Callable | None = None
        with overriding(args, label_smoothing_factor=0.0):  # for which Trainer would read a config that timm's lack
            super().__init__(
                model, args, data_collator, train_dataset, eval_dataset, processing_class, *others, **options
            )
        if args.label_smoothing_factor:
            self.label_smoother = LabelSmoother(args.label_smoothing_factor)
        self.label_names = ["labels"]
        self._own_collator = self.data_collator if data_collator is None else None
        self._processor = named_processor(processing_class, data_collator, self.model)
        self._has_named_processor = self._processor is not None
        if self._processor is None:
            self._processor = own_processor
        if train_dataset is not None or eval_dataset is not None:
            self._get_ready()

    # What a trainer must say about its task.

    def _input_settings(self, dataset: Any) -> InputSettings:
        raise NotImplementedError

    def _inspect(self, dataset: Any) -> None:
        """Read what the loss needs to know of the labels."""

    def _prepare_loss(self) -> None:
        """Bring `loss_modules` up to date with the model and the arguments."""
        raise NotImplementedError

    def _own_loss(self, model: nn.Module, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The loss, and the model's outputs."""
        raise NotImplementedError

    def _forms_pairs(self) -> bool:
        raise NotImplementedError

    def _metrics(self, outputs: Tensor, labels: np.ndarray) -> dict[str, float]:
        raise NotImplementedError

    def _recall_key(self) -> str:
        raise NotImplementedError

    def _output_names(self) -> list[str]:
        raise NotImplementedError

    def _output_view(self) -> OutputView:
        return OutputView()

    # Getting ready.

    def _get_ready(self, rows: Any = None, *, needs_labels: bool = True) -> None:
        """Set up what is missing, and what a new model or new arguments have outdated."""
        dataset = first_set(self.train_dataset, self.eval_dataset, rows, self._first_rows)
        if dataset is None:
            raise ValueError("The trainer has seen no rows yet. Give it a train_dataset or an eval_dataset.")
        with own_randomness():  # so that dropout draws as it would in a stock Trainer
            if self._first_rows is None:
                self._prepare_inputs_like(dataset)
                self._attach_model()
                self._first_rows = dataset
            elif self._adapter.model is not self.model:
                self._attach_model()
            if not self._knows_labels and (needs_labels or self._are_labelled(dataset)):
                self._inspect(undecoded(dataset))
                self._knows_labels = True
            if self._knows_labels:
                self._prepare_loss()

    def _prepare_inputs_like(self, dataset: Any) -> None:
        settings = self._input_settings(dataset)
        self._group_column = settings.group_column
        self._input_names = model_input_names(self.model)
        self._takes_any_input = takes_any_input(self.model)
        self._processor = prepare_processor(
            self._processor,
            self.model,
            undecoded(dataset),
            self._label_columns,
            settings.pixel_window,
            may_uncrop=self._collates_itself(),
        )
        self.processing_class = self._processor
        self.callback_handler.processing_class = self._processor
        if self._collates_itself():
            self._install_collators(settings)
        self._example = self._model_inputs(self._example_batch(dataset))

    def _install_collators(self, settings: InputSettings) -> None:
        keeps_numbers = not self.args.remove_unused_columns
        collator = Collator(self._input_names, self._preprocessor(), self._label_columns, keeps_numbers=keeps_numbers)
        self.data_collator = collator
        self._own_collator = collator
        self.train_collator = replace(
            collator,
            preprocessor=self._preprocessor(settings.augment),
            seed=data_seed(self.args),
            group_column=settings.group_column,
            group_codes={group: code for code, group in enumerate(settings.groups)},
        )
        self.add_callback(EpochClock(self.train_collator))

    def _preprocessor(self, augment: str | None = None) -> Preprocessor | None:
        return None if self._processor is None else Preprocessor(self._processor, augment)

    def _attach_model(self) -> None:
        model: Any = self.model.to(self.args.device)
        if not hasattr(model, "main_input_name"):  # by which Trainer finds the inputs in a batch
            model.main_input_name = next(iter(self._example))
        self._adapter = ModelAdapter(model, send_to_device(self._example, self.args.device))

    def _example_batch(self, dataset: Any) -> dict[str, Tensor]:
        return example_batch(self._loadable(dataset), self._batcher(self.data_collator, needs_labels=False))

    def _are_labelled(self, dataset: Any) -> bool:
        return has_labels(list(self._example_batch(dataset)), self._label_columns)

    # Training.

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, ignore_keys_for_eval: Any = None) -> Any:
        if self.train_dataset is None:
            raise ValueError("Training needs a train_dataset.")
        if self.model is not None:  # a search drops each trial's
            self._get_ready()
        self._timm_recomputes = self.args.activation_checkpointing and is_timm_model(self._adapter.model)
        with ExitStack() as run:
            if self._timm_recomputes:  # Trainer would call a method that only transformers' models have
                run.enter_context(overriding(self.args, activation_checkpointing=False))
            output = super().train(resume_from_checkpoint, trial, ignore_keys_for_eval)
        if self._forms_pairs() and output.training_loss == 0 and output.global_step and not resume_from_checkpoint:
            raise ValueError(
                "The loss was 0 at every step, so nothing was learnt: no batch held a pair to rank. Shuffle the rows, "
                "or raise per_device_train_batch_size."
            )
        if self._has_cut_texts():
            warnings.warn("Some texts were longer than the model takes, and were cut in training.", stacklevel=2)
        return output

    def _begin_run(self) -> None:
        self._get_ready()
        if self._timm_recomputes:
            self.model.set_grad_checkpointing(True)
        if isinstance(self.train_collator, Collator):
            self.train_collator.preprocessor = self._preprocessor(self._input_settings(self.train_dataset).augment)
            self.train_collator.seed = data_seed(self.args)

    def _has_cut_texts(self) -> bool:
        preprocessor = self.train_collator.preprocessor if isinstance(self.train_collator, Collator) else None
        return preprocessor is not None and preprocessor.modality == "text" and bool(preprocessor.has_truncated)

    def hyperparameter_search(
        self,
        hp_space: Any = None,
        compute_objective: Any = None,
        n_trials: int = 20,
        direction: Any = None,
        *others: Any,
        **options: Any,
    ) -> Any:
        """As `Trainer`'s. Without an objective, it maximises the TPR at `target_fpr`, or else minimises the loss."""
        if compute_objective is None and direction == "minimize":
            compute_objective = itemgetter(f"eval_{first_set_metric('loss', self.eval_dataset)}")
        elif compute_objective is None:
            compute_objective = self._recall_in
            direction = direction or "maximize"
        return super().hyperparameter_search(
            hp_space, compute_objective, n_trials, direction or "minimize", *others, **options
        )

    def _recall_in(self, metrics: dict[str, float]) -> float:
        return metrics[f"eval_{first_set_metric(self._recall_key(), self.eval_dataset)}"]

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Mapping[str, Tensor],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """The objective over the batches of all processes, or the user's `compute_loss_func`."""
        if self.compute_loss_func is None:
            loss, logits = self._own_loss(model, inputs)
            return (loss, {"logits": logits}) if return_outputs else loss
        named = self._model_inputs(inputs)
        if len(named) == 1 and self._input_names:
            named = {self._input_names[0]: next(iter(named.values()))}
        loss, outputs = super().compute_loss(
            model, named | {"labels": self._labels_in(inputs)}, True, num_items_in_batch
        )
        if isinstance(outputs, Tensor):
            outputs = {"logits": outputs}
        elif isinstance(outputs, tuple):
            outputs = {"logits": outputs[0]}
        return (loss, outputs) if return_outputs else loss

    @property
    def loss_is_scaled_for_ga(self) -> bool:
        """Our losses are means, whether or not the model accepts `num_items_in_batch`. A user's scales itself."""
        return self.compute_loss_func is not None

    def _model_inputs(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A model that saw the labels would take its task for regression."""
        names = [name for name in batch if name not in (GROUPS, TEACHER_COLUMN)]
        names = [name for name in names if not has_labels([name], self._label_columns)]
        taken = [name for name in names if name in self._input_names or name == PIXELS]
        if taken and (self._collates_itself() or not self._takes_any_input):
            names = taken
        return {name: batch[name] for name in names}

    def _labels_in(self, batch: Mapping[str, Tensor]) -> Tensor:
        """Class indices, or soft labels with a column for each class."""
        labels = batch[find_label_column(list(batch), self._label_columns)]
        is_soft = labels.ndim == 2 and labels.shape[1] > 1
        return labels if is_soft else labels.flatten().long()

    # Batching.

    def _collates_itself(self) -> bool:
        return self.data_collator is self._own_collator

    def _loadable(self, dataset: Any) -> Any:
        """Our collator decodes images itself. A user's gets them as the data set gives them."""
        return undecoded(dataset) if self._collates_itself() else dataset

    def _batcher(self, collator: Callable, *, needs_labels: bool = True) -> Callable:
        if isinstance(collator, Collator):
            return collator if needs_labels else replace(collator, needs_labels=False)
        kept = None
        if self.args.remove_unused_columns:
            kept = used_columns(self._input_names, [*(self._label_columns or ()), self._group_column])
        return UsersCollator(collator, self._input_names, kept)

    def _batching(self, collator: Callable, *, drop_last: bool = False, **datasets: Any) -> AbstractContextManager:
        """Trainer's own removal of columns would take away those that a transform or a collator reads."""
        stack = ExitStack()
        loadable = {name: self._loadable(dataset) for name, dataset in datasets.items()}
        stack.enter_context(overriding(self, data_collator=collator, **loadable))
        stack.enter_context(overriding(self.args, dataloader_drop_last=drop_last, remove_unused_columns=False))
        return stack

    def get_train_dataloader(self) -> DataLoader:
        self._get_ready()
        is_replaced = self._own_collator is not None and not self._collates_itself()
        collator = self.data_collator if is_replaced or self.train_collator is None else self.train_collator
        drop_last = self.args.dataloader_drop_last or self._ends_in_useless_row()
        with self._batching(self._batcher(collator), drop_last=drop_last, train_dataset=self.train_dataset):
            return super().get_train_dataloader()

    def _ends_in_useless_row(self) -> bool:
        """A last batch of one row holds no pair, and batch normalisation cannot train on it."""
        if self.args.world_size > 1 or not isinstance(self.train_dataset, Sized):  # processes fill their batches up
            return False
        rows = len(self.train_dataset)
        is_single = rows > 1 and rows % self._train_batch_size == 1  # `auto_find_batch_size` changes the private size
        has_batch_norm = any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in self.model.modules())
        return is_single and (has_batch_norm or self._forms_pairs())

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        is_own = eval_dataset is None or isinstance(eval_dataset, str) or eval_dataset is self.eval_dataset
        self._get_ready(None if is_own else eval_dataset)
        if is_own:
            name = eval_dataset if isinstance(eval_dataset, str) else None
            with self._batching(self._batcher(self.data_collator), eval_dataset=self.eval_dataset):
                return super().get_eval_dataloader(name)
        # With persistent workers, Trainer would hand back its loader of the usual rows.
        return self._loader_of(eval_dataset, needs_labels=True)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader:
        """Unlike evaluation, prediction also takes rows without labels."""
        self._get_ready(test_dataset, needs_labels=False)
        return self._loader_of(test_dataset, needs_labels=False)

    def _loader_of(self, dataset: Any, *, needs_labels: bool) -> DataLoader:
        rows = self._loadable(dataset)
        with self._batching(self._batcher(self.data_collator, needs_labels=needs_labels)):
            return super().get_test_dataloader(rows)

    # Evaluating and saving.

    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """As `Trainer`'s, with our metrics beside the user's."""
        self._get_ready(dataloader.dataset, needs_labels=False)
        if self.compute_metrics is None:
            prediction_loss_only = None  # `evaluate` asks for it only because it sees no metrics
        evaluation = Evaluation(self, self._output_view(), lambda: self._diverged("outputs"))
        with overriding(
            self,
            preprocess_logits_for_metrics=evaluation.preprocess_logits_for_metrics,
            compute_metrics=evaluation.compute_metrics,
        ):
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        rows = evaluation.rows()
        if rows is None:
            return output
        return output._replace(metrics=with_own_metrics(output.metrics, self._metrics(*rows), metric_key_prefix))

    def prediction_step(
        self, model: nn.Module, inputs: Mapping[str, Any], prediction_loss_only: bool, ignore_keys: Any = None
    ) -> Any:
        if has_labels(list(inputs), self._label_columns):
            labelled = {**inputs, "labels": self._labels_in(inputs)}
            return super().prediction_step(model, labelled, prediction_loss_only, ignore_keys)
        with torch.no_grad():
            logits, _ = self._adapter(model, send_to_device(self._model_inputs(inputs), self.args.device))
        return None, logits, None

    def _describe_saved_model(self, folder: Path) -> None:
        if self._knows_labels:
            write_config(self.model, self._processor, self._output_names(), folder)
