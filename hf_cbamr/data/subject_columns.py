"""What a column's name and cells tell about whether it says whose each row is."""

import re
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

_PEOPLE = """
    patient pat pt subject subj usubj participant person user author customer client account member writer speaker
    student pupil child donor employee sender poster commenter reviewer uploader creator owner seller buyer driver
    player respondent applicant candidate volunteer individual mrn username nickname screenname handle email animal
    mouse
"""
_THINGS = """
    lesion tumor tumour nodule case study slide specimen sample biopsy scan exam series accession visit encounter
    admission stay episode eye family household part board wafer panel lot serial unit piece object item product
    vehicle building tree plant leaf video clip recording track sequence scene session conversation dialog
    dialogue thread document doc article post essay parent original
"""
# Each of these may number its rows, or its subjects, from one.
_BATCHES = "site hospital clinic center centre institution school store shop source dataset batch shard chunk split"
# These sort rows into kinds, or say who labelled them. Rows of one kind are still independent.
_KINDS = f"""
    {_BATCHES} department ward country region state city location zone area category class label type kind topic genre
    domain language lang data fold brand operator page run job task experiment model version scanner machine camera
    sensor line station shift platform channel forum subreddit annotator rater labeler labeller grader reader worker
    judge status grade level rating gender sex race age year month day week date time zip postal diagnosis icd defect
    error color colour view side modality policy rule row frame slice turn
"""
_MEASURES = "n num count total mean avg min max is has of at per in since to from"
# With a word such as id or number, these may sort rows into kinds or name subjects. Only their cells can tell.
_EITHER = "group cluster device"
_AUTHORING = "created posted written authored submitted sent uploaded owned"
_ID_WORDS = "id ids uid uuid guid identifier"
_NAMING = f"{_ID_WORDS} no nr nbr num number code name key hash ref idx index login address fullname screen display"
_NAME_PARTS = "first last full"
_CODE = re.compile(r"(?=.*\d)(?=.*[^\d.,+\-/: ])[\w.@-]+|\d+(-\d+){2,}(?<!\d{4}-\d\d-\d\d)")
_CHANCE = 0.001
# Of the variation among all rows, the share that must be missing among the rows of one value.
_LEAST_SHARE_EXPLAINED = 0.3


class Names(Enum):
    """What a column's name says that its cells name."""

    PEOPLE = auto()
    THINGS = auto()
    KINDS = auto()  # or measurements
    UNKNOWN = auto()


class ColumnName(NamedTuple):
    """What a column's name says.

    Attributes:
        noun: Its last word, but for those such as id and number.
        is_id: Whether it says that the cells identify their noun.
        has_naming_word: Whether it has a word such as id, number or name.
        is_bare: Whether it is a single word.
    """

    names: Names
    noun: str
    is_id: bool
    has_naming_word: bool
    is_bare: bool

    @classmethod
    def of(cls, column: str) -> "ColumnName":
        words = _words(column)
        if words[:1] in (["from"], ["to"]) or words[:2] == ["id", "of"]:
            words = [word for word in words if word not in ("from", "to", "of")]
        nouns = [word for word in words if word not in f"{_NAMING} {_NAME_PARTS}".split()]
        noun = _singular(nouns[-1].rstrip("0123456789")) if nouns else ""
        has_naming_word = any(word in _NAMING.split() for word in words)
        names = _what_it_names(words, noun)
        is_plural = bool(nouns) and nouns[-1] == f"{noun}s"
        if is_plural and names is not Names.KINDS and not has_naming_word:  # which is more often a count
            names = Names.UNKNOWN
        is_id = has_naming_word
        if names is Names.UNKNOWN:
            is_id = any(word in _ID_WORDS.split() for word in words) and noun not in f"{_EITHER} {_KINDS}".split()
        return cls(names, noun, is_id, has_naming_word, len(words) == 1)

    @property
    def is_batch(self) -> bool:
        return self.noun in _BATCHES.split()


def _what_it_names(words: list[str], noun: str) -> Names:
    if any(word in _MEASURES.split() for word in words[:-1]):
        return Names.KINDS
    if noun in _KINDS.split():
        is_a_patients_number = noun == "hospital" and (words[0] == "patient" or words[-1] in ("number", "no"))
        return Names.UNKNOWN if is_a_patients_number else Names.KINDS
    if noun == "by":
        return Names.PEOPLE if words[0] in _AUTHORING.split() else Names.KINDS
    if noun in _PEOPLE.split() or words in (["screen", "name"], ["display", "name"]):
        return Names.PEOPLE
    return Names.THINGS if noun in _THINGS.split() else Names.UNKNOWN


def are_codes(names: set[str]) -> bool:
    """Whether most of them look like U17 or 01-701-1015, and not like words, numbers or dates."""
    return sum(bool(_CODE.fullmatch(name)) for name in names) > len(names) / 2


def explains(subjects: Sequence[str | None], outcomes: Sequence[np.ndarray]) -> bool:
    """Whether the rows of one subject are plainly more alike than others in any outcome, by an analysis of variance."""
    from scipy.special import fdtrc

    is_named = np.array([subject is not None for subject in subjects])
    numbers = np.unique(np.array(subjects, dtype=object)[is_named], return_inverse=True)[1]
    sizes = np.bincount(numbers)
    freedom = len(numbers) - len(sizes)
    if len(sizes) < 2 or freedom < 1:
        return False
    for outcome in outcomes:
        values = outcome[is_named]
        means = np.bincount(numbers, values) / sizes
        within = np.square(values - means[numbers]).sum() / freedom
        between = (sizes * np.square(means - values.mean())).sum() / (len(sizes) - 1)
        if within >= (1 - _LEAST_SHARE_EXPLAINED) * values.var():
            continue
        if within == 0 or fdtrc(len(sizes) - 1, freedom, between / within) < _CHANCE:
            return True
    return False


def numbers_explain(numbers: Sequence[str | None], outcomes: Sequence[np.ndarray]) -> bool:
    """As `explains`, for whole numbers. Neighbouring values of a measurement have like outcomes, and ids do not."""
    rows = [row for row, number in enumerate(numbers) if number is not None]
    places = np.unique([float(numbers[row] or 0) for row in rows], return_inverse=True)[1]
    for outcome in outcomes:
        means = np.bincount(places, outcome[rows]) / np.bincount(places)
        is_jagged = np.square(np.diff(means)).mean() > means.var()
        if is_jagged and explains(numbers, [outcome]):
            return True
    return False


def _words(column: str) -> list[str]:
    """The words of names such as user_id, UserID, userid and "User no."."""
    nouns = f"{_PEOPLE} {_THINGS} {_KINDS} p s".split()
    words: list[str] = []
    for word in re.findall(r"[A-Z]?[a-z]+\d*|[A-Z]+(?![a-z])\d*", column):
        glued = re.fullmatch(rf"(.+?)({'|'.join(_NAMING.split())})", word.lower())
        if glued and glued[1] in nouns:
            words += glued.groups()
        else:
            words.append(word.lower())
    return words


def _singular(noun: str) -> str:
    return noun[:-1] if noun.endswith("s") and noun[:-1] in f"{_PEOPLE} {_THINGS} {_KINDS}".split() else noun
