"""Which process of a launched script writes its exports."""

import sys


def is_first_process() -> bool:
    """As in transformers, the first process writes for all. The others do not wait, as a script may leave them out."""
    distributed = sys.modules.get("torch.distributed")  # a program without torch has no processes to share with
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        return True
    return distributed.get_rank() == 0
