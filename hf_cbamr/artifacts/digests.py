"""Digests that tie a marker to its own numbers and to the files beside it. They catch accidents, not forgeries."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

_TEXT_SUFFIXES = (".json", ".txt", ".jinja")
_MOST_BYTES_TO_PARSE = 2**16


def digest_of_json(content: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True, default=str).encode())


def digest_of_file(path: Path) -> str:
    """Another system's line ends, or another layout of a small JSON file, change nothing."""
    if path.suffix in _TEXT_SUFFIXES:
        content = path.read_bytes()
        if len(content) <= _MOST_BYTES_TO_PARSE:
            with suppress(ValueError):
                return digest_of_json(json.loads(content))
        return xxhash.xxh3_128_hexdigest(content.replace(b"\r\n", b"\n"))
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def sealed(content: Mapping[str, Any], folder: Path, names: Iterable[str]) -> dict[str, Any]:
    """`content` with a digest of each named file, and one of all of it."""
    content = {**content, "digests": {name: digest_of_file(folder / name) for name in names}}
    return content | {"seal": digest_of_json(content)}


def resealed(content: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """`content`, with `path` in place of the file of that name."""
    content = {key: value for key, value in content.items() if key != "seal"}
    content["digests"] = content["digests"] | {path.name: digest_of_file(path)}
    return content | {"seal": digest_of_json(content)}


def is_intact(content: Mapping[str, Any]) -> bool:
    return content.get("seal") == digest_of_json({key: value for key, value in content.items() if key != "seal"})


def has_changed(content: Mapping[str, Any], path: Path) -> bool:
    """Whether the file is not the one that `content` was sealed with."""
    return content["digests"].get(path.name) != digest_of_file(path)
