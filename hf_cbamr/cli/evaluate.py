"""Measure a ranker on labelled data, or a table of anyone's scores and labels, and write a report."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from .data_flags import add_data_arguments, as_list
from .ranker_flags import add_ranker_arguments, add_split_argument, load_held_out, locate_ranker

if TYPE_CHECKING:
    from ..metrics import Calibration
    from ..report.scores import ScoredRows


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hf-cbamr evaluate", description=__doc__)
    add = parser.add_argument
    add("model", help="a run's folder or a Hub id, with --dataset; or a table of scores and labels")
    add("--baseline", help="a second ranker or table of the same rows, for paired intervals")
    add("--fpr", type=float, nargs="+", help="rates to report; the first sets a table's thresholds (0.01 0.003 0.03)")
    add(
        "--score_columns",
        nargs="+",
        metavar="NAME",
        help="a table's score, or one per cut (default: cut_0 ... or score)",
    )
    add("--num_resamples", type=int, default=1000, help="for the bootstrap intervals (default: 1000)")
    add("--output_dir", type=Path, default=Path("evaluation"), help="for the report and results (default: evaluation)")
    add("--overwrite", action="store_true", help="replace an earlier evaluation there")
    add("--thumbnails", action="store_true", help="show the images or texts of the highest negatives in the report")
    add_split_argument(parser)
    add_data_arguments(parser)
    add_ranker_arguments(parser)
    return parser


def main(argv: list[str]) -> None:
    arguments = build_parser().parse_args(argv)
    from ..hub.staging import PREDICTIONS_FILE, RANKER_FILE, REPORT_FILE, RESULTS_FILE, refuse_existing, write_json
    from ..metrics.inputs import check_rate
    from ..report.evidence import measure
    from ..report.page import write_report
    from ..report.tables import format_results

    output_dir = arguments.output_dir
    if (output_dir / RANKER_FILE).exists():
        raise ValueError(f"{output_dir} holds a ranker and the evidence of its run. Choose another --output_dir.")
    for name in (RESULTS_FILE, PREDICTIONS_FILE, REPORT_FILE):
        refuse_existing(output_dir / name, arguments.overwrite)
    fprs = [check_rate(fpr, "--fpr") for fpr in arguments.fpr or (0.01, 0.003, 0.03)]

    rows, baseline, calibration = _score(arguments)
    results = measure(
        rows, calibration, fprs, target_fpr=fprs[0], baseline=baseline, num_resamples=arguments.num_resamples
    )
    output_dir.mkdir(parents=True, exist_ok=True)
    title = " on ".join(Path(name).absolute().name for name in (arguments.model, arguments.dataset) if name)
    write_report(
        output_dir / REPORT_FILE, results, rows, title=title, baseline=baseline, thumbnails=arguments.thumbnails
    )
    rows.write_csv(output_dir / PREDICTIONS_FILE)
    write_json(output_dir / RESULTS_FILE, results)
    print(f"{format_results(results, groups=True)}\n\nReport: {output_dir / REPORT_FILE}")


def _is_table(name: str) -> bool:
    from ..data.tables import TABLE_SUFFIXES

    return Path(name).is_file() or (name.lower().endswith(TABLE_SUFFIXES) and not Path(name).is_dir())


def _score(arguments: argparse.Namespace) -> "tuple[ScoredRows, ScoredRows | None, Calibration | None]":
    """The model's rows, the baseline's scores for the same rows, and the model's calibration."""
    from ..report.score_table import pair_with

    names = [name for name in (arguments.model, arguments.baseline) if name]
    revisions = dict.fromkeys(names) | {arguments.model: arguments.revision}
    folders = {name: locate_ranker(name, revisions[name]) for name in names if not _is_table(name)}
    scored, calibrations, labels = {}, {}, as_list(arguments.labels)
    if folders:
        from ..hub.evaluation import score_rows
        from ..hub.ranker import Ranker

        dataset = load_held_out(arguments, list(folders.values()), used_for=("train", "validation", "calibration"))
        for name, folder in folders.items():
            ranker = Ranker.from_pretrained(folder, device=arguments.device)
            scored[name] = score_rows(ranker, dataset, batch_size=arguments.batch_size)
            calibrations[name], labels = ranker.calibration, ranker.labels
    elif arguments.dataset or arguments.split:
        raise ValueError(f"{arguments.model} is a table with its own labels, so --dataset and --split do not apply.")

    rows, *others = (scored.get(name) or _read_table(name, arguments, labels, bool(folders)) for name in names)
    return rows, pair_with(rows, others[0]) if others else None, calibrations.get(arguments.model)


def _read_table(
    path: str, arguments: argparse.Namespace, labels: list[str] | None, beside_ranker: bool
) -> "ScoredRows":
    from ..report.score_table import read_scores

    if beside_ranker:  # the data flags then describe --dataset
        return read_scores(path, labels=labels, score_columns=as_list(arguments.score_columns))
    return read_scores(
        path,
        labels=labels,
        bins=as_list(arguments.bins),
        label_column=arguments.label_column,
        score_columns=as_list(arguments.score_columns),
        subject_column=arguments.subject_column,
        group_columns=as_list(arguments.group_columns),
        reverse=arguments.reverse,
    )
