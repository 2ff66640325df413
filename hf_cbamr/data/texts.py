"""A text input: one text, or a pair of them."""

from collections.abc import Mapping
from typing import Any


def text_parts(item: Any, needs_pair: bool) -> list[str]:
    parts: Any = [item.get("text"), item.get("text_pair")] if isinstance(item, Mapping) else item
    parts = list(parts) if isinstance(parts, tuple | list) and len(parts) == 2 else [parts]
    if not all(isinstance(part, str) for part in parts):
        raise ValueError(f"This model reads text, but got {type(item).__name__}: {item!r:.60}.")
    if needs_pair and len(parts) == 1:
        raise ValueError("This model reads pairs of texts. Pass a list of (text, text_pair), or both columns.")
    return parts
