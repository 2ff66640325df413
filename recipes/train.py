"""`hf-cbamr train` as a script for `accelerate launch`. See `--help`."""

from hf_cbamr.cli.main import run
from hf_cbamr.cli.train import main

if __name__ == "__main__":
    run(main)
