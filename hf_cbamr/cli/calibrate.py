"""Set a ranker's thresholds again, on new data or at a new rate, without training."""

import argparse
from pathlib import Path

from .data_flags import add_data_arguments
from .ranker_flags import add_ranker_arguments, add_split_argument, load_held_out, locate_ranker


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hf-cbamr calibrate", description=__doc__)
    add = parser.add_argument
    add("ranker", help="a run's folder or a Hub id")
    add("--fpr", type=float, help="the false positive rate to keep (default: the ranker's, or 0.01)")
    promise = parser.add_mutually_exclusive_group().add_argument
    promise("--confidence", type=float, help="that the rate holds at all cuts (default: the ranker's, or 0.95)")
    promise("--empirical", action="store_true", help="keep the rate on these rows only, with no guarantee")
    add("--output_dir", type=Path, help="where to write the new ranker (default: in place, which needs --overwrite)")
    add("--overwrite", action="store_true", help="replace the ranker that is there, with its card and report")
    add_split_argument(parser)
    add_data_arguments(parser)
    add_ranker_arguments(parser)
    return parser


def main(argv: list[str]) -> None:
    arguments = build_parser().parse_args(argv)
    if arguments.output_dir is None and not (arguments.overwrite and Path(arguments.ranker).is_dir()):
        raise ValueError("Name a folder for the new ranker with --output_dir, or replace a local one with --overwrite.")
    from ..hub.evaluation import score_rows
    from ..hub.ranker import Ranker
    from ..hub.recalibrate import write_recalibrated
    from ..hub.staging import RANKER_FILE, refuse_existing
    from ..metrics import calibrate
    from ..metrics.inputs import check_rate
    from ..report.tables import format_results

    source = locate_ranker(arguments.ranker, arguments.revision)
    output_dir = arguments.output_dir or source
    refuse_existing(output_dir / RANKER_FILE, arguments.overwrite)
    ranker = Ranker.from_pretrained(source, device=arguments.device)
    fpr, confidence = (ranker.calibration.fpr, ranker.calibration.confidence) if ranker.calibration else (0.01, None)
    fpr = fpr if arguments.fpr is None else check_rate(arguments.fpr, "--fpr")
    if arguments.confidence is not None:
        confidence = check_rate(arguments.confidence, "--confidence")
    confidence = None if arguments.empirical else confidence or 0.95

    # The test rows stay out too, since they measure the new thresholds.
    dataset = load_held_out(arguments, [source], used_for=("train", "validation", "test"))
    rows = score_rows(ranker, dataset, batch_size=arguments.batch_size)
    calibration = calibrate(
        rows.labels, rows.cut_scores, fpr, confidence, rows.subjects, num_classes=len(ranker.labels)
    )
    results = write_recalibrated(
        source, output_dir, calibration, rows, dataset=arguments.dataset, overwrite=arguments.overwrite
    )
    print(f"{format_results(results)}\n\nWrote the ranker to {output_dir}.")
