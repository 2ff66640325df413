"""Tell whether a tokenizer can read some texts."""

from contextlib import suppress
from typing import Any

from ..data.splits import read_column
from .plain import load_processor

MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_MOST_UNKNOWN_FOR_A_DEFAULT = 0.2
_MOST_UNKNOWN = 0.5
_TEXTS_TO_SAMPLE = 500
_CHARACTERS_PER_TEXT = 300


def unknown_share(tokenizer: Any, rows: Any) -> float:
    """The share of the characters of a `Dataset`'s texts that become the unknown token."""
    sample = rows.select(range(0, len(rows), len(rows) // _TEXTS_TO_SAMPLE + 1))
    texts = [(text or "")[:_CHARACTERS_PER_TEXT] for text in read_column(sample, "text")]
    encoded = tokenizer(texts, add_special_tokens=False, verbose=False)
    unknown = 0
    total = 0
    for row, tokens in enumerate(encoded["input_ids"]):
        spans = encoded.encodings[row].offsets if encoded.encodings else [(0, 1)] * len(tokens)
        for token, (start, stop) in zip(tokens, spans, strict=True):
            total += stop - start
            if token == tokenizer.unk_token_id:
                unknown += stop - start
    return unknown / max(total, 1)


def refuse_unreadable_texts(tokenizer: Any, rows: Any) -> None:
    share = unknown_share(tokenizer, rows)
    if share > _MOST_UNKNOWN:
        raise ValueError(
            f"The model's tokenizer turns {share:.0%} of these texts into its unknown token, so it cannot read their "
            f"language or script. Use a model that can, such as --model {MULTILINGUAL_MODEL}."
        )


def model_that_reads(default: str, rows: Any) -> str:
    """The `default` text model, or a multilingual one if it cannot read the rows."""
    with suppress(OSError):  # loading the model says why
        if unknown_share(load_processor(default, "text"), rows) > _MOST_UNKNOWN_FOR_A_DEFAULT:
            return MULTILINGUAL_MODEL
    return default
