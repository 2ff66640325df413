"""Go on when a batch does not fit in memory, by running it in parts."""

import gc
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments

from ..memory import is_out_of_memory
from .overriding import overriding

_LEAST_ROWS = 2  # for batch normalisation, and for a pair


class BatchSplittingTrainer(Trainer):
    """The parts' gradients add up, so the steps and the schedule stay as they are. Pairs form within each part."""

    current_gradient_accumulation_steps: float
    _most_rows: int | None = None

    def training_step(self, model: nn.Module, inputs: Mapping[str, Any], num_items_in_batch: Any = None) -> Tensor:
        step = super().training_step
        # Other processes would wait for a step that this one has given up, and a user's loss has its own scale.
        if self.args.world_size > 1 or self._has_users_scale():
            return step(model, inputs, num_items_in_batch)
        accumulated = self.current_gradient_accumulation_steps

        def weighted_step(part: Mapping[str, Any]) -> Tensor:
            divisor = accumulated * count_rows(inputs) / count_rows(part)
            with overriding(self, current_gradient_accumulation_steps=divisor):
                return step(model, part, num_items_in_batch)

        return torch.stack(self._in_parts(weighted_step, inputs)).sum(0)

    def _has_users_scale(self) -> bool:
        return self.compute_loss_func is not None

    def prediction_step(
        self, model: nn.Module, inputs: Mapping[str, Any], prediction_loss_only: bool, ignore_keys: Any = None
    ) -> Any:
        step = super().prediction_step
        results = self._in_parts(lambda part: step(model, part, prediction_loss_only, ignore_keys), inputs)
        if len(results) == 1:
            return results[0]
        losses, logits, labels = zip(*results, strict=True)
        if prediction_loss_only:
            return torch.stack(losses).mean(), None, None
        return torch.stack(losses).mean(), torch.cat(logits), torch.cat(labels)

    def _in_parts(self, run: Callable[[Mapping[str, Any]], Any], inputs: Mapping[str, Any]) -> list[Any]:
        rows = count_rows(inputs)
        most_parts = max(1, rows // _LEAST_ROWS)
        while True:
            count = min(math.ceil(rows / (self._most_rows or rows)), most_parts)
            try:
                return [run(part) for part in _split(inputs, count)]
            except Exception as error:
                can_split = all(isinstance(one, Tensor) and one.shape[:1] == (rows,) for one in inputs.values())
                is_ours = can_split and not self.args.auto_find_batch_size
                if not (is_out_of_memory(error) and is_ours) or count == most_parts:
                    raise
            self._most_rows = max(_LEAST_ROWS, math.ceil(rows / (2 * count)))
            warnings.warn(f"The memory ran out, so batches now run in parts of {self._most_rows} rows.", stacklevel=2)
            if self.model.training:
                self.model.zero_grad()  # the failed pass may have left half a gradient
            gc.collect()


def _split(inputs: Mapping[str, Any], count: int) -> list[Mapping[str, Any]]:
    if count == 1:
        return [inputs]
    parts = zip(*(values.tensor_split(count) for values in inputs.values()), strict=True)
    return [dict(zip(inputs, part, strict=True)) for part in parts]


def count_rows(inputs: Mapping[str, Any]) -> int:
    return next((len(values) for values in inputs.values() if isinstance(values, Tensor) and values.ndim), 1)


def advice_on_memory(args: TrainingArguments, most_rows: int | None, reads_images: bool) -> str:
    """Only what is not in use already."""
    rows = most_rows or args.per_device_train_batch_size
    ways = []
    if rows >= 2 * _LEAST_ROWS:
        ways.append(
            f"--per_device_train_batch_size {rows // 2} "
            f"--gradient_accumulation_steps {2 * args.gradient_accumulation_steps}"
        )
    if args.device.type != "cpu" and args.mixed_precision == "no":
        ways.append("--bf16 or --fp16")
    if not args.activation_checkpointing:
        ways.append("--activation_checkpointing")
    if reads_images:
        ways.append("a lower --image_size")
    ways += ["fewer --trainable_blocks", "or a smaller --model"]
    return f"The device {args.device} ran out of memory at {rows} rows per batch. Try {'; '.join(ways)}."
