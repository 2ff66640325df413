"""What `train` and `compare` do: options and presets, the split plan, and fitting."""
