"""`CBAMRTrainer`: the Hugging Face `Trainer`, for the true positive rate at a false positive rate."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, Literal

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.nn import functional
from transformers import EvalPrediction, IntervalStrategy

from ..data.raw_rows import as_raw_rows
from ..data.splits import is_reversed, subject_column_of
from ..fairness.penalties import build_penalty
from ..inference.calibrating import calibrate_ranker, read_by_windows
from ..inference.evidence import measure_on_calibration_rows
from ..inference.exported import adopt_results, record_rows
from ..inference.ranker import Ranker
from ..losses import LOSSES, build_loss, num_outputs, output_names, read_out, resolve_head
from ..losses.cbamr import CBAMRLoss
from ..losses.cuts import full_precision
from ..losses.registry import SETTINGS
from ..metrics import FewNegativesWarning
from ..metrics.budget import RATE_UNITS, per_cut
from ..metrics.inputs import check_cut_weights
from ..metrics.read_outs import class_logits, fit_guess_thresholds
from ..metrics.summary import PAPER_FPRS, summarize, tpr_key
from ..models.adapter import ModelAdapter
from ..models.cpu_routes import fast_routes
from ..models.devices import without_tf32
from ..models.forward import compute_logits, evaluating
from ..models.plain import is_timm_model, lay_out
from ..models.preprocessing import Preprocessor
from .collator import Collator, find_label_column, has_labels
from .config import CBAMRConfig, budget_for, lowest_fpr
from .export_check import check_preprocessing, check_weights
from .gather import gather_with_grad
from .hooks import StatefulLossTrainer
from .inspection import check_dataset, example_batch, few_rows, find_classes, find_groups, undecoded
from .setup import prepare_model, prepare_processor
from .teacher import TEACHER_COLUMN, distillation_loss

_ROWS_TO_COMPARE = 16


class CBAMRTrainer(StatefulLossTrainer):
    """Trains an unmodified timm or transformers classifier with the objective that `args` names.

    Rows hold a `label` (class indices in rank order) and either a raw `image` or `text` (and `text_pair`), or
    the model's ready inputs. Evaluation reports TPR@FPR and AUC, and a `compute_metrics` adds to them.
    It gets a logit per class as `predictions`, and the scores that thresholds apply to as `cut_scores`.

    Args:
        model: A classifier with M - 1 outputs for a score per cut, or 1 for a shared score. Given a Hub id, a
            folder or a timm architecture, the trainer loads it with the head that it needs.
        args: A `CBAMRConfig`.
        processing_class: The image processor or tokenizer for raw inputs. By default the model's own.
        labels: The class names in rank order. By default the data set's `ClassLabel` names.
        peft_config: Adapters to train in place of the model, such as a `peft.LoraConfig`. The export merges them.
        **kwargs: The other arguments of `transformers.Trainer`.
    """

    args: CBAMRConfig

    def __init__(
        self,
        model: nn.Module | str | None = None,
        args: CBAMRConfig | None = None,
        data_collator: Callable | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        labels: Sequence[str] | None = None,
        peft_config: Any = None,
        **kwargs: Any,
    ) -> None:
        args = _own_copy(args, has_eval_dataset=eval_dataset is not None)
        if kwargs.get("compute_loss_func") is not None:
            raise ValueError("CBAMRTrainer computes the loss itself. Choose one with CBAMRConfig(loss=...).")
        if kwargs.get("preprocess_logits_for_metrics") is not None:
            raise ValueError(
                "TPR@FPR needs the model's own scores. Move preprocess_logits_for_metrics into compute_metrics."
            )
        check_dataset(train_dataset, "train_dataset")
        check_dataset(eval_dataset, "eval_dataset")
        train_dataset, eval_dataset = undecoded(train_dataset), undecoded(eval_dataset)
        dataset = train_dataset if train_dataset is not None else eval_dataset
        if dataset is None:
            raise ValueError("Pass a train_dataset or an eval_dataset: the trainer learns the classes from it.")
        if isinstance(dataset, Mapping):
            dataset = next(iter(dataset.values()))

        self._label_columns, args.label_names = args.label_names, ["labels"]
        self.labels = find_classes(dataset, labels, self._label_columns)
        self._is_reversed, self._subject_column = is_reversed(dataset), subject_column_of(dataset)
        self._has_named_processor = processing_class is not None
        _cut_weights_of(args, self.labels)
        group_column, self._groups = find_groups(dataset, args.fairness_column) if args.fairness else (None, [])
        self._example: dict[str, Tensor] = {}
        self._user_metrics = kwargs.pop("compute_metrics", None)
        may_uncrop = processing_class is None and data_collator is None
        model, found = prepare_model(model, peft_config, dataset, args, self.labels)
        super().__init__(
            model, args, data_collator, train_dataset, eval_dataset, compute_metrics=self._metrics, **kwargs
        )

        processor = processing_class if processing_class is not None else found
        self._processor = prepare_processor(
            processor, self.model, dataset, args, self._label_columns, may_uncrop=may_uncrop
        )
        if not hasattr(self._processor, "data_config"):  # timm's is part of the model's config
            self.processing_class = self.callback_handler.processing_class = self._processor
        if data_collator is None:
            codes = {group: code for code, group in enumerate(self._groups)}
            self._install_collators(
                self._processor, self._label_columns, args.augment, group_column=group_column, group_codes=codes
            )
        self._example = self._split_batch(example_batch(dataset, self.data_collator))[0]
        self._attach(self.model)

    def train(self, *others: Any, **options: Any) -> Any:
        if self.args.channels_last and self.model_init is None:
            lay_out(self.model, torch.channels_last)
        try:
            return super().train(*others, **options)
        finally:
            if self.model is not None:  # a search drops each trial's
                lay_out(self.model, torch.contiguous_format)

    def hyperparameter_search(
        self,
        hp_space: Any = None,
        compute_objective: Any = None,
        n_trials: int = 20,
        direction: Any = None,
        *others: Any,
        **options: Any,
    ) -> Any:
        """As `Trainer`'s, but by default it maximises the TPR at `target_fpr`."""
        if compute_objective is None:
            compute_objective, direction = itemgetter(f"eval_{tpr_key(lowest_fpr(self.args))}"), direction or "maximize"
        return super().hyperparameter_search(
            hp_space, compute_objective, n_trials, direction or "minimize", *others, **options
        )

    def _attach(self, model: nn.Module) -> None:
        """Find the model's head, and build the loss for it."""
        args, num_classes = self.args, len(self.labels)
        if args.activation_checkpointing and is_timm_model(model):
            model.set_grad_checkpointing(True)  # type: ignore[operator]
            args.activation_checkpointing = args.gradient_checkpointing = False

        self._adapter = ModelAdapter(model.to(args.device), send_to_device(self._example, args.device))
        self._embedding_head = self._adapter.require_head(args.loss) if LOSSES[args.loss].needs_embeddings else None
        outputs = self._adapter.num_outputs
        self._head = resolve_head(args.loss, args.head or ("shared" if outputs == 1 and num_classes > 2 else None))
        if outputs != (needed := num_outputs(args.loss, num_classes, self._head)):
            raise ValueError(
                f"The model has {outputs} outputs, but the loss {args.loss!r} with the head {self._head!r} needs "
                f"{needed} for {num_classes} classes. Load it with num_labels={needed}, ignore_mismatched_sizes=True "
                f"(in timm, num_classes={needed})."
            )
        settings = {name: getattr(args, name) for name in SETTINGS}
        common: dict[str, Any] = {"num_classes": num_classes, "fpr": lowest_fpr(args)}
        if self._embedding_head:
            settings["embedding_dim"] = self._embedding_head.in_features
        self.loss_modules["objective"] = build_loss(args.loss, **common, **settings)
        if args.fairness:
            self.loss_modules["fairness"] = build_penalty(
                args.fairness, num_groups=len(self._groups), weight=args.fairness_weight, **common
            )
        self.loss_modules.to(args.device)
        self._last_embeddings: Tensor | None = None

    def call_model_init(self, trial: Any = None) -> nn.Module:
        model = super().call_model_init(trial)
        if self._example:
            self._attach(model)  # a search may have changed any setting
            if isinstance(self.train_collator, Collator) and self._processor is not None:
                self.train_collator.preprocessor = Preprocessor(self._processor, self.args.augment)
            if self.args.channels_last:
                lay_out(model, torch.channels_last)
        return model

    def _loss_signature(self) -> dict[str, Any]:
        signature: dict[str, Any] = {
            "labels": self.labels,
            "loss": self.args.loss,
            "head": self._head,
            "fairness": self.args.fairness,
        }
        if self._embedding_head:
            signature |= {"cache_size": self.args.cache_size, "embedding width": self._embedding_head.in_features}
        if self.args.fairness:
            signature |= {"groups": [str(group) for group in self._groups], "target_fpr": self.args.target_fpr}
        return signature

    def _split_batch(self, batch: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Tensor, Tensor | None]:
        """The model's inputs, labels and groups. A model that saw the labels would take its task for regression."""
        inputs = dict(batch)
        labels = inputs.pop(find_label_column(list(inputs), self._label_columns))
        groups, _ = inputs.pop("groups", None), inputs.pop(TEACHER_COLUMN, None)
        return inputs, labels.long(), groups

    def _may_recompute(self) -> bool:
        """Only timm's and transformers' models tell whether they use activation checkpointing."""
        if hasattr(self.model, "timm_model") or is_timm_model(self.model):
            return any(vars(module).get("grad_checkpointing") for module in self.model.modules())
        return getattr(self.model, "is_activation_checkpointing", True)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Mapping[str, Tensor],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """The objective over the batches of all processes. In evaluation it is local and changes no state."""
        teacher_scores = inputs.get(TEACHER_COLUMN)
        inputs, labels, groups = self._split_batch(inputs)
        # 1. Score and embed this process's batch.
        logits, embeddings = self._forward(model, inputs)
        # 2. Pairs span the batches of all processes.
        gather = partial(gather_with_grad, self.accelerator) if model.training else lambda tensor: tensor
        all_logits, all_labels = gather(logits), gather(labels)
        # 3. CBA-MR scores its cache with the present head, ranks the batch's negatives among the cached ones, weighs
        #    each pair by its distance from the target rate, and then caches the batch.
        for_cache = (gather(embeddings), self._embedding_head) if self._embedding_head else ()
        with full_precision(logits.device):
            loss = self.loss_modules.train(model.training)["objective"](all_logits, all_labels, *for_cache)
            # 4. Add what was asked for beside it.
            if teacher_scores is not None:
                loss = loss + distillation_loss(self._cut_scores(logits), teacher_scores)
            if model.training and self.args.fairness:
                if groups is None:
                    raise ValueError("With a fairness penalty, your data_collator must return `groups`, as indices.")
                loss = loss + self.loss_modules["fairness"](self._cut_scores(all_logits), all_labels, gather(groups))
        return (loss, {"logits": logits}) if return_outputs else loss

    def _forward(self, model: nn.Module, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The logits, and the embeddings that the head saw."""
        stays_on_torch = self.args.torch_compile or self._may_recompute()
        with nullcontext() if stays_on_torch else fast_routes(self.model, inputs):
            return self._adapter(model, inputs)

    def prediction_step(self, model: nn.Module, inputs: Mapping[str, Tensor], *others: Any, **options: Any) -> Any:
        if not has_labels(list(inputs), self._label_columns):
            with torch.no_grad():
                return None, self._adapter(model, send_to_device(inputs, self.args.device))[0], None
        inputs, labels, _ = self._split_batch(inputs)
        return super().prediction_step(model, inputs | {"labels": labels}, *others, **options)

    def _cut_scores(self, logits: Tensor) -> Tensor:
        return read_out(self.args.loss, logits, len(self.labels), self._head)

    def _metrics(self, prediction: EvalPrediction) -> dict[str, float]:
        if not np.isfinite(prediction.predictions).all():
            raise self._diverged("scores")
        scores, labels = self._cut_scores(torch.from_numpy(prediction.predictions)), prediction.label_ids
        options: dict[str, Any] = {
            "per_cut": False,
            "cut_weights": _cut_weights_of(self.args, self.labels),
            "num_classes": len(self.labels),
        }
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FewNegativesWarning)  # only the user's own rate is worth a warning
            metrics = summarize(labels, scores, PAPER_FPRS, **options)
        metrics |= summarize(labels, scores, [lowest_fpr(self.args)], **options)
        return self._metrics_of_user(prediction, scores.double().numpy(), metrics) | metrics

    def _metrics_of_user(self, prediction: EvalPrediction, scores: np.ndarray, own: dict[str, float]) -> dict[str, Any]:
        """The user's function gets a logit per class. A figure that differs from ours of that name is renamed."""
        if self._user_metrics is None:
            return {}
        prediction = copy.copy(prediction)
        if output_names(self.args.loss, self.labels, self._head) != self.labels:
            centred = scores - np.array(fit_guess_thresholds(prediction.label_ids, scores) or 0)
            prediction = EvalPrediction(
                class_logits(centred), prediction.label_ids, prediction.inputs, prediction.losses
            )
        prediction.cut_scores = scores
        found = {name.removeprefix("eval_"): value for name, value in self._user_metrics(prediction).items()}
        return {f"user_{name}" if name in own and own[name] != value else name: value for name, value in found.items()}

    def log(self, logs: dict[str, float], *others: Any, **options: Any) -> None:
        """Beside the training loss, log what shows whether the method is working."""
        if "loss" in logs:
            if not np.isfinite(logs["loss"]):
                self._stop_if_diverged()  # under fp16 the step may only have been skipped
            if isinstance(objective := self.loss_modules["objective"], CBAMRLoss):
                logs = logs | objective.diagnostics() | self._drift()
        super().log(logs, *others, **options)

    def _drift(self) -> dict[str, float]:
        """One minus the cosine between the example rows' embeddings now and at the last log."""
        with evaluating(self.model):
            embeddings = self._adapter(self.model, send_to_device(self._example, self.args.device))[1]
        previous, self._last_embeddings = self._last_embeddings, embeddings
        if previous is None:
            return {}
        return {"embedding_drift": 1 - functional.cosine_similarity(embeddings, previous).mean().item()}

    def to_ranker(
        self,
        calibration_dataset: Any = None,
        *,
        confidence: float | None = 0.95,
        certify_each: str | None = None,
        rate_per: str = "subject",
        decide_per: Literal["row", "subject"] = "row",
        grading: str = "nested",
        prevalence: float | Sequence[float] | None = None,
        mirror: bool = False,
        allow_uncertified: bool = False,
        rows_are_new: bool = False,
    ) -> Ranker:
        """A copy of the model as a `Ranker`, with thresholds at `target_fpr` if given rows to calibrate on.

        Args:
            calibration_dataset: Rows with a `label` and an `image` or `text`. Those that trained or chose the model are
                left out.
            confidence: As in `calibrate`.
            certify_each: Keep the rates for each class ("class"), or in each group of this column.
            rate_per: As in `calibrate`.
            decide_per: With "subject", grade each subject by its highest scores.
            grading: As in `calibrate`.
            prevalence: The share of inputs in service that each cut should flag, for the precision on its card.
            mirror: Score each image together with its mirror image.
            allow_uncertified: As in `calibrate`.
            rows_are_new: Vouch for rows that are named like training rows, or that a base model's lost record may hold.
        """
        ranker = self._export()
        self._check_export(ranker, calibration_dataset)
        vars(ranker.scorer)["mirror"] = mirror and ranker.scorer.modality == "image"
        record_rows(ranker, ranker.model.seen_rows)
        read_by_windows(ranker)
        if calibration_dataset is None:
            return ranker
        if decide_per not in RATE_UNITS:
            raise ValueError(f"decide_per must be row or subject, but is {decide_per!r}.")
        ranker.manifest = replace(ranker.manifest, decide_per=decide_per)
        rows = as_raw_rows(undecoded(calibration_dataset), ranker.scorer.modality, self._label_columns, certify_each)
        if rows is None:
            raise ValueError(
                "A ranker is calibrated as it will be used, so the rows need a label and a raw image or text."
            )
        budget = budget_for(self.args, self.labels, confidence, rate_per, allow_uncertified=allow_uncertified)
        # Streams and tensors leave no record, and whoever trained on them knows which rows they held.
        is_new = rows_are_new or self._own_rows.is_lost
        scored = calibrate_ranker(
            ranker, rows, replace(budget, grading=grading), each=certify_each, rows_are_new=is_new
        )
        adopt_results(ranker, measure_on_calibration_rows(ranker, scored, prevalence))
        return ranker

    def _export(self) -> Ranker:
        self._stop_if_diverged()
        if not self.is_in_train:
            self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
        model, processor = self._adapter.export(self._processor, output_names(self.args.loss, self.labels, self._head))
        model.seen_rows = self._learnt_rows()
        ranker = Ranker(model.to(self.args.device), processor, labels=self.labels, loss=self.args.loss, head=self._head)
        ranker.manifest = replace(ranker.manifest, reverse=self._is_reversed, subject_column=self._subject_column)
        return ranker

    def _check_export(self, ranker: Ranker, calibration_dataset: Any) -> None:
        """Compare the ranker with the model, on rows whose transform is the likeliest to have no augmentation."""
        has_transform = getattr(calibration_dataset, "format", {}).get("type") == "custom"
        rows = self.eval_dataset or (calibration_dataset if has_transform else self.train_dataset)
        sample = few_rows(next(iter(rows.values())) if isinstance(rows, Mapping) else rows, _ROWS_TO_COMPARE)
        inputs, again = (self._split_batch(example_batch(sample, self.data_collator))[0] for _ in range(2))
        is_random = not all(map(torch.equal, inputs.values(), again.values()))
        inputs = send_to_device(inputs, self.args.device)
        with evaluating(self.model), without_tf32(self.args.device):
            logits = self._adapter(self.model, inputs)[0].cpu()
        if next(self.model.parameters()).dtype == torch.float32:  # the ranker computes in that
            named = {ranker.model.main_input_name: next(iter(inputs.values()))} if len(inputs) == 1 else inputs
            check_weights(logits, compute_logits(ranker.model, named))
        raw_rows = None if is_random else as_raw_rows(sample, ranker.scorer.modality, self._label_columns)
        check_preprocessing(self._cut_scores(logits), ranker, raw_rows, is_named=self._has_named_processor)


def _cut_weights_of(args: CBAMRConfig, labels: list[str]) -> np.ndarray:
    """The weight of each cut in the metrics. A cut that is off has none."""
    is_on = ~np.isnan(per_cut(budget_for(args, labels, None).fpr, len(labels) - 1))
    return check_cut_weights(args.cut_weights, len(is_on)) * is_on


def _own_copy(args: CBAMRConfig | None, has_eval_dataset: bool) -> CBAMRConfig:
    """The trainer settles some arguments, and the caller's object may serve another trainer."""
    if args is None:
        args = CBAMRConfig()
    if not isinstance(args, CBAMRConfig):
        raise ValueError(f"args must be a CBAMRConfig, which takes all that {type(args).__name__} does.")
    if args.batch_eval_metrics or not args.eval_do_concat_batches:
        raise ValueError(
            "TPR@FPR needs all scores at once: leave batch_eval_metrics and eval_do_concat_batches as they are."
        )
    args = copy.copy(args)
    if args._evaluates_by_default and not has_eval_dataset:
        args.eval_strategy, args.load_best_model_at_end = IntervalStrategy.NO, False
    return args
