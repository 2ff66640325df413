"""A text input: one text, or a pair of them."""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

# Far more than any token has, so that cutting a text by characters first changes none of the tokens kept.
_CHARACTERS_PER_TOKEN = 64
# Short texts are not tokenized a second time to be measured.
_MOST_TOKENS_PER_BYTE, _MOST_SPECIAL_TOKENS = 2, 8
# A text that is read by windows is truncated beyond this many characters. Windows overlap by this share.
MOST_CHARACTERS, _WINDOW_OVERLAP = 100_000, 0.25
_LEAST_WINDOWS_AT_ONCE = 4


def fold(name: str) -> str:
    """The form in which names are compared: without regard to case, spacing or Unicode spelling."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("\N{MINUS SIGN}", "-").split())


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


def whole_text(item: Any) -> str:
    """A text to read by windows. One character too many stays, to show that it is too long."""
    return " ".join(text_parts(item, needs_pair=False))[: MOST_CHARACTERS + 1]


def window_overlap(most_tokens: int) -> int:
    """The number of tokens that neighbouring windows share."""
    return int(_WINDOW_OVERLAP * min(most_tokens, MOST_CHARACTERS))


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


def score_by_windows(
    windows: Mapping[str, Any], owners: Sequence[int], score: Callable[[dict[str, Any]], np.ndarray], kept: str
) -> np.ndarray:
    """Each text's "highest" or "lowest" scores. `owners` gives the text of each row of the batch `windows`."""
    size = max(_LEAST_WINDOWS_AT_ONCE, owners[-1] + 1)
    batches = ({name: own[i : i + size] for name, own in windows.items()} for i in range(0, len(owners), size))
    starts = np.flatnonzero(np.diff(owners, prepend=-1))
    return {"highest": np.maximum, "lowest": np.minimum}[kept].reduceat(np.vstack([*map(score, batches)]), starts)
