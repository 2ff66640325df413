"""From the options of `train` to a fitted model."""
