"""Recognise running out of memory, which each device and runtime reports in its own way."""

import re

_SIGNS = re.compile(
    r"out of (device )?memory|can't allocate memory|failed to allocate|bad.alloc|ALLOC_FAILED|invalid buffer size", re.I
)


def is_out_of_memory(error: BaseException) -> bool:
    """A ValueError is a mistake of the user's, and may quote any text."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return not isinstance(error, ValueError) and bool(_SIGNS.search(str(error)))
