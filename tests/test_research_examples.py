"""The examples in the docstrings of pairs, fairness, label ranking and the loaders are true."""

import doctest
from importlib import import_module

import pytest

MODULES = [
    "data.sources",
    "fairness.constraints",
    "fairness.estimator",
    "fairness.measures",
    "fairness.penalties",
    "fairness.plots",
    "label_ranking",
    "pairs.bilinear",
    "pairs.calibration",
    "pairs.evaluation",
    "pairs.losses",
    "pairs.partitions",
    "pairs.treerank",
]


@pytest.mark.parametrize("name", MODULES)
def test_the_examples_print_what_they_show(name):
    failed, attempted = doctest.testmod(import_module(f"hf_cbamr.{name}"))
    assert attempted > 0
    assert failed == 0
