"""What both trainers share: any model, and any of a stock `Trainer`'s functions, around a loss of our own."""

import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, TrainingArguments
from transformers.trainer_pt_utils import LabelSmoother

from ..models.adapter import ModelAdapter
from ..models.layer_edits import edited_layers
from ..models.lora import has_adapters, merged_copy
from ..models.plain import MODEL_TYPES, auto_class_of, is_timm_model, modality_of_config
from ..models.timm_edits import rebuilt
from ..provenance.history import learnt_by
from .collating import CollatingTrainer
from .collator import has_labels, own_randomness
from .defaults import first_set_metric
from .evaluation import Evaluation, OutputView, with_own_metrics
from .inspection import first_set, undecoded
from .overriding import overriding
from .saved_config import write_config
from .setup import compiled_in_place


class AdaptedTrainer(CollatingTrainer):
    """It learns its inputs and labels from the first rows that it meets, which may be those of `predict`."""

    def __init__(self, model: nn.Module | None, args: TrainingArguments, *others: Any, **options: Any) -> None:
        self._first_rows: Any = None
        self._knows_labels = False
        self._scales_own_loss = False
        with overriding(args, label_smoothing_factor=0.0):  # for which Trainer would read a config that timm's lack
            super().__init__(compiled_in_place(model), args, *others, **options)
        if args.label_smoothing_factor:
            self.label_smoother = LabelSmoother(args.label_smoothing_factor)
        if self.train_dataset is not None or self.eval_dataset is not None:
            self._get_ready()

    # What a trainer must say about its task.

    def _inspect(self, dataset: Any) -> None:
        """Read what the loss needs to know of the labels."""

    def _prepare_loss(self) -> None:
        """Bring `loss_modules` up to date with the model and the arguments."""
        raise NotImplementedError

    def _own_loss(self, model: nn.Module, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The loss, and the model's outputs."""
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
                if self.model_init is None:  # it may be an average of the trained model, and know the same rows
                    self.model.seen_rows = learnt_by(self.model) + learnt_by(self._adapter.model)
                self._attach_model()
            if not self._knows_labels and (needs_labels or self._are_labelled(dataset)):
                self._inspect(undecoded(dataset))
                self._knows_labels = True
            if self._knows_labels:
                self._prepare_loss()

    def _attach_model(self) -> None:
        model: Any = self.model.to(self.args.device)
        if not hasattr(model, "main_input_name"):  # by which Trainer finds the inputs in a batch
            model.main_input_name = next(iter(self._example))
        self._adapter = ModelAdapter(model, send_to_device(self._example, self.args.device))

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
        was_always_zero = output.training_loss == 0 and output.global_step > 0 and not resume_from_checkpoint
        if was_always_zero and self._forms_pairs():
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
        self._update_train_collator()
        self._warn_if_not_exportable()

    def _warn_if_not_exportable(self) -> None:
        """An edited model trains as any other. The user should hear of its limit before the time is spent."""
        model = self.model
        if is_timm_model(model):
            try:
                rebuilt(merged_copy(model) if has_adapters(model) else model, self._processor)
            except ValueError as error:
                warnings.warn(f"This model will train, but cannot be exported. {error}", stacklevel=2)
        elif isinstance(model, PreTrainedModel) and not has_adapters(model):
            is_known = model.config.model_type in MODEL_TYPES[modality_of_config(model.config)]
            edited = edited_layers(model, auto_class_of(model.config)) if is_known else []
            if edited:
                warnings.warn(
                    f"The model's config does not record the edits to {', '.join(edited[:3])}. It will train, but if "
                    "they change its scores, its export cannot be saved.",
                    stacklevel=2,
                )

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Our losses are means. Where `Trainer` leaves it to `compute_loss` to scale for accumulation, that does so."""
        is_left_to_us = self.loss_is_scaled_for_ga
        if is_left_to_us is None:
            is_left_to_us = self.model_accepts_loss_kwargs and num_items_in_batch is not None
        with overriding(self, _scales_own_loss=is_left_to_us):
            return super().training_step(model, inputs, num_items_in_batch)

    def _has_users_scale(self) -> bool:
        is_overridden = type(self).compute_loss is not AdaptedTrainer.compute_loss
        return super()._has_users_scale() or (is_overridden and self._scales_own_loss)

    def hyperparameter_search(
        self,
        hp_space: Any = None,
        compute_objective: Any = None,
        n_trials: int = 20,
        direction: Any = None,
        *others: Any,
        **options: Any,
    ) -> Any:
        """Search as `Trainer.hyperparameter_search` does, by default for the highest TPR at `target_fpr`.

        Args:
            hp_space: A function from a trial to the values of some training arguments, the objective's among them.
            compute_objective: A function from an evaluation's metrics to the number to optimise.
            n_trials: The number of runs. Each starts from the trainer's `model_init`.
            direction: "maximize" or "minimize". The latter, without `compute_objective`, minimises the loss.
            *others: The other arguments of `Trainer.hyperparameter_search`, by position.
            **options: Its other arguments, and those of the backend.

        Returns:
            The best run, with its `objective` and `hyperparameters`.

        Examples:
            ```python
            best = trainer.hyperparameter_search(lambda trial: {"sigma": trial.suggest_float("sigma", 0.1, 1)})
            ```
        """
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
            if self._scales_own_loss:
                loss = loss / self.current_gradient_accumulation_steps
            return (loss, {"logits": logits}) if return_outputs else loss
        named = self._model_inputs(inputs)
        if len(named) == 1:
            named = {self._input_names[0]: next(iter(named.values()))}
        labelled = named | {"labels": self._given_labels_in(inputs)}
        loss, outputs = super().compute_loss(model, labelled, True, num_items_in_batch)
        if isinstance(outputs, Tensor):
            outputs = {"logits": outputs}
        elif isinstance(outputs, tuple):
            outputs = {"logits": outputs[0]}
        return (loss, outputs) if return_outputs else loss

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
            labelled = {**inputs, "labels": self._given_labels_in(inputs)}
            return super().prediction_step(model, labelled, prediction_loss_only, ignore_keys)
        with torch.no_grad():
            logits, _ = self._adapter(model, send_to_device(self._model_inputs(inputs), self.args.device))
        return None, logits, None

    def _exported_model(self) -> tuple[Any, Any]:
        """A copy of the model as a plain checkpoint that knows the rows which it has learnt, and its processor."""
        self._get_ready()
        self._stop_if_diverged()
        if not self.is_in_train:
            self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
        model, processor = self._adapter.export(self._processor, self._output_names())
        model.seen_rows = self._learnt_rows()
        return model.to(self.args.device), processor

    def _describe_saved_model(self, folder: Path) -> None:
        if self._knows_labels:
            write_config(self.model, self._processor, self._output_names(), folder)
