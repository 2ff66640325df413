"""Upload a ranker or a verifier with its card, or the metric as a Space, to the Hugging Face Hub."""

import argparse

from .. import workflows
from ..evaluate_module import NAME, space_files


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hf-cbamr push",
        usage="%(prog)s FOLDER REPO_ID [--public]\n       %(prog)s --metric REPO_ID [--public]",
        description=__doc__,
        epilog="The token comes from `hf auth login` or HF_TOKEN.",
    )
    add = parser.add_argument
    add("folder", nargs="?", help="a finished run; its checkpoints, predictions and report stay on this machine")
    add("repo_id", nargs="?", help="owner/name, created if it does not exist")
    add("--metric", metavar="REPO_ID", help="upload the tpr_at_fpr module for `evaluate.load(REPO_ID)` instead")
    shown = parser.add_mutually_exclusive_group().add_argument
    shown("--public", dest="private", action="store_false", default=None, help="create it public (default: private)")
    shown("--private", action="store_true", default=None, help="also refuse a repository that exists and is public")
    return parser


def main(argv: list[str]) -> None:
    parser = build_parser()
    arguments = parser.parse_intermixed_args(argv)
    if not (arguments.folder is None if arguments.metric else arguments.repo_id):
        parser.error("give either a folder and a repository, or --metric with a repository")
    if arguments.metric:
        from ..artifacts.push import push_space

        url = push_space(space_files(), f"{NAME}.py", arguments.metric, private=arguments.private)
    else:
        url = workflows.push(arguments.folder, arguments.repo_id, private=arguments.private)
    print(f"Pushed to {url}")
