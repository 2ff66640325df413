"""A scikit-learn estimator that learns a fair score for a table."""

from collections.abc import Sequence
from itertools import product
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_random_state, check_scalar
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data
from torch import Tensor, nn

from ..data.labels import order_shown_by
from ..metrics.inputs import check_rate, ordered_categories
from ..metrics.operating_point import false_positive_budget, kth_largest
from .comparisons import GroupedScores, compared_groups
from .constraints import Constraint
from .penalties import AUCPenalty, ROCPenalty

_ADAPT_EVERY = 10
_ADAPTATION_STEP = 0.02
_MIN_WIDTH = 16  # A layer of two or three ReLUs often dies.


class FairScorer(ClassifierMixin, BaseEstimator):
    """Maximise the AUC of a small network on a binary task, under a fairness constraint.

    Args:
        constraint: "none" or None, "roc", or an AUC constraint as in `auc_gap`. "auc" stands for "bpsn".
        weight: The penalty's weight.
        fprs, tprs: The points constrained by "roc", as in `ROCPenalty`.
        fpr: The share of the training negatives that `predict` flags.
        hidden_layers: ReLU layers as wide as the input, and at least 16; 0 gives a linear score.
        l2: The weight of half the squared norm of the weights.
        learning_rate: Adam's first rate. It falls to zero along a cosine.
        max_iter: Gradient steps.
        batch_size: Rows in a step.
        validation_fraction: The share of rows held out to steer the penalty. With 0, the training rows steer it.
        random_state: Seeds the start, the held-out rows and the batches.

    Attributes:
        classes_: The negative label and the positive one, by their numbers, their names or an ordered categorical.
        network_: The torch module that scores standardised rows.
        penalty_: The penalty module with its final c and t, or None.
        threshold_: The network's output above which `predict` flags a row.
    """

    def __init__(
        self,
        *,
        constraint: Constraint | None = "roc",
        weight: float = 1.0,
        fprs: Sequence[float] = (0.125, 0.25),
        tprs: Sequence[float] = (0.125, 0.25),
        fpr: float = 0.125,
        hidden_layers: int = 2,
        l2: float = 0.02,
        learning_rate: float = 0.005,
        max_iter: int = 1000,
        batch_size: int = 256,
        validation_fraction: float = 0.0,
        random_state: Any = None,
    ) -> None:
        self.constraint = constraint
        self.weight = weight
        self.fprs = fprs
        self.tprs = tprs
        self.fpr = fpr
        self.hidden_layers = hidden_layers
        self.l2 = l2
        self.learning_rate = learning_rate
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.validation_fraction = validation_fraction
        self.random_state = random_state

    def fit(self, X: Any, y: Any, *, sensitive_features: Any = None) -> Self:
        """Learn from numeric columns `X`, two classes `y` and one group per row (None where unknown)."""
        self._check_settings()
        declared = ordered_categories(y)[1]
        X, y = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        if len(self.classes_) != 2:
            raise ValueError(f"Only binary classification is supported. y holds {len(self.classes_)} class(es).")
        self.classes_ = _in_rank_order(self.classes_, declared)
        labels = self._ranks(y)
        random = check_random_state(self.random_state)
        codes = np.full(len(y), -1)
        train = steer = np.arange(len(y))
        self.penalty_ = None
        if self.constraint is not None and not _is_named(self.constraint, "none"):
            if sensitive_features is None:
                raise ValueError("A constraint needs groups: call fit(X, y, sensitive_features=...).")
            data = GroupedScores(labels, np.zeros(len(y)), sensitive_features)
            self.penalty_ = self._build_penalty(self.constraint, data)
            codes = data.codes
            if self.validation_fraction:
                train, steer = self._hold_out(labels, codes, random)
        self.scaler_ = StandardScaler().fit(X)
        self.network_ = self._build_network(X.shape[1], random)
        columns = (
            torch.tensor(self.scaler_.transform(X), dtype=torch.float32),
            torch.tensor(labels),
            torch.tensor(codes),
        )
        self._train([column[train] for column in columns], [column[steer] for column in columns], random)
        self.n_iter_ = self.max_iter
        self.network_.double()  # A row's score then barely depends on the rows scored with it.
        negatives = self._outputs(X[labels == 0])
        self.threshold_ = float(kth_largest(negatives, false_positive_budget(self.fpr, len(negatives)) + 1))
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """Return the scores, shifted so that `predict` flags those above zero. No group is needed."""
        check_is_fitted(self, "threshold_")
        return self._outputs(validate_data(self, X, dtype=np.float64, reset=False)) - self.threshold_

    def predict(self, X: Any) -> np.ndarray:
        """Return the positive class for rows above the threshold and the negative class for the others."""
        flagged = self.decision_function(X) > 0
        return self.classes_[flagged.astype(int)]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the AUC of the positive class."""
        scores = self.decision_function(X)
        return float(roc_auc_score(self._ranks(y), scores, sample_weight=sample_weight))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def _ranks(self, y: Any) -> np.ndarray:
        """Return 1 for the positive class and 0 for the negative one."""
        labels = column_or_1d(y)
        classes = self.classes_.tolist()
        unknown = set(labels.tolist()) - set(classes)
        if unknown:
            raise ValueError(f"y holds {sorted(unknown, key=str)}, but the scorer was fitted on the classes {classes}.")
        return (labels == classes[1]).astype(int)

    def _check_settings(self) -> None:
        check_rate(self.fpr, "fpr")
        for name, lowest in (("hidden_layers", 0), ("max_iter", 1), ("batch_size", 2)):
            check_scalar(getattr(self, name), name, (int, np.integer), min_val=lowest)
        check_scalar(self.learning_rate, "learning_rate", (int, float), min_val=0, include_boundaries="neither")
        if not 0 <= self.validation_fraction < 1:
            raise ValueError(f"validation_fraction must be at least 0 and below 1; got {self.validation_fraction}.")

    def _hold_out(self, labels: np.ndarray, codes: np.ndarray, random: np.random.RandomState) -> list[np.ndarray]:
        """Return the rows that give gradients and the rows that steer the penalty, stratified by class and group."""
        strata = np.where(codes < 0, labels, 2 * codes + labels)  # Rows without a group may be too few to split.
        return train_test_split(
            np.arange(len(labels)), test_size=self.validation_fraction, stratify=strata, random_state=random
        )

    def _build_penalty(self, constraint: Constraint, data: GroupedScores) -> AUCPenalty | ROCPenalty:
        settings: dict[str, Any] = {"num_groups": len(data.names), "weight": self.weight, "step": _ADAPTATION_STEP}
        comparisons = [data.compare(0, code) for code in compared_groups(len(data.names))]
        # Measuring each gap once refuses a group that is too small to steer by.
        if not _is_named(constraint, "roc"):
            for comparison in comparisons:
                comparison.auc_gap(constraint)
            return AUCPenalty(constraint, **settings).eval()
        penalty = ROCPenalty(fprs=self.fprs, tprs=self.tprs, **settings).eval()
        for comparison, (among, alpha) in product(comparisons, penalty.points):
            comparison.roc_gap(among, alpha)
        return penalty

    def _build_network(self, width: int, random: np.random.RandomState) -> nn.Sequential:
        layers: list[nn.Module] = []
        for outputs in [max(width, _MIN_WIDTH)] * self.hidden_layers + [1]:
            layer = nn.utils.skip_init(nn.Linear, width, outputs)
            layer.weight.data = torch.tensor(random.normal(0, width**-0.5, (outputs, width)), dtype=torch.float32)
            nn.init.zeros_(layer.bias)
            layers += [layer, nn.ReLU()]
            width = outputs
        return nn.Sequential(*layers[:-1], nn.Flatten(0))

    def _train(self, train: list[Tensor], steer: list[Tensor], random: np.random.RandomState) -> None:
        parameters = list(self.network_.parameters())
        optimizer = torch.optim.Adam(parameters, lr=self.learning_rate, weight_decay=self.l2, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.max_iter)
        for step in range(self.max_iter):
            if self.penalty_ is not None and step % _ADAPT_EVERY == 0:
                with torch.no_grad():
                    self.penalty_.adapt(self._standard_scores(steer[0]), *steer[1:])
            rows = torch.tensor(random.randint(len(train[0]), size=self.batch_size))
            features, labels, groups = (column[rows] for column in train)
            scores = self._standard_scores(features)
            misranked = torch.sigmoid(2 * (scores[labels == 0, None] - scores[labels == 1]))
            loss = misranked.sum() / max(misranked.numel(), 1)
            if self.penalty_ is not None:
                loss = loss + self.penalty_(scores, labels, groups)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()

    def _standard_scores(self, features: Tensor) -> Tensor:
        scores = self.network_(features)
        return (scores - scores.mean()) / (scores.var() + 1e-8).sqrt()

    def _outputs(self, X: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            return self.network_(torch.tensor(self.scaler_.transform(X))).numpy()


def _is_named(constraint: Constraint, name: str) -> bool:
    """A constraint may be an array of weights, which cannot be compared with a name."""
    return isinstance(constraint, str) and constraint == name


def _in_rank_order(classes: np.ndarray, declared: list[Any] | None) -> np.ndarray:
    """The negative class and the positive one. The alphabet does not say which is which."""
    order: list[Any] | None
    if declared:
        order = declared
    elif isinstance(classes[0], str):
        order = order_shown_by(classes.tolist())
    else:
        order = classes.tolist()
    if order is None:
        raise ValueError(
            f"The names {classes.tolist()} do not show which class is the positive one. Pass y as 0 and 1, or as an "
            "ordered pandas Categorical with the positive class last."
        )
    return classes[np.argsort([order.index(name) for name in classes.tolist()])]
