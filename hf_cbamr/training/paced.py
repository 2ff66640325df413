"""A training that ends on time: its learning rate follows the clock, or the steps if they run out first."""

import time
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from tqdm.auto import tqdm
from transformers import PrinterCallback, ProgressCallback, TrainerCallback

from .trainer import CBAMRTrainer

_WARM_UP, _SECONDS_BETWEEN_SAVES = 0.1, 120


class _Schedule:
    """The factor of the learning rate. `LambdaLR` keeps these attributes with each checkpoint."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.progress, self.stride = seconds, 0.0, 1e-3

    def __call__(self, step: int) -> float:
        return max(0.0, min((self.progress + self.stride) / _WARM_UP, (1 - self.progress) / (1 - _WARM_UP)))


class _Pace(TrainerCallback):
    def __init__(self, schedule: _Schedule) -> None:
        self.schedule = schedule

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stepped = self._saved = time.monotonic()
        layout = "Training: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        self._bar = tqdm(total=1, initial=self.schedule.progress, bar_format=layout, delay=2, leave=False, disable=None)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        now, schedule = time.monotonic(), self.schedule
        schedule.stride = max((now - self._stepped) / schedule.seconds, 1 / state.max_steps)
        schedule.progress, self._stepped = min(1, schedule.progress + schedule.stride), now
        self._bar.set_postfix_str(f"epoch {state.epoch:.1f}", refresh=False)
        self._bar.update(schedule.progress - self._bar.n)
        control.should_training_stop |= schedule.progress >= 1
        if now - self._saved > _SECONDS_BETWEEN_SAVES and not control.should_training_stop:
            control.should_save, self._saved = True, now

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._bar.close()


class PacedTrainer(CBAMRTrainer):
    """Trains for at most `seconds`, also across an interruption, behind one progress bar."""

    def __init__(self, *others: Any, seconds: float, **options: Any) -> None:
        super().__init__(*others, **options)
        self._schedule = _Schedule(seconds)
        self.add_callback(_Pace(self._schedule))
        self.remove_callback(PrinterCallback)
        self.remove_callback(ProgressCallback)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        self.lr_scheduler = LambdaLR(optimizer or self.optimizer, self._schedule)
        return self.lr_scheduler
