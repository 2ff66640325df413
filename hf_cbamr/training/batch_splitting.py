"""Go on when a batch does not fit in memory, by running it in parts."""

import gc
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments

from ..memory import is_out_of_memory

_LEAST_ROWS = 2  # for batch normalisation, and for a pair


class BatchSplittingTrainer(Trainer):
    """The parts' gradients add up, so the steps and the schedule stay as they are. Pairs form within each part."""

    current_gradient_accumulation_steps: float
    _most_rows: int | None = None

    def training_step(self, model: nn.Module, inputs: Mapping[str, Any], *others: Any, **options: Any) -> Tensor:
        step, accumulated = super().training_step, self.current_gradient_accumulation_steps

        def weighted(part: Mapping[str, Any]) -> Tensor:
            self.current_gradient_accumulation_steps = accumulated * _rows_of(inputs) / _rows_of(part)
            return step(model, part, *others, **options)

        try:
            # The other processes would wait for a step that this one has given up.
            losses = self._in_parts(weighted, inputs) if self.args.world_size == 1 else [step(model, inputs, *others)]
        finally:
            self.current_gradient_accumulation_steps = accumulated
        return sum(losses[1:], losses[0])

    def prediction_step(self, model: nn.Module, inputs: Mapping[str, Any], *others: Any, **options: Any) -> Any:
        step = super().prediction_step
        if len(results := self._in_parts(lambda part: step(model, part, *others, **options), inputs)) == 1:
            return results[0]
        losses, *rows = zip(*results, strict=True)
        return torch.stack(losses).mean(), *(None if parts[0] is None else torch.cat(parts) for parts in rows)

    def _in_parts(self, run: Callable[[Mapping[str, Any]], Any], inputs: Mapping[str, Any]) -> list[Any]:
        rows = _rows_of(inputs)
        while True:
            count = min(-(-rows // (self._most_rows or rows)), max(1, rows // _LEAST_ROWS))
            try:
                if count == 1:
                    return [run(inputs)]
                parts = zip(*(values.tensor_split(count) for values in inputs.values()), strict=True)
                return [run(dict(zip(inputs, part, strict=True))) for part in parts]
            except Exception as error:
                can_split = all(isinstance(one, Tensor) and one.shape[:1] == (rows,) for one in inputs.values())
                is_ours = can_split and not self.args.auto_find_batch_size
                if not (is_out_of_memory(error) and is_ours) or count >= rows // _LEAST_ROWS:
                    raise
            self._most_rows = max(_LEAST_ROWS, -(-rows // (2 * count)))
            warnings.warn(f"The memory ran out, so batches now run in parts of {self._most_rows} rows.", stacklevel=2)
            if self.model.training:
                self.model.zero_grad()  # the failed pass may have left half a gradient
            gc.collect()


def _rows_of(inputs: Mapping[str, Any]) -> int:
    return next((len(values) for values in inputs.values() if isinstance(values, Tensor) and values.ndim), 1)


def advice_on_memory(args: TrainingArguments, most_rows: int | None, reads_images: bool) -> str:
    """Only what is not in use already."""
    rows, ways = most_rows or args.per_device_train_batch_size, []
    if rows >= 2 * _LEAST_ROWS:
        ways.append(
            f"--per_device_train_batch_size {rows // 2} "
            f"--gradient_accumulation_steps {2 * args.gradient_accumulation_steps}"
        )
    ways += ["--bf16 or --fp16"] * (args.device.type != "cpu" and args.mixed_precision == "no")
    ways += ["--activation_checkpointing"] * (not args.activation_checkpointing)
    ways += ["a lower --image_size"] * reads_images + ["fewer --trainable_blocks", "or a smaller --model"]
    return f"The device {args.device} ran out of memory at {rows} rows per batch. Try {'; '.join(ways)}."
