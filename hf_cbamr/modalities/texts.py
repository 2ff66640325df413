"""A text input: one text, or a pair of them."""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

# Far more than any token has, so that cutting a text by characters first changes none of the tokens kept.
_CHARACTERS_PER_TOKEN = 64
# Short texts are not tokenized a second time to be measured.
_MOST_TOKENS_PER_BYTE = 2
_MOST_SPECIAL_TOKENS = 8
MOST_CHARACTERS = 100_000  # A text that is read by windows is truncated beyond this.
_WINDOW_OVERLAP = 0.25
_LEAST_WINDOWS_AT_ONCE = 4


def fold(name: str) -> str:
    """The form in which names are compared: without regard to case, spacing or Unicode spelling."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("\N{MINUS SIGN}", "-").split())


def text_parts(item: Any, needs_pair: bool) -> list[str]:
    """The one text or the two that an input holds. Raises ValueError if it is anything else."""
    parts: list[Any]
    if isinstance(item, Mapping):
        parts = [item.get("text"), item.get("text_pair")]
    elif isinstance(item, tuple | list) and len(item) == 2:
        parts = list(item)
    else:
        parts = [item]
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
    num_bytes = len("".join(parts).encode(errors="replace"))
    if _MOST_TOKENS_PER_BYTE * num_bytes + _MOST_SPECIAL_TOKENS <= most_tokens:
        return False
    was_shortened = max(map(len, parts)) >= _CHARACTERS_PER_TOKEN * most_tokens
    return was_shortened or count_tokens(*parts) > most_tokens


def shortened(parts: list[str], most_tokens: int, side: str) -> str | tuple[str, ...]:
    """As a tokenizer takes it, without the far end of a text that it would spend long on and then drop."""
    most = _CHARACTERS_PER_TOKEN * min(most_tokens, 2**24)
    parts = [text[-most:] if side == "left" else text[:most] for text in parts]
    return parts[0] if len(parts) == 1 else tuple(parts)


def score_by_windows(
    windows: Mapping[str, Any], owners: Sequence[int], score: Callable[[dict[str, Any]], np.ndarray], kept: str
) -> np.ndarray:
    """Each text's "highest" or "lowest" scores. `owners` gives the text of each row of the batch `windows`."""
    num_texts = owners[-1] + 1
    batch_size = max(_LEAST_WINDOWS_AT_ONCE, num_texts)
    scores = []
    for start in range(0, len(owners), batch_size):
        batch = {name: values[start : start + batch_size] for name, values in windows.items()}
        scores.append(score(batch))
    first_windows = np.flatnonzero(np.diff(owners, prepend=-1))
    extreme = {"highest": np.maximum, "lowest": np.minimum}[kept]
    return extreme.reduceat(np.vstack(scores), first_windows)
