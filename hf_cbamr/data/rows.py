"""The plain records that every reader produces, before labels are ranked and splits are drawn."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from datasets import Dataset

UNKNOWN = ("", "n/a", "#n/a", "nan", "null")  # How a cell says that it has no subject or group.


@dataclass(slots=True)
class Row:
    id: str
    input: str | int  # An image's path, a text, or a position in `Listing.stored_images`.
    label: str
    subject: str | None = None
    split: str | None = None
    groups: tuple[str | None, ...] = ()
    text_pair: str | None = None


@dataclass
class Listing:
    rows: list[Row]
    modality: str = "image"  # Also the name of the input column.
    group_names: tuple[str, ...] = ()
    declared_labels: list[str] | None = None  # The names of the source's own ClassLabel.
    ordered_labels: list[str] | None = field(default=None, kw_only=True)  # Those of an ordered categorical.
    subject_column: str | None = field(default=None, kw_only=True)
    stored_images: "Dataset | None" = None  # One `image` column, for sources that hold the bytes themselves.


def some_of(items: Iterable[object], limit: int = 5) -> str:
    """The first few items, for a message."""
    shown = [str(item) for item in items]
    return ", ".join(shown[:limit]) + (f" and {len(shown) - limit:,} more" if len(shown) > limit else "")
