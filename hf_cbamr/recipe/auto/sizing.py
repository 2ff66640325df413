"""Time the machine, and choose the backbone, its depth, the input size and how many blocks to train."""

import logging
import math
import time
import warnings
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from datasets import Dataset
from sklearn.linear_model import RidgeCV
from sklearn.preprocessing import StandardScaler
from torch.nn import functional

from ...data.splits import modality_of_data, read_column
from ...inference.scorer import score_all
from ...inference.torch_scorer import ModelScorer
from ...models.blocks import can_be_cut, find_blocks
from ...models.forward import scoring
from ..options import FitSpec, RecipeArguments
from .backbones import FAMILIES, USUAL_SIZE, build, family_of, sizes_for

logger = logging.getLogger(__name__)

FEW_BLOCKS = 2
_TIMED_SIZE, _ROWS_TO_TIME, _TIMED_BATCH = 112, 32, 16
_STEP_IN_FORWARDS, _COST_EXPONENT = 3.3, 2.1
_SECONDS_TO_FINISH, _SECONDS_PER_ROW_TO_FINISH = 15.0, 0.002
_SHARE_FOR_PROBING, _LEAST_ROWS_TO_PROBE, _MOST_ROWS_TO_PROBE = 0.15, 100, 400
# The top stays if its probe's error is under this share of the middle's. With many rows, training makes up for more.
_CLEARLY_BETTER, _CLEARLY_BETTER_FOR_MANY, _MANY_ROWS = 0.85, 0.7, 5000
# The large model is downloaded and timed if a guess puts it within this multiple of the time left.
_LARGE_FACTOR, _WORTH_TIMING = 3.5, 1.5
# The rows that training should meet, and the least and most epochs that this may come to.
_ENOUGH_TRAINING = {"image": (8000, 1.5, 3.5), "text": (4000, 1.0, 3.0)}


@dataclass(frozen=True)
class Choice:
    """`depth` is None for a whole backbone. `blocks` is 0 to train the head alone, and None to train everything."""

    model: str
    image_size: int | None
    depth: int | None
    blocks: int | None

    def __str__(self) -> str:
        size = f" at {self.image_size} pixels" if self.image_size else ""
        depth = f", cut to {self.depth} blocks" if self.depth else ""
        trained = {0: "a head alone", None: "everything"}.get(self.blocks, f"the last {self.blocks} block(s)")
        return f"{self.model}{size}{depth}, training {trained}"


class Speed(NamedTuple):
    """Seconds per row."""

    reading: float
    forward: float


def time_model(model: Any, processor: Any, rows: Dataset) -> Speed:
    scorer, sample = ModelScorer(model, processor), _spread(rows, _ROWS_TO_TIME)
    items = sample.with_format("arrow")[:].to_pylist()
    start = time.perf_counter()
    prepared = [scorer.prepare(row if scorer.takes_pairs else row[scorer.modality]) for row in items]
    reading = (time.perf_counter() - start) / scorer.num_workers
    prepared.sort(key=len)  # as texts are batched
    times = []
    for _ in range(2):  # the first warms up, and either may meet a busy moment
        start = time.perf_counter()
        for first in range(0, len(prepared), _TIMED_BATCH):
            scorer(prepared[first : first + _TIMED_BATCH])
        times.append(time.perf_counter() - start)
    return Speed(reading / len(items), min(times) / len(items))


def seconds_to_finish(speed: Speed, held_out: int, recipe: RecipeArguments) -> float:
    """For scoring the held-out rows, setting thresholds and writing the evidence."""
    per_row = speed.reading + (1 + recipe.mirror) * speed.forward + _SECONDS_PER_ROW_TO_FINISH
    return _SECONDS_TO_FINISH + held_out * per_row


class Sizing:
    """Estimates each choice's time from a timing of the backbones."""

    def __init__(self, train: Dataset, held_out: int, spec: FitSpec, end: float) -> None:
        self.train, self.held_out, self.spec, self.end = train, held_out, spec, end
        self.recipe, self.args, self.lacks_a_model = (recipe := spec.recipe), spec.args, False
        sample = _spread(train, 200)
        models: tuple[str, str | None] = (recipe.model, None) if recipe.model else FAMILIES[family_of(sample)]
        self.small, self.large = models
        self.factor = _LARGE_FACTOR
        model, processor = build(self.small, None, None, spec, train)
        self.modality = modality_of_data(train)
        self.num_blocks, self.can_be_cut = len(find_blocks(model)), can_be_cut(model)
        self.sizes: list[int | None] = [None]
        if self.modality == "image":
            self.sizes = [recipe.image_size] if recipe.image_size else sizes_for(model, processor, sample)
        self.timed_size = min(self.sizes, key=lambda size: abs((size or 0) - _TIMED_SIZE))
        self.timed = build(self.small, self.timed_size, None, spec, train)
        self.speed = time_model(*self.timed, train)

    def choose(self) -> Choice:
        at = f" at {self.timed_size} pixels" if self.timed_size else ""
        logger.info("This machine scores %.3g rows a second with %s%s.", 1 / sum(self.speed), self.small, at)
        options = self._options(None)
        if self.modality == "image" and self.can_be_cut and not self._fits(options[-1]):
            options = self._options(self._depth())
        if any(one.model == self.large and self.seconds(one) < _WORTH_TIMING * self._left() for one in options):
            options = options if self._time_large() else self._options(options[0].depth)
        chosen = next((option for option in reversed(options) if self._fits(option)), options[0])
        if (needed := self.seconds(replace(chosen, blocks=0)) / 60) > (left := self._left() / 60):
            budget = self.recipe.time_budget or 0
            warnings.warn(
                f"This data needs more than {budget:g} minutes on this machine: about "
                f"{math.ceil(budget - left + needed)} to score every row once. The run goes on, for that long. "
                f"With --time_budget {math.ceil(budget - left + self.seconds(chosen) / 60)} it could also train well.",
                stacklevel=2,
            )
        logger.info("Chose %s.", chosen)
        if larger := options[options.index(chosen) + 1 :]:
            logger.info(
                "The next larger choice needs %.1f minutes, and %.1f are left.", self.seconds(larger[0]) / 60, left
            )
        return chosen

    def seconds(self, choice: Choice) -> float:
        block = self.speed.forward / max(self.num_blocks, 1) * (self.factor if choice.model == self.large else 1)
        if choice.image_size and self.timed_size:
            block *= (choice.image_size / self.timed_size) ** _COST_EXPONENT
        depth = choice.depth or self._all_blocks(choice.model) or 1
        trained = depth if choice.blocks is None else choice.blocks
        repeated = 0 if self.args.device.type == "cpu" else depth - trained  # on a CPU the others are remembered
        rows, least, most = _ENOUGH_TRAINING[self.modality]
        visits = np.clip(rows, least * len(self.train), most * len(self.train))
        training = len(self.train) * self.speed.reading + visits * block * (_STEP_IN_FORWARDS * trained + repeated)
        speed = Speed(self.speed.reading, depth * block)
        scoring = len(self.train) * sum(speed) + seconds_to_finish(speed, self.held_out, self.recipe)
        return scoring + (training if trained else 0)

    def _time_large(self) -> bool:
        """Replace the guess at its cost. False if it cannot be had."""
        try:
            large = build(str(self.large), self.timed_size, FEW_BLOCKS, self.spec, self.train)
        except FileNotFoundError:
            logger.warning("%s could not be downloaded, so the choice is made without it.", self.large)
            self.large, self.lacks_a_model = None, True
            return False
        self.factor = time_model(*large, self.train).forward / FEW_BLOCKS / (self.speed.forward / self.num_blocks)
        return True

    def _all_blocks(self, name: str) -> int:
        return 12 if name == self.large else self.num_blocks

    def _left(self) -> float:
        return self.end - time.monotonic()

    def _fits(self, choice: Choice) -> bool:
        return self.seconds(choice) <= self._left()

    def _options(self, depth: int | None) -> list[Choice]:
        """In rising order of cost and of expected recall, within what the user has fixed."""
        usual = [size for size in self.sizes if (size or 0) <= USUAL_SIZE] or self.sizes
        top, more, last = usual[-1], 2 * FEW_BLOCKS, self.large or self.small
        # RoBERTa's last layers serve its pretraining task, and cost a third of the time.
        large_depth = depth if self.modality == "image" or not self.large else 8
        options = [Choice(self.small, size, depth, FEW_BLOCKS) for size in usual]
        options += [Choice(self.small, top, depth, more)]
        options += [Choice(last, top, large_depth - 1, 1)] if self.large and large_depth else []
        options += [Choice(last, top, large_depth, FEW_BLOCKS)]
        options += [Choice(last, size, large_depth, more) for size in self.sizes[len(usual) - 1 :]]
        options += [Choice(last, self.sizes[-1], None, None)]
        if self.recipe.frozen or self.recipe.trainable_blocks:
            options = [replace(option, blocks=self.recipe.trainable_blocks or 0) for option in options]
        elif not self.recipe.pretrained:
            options = [replace(option, blocks=None) for option in options]
        else:
            is_all = [(one.blocks or 0) >= (one.depth or self._all_blocks(one.model)) for one in options]
            options = [replace(one, blocks=None) if whole else one for one, whole in zip(options, is_all, strict=True)]
        return list(dict.fromkeys(options))

    def _depth(self) -> int | None:
        """Blocks trained on the middle layer do as well as the last ones, unless the classes show only at the top."""
        middle, on_top = self.num_blocks // 2, 0 if self.recipe.frozen else self.recipe.trainable_blocks or FEW_BLOCKS
        if not 1 < middle < self.num_blocks - on_top:
            return None
        count = min(_MOST_ROWS_TO_PROBE, len(self.train), int(_SHARE_FOR_PROBING * self._left() / sum(self.speed)))
        if not self._fits(Choice(self.small, self.sizes[0], None, 0)):
            return middle + on_top
        if count < _LEAST_ROWS_TO_PROBE:  # with so few rows in all, the pretrained top is the safer choice
            return None if count == len(self.train) else middle + on_top
        low, high = _probe(*self.timed, _spread(self.train, count), [middle, self.num_blocks])
        needs_top = high < (_CLEARLY_BETTER if len(self.train) < _MANY_ROWS else _CLEARLY_BETTER_FOR_MANY) * low
        logger.info(
            "On %d training rows, a probe's error is %.2f at the middle layer and %.2f at the top, so the top %s.",
            *(count, low, high, "is needed" if needs_top else "can go"),
        )
        return None if needs_top else middle + on_top


class _LayerScorer(ModelScorer):
    """Each layer's class token and mean patch."""

    def _outputs(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        with scoring(self.model, batch) as inputs:
            tokens = torch.stack(self.model(**inputs, output_hidden_states=True).hidden_states, dim=1)
            tokens = functional.layer_norm(tokens, tokens.shape[-1:])
            return torch.cat([tokens[:, :, 0], tokens[:, :, 1:].mean(2)], dim=-1).flatten(1).cpu()


def _probe(model: Any, processor: Any, rows: Dataset, layers: list[int]) -> list[float]:
    """The leave-one-out error of a ridge regression per cut, as a share of that of a constant."""
    scorer, width = _LayerScorer(model, processor), 2 * model.config.hidden_size
    scorer.width = width * (model.config.num_hidden_layers + 1)
    features, labels = score_all(scorer, rows).reshape(len(rows), -1, width), np.array(read_column(rows, "label"))
    above = (labels[:, None] > np.arange(rows.features["label"].num_classes - 1)).astype(float)
    ridge, variance = RidgeCV(np.logspace(1, 5, 9)), max(above.var(axis=0).mean(), 1e-9)
    return [
        -ridge.fit(StandardScaler().fit_transform(features[:, layer]), above).best_score_ / variance for layer in layers
    ]


def _spread(rows: Dataset, count: int) -> Dataset:
    return rows.select(np.unique(np.linspace(0, len(rows) - 1, count).astype(int)))
