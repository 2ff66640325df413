"""Decode bytes as text. A byte order mark decides the encoding, or else the user does; nothing is guessed."""

import codecs
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import webencodings

MAX_LINE_CHARACTERS = 2**24
BLOCK_BYTES = 2**20


def read_blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, BLOCK_BYTES), b"")


def decode(blocks: Iterable[bytes], name: object, encoding: str | None) -> Iterator[str]:
    """Yield the text of a file, a piece at a time."""
    advice = "Save it as UTF-8, or name its encoding, as in --encoding cp1252 (encoding= in Python)."
    encoding = encoding or "utf-8"
    try:
        "".encode(encoding)  # Unlike a look-up, this also refuses codecs that are not for text.
    except LookupError:
        raise ValueError(f"There is no encoding {encoding!r}. Use a name such as cp1252, cp1251 or gbk.") from None
    codec = webencodings.Encoding(encoding, codecs.lookup(encoding))
    line = 1
    try:
        pieces, _ = webencodings.iter_decode(blocks, codec, errors="strict")
        for piece in pieces:
            # Joined files have a byte order mark each, and old tools pad the end.
            text = piece.replace("\ufeff", "").rstrip("\0\x1a")
            if "\0" in text:
                raise ValueError(f"{name} is not {encoding.upper()} text: it holds zero bytes. {advice}")
            line += text.count("\n")
            yield text
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object.count(b"\n", 0, error.start)
        raise ValueError(f"{name} is not valid {encoding.upper()} at line {line}. {advice}") from None


def decode_lines(blocks: Iterable[bytes], name: object, encoding: str | None) -> Iterator[str]:
    """Yield the lines of a file, each ending in a line feed whatever system wrote it."""
    rest = ""
    for text in decode(blocks, name, encoding):
        text = rest + text
        if "\r" in text:
            # A carriage return at the very end may be half of a line end.
            text = re.sub(r"\r+\n|\r(?!\r*\Z)", "\n", text)
        *lines, rest = text.split("\n")
        if len(rest) > MAX_LINE_CHARACTERS:
            raise ValueError(f"{name} has a line of over {MAX_LINE_CHARACTERS:,} characters. Put each row on its own.")
        yield from (line + "\n" for line in lines)
    if rest:
        yield rest.rstrip("\r") + "\n"
