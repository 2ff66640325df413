"""Read the records of JSON Lines, of a JSON array, and of Label Studio's exports."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .text import decode, decode_lines, read_blocks

MAX_ARRAY_BYTES = 50 * 2**20  # An array is parsed whole, and can take 30 times its size in memory.


def read_json_records(path: Path, name: str, encoding: str | None) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each record with its line, or with its place in an array."""
    for number, value in _values(path, name, encoding):
        if not isinstance(value, dict):
            raise ValueError(f'{name}: each record must be an object such as {{"text": ...}}; not so at {number}.')
        for record in _annotated(value):
            yield number, record


def _values(path: Path, name: str, encoding: str | None) -> Iterator[tuple[int, Any]]:
    start = next(decode(read_blocks(path), name, encoding), "").lstrip()
    is_one_value = start.startswith(("[", "{\n", "{\r"))
    if not is_one_value:
        lines = enumerate(decode_lines(read_blocks(path), name, encoding), start=1)
        return ((number, _parse(line.strip(), name, number)) for number, line in lines if line.strip())
    if path.stat().st_size > MAX_ARRAY_BYTES:
        raise ValueError(f"{name} is a JSON array of over {MAX_ARRAY_BYTES // 2**20} MB. Save it as JSON Lines or CSV.")
    whole = _parse("".join(decode(read_blocks(path), name, encoding)), name, 1)
    return enumerate(whole if isinstance(whole, list) else [whole], start=1)


def _parse(text: str, name: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise ValueError(
            f"{name} is not valid JSON at line {line}: {error.msg}. Put one record on each line."
        ) from None
    except RecursionError:
        raise ValueError(f"{name} is nested too deeply, from line {first_line} on. Give flat records.") from None


def _annotated(record: dict[str, Any]) -> list[dict[str, Any]]:
    """A task of Label Studio gives a row for each annotation, as its CSV export does. Any other record is one row."""
    if not (isinstance(record.get("data"), dict) and isinstance(record.get("annotations"), list)):
        return [record]
    task = {"id": record.get("id"), **record["data"]}
    annotations = [one for one in record["annotations"] if isinstance(one, dict) and not one.get("was_cancelled")]
    return [task | _answers_in(annotation) for annotation in annotations] or [task]


def _answers_in(annotation: dict[str, Any]) -> dict[str, Any]:
    """The rating or the choices of each question."""
    answers = {}
    for result in annotation.get("result") or ():
        question = str(result.get("from_name"))
        value = result.get("value", {})
        answers[question] = value.get("rating") or "|".join(value.get("choices", ()))
    return answers
