"""`hf-cbamr compare` as a script for `accelerate launch`. See `--help`."""

from hf_cbamr.cli.commands import compare
from hf_cbamr.cli.main import run

if __name__ == "__main__":
    run(compare)
