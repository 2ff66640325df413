"""Whether "Certified" holds through the commands, on untidy tables from populations whose true rates are known.

Each trial runs a random sequence of workflows, and computes the exact rates of the ranker that it ends with. Trials are
added to --output as they end, so a stopped run goes on from there: use a new file when the package has changed. To
compare the recall with another release's, run this with that release installed, and give its file as --baseline.
The exit status is 1 if a kind breaks the promise.
"""

import argparse
import gc
import json
import sys
from dataclasses import asdict
from pathlib import Path

from _promise.kinds import KINDS
from _promise.trials import Outcome, run_trial, without_presentation
from _promise.verdicts import HEADER, Verdict
from _timing import print_table
from tqdm import tqdm


def read_outcomes(path: Path, kind: str) -> list[Outcome]:
    outcomes = [Outcome(**json.loads(line)) for line in path.read_text(encoding="utf-8").splitlines()]
    return [outcome for outcome in outcomes if outcome.kind == kind]


def run_missing_trials(path: Path, kind: str, trials: int) -> None:
    done = {outcome.seed for outcome in read_outcomes(path, kind)}
    missing = [seed for seed in range(trials) if seed not in done]
    for seed in tqdm(missing, kind, leave=False, disable=None):
        line = json.dumps(asdict(run_trial(kind, seed)))
        with path.open("a", encoding="utf-8") as file:
            file.write(f"{line}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True, help="a JSON Lines file with a line for each trial")
    parser.add_argument("--baseline", type=Path, help="the --output of another release")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS), metavar="KIND", help="%(choices)s")
    parser.add_argument("--trials", type=int, help="for each kind (default: 1,000, or 100 where a model must score)")
    args = parser.parse_args()
    if args.baseline and not args.baseline.is_file():
        parser.error(f"there is no file {args.baseline}")

    args.output.touch()
    verdicts = []
    with without_presentation():
        gc.freeze()  # Otherwise each collection of garbage walks through all of torch and transformers.
        for kind in args.kinds:
            run_missing_trials(args.output, kind, args.trials or KINDS[kind].full_trials)
            baseline = read_outcomes(args.baseline, kind) if args.baseline else []
            verdicts.append(Verdict(kind, read_outcomes(args.output, kind), baseline))
    print_table(HEADER, [verdict.cells() for verdict in verdicts])
    faults = [f"{verdict.kind}: {fault}" for verdict in verdicts for fault in verdict.faults()]
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
