"""Read a request's inputs, by its content type alone. None of them is ever opened as a path or an address."""

import base64
import binascii
import json
import re
import uuid
from typing import Any, NamedTuple

from aiohttp import web

from ..inference.scorer import Scorer

MAX_INPUTS, _MAX_ID_LENGTH = 256, 200
_TYPES = {
    "image": "application/json, image/*, application/octet-stream or multipart/form-data",
    "text": "application/json or text/plain",
    "scores": "application/json",
}


class RefusedError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Inputs(NamedTuple):
    """What a request asks for. A single input is answered with an object, and a list with a list."""

    items: list[Any]
    ids: list[str]
    subjects: list[str] | None
    is_list: bool


async def read_inputs(request: web.Request, scorer: Scorer) -> Inputs:
    kind, modality, given = request.content_type, scorer.modality, {}
    if kind == "application/json":
        given = _parse_json(await request.read())
        inputs = given["inputs"]
        is_list = isinstance(inputs, list) and not _is_one_row_of_scores(inputs, scorer)
        items = [_from_json(item, scorer) for item in (inputs if is_list else [inputs])]
    elif modality == "image" and kind == "multipart/form-data":
        items, given = await _read_form(request)
        is_list = len(items) > 1
    elif modality == "image" and (
        kind.startswith("image/") or kind in ("application/octet-stream", "application/dicom")
    ):
        items, is_list = [await request.read()], False
    elif modality == "text" and kind == "text/plain":
        try:
            items, is_list = [_from_json(await request.text(), scorer)], False
        except (UnicodeError, LookupError):
            raise RefusedError(400, "The text is not in its charset, which is UTF-8 by default.") from None
    else:
        raise RefusedError(415, f"This ranker takes {_TYPES[modality]}, and the Content-Type is {kind}.")
    if not 0 < len(items) <= MAX_INPUTS:
        raise RefusedError(
            413 if items else 400, f"A request holds 1 to {MAX_INPUTS} inputs, and this has {len(items)}."
        )
    ids, subjects = (
        _names(given.get(key, request.query.getall(key, None)), key, len(items)) for key in ("ids", "subjects")
    )
    return Inputs(items, ids or [uuid.uuid4().hex for _ in items], subjects, is_list)


def _parse_json(body: bytes) -> dict[str, Any]:
    try:
        given = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise RefusedError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(given, dict) or "inputs" not in given:
        raise RefusedError(400, 'The body must be an object with the key "inputs", such as {"inputs": "A text."}.')
    if unknown := sorted(key for key in given.keys() - {"inputs", "ids", "subjects", "options"} if given[key]):
        raise RefusedError(
            400, f'The body may have the keys "inputs", "ids" and "subjects", but not {unknown[0]!r:.40}.'
        )
    return given


def _is_one_row_of_scores(inputs: list[Any], scorer: Scorer) -> bool:
    return len(getattr(scorer, "columns", ())) > 1 and bool(inputs) and isinstance(inputs[0], int | float)


def _from_json(item: Any, scorer: Scorer) -> Any:
    if scorer.modality == "scores":
        values = item.values() if isinstance(item, dict) else item if isinstance(item, list) else [item]
        if isinstance(item, dict) or all(type(value) in (int, float) for value in values):
            return item
        raise RefusedError(400, "This ranker reads scores: a number, a list of numbers, or an object of columns.")
    if scorer.modality == "image":
        try:
            return base64.b64decode(re.sub(r"^data:[^,]*;base64,|\s", "", item), validate=True)
        except (TypeError, binascii.Error, ValueError):
            raise RefusedError(
                400, "In JSON, an image is its bytes in base64. Paths and addresses are not opened."
            ) from None
    if not getattr(scorer, "takes_pairs", False):
        text = item["text"] if isinstance(item, dict) and item.keys() == {"text"} else item
        if isinstance(text, str):
            return text
        raise RefusedError(400, "This ranker reads single texts, so each input must be a string.")
    pair = [item.get("text"), item.get("text_pair")] if isinstance(item, dict) else item
    if isinstance(pair, list) and [*map(type, pair)] == [str, str]:
        return tuple(pair)
    raise RefusedError(400, 'This ranker reads pairs, so each input must be {"text": ..., "text_pair": ...}.')


async def _read_form(request: web.Request) -> tuple[list[bytes], dict[str, list[str]]]:
    """The files, and the fields `ids` and `subjects`."""
    try:
        form = await request.post()
    except (ValueError, AssertionError) as error:
        raise RefusedError(400, f"The form cannot be read: {error}.") from None
    files, fields = [], dict[str, list[str]]()
    for name, part in form.items():
        if isinstance(part, web.FileField):
            with part.file:
                files.append(part.file.read())
        elif name in ("ids", "subjects") and isinstance(part, str):
            fields.setdefault(name, []).append(part)
        elif isinstance(part, str):
            raise RefusedError(400, f"The field {name!r:.40} is no file. Upload each image as a file.")
        else:
            files.append(bytes(part))
    return files, fields


def _names(given: Any, key: str, count: int) -> list[str] | None:
    if given is None:
        return None
    names = given if isinstance(given, list) else [given]
    if len(names) != count or not all(type(one) in (str, int) and 0 < len(str(one)) <= _MAX_ID_LENGTH for one in names):
        raise RefusedError(
            400, f'"{key}" must have a name of up to {_MAX_ID_LENGTH} characters for each of {count} inputs.'
        )
    return [str(name) for name in names]
