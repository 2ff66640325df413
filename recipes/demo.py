"""Train on solar-cell images for a few minutes, then grade two cells that the model has never trained on."""

import argparse
from pathlib import Path

from hf_cbamr import Ranker, load_benchmark, workflows
from hf_cbamr.cli.main import run
from hf_cbamr.data.splits import read_column
from hf_cbamr.report.summary import sentences
from hf_cbamr.report.tables import headline

FOLDER = "runs/demo"
CELLS_PER_GRADE = 15


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time_budget", type=float, default=2.75, metavar="MINUTES")
    minutes = parser.parse_args(argv).time_budget
    results = workflows.train(
        "elpv", preset="auto", output_dir=FOLDER, target_fpr=0.05, thumbnails=True, overwrite=True, time_budget=minutes
    )
    print("", headline(results), *sentences(results)[: len(results.labels) - 1], "", sep="\n")

    # Any one cell can be among the false alarms that the budget allows, so it shows the median of several.
    print(f"Typical cells that it never trained on, each with the middle score of {CELLS_PER_GRADE}:")
    test = load_benchmark("elpv")["test"]
    ranker = Ranker.from_pretrained(FOLDER)
    labels = read_column(test, "label")
    for label in (min(labels), max(labels)):
        cells = test.select([row for row, own in enumerate(labels) if own == label][:CELLS_PER_GRADE])
        by_score = ranker.score(cells).mean(axis=1).argsort()
        [result] = ranker.predict(cells.select([by_score[len(cells) // 2]]))
        print(
            f"{Path(result['id']).name}: true grade {ranker.labels[label]}, graded at least {result['grade_label']}, "
            f"best guess {result['best_guess_label']}"
        )
    print(f"\nA grade is the probability of a defect. Open {FOLDER}/report.html in a browser.")


if __name__ == "__main__":
    run(main)
