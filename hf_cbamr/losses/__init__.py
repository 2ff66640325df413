"""Training objectives: tensors in, a scalar out, all state in buffers."""

from .registry import HEADS, LOSSES, build_loss, num_outputs, output_names, read_out, resolve_head, settings_unused_by

__all__ = [
    "HEADS",
    "LOSSES",
    "build_loss",
    "num_outputs",
    "output_names",
    "read_out",
    "resolve_head",
    "settings_unused_by",
]
