"""Train ReXNet on each of the paper's benchmarks that is at hand, and push each ranker with its card.

Run it again with the same flags to go on: a finished run is only pushed, and an unfinished one resumes. Any other flags
are those of `hf-cbamr train`. Nothing is downloaded but the model.
"""

import argparse
import os
from pathlib import Path
from typing import Any

from hf_cbamr import workflows
from hf_cbamr.artifacts.push import check_before_training
from hf_cbamr.artifacts.staging import RANKER_FILE
from hf_cbamr.cli.main import run
from hf_cbamr.cli.train_flags import parse_training
from hf_cbamr.data.benchmarks import BENCHMARKS
from hf_cbamr.evidence.results import read_results
from hf_cbamr.fitting.record import describe_command, differing_flags
from hf_cbamr.fitting.settings import RunOptions

NAMES = ("utkface", "dr", "nsfw", "age_prediction")
START_AGAIN = "Choose another --output_dir, or add --overwrite to train anew."


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("owner", help="your name or an organisation's on the Hub")
    parser.add_argument("--data_dir", default=os.environ.get("HF_CBAMR_DATA"), help="has a folder for each benchmark")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/publish"), help="for the runs")
    parser.add_argument("--public", action="store_true", help="publish those whose data's terms allow it")
    args, flags = parser.parse_known_args(argv)
    at_hand = [name for name in NAMES if args.data_dir and Path(args.data_dir, name).is_dir()]
    if not at_hand:
        raise FileNotFoundError(
            f"No folder {', '.join(NAMES)} is in --data_dir or $HF_CBAMR_DATA. See docs/datasets.md."
        )
    repo_ids = {name: f"{args.owner}/rexnet-{name.replace('_', '-')}" for name in at_hand}
    privacy = {name: not (args.public and BENCHMARKS[name].allows_public_models) for name in at_hand}
    runs = {name: training_options(name, args.data_dir, args.output_dir / name, flags) for name in at_hand}
    unfinished = [name for name in at_hand if not is_finished(runs[name])]
    for name in at_hand:
        check_before_training(repo_ids[name], private=privacy[name], marker=RANKER_FILE)
    failures = []
    for name in at_hand:
        if name in unfinished:
            print(workflows.train(**runs[name]) or "")
        if os.environ.get("RANK", "0") != "0":
            continue
        try:
            url = workflows.push(args.output_dir / name, repo_ids[name], private=privacy[name])
        except ConnectionError as error:  # The other benchmarks can still train.
            failures.append(str(error))
            continue
        print(f"Pushed {'privately' if privacy[name] else 'publicly'} to {url}. {BENCHMARKS[name].terms}")
    absent = [name for name in NAMES if name not in at_hand]
    if absent:
        print(f"Not in {args.data_dir}: {', '.join(absent)}.")
    if failures:
        raise ConnectionError("\n".join([*failures, "Run the same command again."]))


def training_options(name: str, data_dir: str, folder: Path, flags: list[str]) -> dict[str, Any]:
    own = ["--dataset", name, "--data_dir", data_dir, "--output_dir", str(folder)]
    if name == "nsfw":
        own.append("--skip_unreadable")
    options = parse_training(workflows.train, [*own, *flags])
    if not options.get("overwrite"):
        options.setdefault("resume_from_checkpoint", True)
    if "time_budget" not in options:  # which only auto has
        options.setdefault("preset", "default")
    return options


def is_finished(options: dict[str, Any]) -> bool:
    """Refuses a run that was made with other flags, such as a quick trial."""
    folder = Path(options["output_dir"])
    if options.get("overwrite") or not (folder / RANKER_FILE).is_file():
        return False
    results = read_results(folder)
    if results is None or results.run is None:
        raise FileExistsError(f"{folder} holds a ranker that does not say how it was trained. {START_AGAIN}")
    settings = {name: value for name, value in options.items() if name not in ("dataset", "preset")}
    asked = RunOptions.of(options["dataset"], options.get("preset"), settings)
    differences = differing_flags(results.run.command, describe_command(asked, asked.draft.recipe.model, {}))
    if asked.preset == "auto":
        raise FileExistsError(
            f"{folder} holds a run of --preset auto, whose time budget is not on record. If it is the one that you "
            f"want, upload it with `hf-cbamr push`. {START_AGAIN}"
        )
    if differences:
        raise FileExistsError(f"{folder} holds a run that differs in {', '.join(differences)}. {START_AGAIN}")
    return True


if __name__ == "__main__":
    run(main)
