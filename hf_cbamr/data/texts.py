"""A text input: one text, or a pair of them."""

from collections.abc import Mapping
from typing import Any

# Far more than any token has, so that cutting a text by characters first changes none of the tokens kept.
_CHARACTERS_PER_TOKEN = 64


def text_parts(item: Any, needs_pair: bool) -> list[str]:
    parts: Any = [item.get("text"), item.get("text_pair")] if isinstance(item, Mapping) else item
    parts = list(parts) if isinstance(parts, tuple | list) and len(parts) == 2 else [parts]
    if not all(isinstance(part, str) for part in parts):
        raise ValueError(f"This model reads text, but got {type(item).__name__}: {item!r:.60}.")
    if needs_pair and len(parts) == 1:
        raise ValueError("This model reads pairs of texts. Pass a list of (text, text_pair), or both columns.")
    return parts


def shortened(parts: list[str], most_tokens: int, side: str) -> str | tuple[str, ...]:
    """As a tokenizer takes it, without the far end of a text that it would spend long on and then drop."""
    most = _CHARACTERS_PER_TOKEN * min(most_tokens, 2**24)
    parts = [text[-most:] if side == "left" else text[:most] for text in parts]
    return parts[0] if len(parts) == 1 else tuple(parts)
