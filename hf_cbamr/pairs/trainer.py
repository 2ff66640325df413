"""`PairTrainer`: the Hugging Face `Trainer`, for an embedding that verifies identities."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import datasets
import numpy as np
from torch import Tensor, nn
from torch.utils.data import Sampler
from transformers import EvalPrediction, TrainingArguments

from ..data.splits import read_column
from ..losses.cuts import full_precision
from ..metrics.inputs import check_rate, to_numpy
from ..metrics.summary import tpr_key
from ..models.adapter import ModelAdapter
from ..models.plain import find_processor
from ..training.collator import find_label_column
from ..training.frozen import Features
from ..training.gather import gather_with_grad
from ..training.hooks import StatefulLossTrainer
from ..training.inspection import example_batch, undecoded
from .evaluation import evaluate_pairs
from .items import Items, check_count
from .losses import PairRankLoss
from .verifier import Verifier


class IdentitySampler(Sampler[int]):
    """Every row once an epoch, in shuffled runs of `run_length` rows of one identity, so that batches have matches."""

    def __init__(self, identities: np.ndarray, run_length: int, seed: int) -> None:
        # Each item's one feature is its row number.
        items = Items.group(np.arange(len(identities))[:, None], identities)
        self.rows = np.split(items.features[:, 0].astype(np.int64), items.starts[1:])
        self.run_length, self.seed, self.epoch = run_length, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return sum(map(len, self.rows))

    def __iter__(self) -> Iterator[int]:
        rng, size = np.random.default_rng([self.seed, self.epoch]), self.run_length
        runs = [rows[at : at + size] for rows in map(rng.permutation, self.rows) for at in range(0, len(rows), size)]
        return iter(np.concatenate([runs[index] for index in rng.permutation(len(runs))]).tolist())


class PairTrainer(StatefulLossTrainer):
    """Trains a timm or transformers classifier so that its outputs are an embedding, to be compared by cosine.

    Rows hold a `label` (the identity's number) and a raw `image` or `text`, or the model's ready inputs. Pairs span the
    batches of all processes. Evaluation reports the TPR at `target_fpr` and the AUC over all pairs.

    Args:
        model: A classifier with as many outputs as the embedding has dimensions.
        args: Plain `TrainingArguments`.
        train_dataset: A `datasets.Dataset`, such as a split from `load_identities`.
        eval_dataset: Rows of other identities.
        processing_class: The image processor or tokenizer for raw inputs. By default the model's own.
        loss: A module from (embeddings, identities) to a scalar, whose state is kept with checkpoints. It may have no
            parameters to train. The default is `PairRankLoss(target_fpr)`.
        target_fpr: The false positive rate to report at.
        items_per_identity: How many rows of one identity enter a batch together.
        augment: The augmentation of training images: "none", "light" or "autoaugment".
        **kwargs: Other arguments of `transformers.Trainer`.
    """

    def __init__(
        self,
        model: nn.Module,
        args: TrainingArguments,
        *,
        train_dataset: Any,
        eval_dataset: Any = None,
        processing_class: Any = None,
        loss: nn.Module | None = None,
        target_fpr: float = 0.01,
        items_per_identity: int = 4,
        augment: str = "light",
        **kwargs: Any,
    ) -> None:
        self.target_fpr = check_rate(target_fpr, "target_fpr")
        loss = PairRankLoss(self.target_fpr) if loss is None else loss
        if not isinstance(loss, nn.Module) or any(parameter.requires_grad for parameter in loss.parameters()):
            raise ValueError("loss must be an nn.Module without parameters to train, such as PairRankLoss().")
        if not isinstance(train_dataset, datasets.Dataset | Features):
            raise ValueError(f"train_dataset must be one datasets.Dataset, but is a {type(train_dataset).__name__}.")
        batch_size = args.per_device_train_batch_size * args.world_size
        if batch_size <= check_count(items_per_identity, "items_per_identity", 2):
            raise ValueError(
                f"A batch of {batch_size} rows has no room for a second identity after {items_per_identity} rows of "
                "one. Raise per_device_train_batch_size, or lower items_per_identity."
            )
        self._label_columns = args.label_names
        if isinstance(train_dataset, Features):
            identities = train_dataset.targets.tolist()
        else:
            identities = read_column(train_dataset, find_label_column(train_dataset.column_names, self._label_columns))
        seed = args.seed if args.data_seed is None else args.data_seed
        sampler = IdentitySampler(to_numpy(identities, "The label column"), items_per_identity, seed)

        args = copy.copy(args)
        args.remove_unused_columns, args.label_names = False, ["labels"]
        kwargs.setdefault("compute_metrics", self._metrics)
        super().__init__(
            model, args, train_dataset=undecoded(train_dataset), eval_dataset=undecoded(eval_dataset), **kwargs
        )
        self.train_sampler = sampler
        self.loss_modules["objective"] = loss.to(args.device)
        self._processor = find_processor(model) if processing_class is None else processing_class
        if kwargs.get("data_collator") is None:
            self._install_collators(self._processor, self._label_columns, augment)
        example = example_batch(self.train_dataset, self.data_collator)
        self._adapter = ModelAdapter(
            model, {name: t.to(args.device) for name, t in example.items() if name != "labels"}
        )

    def _loss_signature(self) -> dict[str, Any]:
        loss = self.loss_modules["objective"]
        return {"loss": type(loss).__name__, "its state": [list(value.shape) for value in loss.state_dict().values()]}

    def compute_loss(
        self, model: nn.Module, inputs: Mapping[str, Tensor], return_outputs: bool = False, **_: Any
    ) -> Any:
        """The loss over the batches of all processes. In evaluation it is local."""
        inputs = dict(inputs)
        identities = inputs.pop("labels")
        embeddings = local = self._adapter.logits(model, inputs)
        if model.training:
            embeddings, identities = (gather_with_grad(self.accelerator, rows) for rows in (local, identities))
        with full_precision(local.device):
            loss = self.loss_modules.train(model.training)["objective"](embeddings, identities)
        return (loss, {"logits": local}) if return_outputs else loss

    def _metrics(self, prediction: EvalPrediction) -> dict[str, float]:
        if not np.isfinite(prediction.predictions).all():
            raise self._diverged("embeddings")
        point = evaluate_pairs(prediction.predictions, prediction.label_ids, self.target_fpr, num_resamples=0)
        return {tpr_key(self.target_fpr): point.tpr, "auc": point.auc}

    def _export(self) -> Verifier:
        return self.to_verifier()

    def to_verifier(self) -> Verifier:
        """A copy of the model as a `Verifier`, not yet calibrated."""
        self._stop_if_diverged()
        self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
        model, processor = self._adapter.export(self._processor, dimension_names(self._adapter.num_outputs))
        model.seen_rows = self._learnt_rows()
        return Verifier(model.to(self.args.device), processor)


def dimension_names(width: int) -> list[str]:
    return [f"dimension_{index}" for index in range(width)]
