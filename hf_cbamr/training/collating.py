"""A `Trainer` that batches whatever rows a user has, with its own collator or with theirs."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import TrainingArguments

from ..losses.cuts import has_column_per_class
from ..models.preprocessing import Preprocessor
from .batch_splitting import count_rows
from .collator import (
    GROUPS,
    PIXELS,
    Collator,
    EpochClock,
    UsersCollator,
    find_label_column,
    has_labels,
    model_input_names,
    takes_any_input,
    used_columns,
)
from .hooks import StatefulLossTrainer
from .inspection import example_batch, undecoded
from .overriding import overriding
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


class CollatingTrainer(StatefulLossTrainer):
    """Only training augments, and only training may drop a last batch."""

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
        self.train_collator: Callable | None = None
        super().__init__(model, args, data_collator, train_dataset, eval_dataset, processing_class, *others, **options)
        self.label_names = ["labels"]
        self._own_collator = self.data_collator if data_collator is None else None
        self._processor = named_processor(processing_class, data_collator, self.model)
        self._has_named_processor = self._processor is not None
        if self._processor is None:
            self._processor = own_processor

    def _input_settings(self, dataset: Any) -> InputSettings:
        raise NotImplementedError

    def _forms_pairs(self) -> bool:
        raise NotImplementedError

    def _get_ready(self, rows: Any = None, *, needs_labels: bool = True) -> None:
        """Called before each loader is made, with its rows."""
        raise NotImplementedError

    def _prepare_inputs_like(self, dataset: Any) -> None:
        settings = self._input_settings(dataset)
        self._group_column = settings.group_column
        self._takes_any_input = takes_any_input(self.model)
        self._processor = prepare_processor(
            self._processor,
            self.model,
            undecoded(dataset),
            self._label_columns,
            settings.pixel_window,
            may_uncrop=self._collates_itself(),
        )
        # A `forward` of only **kwargs takes what the processor gives.
        of_processor = [PIXELS] if self._processor is None else list(self._processor.model_input_names)
        self._input_names = model_input_names(self.model) or of_processor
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

    def _update_train_collator(self) -> None:
        """A search may have changed the augmentation or the seed."""
        if isinstance(self.train_collator, Collator):
            self.train_collator.preprocessor = self._preprocessor(self._input_settings(self.train_dataset).augment)
            self.train_collator.seed = data_seed(self.args)

    def _has_cut_texts(self) -> bool:
        preprocessor = self.train_collator.preprocessor if isinstance(self.train_collator, Collator) else None
        return preprocessor is not None and preprocessor.modality == "text" and bool(preprocessor.has_truncated)

    def _example_batch(self, dataset: Any) -> dict[str, Tensor]:
        return example_batch(self._loadable(dataset), self._batcher(self.data_collator, needs_labels=False))

    def _are_labelled(self, dataset: Any) -> bool:
        return has_labels(list(self._example_batch(dataset)), self._label_columns)

    def _model_inputs(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A model that saw the labels would take its task for regression."""
        names = [name for name in batch if name not in (GROUPS, TEACHER_COLUMN)]
        names = [name for name in names if not has_labels([name], self._label_columns)]
        taken = [name for name in names if name in self._input_names or name == PIXELS]
        if taken and (self._collates_itself() or not self._takes_any_input):
            names = taken
        return {name: batch[name] for name in names}

    def _given_labels_in(self, batch: Mapping[str, Tensor]) -> Tensor:
        """As the collator made them, for the user's own functions."""
        return batch[find_label_column(list(batch), self._label_columns)]

    def _labels_in(self, batch: Mapping[str, Tensor]) -> Tensor:
        """Class indices, or soft labels with a column for each class."""
        labels = self._given_labels_in(batch)
        if has_column_per_class(labels):
            return labels
        if labels.is_floating_point() and labels.frac().any():
            raise ValueError(
                "The labels hold fractions, which name no class. Give class indices, or soft labels with a column for "
                "each class."
            )
        return labels.flatten().long()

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

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        """A stream does not tell beforehand that it ends in a single row."""
        if not isinstance(self.train_dataset, Sized) and self._drops_single_row():
            epoch_iterator = (batch for batch in epoch_iterator if count_rows(batch) > 1)
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def _ends_in_useless_row(self) -> bool:
        if not isinstance(self.train_dataset, Sized):
            return False
        rows = len(self.train_dataset)
        return rows > 1 and rows % self._train_batch_size == 1 and self._drops_single_row()

    def _drops_single_row(self) -> bool:
        """A last batch of one row holds no pair, and batch normalisation cannot train on it."""
        # Several processes fill their batches up. `auto_find_batch_size` changes the private size.
        if self.args.world_size > 1 or self._train_batch_size == 1:
            return False
        has_batch_norm = any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in self.model.modules())
        return has_batch_norm or self._forms_pairs()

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
