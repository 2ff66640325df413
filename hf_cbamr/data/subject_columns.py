"""What a column's name and cells tell about whether it says whose each row is."""

import re
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

_PEOPLE = """
    patient pt subject subj usubj participant person user author customer client account member writer speaker student
    pupil child donor employee sender poster commenter reviewer uploader creator owner seller buyer driver player
    respondent applicant candidate volunteer individual mrn username nickname screenname handle email animal mouse
"""
_THINGS = """
    lesion tumor tumour nodule case study slide specimen sample biopsy scan exam series accession visit encounter
    admission stay episode eye family household part board wafer panel lot serial unit piece object item product
    vehicle machine building tree plant leaf video clip recording track sequence scene session conversation dialog
    dialogue thread document doc article post essay parent original
"""
# Each of these may number its rows, or its subjects, from one.
_BATCHES = "site hospital clinic center centre institution school store shop source dataset batch shard chunk split"
# These sort rows into kinds, or say who labelled them. Rows of one kind are still independent.
_KINDS = f"""
    {_BATCHES} department ward country region state city location zone area category class label type kind topic genre
    domain language lang data fold group cluster page run job task experiment model version scanner device camera
    sensor line station shift platform channel forum subreddit annotator rater labeler labeller grader reader worker
    judge status grade level rating gender sex race age year month day week date time zip postal diagnosis icd defect
    error color colour view side modality policy rule row frame slice turn
"""
_MEASURES = "n num count total mean avg min max is has of at per in since to from"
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
    """`is_id` tells whether it has a word such as id or number, and `is_bare` whether it is a single word."""

    names: Names
    noun: str
    is_id: bool
    is_bare: bool

    @classmethod
    def of(cls, column: str) -> "ColumnName":
        words = _words(column)
        nouns = [word for word in words if word not in f"{_NAMING} {_NAME_PARTS}".split()]
        noun = _singular(nouns[-1].rstrip("0123456789")) if nouns else ""
        is_id = any(word in _NAMING.split() for word in words)
        if noun in _KINDS.split() or any(word in _MEASURES.split() for word in words[:-1]):
            names = Names.KINDS
        elif noun == "by":
            names = Names.PEOPLE if words[0] in _AUTHORING.split() else Names.KINDS
        elif noun in _PEOPLE.split() or words in (["screen", "name"], ["display", "name"]):
            names = Names.PEOPLE
        elif noun in _THINGS.split():
            names = Names.THINGS
        else:
            names = Names.UNKNOWN
            is_id = any(word in _ID_WORDS.split() for word in words)
        is_plural = bool(nouns) and nouns[-1] == f"{noun}s"
        if is_plural and names is not Names.KINDS and not is_id:  # which is more often a count
            names = Names.UNKNOWN
        return cls(names, noun, is_id, len(words) == 1)

    @property
    def is_batch(self) -> bool:
        return self.noun in _BATCHES.split()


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
