"""A text input: one text, or a pair of them."""

import re
from collections.abc import Callable, Mapping
from typing import Any

# Far more than any token has, so that cutting a text by characters first changes none of the tokens kept.
_CHARACTERS_PER_TOKEN = 64
# Short texts are not tokenized a second time to be measured.
_MOST_TOKENS_PER_BYTE, _MOST_SPECIAL_TOKENS = 2, 8


def text_parts(item: Any, needs_pair: bool) -> list[str]:
    parts: Any = [item.get("text"), item.get("text_pair")] if isinstance(item, Mapping) else item
    parts = list(parts) if isinstance(parts, tuple | list) and len(parts) == 2 else [parts]
    if not all(isinstance(part, str) for part in parts):
        raise ValueError(f"This model reads text, but got {type(item).__name__}: {item!r:.60}.")
    if needs_pair and len(parts) == 1:
        raise ValueError("This model reads pairs of texts. Pass a list of (text, text_pair), or both columns.")
    if any(not part.isascii() and re.search("[\ud800-\udfff]", part) for part in parts):
        raise ValueError("The text holds half of a character, as when it is cut inside an emoji.")
    return [part.strip() for part in parts]  # as every table's reader does, so that service scores as calibration did


def exceeds(prepared: str | tuple[str, ...], most_tokens: int, count_tokens: Callable[..., int]) -> bool:
    """Whether a text from `shortened` is longer than the model takes. `count_tokens` gets its parts."""
    parts = [prepared] if isinstance(prepared, str) else prepared
    if _MOST_TOKENS_PER_BYTE * len("".join(parts).encode(errors="replace")) + _MOST_SPECIAL_TOKENS <= most_tokens:
        return False
    return max(map(len, parts)) >= _CHARACTERS_PER_TOKEN * most_tokens or count_tokens(*parts) > most_tokens


def shortened(parts: list[str], most_tokens: int, side: str) -> str | tuple[str, ...]:
    """As a tokenizer takes it, without the far end of a text that it would spend long on and then drop."""
    most = _CHARACTERS_PER_TOKEN * min(most_tokens, 2**24)
    parts = [text[-most:] if side == "left" else text[:most] for text in parts]
    return parts[0] if len(parts) == 1 else tuple(parts)
