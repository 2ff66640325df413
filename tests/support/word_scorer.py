"""The smallest new kind of scorer: all that it takes, but for its line in the registry."""

import numpy as np

from hf_cbamr.artifacts.digests import digest_of_json
from hf_cbamr.modalities.modality import TEXT
from hf_cbamr.scorers.scorer import Scorer


class WordScorer(Scorer):
    """A cut's score is how often a text has that cut's word."""

    kind = "words"
    adjustable = ("words",)
    modality = TEXT

    def __init__(self, words):
        self.words = words
        self.width = len(words)

    def __call__(self, prepared):
        return np.array([[text.split().count(word) for word in self.words] for text in prepared], dtype=float)

    def settings(self):
        return {"words": self.words}

    def state(self):
        return digest_of_json(self.settings())
