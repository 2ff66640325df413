"""Find the best step of a ladder that fits the time and the memory, from real training steps on this machine."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from datasets import Dataset

from ...data.splits import modality_of_data
from ...memory import is_out_of_memory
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

_STEP_IN_FORWARDS, _TRAINER_OVERHEAD, _MOST_TRIALS, _ROWS_TO_SCORE = 3, 1.05, 4, 6
_WORTH_TIMING = 1.5  # times the seconds that are left, by a guess from another ladder
_SECONDS_TO_FINISH, _SECONDS_PER_ROW_TO_FINISH = 15.0, 0.002
# A step of a ladder fits if training can meet this many rows, within the least and the most epochs.
_ENOUGH_TRAINING = {"image": (8000, 1.3, 5), "text": (5000, 1, 3)}
# Beyond these epochs, more time does not help. Without augmentation, overfitting starts sooner.
_MOST_EPOCHS = {"light": 15, "none": 4}
# With more rows, the frozen blocks' outputs are remembered, which saves more than augmentation gains.
_MOST_ROWS_TO_AUGMENT = 3000
_RATE_FOR_ONE_BLOCK, _MOST_RATE_FOR_BLOCKS, _LEAST_STEPS = 4e-4, 2e-4, 8


class Speed(NamedTuple):
    """Seconds per row: to read it, to score it, and to train on it."""

    reading: float
    forward: float
    step: float
    bf16: bool = False


class Timed(NamedTuple):
    candidate: Candidate
    speed: Speed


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
        timed, is_optional = dict[Candidate, Speed](), known is not None

        def guess(slack: float = 1) -> Candidate | None:
            speeds = {one: timed.get(one) or self._scaled(known, one) for one in ladder if known}
            fitting = [one for one, speed in speeds.items() if self.needs(one, speed) <= slack * seconds]
            return fitting[-1] if fitting else None if is_optional else ladder[0]

        trying = guess() or guess(_WORTH_TIMING)
        while trying and trying not in timed and len(timed) < _MOST_TRIALS:
            if speed := self._time(trying, is_optional=is_optional or trying != ladder[0]):
                timed[trying], known = speed, Timed(trying, speed)
            else:
                ladder = ladder[: ladder.index(trying)]
            trying = guess()
        ladder = [one for one in ladder if one in timed]
        return Timed(best, timed[best]) if (best := guess()) else None

    def needs(self, candidate: Candidate, speed: Speed) -> float:
        """The seconds for enough training, and for all that surrounds it."""
        rows, least, most = _ENOUGH_TRAINING[modality_of_data(self.train)]
        return self.seconds(candidate, speed, np.clip(rows, least * len(self.train), most * len(self.train)))

    def seconds(self, candidate: Candidate, speed: Speed, visits: float) -> float:
        """For a fit whose training meets so many rows."""
        count, scoring = len(self.train), (speed.reading + speed.forward) / num_processes()
        finishing = _SECONDS_TO_FINISH + self.held_out * (
            _SECONDS_PER_ROW_TO_FINISH + scoring * (1 + self.spec.recipe.mirror)
        )
        if candidate.blocks == 0:
            return finishing + count * scoring
        checked = min(count / LEAST_FOLDS, MOST_CHECKED_ROWS)
        scored = rows_for_head(count, candidate.blocks, visits) + (1 + len(CHECKS)) * checked
        reading = 0 if self.spec.args.dataloader_num_workers else speed.reading
        return finishing + scored * scoring + visits * (speed.step + reading) * _TRAINER_OVERHEAD / num_processes()

    def settings(self, candidate: Candidate, speed: Speed | None = None, seconds: float = 0) -> dict[str, Any]:
        """Those that make a fit of the candidate, and with its `speed` one that takes so many `seconds`."""
        backbone, size, depth, blocks = candidate
        chosen: dict[str, Any] = {"model": backbone.name, "image_size": size, "depth": depth, "frozen": blocks == 0}
        chosen["trainable_blocks"] = blocks or None
        if blocks == 0:
            return chosen
        is_remembered = blocks is not ALL and self.spec.args.device.type == "cpu"
        augments = modality_of_data(self.train) == "image" and not (
            is_remembered and len(self.train) > _MOST_ROWS_TO_AUGMENT
        )
        rate = max(min(_RATE_FOR_ONE_BLOCK / (blocks or np.inf), _MOST_RATE_FOR_BLOCKS), backbone.learning_rate)
        open_ones: dict[str, Any] = {"learning_rate": rate, "augment": "light" if augments else "none"}
        if speed:
            args, epochs = self.spec.args, self.given.get("num_train_epochs", _MOST_EPOCHS[open_ones["augment"]])
            batch = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
            steps = np.unique(np.geomspace(1, max(1, epochs * len(self.train) / batch), 400).round().astype(int))
            affordable = [int(one) for one in steps if self.seconds(candidate, speed, one * batch) <= seconds]
            open_ones["max_steps"] = max([*affordable, int(min(_LEAST_STEPS, steps[-1]))])
            open_ones |= {"bf16": True} if speed.bf16 else {}
        return chosen | {name: value for name, value in open_ones.items() if name not in self.given}

    def _scaled(self, known: Timed, other: Candidate) -> Speed:
        (forward, step), (other_forward, other_step) = self._work(known.candidate), self._work(other)
        speed = known.speed._replace(forward=known.speed.forward * other_forward / forward)
        return speed._replace(step=other_step * (known.speed.step / step if step else known.speed.forward / forward))

    def _work(self, candidate: Candidate) -> tuple[float, float]:
        """That of scoring a row and of training on it, in a ladder's own unit."""
        backbone, size, depth, blocks = candidate
        block, depth = backbone.cost * ((size or USUAL_SIZE) / USUAL_SIZE) ** 2, depth or backbone.num_blocks
        trained = depth if blocks is ALL else blocks
        is_remembered = self.settings(candidate).get("augment") != "light" and self.spec.args.device.type == "cpu"
        return block * depth, block * (
            _STEP_IN_FORWARDS * trained + (depth - trained) * (trained and not is_remembered)
        )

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
        return None if None in speeds else max(filter(None, speeds), key=lambda one: one.forward + one.step)

    @property
    def _may_choose_bf16(self) -> bool:
        return has_bf16_units(self.spec.args) and not self.given.keys() & {"bf16", "fp16"}


def time_steps(spec: FitSpec, rows: Dataset, tries_bf16: bool) -> Speed:
    """Score a real batch and train on it, at the size and in the precision of the run."""
    (model, processor), args, recipe = build(spec, rows), spec.args, spec.recipe
    scorer, size = ModelScorer(model, processor), args.per_device_train_batch_size
    is_on_cpu = args.device.type == "cpu"  # where a few rows are scored about as fast as many
    sample = spread(rows, size if scorer.modality == "image" else 16 * size).with_format("arrow")[:].to_pylist()
    start = time.perf_counter()
    prepared = [scorer.prepare(row if scorer.takes_pairs else row[scorer.modality]) for row in sample]
    reading = (time.perf_counter() - start) / len(sample) / scorer.num_workers
    if scorer.modality == "text":  # Batches hold texts of like length, so one of the mean length stands for all.
        mean = np.mean([len("".join(one)) for one in prepared])
        prepared = sorted(prepared, key=lambda one: abs(len("".join(one)) - mean))[:size]
    scored = prepared[: _ROWS_TO_SCORE if is_on_cpu and scorer.modality == "image" else None]
    forward = _fastest(lambda: scorer(scored)) / len(scored)
    if recipe.frozen:
        return Speed(reading, forward, 0)
    batch = {name: values.to(args.device) for name, values in Preprocessor(processor).batch(prepared).items()}
    with only_last_blocks(model.train(), recipe.trainable_blocks, repeats=args.augment == "none"):
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(weights, lr=0, fused=args.device.type in ("cpu", "cuda"))

        def step(precision: str) -> None:
            with torch.autocast(
                args.device.type, torch.half if precision == "fp16" else torch.bfloat16, precision != "no"
            ):
                model(**batch).logits.float().square().mean().backward()
            torch.nn.utils.clip_grad_norm_(weights, 1).item()  # which also waits for the device
            optimizer.step()
            optimizer.zero_grad()

        usual = _fastest(lambda: step(args.mixed_precision))
        in_bf16 = _fastest(lambda: step("bf16")) if tries_bf16 else np.inf
    return Speed(reading, forward, min(usual, in_bf16) / len(prepared), bool(in_bf16 < usual))


def _fastest(action: Any) -> float:
    """The first call warms up. Quick ones are repeated, as one may meet a busy moment."""
    times = list[float]()
    while len(times) < 2 or (len(times) < 6 and sum(times) < 0.5):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return min(times)


def spread(rows: Dataset, count: int) -> Dataset:
    return rows.select(np.unique(np.linspace(0, len(rows) - 1, count).astype(int)))
