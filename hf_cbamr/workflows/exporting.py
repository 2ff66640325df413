"""Export a ranker to ONNX, with its certificate if that is still true."""

import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ..artifacts.staging import RANKER_FILE, refuse_others_files
from ..artifacts.writing import writing_to
from ..data.options import DataOptions
from ..evidence.delivery import measure_delivery
from ..evidence.guarantee import VOID
from ..evidence.results import Results
from ..fitting.unused import warn_of_unused
from ..metrics.budget import Budget
from ..metrics.calibration import budget_of, cuts_in_use, with_basis, with_margin
from ..metrics.operating_point import mean_over_cuts
from ..provenance.overlap import Overlap
from ..provenance.rows import Rows
from ..provenance.seen import LEARNT, SeenRows
from ..provenance.usable import usable_rows
from ..ranker.calibrating import as_decided, purpose_of, ranking_of, score_rows
from ..ranker.exported import in_service, record_rows, seen_by
from ..ranker.held_out import load_rows
from ..ranker.ranker import Ranker, open_ranker, staged_ranker
from ..scorers.inputs import name_inputs
from ..scorers.onnx_scorer import OnnxScorer
from ..scorers.rounding import ROUNDING_FACTOR
from ..signatures import PathLike, workflow
from .calibration import calibrate

_EXAMPLES = 48


@workflow(DataOptions, without=("labels", "reverse", "split_seed"))
def export(
    ranker: Ranker | PathLike,
    dataset: Any = None,
    *,
    output_dir: PathLike,
    format: Literal["onnx"] = "onnx",
    quantize: bool = False,
    max_recall_loss: float = 0.02,
    overwrite: bool = False,
    rows_are_new: bool = False,
    revision: str | None = None,
    **data_options: Any,
) -> Results:
    """Write a ranker as an ONNX file, which `predict` and `Ranker` run without torch.

    With --dataset, the new file is calibrated itself.

    Args:
        ranker: A ranker's folder or Hub id.
        output_dir: Where to write the new ranker.
        format: The format of the model's file.
        quantize: Compute in int8. It needs --dataset for new thresholds.
        max_recall_loss: The mean recall that --quantize may cost, as a share of the cases.
        overwrite: Replace the ranker that is there.
        rows_are_new: Vouch that the model has not learnt these rows, where that cannot be checked.
        revision: A branch, tag or commit of a ranker on the Hub.
    """
    from ..scorers.export import probe_inputs, write_onnx
    from ..scorers.torch_scorer import CutScorer

    if quantize and dataset is None:
        raise ValueError("A quantised model scores differently, so it needs new thresholds. Give rows with --dataset.")
    folder, original = Path(output_dir), open_ranker(ranker, revision=revision, device="cpu")
    if original.folder and folder.resolve() == original.folder.resolve():
        raise ValueError(
            "The export would replace the only checkpoint that can be trained. Choose another --output_dir."
        )
    if not isinstance(original.scorer, CutScorer):
        raise ValueError("This ranker needs no export: it is an ONNX ranker already, or it reads columns of scores.")
    warn_of_unused(data_options, {"without --dataset": data_options if dataset is None else ()})
    with writing_to(folder), tempfile.TemporaryDirectory() as scratch:
        refuse_others_files(folder, RANKER_FILE, overwrite)
        write_onnx(original.scorer, Path(scratch))
        seen = _quantize(original, Path(scratch), dataset, dict(data_options)) if quantize else seen_by(original)
        scorer = OnnxScorer(Path(scratch), windows=original.scorer.windows, mirror=original.scorer.mirror)
        exported = Ranker(scorer, None, labels=original.labels, loss=original.loss, head=original.head)
        exported.manifest = original.manifest
        record_rows(exported, seen)

        origin = {name: value for name, value in original.results.extra.items() if name == "classifier"}
        results = Results(original.labels, None, run=original.results.run, extra=origin)
        footer = f"Wrote the ranker to {folder}."
        if original.calibration and not in_service(original) and dataset is None:
            raise ValueError(f"{VOID} Give rows with --dataset.")
        if calibration := in_service(original):
            with warnings.catch_warnings(action="ignore"):  # some probes are too long on purpose
                probes = probe_inputs(original.scorer)
                gap = float(np.abs(exported.score(probes) - original.score(probes)).max())
            is_within = gap <= calibration.margin and not quantize
            carried = with_margin(calibration, ROUNDING_FACTOR * gap) if is_within else with_basis(calibration, "void")
            exported.calibration = replace(carried, _seal=None)
            results = replace(original.results if is_within else results, calibration=exported.calibration)
            footer += f" It scores within {gap:.2g} of the original, whose margin is {calibration.margin:.2g}."
            if not is_within and dataset is None:
                raise ValueError(
                    f"The export's scores differ by {gap:.2g}, more than the thresholds' margin of "
                    f"{calibration.margin:.2g}. Give rows with --dataset, to set new ones."
                )
        if dataset is not None:
            exported.calibration = exported.calibration or original.calibration  # void, but it has the budget
            compared = (
                _compare_recall(original, exported, dataset, dict(data_options), max_recall_loss) if quantize else ""
            )
            record: dict[str, Any] = {"output_dir": folder, "overwrite": overwrite, "rows_are_new": rows_are_new}
            exported.save_pretrained(Path(scratch, "ranker"))
            results = calibrate(Path(scratch, "ranker"), dataset, **record, **data_options)
            results = replace(results, ranker=Ranker.from_pretrained(folder))
            return replace(results, footer=f"{results.footer} {compared}".strip())
        with staged_ranker(exported, folder, results, overwrite=overwrite):
            pass
    return replace(results, ranker=Ranker.from_pretrained(folder), footer=footer)


def _compare_recall(original: Ranker, exported: Ranker, dataset: Any, options: dict[str, Any], most_loss: float) -> str:
    """Say what each model's grades deliver when calibrated on the same rows. Raises if the export loses too much."""
    budget = replace(budget_of(original.calibration) if original.calibration else Budget(), if_short="allow")
    with warnings.catch_warnings(action="ignore"):  # calibration reads the rows again, and warns
        rows = load_rows(DataOptions.take(dataset, options), None, original)
        ranking = ranking_of(exported, budget)
        usable = usable_rows(Rows.of(rows), seen_by(exported), purpose_of(budget), ranking, rows_are_new=True)
        rows = rows.select(np.flatnonzero(usable.is_new))
        recalls = []
        for scored in (as_decided(ranker, score_rows(ranker, rows)) for ranker in (original, exported)):
            delivery = measure_delivery(scored, calibration := scored.calibrate(budget))
            recalls.append(
                mean_over_cuts(np.array([one.estimate for one in delivery.recall]), cuts_in_use(calibration))
            )
    if np.isnan(recalls[0]):
        return "These rows hold no case, so the export's recall could not be compared with the original's."
    compared = f"On these rows its mean recall is {recalls[1]:.1%}, and the original's {recalls[0]:.1%}."
    if recalls[0] - recalls[1] > most_loss:
        raise ValueError(f"Quantising costs too much. {compared} Leave out --quantize, or raise --max_recall_loss.")
    return compared


def _quantize(original: Ranker, folder: Path, dataset: Any, options: dict[str, Any]) -> SeenRows:
    """Returns the record of seen rows. The examples shape the model, so they count as learnt."""
    from ..scorers.quantize import quantize

    seen = seen_by(original)
    with warnings.catch_warnings(action="ignore"):  # calibration reads the rows again, and warns
        rows = load_rows(DataOptions.take(dataset, options), None, original)
    is_learnt = Overlap.of(seen, rows).among(seen.used_as(LEARNT))
    pool = np.flatnonzero(is_learnt) if is_learnt.any() else np.arange(len(rows))
    count = min(_EXAMPLES, len(pool) if is_learnt.any() else max(2, len(pool) // 10))
    examples = rows.select(np.random.default_rng(0).choice(pool, count, replace=False))
    quantize(folder, [item for _, item in name_inputs(examples, original.scorer)[0]])
    return seen if is_learnt.any() else seen + SeenRows.of(examples, "train", LEARNT)
