"""An embedding model with the threshold at which two inputs count as one identity."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from huggingface_hub import ModelCardData

from ..artifacts.launcher import is_first_process
from ..artifacts.migrations import migrate_export, migrate_verifier
from ..artifacts.push import LOCAL_SNIPPET
from ..artifacts.staging import (
    CARD_FILE,
    RESULTS_FILE,
    VERIFIER_FILE,
    read_json,
    read_marker,
    write_json,
)
from ..evidence.guarantee import NOT_A_CHECK, UNCHECKED, VOID, percent
from ..metrics.calibration import Calibration, is_certified, rates_of
from ..metrics.summary import tpr_key
from ..models.plain import load_saved
from ..ranker.exported import Exported, calibration_with_margin, staged
from ..scorers.scorer import BATCH_SIZE, Scored
from ..scorers.scoring import all_readable, score_all, score_each
from ..scorers.torch_scorer import ModelScorer
from .calibration import describe_shortage
from .items import check_count, check_features
from .scoring import cosine_rows

FORMAT_VERSION = 3


class Verification(TypedDict):
    """One pair's result. Without valid thresholds, `match` is None. A text that is too long is not certified."""

    score: float
    match: bool | None
    certified: bool


class Verifier(Exported):
    """Says whether two inputs show one identity: whether the cosine of their embeddings is above a threshold.

    Args:
        model: A transformers classifier whose outputs are the embedding. It runs on the device that it is on.
        processor: Its image processor or tokenizer.
        calibration: The result of `calibrate_pairs`. It can be set later, and without it there are only scores.

    Examples:
        >>> verifier = Verifier.from_pretrained("my-verifier")  # doctest: +SKIP
        >>> verifier.verify("a.jpg", "b.jpg")["match"]  # doctest: +SKIP
        True
    """

    _MARKER = VERIFIER_FILE

    def __init__(self, model: Any, processor: Any, *, calibration: Calibration | None = None) -> None:
        scorer = model if isinstance(model, ModelScorer) else ModelScorer(model, processor)
        super().__init__(scorer, calibration)

    def __repr__(self) -> str:
        return f"<Verifier. {state_pair_guarantee(self.calibration)}>"

    @classmethod
    def _load(cls, folder: Path, device: Any) -> "Verifier":
        stored = migrate_verifier(read_marker(folder, VERIFIER_FILE, FORMAT_VERSION))
        try:
            calibration = Calibration.from_dict(stored["calibration"]) if stored["calibration"] else None
            decode_scale = dict(stored["scorer"]).get("decode_scale")
        except (KeyError, TypeError) as error:
            raise ValueError(f"The export in {folder} is damaged ({error!r}). Copy or download it again.") from None
        model, processor = load_saved(folder)
        scorer = ModelScorer(model, processor, decode_scale=decode_scale)
        scorer.move_to(device, calibration)
        return cls(scorer, None, calibration=calibration)

    def _read_results(self, folder: Path) -> dict[str, Any]:
        return migrate_export(read_json(folder / RESULTS_FILE), folder)

    def _check_fits(self, calibration: Calibration | None) -> None:
        if calibration is not None and len(calibration.thresholds) != 1:
            raise ValueError("A verifier has one threshold. Set it with calibrate_pairs.")

    def save_pretrained(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the checkpoint, verifier.json and a card. Results that were loaded stay while they are true.

        Args:
            folder: Where to write. It is created if need be.
            overwrite: Replace the verifier that is there.

        Examples:
            >>> verifier.save_pretrained("my-verifier")  # doctest: +SKIP
        """
        if not is_first_process():
            return
        results = self._evidence()
        calibration = self.calibration
        still_true = results and calibration and results.get("calibration") == calibration.to_dict()
        export(self, Path(folder), results if still_true else None, overwrite=overwrite)

    def embed(self, inputs: Any, *, batch_size: int = BATCH_SIZE) -> np.ndarray:
        """Embed inputs, as for `evaluate_pairs` and `calibrate_pairs`.

        Args:
            inputs: Paths, PIL images or texts, as in `Ranker.predict`. One that is unreadable raises ValueError.
            batch_size: The number of inputs that the model sees at once.

        Returns:
            The embeddings, of shape (N, D).

        Examples:
            >>> verifier.embed(["a.jpg", "b.jpg"]).shape  # doctest: +SKIP
            (2, 128)
        """
        return score_all(self.scorer, inputs, check_count(batch_size, "batch_size"))

    def verify(self, first: Any, second: Any) -> Verification:
        """Say whether two inputs show one identity. It warns while the threshold is not certified.

        Args:
            first: A path, a PIL image or a text.
            second: The input to compare it with.

        Returns:
            A dict with the cosine as `score`, whether the two `match`, and whether that decision is `certified`.
            Without a valid threshold, `match` is None.

        Examples:
            >>> verifier.verify("a.jpg", "b.jpg")  # doctest: +SKIP
            {'score': 0.83, 'match': True, 'certified': True}
        """
        scored = [self._embed_alone(first), self._embed_alone(second)]
        embeddings = check_features(np.array([one.scores for one in scored]), "The model's output")
        first_direction, second_direction = cosine_rows(embeddings)
        score = float(np.dot(first_direction, second_direction))
        calibration = calibration_with_margin(self)
        certified = is_certified(calibration)
        if not certified:
            warnings.warn(state_pair_guarantee(self.calibration), stacklevel=2)
        match = None if calibration is None else bool(calibration.flags([score]).item())
        is_truncated = any(one.is_truncated for one in scored)
        return Verification(score=score, match=match, certified=certified and not is_truncated)

    def _embed_alone(self, item: Any) -> Scored:
        """So that a score depends on neither the order of the two nor the other's padding."""
        return next(all_readable(score_each(self.scorer, [item], batch_size=1, progress=False)))


def state_pair_guarantee(calibration: Calibration | None) -> str:
    if calibration is None:
        return "Not certified: this verifier is not calibrated, so it has no threshold and promises no rate."
    if calibration.basis == "void":
        return VOID
    rate = percent(rates_of(calibration)[0])
    if calibration.confidence is None:
        return (
            f"Not certified: the threshold is empirical. It accepted at most {rate} of the negative pairs that set it, "
            "and the rate on new identities can well be higher."
        )
    confidence = percent(calibration.confidence)
    unchecked = UNCHECKED if calibration.basis == "assumed" else ""
    if is_certified(calibration):
        promise = f"at most {rate} of pairs of two new identities are accepted"
        return f"Certified: with {confidence} confidence, {promise}.{unchecked}"
    return (
        f"Not certified: a false positive rate of {rate} with {confidence} confidence needs "
        f"{calibration.negatives_needed:,} negative pairs that share no identity; there were "
        f"{calibration.negatives[0]:,}, which keep {percent(calibration.certified_fpr[0])}."
    )


def explain_rates(fpr: float, calibration: Calibration | None) -> str | None:
    """Why the certified rate is higher than the rate `fpr` of the figures, if it is."""
    if calibration is None or not is_certified(calibration):
        return None
    certified = rates_of(calibration)[0]
    if certified <= fpr:
        return None
    shortage = describe_shortage(int(calibration.negatives[0]), fpr, calibration.confidence)
    return (
        f"The figures at {percent(fpr)} are measured on all pairs of these identities, and promise nothing about "
        f"others. The {percent(certified)} is what can be proved for new ones. {shortage}"
    )


def describe_evidence(results: Mapping[str, Any], calibration: Calibration | None) -> str:
    """The figures, the promise, and why their rates differ."""
    paragraphs = [
        format_results(results),
        state_pair_guarantee(calibration),
        explain_rates(results["fpr"], calibration),
    ]
    return "\n\n".join(filter(None, paragraphs))


def export(verifier: Verifier, folder: Path, results: Mapping[str, Any] | None, *, overwrite: bool) -> None:
    """Write the model, its threshold, its card and any results as one atomic export."""
    calibration = verifier.calibration.to_dict() if verifier.calibration else None
    metadata = {"format_version": FORMAT_VERSION, "calibration": calibration, "scorer": verifier.scorer.settings()}
    with staged(verifier, folder, metadata, overwrite=overwrite) as staging:
        (staging / CARD_FILE).write_text(_card(verifier.calibration, results), encoding="utf-8")
        if results:
            write_json(staging / RESULTS_FILE, {**results, "calibration": calibration})


def format_results(results: Mapping[str, Any]) -> str:
    """The test figures as Markdown."""
    key = tpr_key(results["fpr"])
    lines = [
        f"On all pairs of {results['identities']['test']} identities unseen in training:",
        "",
        f"| Embedding | TPR at FPR {percent(results['fpr'])} | 95% interval by identity | AUC |",
        "|---|---|---|---|",
    ]
    for name, prefix in {"Before training": "untrained", "Trained": "test"}.items():
        tpr = f"{prefix}_{key}"
        interval = f"{results[f'{tpr}_low']:.3f} to {results[f'{tpr}_high']:.3f}"
        lines.append(f"| {name} | {results[tpr]:.3f} | {interval} | {results[f'{prefix}_auc']:.4f} |")
    at_threshold = (
        f"At the stored threshold, those pairs have a TPR of {percent(results['test_threshold_tpr'])} and an "
        f"FPR of {percent(results['test_threshold_fpr'])}."
    )
    if results.get("shares_test"):
        at_threshold += f" These identities also set the threshold, so that FPR is {NOT_A_CHECK}."
    return "\n".join([*lines, "", at_threshold])


def _card(calibration: Calibration | None, results: Mapping[str, Any] | None) -> str:
    header = ModelCardData(library_name="transformers", tags=["hf-cbamr", "verification", "low-fpr"]).to_yaml()
    sections: list[str | None] = [
        f"---\n{header}\n---",
        "# Verifier",
        "The model's logits are an embedding. Two inputs match when the cosine of their embeddings is strictly above "
        f"the threshold in `{VERIFIER_FILE}`.",
        f'```python\nfrom hf_cbamr.pairs import Verifier\n\nVerifier.{LOCAL_SNIPPET}.verify("a.jpg", "b.jpg")\n```',
        state_pair_guarantee(calibration),
        "Rates hold for identities like those that set the threshold, and on average: one group, look-alikes or a "
        "deliberate impostor can be accepted far more often.",
    ]
    if results:
        sections += [
            "## Results",
            format_results(results),
            explain_rates(results["fpr"], calibration),
            f"`{RESULTS_FILE}` holds the data's name and the settings.",
        ]
    return "\n\n".join(filter(None, sections)) + "\n"
