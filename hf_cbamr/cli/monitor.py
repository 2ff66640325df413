"""Watch a ranker in service: compare new inputs with its reference, and test its budget on audited labels."""

import argparse

from .. import workflows
from .flags import add_ranker_arguments, given_options

ALARM_STATUS = 3


def main(argv: list[str]) -> None:
    epilog = f"The exit status is {ALARM_STATUS} on an alarm."
    parser = argparse.ArgumentParser(prog="hf-cbamr monitor", description=__doc__, epilog=epilog)
    add = parser.add_argument
    add("ranker", help="a run's folder or a Hub id")
    add("--dataset", required=True, help="a folder, table or text file of inputs; rows that were counted are skipped")
    add("--output_dir", required=True, help="where the state and the page are kept between runs")
    add("--input_column", help="a table's column of image paths or texts (default: found by name)")
    add("--label_column", help="the labels of rows that were chosen at random, empty for the rest (default: label)")
    add(
        "--subject_column",
        help="rows that share this column count once (default: the ranker's, or one such as patient_id)",
    )
    add_ranker_arguments(parser)
    run = workflows.monitor(**given_options(parser.parse_args(argv)))
    counts = f"{run['rows']:,} new inputs, {run['audited']:,} new labels."
    print(*(f"ALARM: {alarm}" for alarm in run["alarms"]), counts, *run["notes"], sep="\n")
    if run["alarms"]:
        raise SystemExit(ALARM_STATUS)
