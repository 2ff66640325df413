"""Train ReXNet on each of the paper's benchmarks that is at hand, and push each ranker with its card.

Run it again to go on: a finished run is only pushed, and an unfinished one resumes. Any other flags are those of
`hf-cbamr train`. Nothing is downloaded but the model.
"""

import argparse
import os
from pathlib import Path

from hf_cbamr import workflows
from hf_cbamr.artifacts.push import check_credentials
from hf_cbamr.artifacts.staging import RANKER_FILE
from hf_cbamr.cli.commands import train
from hf_cbamr.cli.main import run
from hf_cbamr.data.benchmarks import BENCHMARKS

NAMES = ("utkface", "dr", "nsfw", "age_prediction")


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
    for name in at_hand:
        check_credentials(repo_ids[name], private=privacy[name])
    for name in at_hand:
        if not ((folder := args.output_dir / name) / RANKER_FILE).is_file():
            own = ["--dataset", name, "--data_dir", args.data_dir, "--output_dir", str(folder)]
            own += ["--resume_from_checkpoint", *["--skip_unreadable"] * (name == "nsfw")]
            train([*own, *flags], preset="default")
        if os.environ.get("RANK", "0") == "0":
            url = workflows.push(folder, repo_ids[name], private=privacy[name])
            print(f"Pushed {'privately' if privacy[name] else 'publicly'} to {url}. {BENCHMARKS[name].terms}")
    if absent := [name for name in NAMES if name not in at_hand]:
        print(f"Not in {args.data_dir}: {', '.join(absent)}.")


if __name__ == "__main__":
    run(main)
