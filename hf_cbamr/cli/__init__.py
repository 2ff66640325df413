"""Argument parsing and wiring for the `hf-cbamr` command."""
