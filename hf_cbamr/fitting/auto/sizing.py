"""Find the best step of a ladder that fits the time and the memory, from real training steps on this machine."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from datasets import Dataset

from ...data.splits import modality_of_data
from ...memory import is_out_of_memory
from ...modalities.modality import IMAGE, TEXT
from ...models.devices import has_bf16_units
from ...models.preprocessing import Preprocessor
from ...models.processes import gather, num_processes
from ...scorers.torch_scorer import ModelScorer
from ...training.last_blocks import only_last_blocks
from ...training.watched import CHECKS
from ..options import FitSpec
from .candidates import ALL, USUAL_SIZE, Candidate
from .final_fit import LEAST_FOLDS, MOST_CHECKED_ROWS, build, rows_for_head

logger = logging.getLogger(__name__)

_STEP_IN_FORWARDS = 3
_TRAINER_OVERHEAD = 1.05
_MOST_TRIALS = 4
_ROWS_TO_SCORE = 6
_WORTH_TIMING = 1.5  # times the seconds that are left, by a guess from another ladder
_SECONDS_TO_FINISH = 15.0
_SECONDS_PER_ROW_TO_FINISH = 0.002
# A step of a ladder fits if training can meet this many rows, within the least and the most epochs.
_ENOUGH_TRAINING = {"image": (8000, 1.3, 5), "text": (5000, 1, 3)}
# Beyond these epochs, more time does not help. Without augmentation, overfitting starts sooner.
_MOST_EPOCHS = {"light": 15, "none": 4}
# With more rows, the frozen blocks' outputs are remembered, which saves more than augmentation gains.
_MOST_ROWS_TO_AUGMENT = 3000
_RATE_FOR_ONE_BLOCK = 4e-4
_MOST_RATE_FOR_BLOCKS = 2e-4
_LEAST_STEPS = 8


class Speed(NamedTuple):
    """Seconds per row: to read it, to score it, and to train on it."""

    reading: float
    forward: float
    step: float
    bf16: bool = False


class Timed(NamedTuple):
    candidate: Candidate
    speed: Speed


class _Work(NamedTuple):
    """That of scoring a row and of training on it, in a ladder's own unit."""

    forward: float
    step: float


@dataclass
class Sizing:
    """`spec` holds the user's settings, which are those that are `given`. `held_out` rows will have to be scored."""

    train: Dataset
    held_out: int
    spec: FitSpec
    given: Mapping[str, Any]
    lacks_a_model: bool = False

    def climb(self, ladder: list[Candidate], seconds: float, known: Timed | None = None) -> Timed | None:
        """Guess from one timing which step fits, time that step, and guess again.

        With a `known` timing of another ladder, none may fit. Without one, the first step always serves.
        """
        is_optional = known is not None
        timed: dict[Candidate, Speed] = {}

        def best_within(limit: float) -> Candidate | None:
            if known is not None:
                for candidate in reversed(ladder):
                    speed = timed.get(candidate) or self._scaled(known, candidate)
                    if self.needs(candidate, speed) <= limit:
                        return candidate
            return None if is_optional else ladder[0]

        trying = best_within(seconds) or best_within(_WORTH_TIMING * seconds)
        while trying and trying not in timed and len(timed) < _MOST_TRIALS:
            speed = self._time(trying, is_optional=is_optional or trying != ladder[0])
            if speed:
                timed[trying] = speed
                known = Timed(trying, speed)
            else:
                ladder = ladder[: ladder.index(trying)]
            trying = best_within(seconds)
        ladder = [candidate for candidate in ladder if candidate in timed]
        best = best_within(seconds)
        return Timed(best, timed[best]) if best else None

    def needs(self, candidate: Candidate, speed: Speed) -> float:
        """The seconds for enough training, and for all that surrounds it."""
        rows, least, most = _ENOUGH_TRAINING[modality_of_data(self.train)]
        return self.seconds(candidate, speed, np.clip(rows, least * len(self.train), most * len(self.train)))

    def seconds(self, candidate: Candidate, speed: Speed, visits: float) -> float:
        """For a fit whose training meets so many rows."""
        count = len(self.train)
        scoring = (speed.reading + speed.forward) / num_processes()
        passes = 2 if self.spec.recipe.mirror else 1
        finishing = _SECONDS_TO_FINISH + self.held_out * (_SECONDS_PER_ROW_TO_FINISH + scoring * passes)
        if candidate.blocks == 0:
            return finishing + count * scoring
        checked = min(count / LEAST_FOLDS, MOST_CHECKED_ROWS)
        scored = rows_for_head(count, candidate.blocks, visits) + (1 + len(CHECKS)) * checked
        reading = 0 if self.spec.args.dataloader_num_workers else speed.reading
        return finishing + scored * scoring + visits * (speed.step + reading) * _TRAINER_OVERHEAD / num_processes()

    def settings(self, candidate: Candidate, speed: Speed | None = None, seconds: float = 0) -> dict[str, Any]:
        """Those that make a fit of the candidate, and with its `speed` one that takes so many `seconds`."""
        chosen: dict[str, Any] = {
            "model": candidate.backbone.name,
            "image_size": candidate.image_size,
            "depth": candidate.depth,
            "frozen": candidate.blocks == 0,
            "trainable_blocks": candidate.blocks or None,
        }
        if candidate.blocks == 0:
            return chosen
        augment = self._augment(candidate)
        defaults: dict[str, Any] = {"learning_rate": _learning_rate(candidate), "augment": augment}
        if speed:
            epochs = self.given.get("num_train_epochs", _MOST_EPOCHS[augment])
            defaults["max_steps"] = self._affordable_steps(candidate, speed, seconds, epochs)
            if speed.bf16:
                defaults["bf16"] = True
        return chosen | {name: value for name, value in defaults.items() if name not in self.given}

    def _augment(self, candidate: Candidate) -> str:
        is_remembered = candidate.blocks is not ALL and self.spec.args.device.type == "cpu"
        if modality_of_data(self.train) != "image" or (is_remembered and len(self.train) > _MOST_ROWS_TO_AUGMENT):
            return "none"
        return "light"

    def _affordable_steps(self, candidate: Candidate, speed: Speed, seconds: float, most_epochs: float) -> int:
        args = self.spec.args
        batch = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
        most_steps = max(1, most_epochs * len(self.train) / batch)
        choices = np.unique(np.geomspace(1, most_steps, 400).round().astype(int)).tolist()
        affordable = [steps for steps in choices if self.seconds(candidate, speed, steps * batch) <= seconds]
        return max([*affordable, min(_LEAST_STEPS, choices[-1])])

    def _scaled(self, known: Timed, other: Candidate) -> Speed:
        """A guess at the speed of `other`, in proportion to the work."""
        known_work = self._work(known.candidate)
        other_work = self._work(other)
        seconds_per_work = known.speed.forward / known_work.forward
        forward = other_work.forward * seconds_per_work
        if known_work.step:
            seconds_per_work = known.speed.step / known_work.step
        return known.speed._replace(forward=forward, step=other_work.step * seconds_per_work)

    def _work(self, candidate: Candidate) -> _Work:
        side = (candidate.image_size or USUAL_SIZE) / USUAL_SIZE
        per_block = candidate.backbone.cost * side**2
        depth = candidate.depth or candidate.backbone.num_blocks
        trained = depth if candidate.blocks is ALL else candidate.blocks
        is_remembered = self.settings(candidate).get("augment") != "light" and self.spec.args.device.type == "cpu"
        passes_in_step = _STEP_IN_FORWARDS * trained
        if trained and not is_remembered:
            passes_in_step += depth - trained
        return _Work(forward=per_block * depth, step=per_block * passes_in_step)

    def _time(self, candidate: Candidate, is_optional: bool) -> Speed | None:
        """The slowest process's speed. None if one of them cannot have the model, or lacks the memory for it."""
        speed = None
        try:
            speed = time_steps(self.spec.replace(**self.settings(candidate)), self.train, self._may_choose_bf16)
        except FileNotFoundError:
            if not is_optional:
                raise
            logger.warning("%s could not be downloaded, so the choice is made without it.", candidate.backbone.name)
            self.lacks_a_model = True
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if not is_optional:
                raise ValueError(
                    f"The memory does not suffice for {candidate}. Try a lower --per_device_train_batch_size, a lower "
                    "--image_size, a smaller --model, or --frozen."
                ) from error
            logger.info("The memory does not suffice for %s.", candidate)
        speeds = gather(speed)
        if None in speeds:
            return None
        return max(filter(None, speeds), key=lambda one: one.forward + one.step)

    @property
    def _may_choose_bf16(self) -> bool:
        return has_bf16_units(self.spec.args) and not self.given.keys() & {"bf16", "fp16"}


def _learning_rate(candidate: Candidate) -> float:
    """Fewer blocks bear a higher rate."""
    if not candidate.blocks:
        return candidate.backbone.learning_rate
    return max(min(_RATE_FOR_ONE_BLOCK / candidate.blocks, _MOST_RATE_FOR_BLOCKS), candidate.backbone.learning_rate)


def time_steps(spec: FitSpec, rows: Dataset, tries_bf16: bool) -> Speed:
    """Score a real batch and train on it, at the size and in the precision of the run."""
    model, processor = build(spec, rows)
    scorer = ModelScorer(model, processor)
    prepared, reading = _typical_batch(scorer, rows, spec.args.per_device_train_batch_size)
    scored = prepared
    if spec.args.device.type == "cpu" and scorer.modality == IMAGE:
        scored = prepared[:_ROWS_TO_SCORE]  # which are scored about as fast as many
    forward = _fastest(lambda: scorer(scored)) / len(scored)
    if spec.recipe.frozen:
        return Speed(reading, forward, 0)
    usual, in_bf16 = _time_training(model, Preprocessor(processor).batch(prepared), spec, tries_bf16)
    return Speed(reading, forward, min(usual, in_bf16) / len(prepared), bool(in_bf16 < usual))


def _typical_batch(scorer: ModelScorer, rows: Dataset, size: int) -> tuple[list[Any], float]:
    """Its prepared inputs, and the seconds that reading a row takes."""
    is_text = scorer.modality == TEXT
    sample = spread(rows, 16 * size if is_text else size).with_format("arrow")[:].to_pylist()
    start = time.perf_counter()
    prepared = [scorer.prepare(row if scorer.takes_pairs else row[scorer.modality]) for row in sample]
    reading = (time.perf_counter() - start) / len(sample) / scorer.num_workers
    if is_text:  # Batches hold texts of like length, so one of the mean length stands for all.
        mean = np.mean([len("".join(text)) for text in prepared])
        prepared = sorted(prepared, key=lambda text: abs(len("".join(text)) - mean))[:size]
    return prepared, reading


def _time_training(model: Any, batch: Mapping[str, Any], spec: FitSpec, tries_bf16: bool) -> tuple[float, float]:
    """The seconds of a step in the run's precision, and in bf16."""
    args = spec.args
    batch = {name: values.to(args.device) for name, values in batch.items()}
    with only_last_blocks(model.train(), spec.recipe.trainable_blocks, repeats=args.augment == "none"):
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(weights, lr=0, fused=args.device.type in ("cpu", "cuda"))

        def step(precision: str) -> None:
            dtype = torch.half if precision == "fp16" else torch.bfloat16
            with torch.autocast(args.device.type, dtype, enabled=precision != "no"):
                model(**batch).logits.float().square().mean().backward()
            torch.nn.utils.clip_grad_norm_(weights, 1).item()  # which also waits for the device
            optimizer.step()
            optimizer.zero_grad()

        usual = _fastest(lambda: step(args.mixed_precision))
        in_bf16 = _fastest(lambda: step("bf16")) if tries_bf16 else np.inf
    return usual, in_bf16


def _fastest(action: Callable[[], object]) -> float:
    """The first call warms up. Quick ones are repeated, as one may meet a busy moment."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 6 and sum(times) < 0.5):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return min(times)


def spread(rows: Dataset, count: int) -> Dataset:
    return rows.select(np.unique(np.linspace(0, len(rows) - 1, count).astype(int)))
