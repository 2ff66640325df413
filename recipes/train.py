"""`hf-cbamr train` as a script for `accelerate launch`. See `--help`."""

from hf_cbamr.cli.train import main
from hf_cbamr.cli.main import run

if __name__ == "__main__":
    run(main)
