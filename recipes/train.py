"""`hf-cbamr train` with the paper's recipe as its preset, as a script for `accelerate launch`. See `--help`."""

from functools import partial

from hf_cbamr.cli.commands import train
from hf_cbamr.cli.main import run

if __name__ == "__main__":
    run(partial(train, preset="default"))
