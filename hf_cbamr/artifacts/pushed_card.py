"""The card as it stands on the Hub. Its last line is a digest, which tells whether someone has edited it there."""

import re

import yaml
from huggingface_hub import RepoCard

from .digests import digest_of_json

_STAMP = re.compile(r"\s*<!-- pushed by hf-cbamr: (\w+) -->\s*")
# What a repository's owner states about it, and no export knows better.
_OWNERS_METADATA = ("license", "license_name", "license_link", "language")


def card_to_push(text: str, earlier_text: str) -> bytes:
    """The card with its digest, and with the licence and language that were chosen on the Hub unless it has its own."""
    text = _STAMP.sub("\n", text)
    stated = {key: value for key, value in _parse(earlier_text).data.to_dict().items() if key in _OWNERS_METADATA}
    if stated:
        card = _parse(text)
        if "license" in card.data:
            stated = {key: value for key, value in stated.items() if not key.startswith("license")}
        for key, value in stated.items():
            card.data[key] = card.data.get(key) or value
        text = str(card)
    return f"{text.rstrip()}\n\n<!-- pushed by hf-cbamr: {_digest(text)} -->\n".encode()


def is_blank(text: str) -> bool:
    """As the Hub writes the card of a new repository with a licence."""
    return not _parse(text).text.strip()


def is_pushed(text: str) -> bool:
    """Whether a push wrote the card. One from before cards had a digest is known by its tag."""
    return has_digest(text) or "hf-cbamr" in (_parse(text).data.get("tags") or ())


def has_digest(text: str) -> bool:
    return _STAMP.search(text) is not None


def matches_digest(text: str) -> bool:
    """Whether a card is as it was pushed, but for its licence or language."""
    return _STAMP.findall(text) == [_digest(text)]


def says_the_same(text: str, other_text: str) -> bool:
    return _digest(text) == _digest(other_text)


def title_of(text: str) -> str | None:
    """The title of a Space."""
    return _parse(text).data.get("title")


def _digest(text: str) -> str:
    card = _parse(_STAMP.sub("\n", text))
    metadata = {key: value for key, value in card.data.to_dict().items() if key not in _OWNERS_METADATA}
    return digest_of_json([metadata, card.text.split()])


def _parse(text: str) -> RepoCard:
    try:
        return RepoCard(text if text.lstrip().startswith("---") else f"---\n{{}}\n---\n{text}")
    except yaml.YAMLError as error:
        raise ValueError(f"The metadata at the top of README.md is not valid YAML: {error}") from None
