"""Find whose each input is, for a ranker that decides per subject."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import Any

from ..data.options import DataOptions
from ..data.rows import UNKNOWN, Row
from ..data.subjects import subject_column_for
from ..modalities.modality import Modality
from ..modalities.texts import fold
from ..scorers.inputs import reader_for
from ..scorers.scorer import Scored, Scorer

_ABSENT: Any = object()


def subjects_of_inputs(inputs: Any, given: Any, scorer: Scorer, column: str | None) -> Iterable[Any]:
    """The subjects that are `given`, or else those of a table's rows."""
    if isinstance(given, str):
        raise ValueError("subjects takes a subject for each input, such as frame['patient'], and not a single name.")
    if given is not None:
        return given.tolist() if hasattr(given, "tolist") else given
    if not (hasattr(inputs, "columns") or hasattr(inputs, "column_names")):
        raise ValueError("This ranker decides per subject. Say whose each input is, with subjects=[...].")
    data = DataOptions(subject_column=subject_column_for(column, None))
    return (subject_of_row(row, scorer.modality) for row in reader_for(scorer, data).stream(inputs))


def subject_of_row(row: Row, modality: Modality) -> str | None:
    """The subject that its table names, or else that which the input itself does."""
    return modality.subject_in(row.input) if row.subject is None else row.subject


def paired_with_subjects(subjects: Iterable[Any], scored: Iterable[Scored]) -> Iterator[tuple[Any, Scored]]:
    """Each row with its subject, in the spelling that the subject first had."""
    spellings: dict[str, Any] = {}
    for subject, row in zip_longest(subjects, scored, fillvalue=_ABSENT):
        if subject is _ABSENT or row is _ABSENT:
            how_many = "fewer" if subject is _ABSENT else "more"
            raise ValueError(f"There are {how_many} subjects than inputs. Give one for each.")
        key = fold(str(subject))
        if subject is None or key in (*UNKNOWN, "<na>"):
            raise ValueError(
                f"This ranker decides per subject, and the input {row.id!r} has none. Give a table with a subject in "
                "every row, and name that column with --subject_column."
            )
        yield spellings.setdefault(key, subject), row
