"""`PairTrainer`: the Hugging Face `Trainer`, for an embedding that verifies identities."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Sampler
from transformers import TrainingArguments

from ..artifacts.staging import VERIFIER_FILE
from ..losses.cuts import full_precision
from ..metrics.inputs import check_rate, to_numpy
from ..metrics.summary import tpr_key
from ..training.adapted import AdaptedTrainer
from ..training.collating import InputSettings, data_seed
from ..training.gather import gather_with_grad
from ..training.inspection import check_dataset, is_stream, labels_of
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
        self.run_length = run_length
        self.seed = seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return sum(map(len, self.rows))

    def __iter__(self) -> Iterator[int]:
        rng = np.random.default_rng([self.seed, self.epoch])
        runs = []
        for rows in self.rows:
            shuffled = rng.permutation(rows)
            runs += [shuffled[start : start + self.run_length] for start in range(0, len(rows), self.run_length)]
        shuffled_runs = [runs[index] for index in rng.permutation(len(runs))]
        return iter(np.concatenate(shuffled_runs).tolist())


class PairTrainer(AdaptedTrainer):
    """Trains a timm or transformers classifier so that its outputs are an embedding, to be compared by cosine.

    Rows hold a `label` (the identity's number) and a raw `image` or `text`, or the model's ready inputs. Pairs span the
    batches of all processes. Evaluation reports the TPR at `target_fpr` and the AUC over all pairs.

    Args:
        model: A classifier with as many outputs as the embedding has dimensions.
        args: Plain `TrainingArguments`.
        data_collator: Turns rows into a batch. By default the raw inputs are prepared for the model.
        train_dataset: Rows such as a split from `load_identities`. A stream must itself keep an identity's rows near
            each other.
        eval_dataset: Rows of other identities.
        processing_class: The image processor or tokenizer for raw inputs. By default the model's own.
        loss: A module from (embeddings, identities) to a scalar, whose state is kept with checkpoints. It may have no
            parameters to train. The default is `PairRankLoss(target_fpr)`.
        target_fpr: The false positive rate to report at.
        items_per_identity: How many rows of one identity enter a batch together.
        augment: The augmentation of training images: "none", "light" or "autoaugment".
        *others: Other arguments of `transformers.Trainer`, by position.
        **kwargs: Other arguments of `transformers.Trainer`.

    Examples:
        ```python
        splits = load_identities("people/")
        model = AutoModelForImageClassification.from_pretrained(
            "timm/resnet18.a1_in1k", num_labels=128, ignore_mismatched_sizes=True
        )
        args = TrainingArguments("runs/people", per_device_train_batch_size=40)
        trainer = PairTrainer(model, args, train_dataset=splits["train"], eval_dataset=splits["validation"])
        trainer.train()
        embeddings = trainer.to_verifier().embed(splits["test"])
        ```
    """

    _EXPORT_MARKER = VERIFIER_FILE

    def __init__(
        self,
        model: nn.Module | None = None,
        args: TrainingArguments | None = None,
        data_collator: Callable | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *others: Any,
        loss: nn.Module | None = None,
        target_fpr: float = 0.01,
        items_per_identity: int = 4,
        augment: str = "light",
        **kwargs: Any,
    ) -> None:
        self.target_fpr = check_rate(target_fpr, "target_fpr")
        self._pair_loss = PairRankLoss(self.target_fpr) if loss is None else loss
        is_module = isinstance(self._pair_loss, nn.Module)
        if not is_module or any(parameter.requires_grad for parameter in self._pair_loss.parameters()):
            raise ValueError("loss must be an nn.Module without parameters to train, such as PairRankLoss().")
        self._first_state = {name: tensor.clone() for name, tensor in self._pair_loss.state_dict().items()}
        self._items_per_identity = check_count(items_per_identity, "items_per_identity", 2)
        self._augment = augment
        if args is None:
            args = TrainingArguments()
        check_dataset(train_dataset, "train_dataset")
        check_dataset(eval_dataset, "eval_dataset")
        self._draw_by_identity(train_dataset, args)  # refuses hopeless rows before anything else is set up
        super().__init__(model, args, data_collator, train_dataset, eval_dataset, processing_class, *others, **kwargs)

    def _draw_by_identity(self, dataset: Any, args: TrainingArguments) -> IdentitySampler | None:
        """None where the order of the rows is not ours to choose."""
        if dataset is None or is_stream(dataset) or args.train_sampling_strategy != "random":
            return None
        batch_size = args.per_device_train_batch_size * args.world_size
        if batch_size <= self._items_per_identity:
            raise ValueError(
                f"A batch of {batch_size} rows has no room for a second identity after {self._items_per_identity} rows "
                "of one. Raise per_device_train_batch_size, or lower items_per_identity."
            )
        identities = to_numpy(labels_of(dataset, args.label_names), "The label column")
        return IdentitySampler(identities, self._items_per_identity, data_seed(args))

    def get_train_dataloader(self) -> DataLoader:
        self.train_sampler = self._draw_by_identity(self.train_dataset, self.args)
        return super().get_train_dataloader()

    def _begin_run(self) -> None:
        super()._begin_run()
        if self.model_init is not None:
            self._pair_loss.load_state_dict(self._first_state)  # its cache belongs to the last model

    def _input_settings(self, dataset: Any) -> InputSettings:
        return InputSettings(self._augment)

    def _prepare_loss(self) -> None:
        self.loss_modules["objective"] = self._pair_loss.to(self.args.device)

    def _loss_signature(self) -> dict[str, Any]:
        shapes = [list(value.shape) for value in self._pair_loss.state_dict().values()]
        return {"loss": type(self._pair_loss).__name__, "its state": shapes}

    def _forms_pairs(self) -> bool:
        return self.compute_loss_func is None

    def _output_names(self) -> list[str]:
        return dimension_names(self._adapter.num_outputs)

    def _recall_key(self) -> str:
        return tpr_key(self.target_fpr)

    def _own_loss(self, model: nn.Module, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The loss over the batches of all processes. In evaluation it is local."""
        own_embeddings = self._adapter.logits(model, self._model_inputs(batch))
        embeddings = own_embeddings
        identities = self._labels_in(batch)
        if model.training:
            embeddings = gather_with_grad(self.accelerator, embeddings)
            identities = gather_with_grad(self.accelerator, identities)
        self.loss_modules.train(model.training)
        with full_precision(embeddings.device):
            return self._pair_loss(embeddings, identities), own_embeddings

    def _metrics(self, outputs: Tensor, labels: np.ndarray) -> dict[str, float]:
        if len(np.unique(labels)) in (1, len(labels)):  # one kind of pair is missing
            return {self._recall_key(): np.nan, "auc": np.nan}
        point = evaluate_pairs(outputs.numpy(), labels, self.target_fpr, num_resamples=0)
        return {self._recall_key(): point.tpr, "auc": point.auc}

    def _export(self) -> Verifier:
        return self.to_verifier()

    def to_verifier(self) -> Verifier:
        """Package the model for use.

        Returns:
            A copy of the model with its preprocessing, as a `Verifier` that is not yet calibrated.

        Examples:
            Embed two images with the trained model::

                embeddings = trainer.to_verifier().embed(["a.jpg", "b.jpg"])
        """
        self._get_ready()
        self._stop_if_diverged()
        if not self.is_in_train:
            self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
        model, processor = self._adapter.export(self._processor, self._output_names())
        model.seen_rows = self._learnt_rows()
        return Verifier(model.to(self.args.device), processor)


def dimension_names(width: int) -> list[str]:
    return [f"dimension_{index}" for index in range(width)]
