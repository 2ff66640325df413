import math
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest

from hf_cbamr import calibrate, workflows
from hf_cbamr.data.options import DataOptions
from hf_cbamr.metrics.budget import Budget
from hf_cbamr.metrics.constraints import count_constraints, sides_without_scores, sizes_and_rates
from hf_cbamr.planning.split_plan import weight_for_auto
from hf_cbamr.planning.splits import draw_planned, plan_split, record_of, settle_budget
from hf_cbamr.provenance.rows import Rows
from hf_cbamr.provenance.sample import Ranking
from hf_cbamr.provenance.seen import LEARNT
from hf_cbamr.provenance.usable import Purpose, usable_rows

SHARES = [0.625, 0.25, 0.125]


def labels_of(count):
    return np.repeat(range(3), np.diff(np.round(count * np.cumsum([0, *SHARES]))).astype(int))


def test_one_promise_has_a_closed_form():
    plan = workflows.plan(class_shares=[1, 1], fpr=0.01)
    assert plan.promises[0].rows_to_certify == 2 * math.ceil(math.log(0.05) / math.log(0.99))
    assert plan.promises[0].rows_to_certify < plan.rows_to_train < plan.promises[0].rows_to_be_useful


@pytest.mark.parametrize("options", [{"fpr": 0.02}, {"fpr": [0.05, 0.02], "fnr": 0.2}])
def test_calibrate_needs_just_the_rows_that_are_planned(options):
    needed = workflows.plan(class_shares=SHARES, **options).rows_to_calibrate
    assert calibrate(labels_of(needed), np.arange(needed), **options).certified.all()
    with pytest.raises(ValueError, match="too few independent"):
        calibrate(labels_of(needed - 1), np.arange(needed - 1), **options)


@pytest.mark.slow
@pytest.mark.parametrize("extra", [-1, 0, 57, 1000, 4321])
@pytest.mark.parametrize("fnr", [None, 0.2])
def test_train_does_what_is_planned(extra, fnr):
    count = workflows.plan(class_shares=SHARES, fpr=0.02, fnr=fnr).rows_to_train + extra
    plan, budget = workflows.plan(class_shares=SHARES, fpr=0.02, fnr=fnr, rows=count), Budget(0.02, fnr=fnr)
    rows = DataOptions(pd.DataFrame({"text": [f"row {row}" for row in range(count)], "label": labels_of(count)})).read()
    split_plan = plan_split(rows, budget, training_rows_weight=weight_for_auto(count), validates=False)
    splits, places = draw_planned(rows, split_plan)
    assert {name: size for name, size in plan.splits.items() if size} == splits.num_rows
    uses = dict.fromkeys(splits, 0) | {"train": LEARNT}
    everyone = Rows.of(rows.as_one_split()["test"])
    usable = usable_rows(everyone, record_of(splits, uses, places), Purpose.CERTIFYING, Ranking(3), quiet=True)
    assert all(one.errors is not None for one in plan.promises) == (extra >= 0)
    with nullcontext() if extra >= 0 else pytest.raises(ValueError, match="too few independent"):
        settle_budget(usable, budget, None, "row")


@pytest.mark.parametrize("each_class", [False, True])
def test_counts_give_the_constraints_that_rows_give(each_class):
    labels, budget = labels_of(200), Budget((0.1, 0.2), fnr=(0.3, None))
    expected = sizes_and_rates(sides_without_scores(budget, labels, 3, None, labels if each_class else None))
    found = count_constraints(budget, np.bincount(labels), each_class)
    assert [(one.size, one.rate) for one in found] == list(zip(*expected, strict=True))


def test_labelling_from_the_top_pays_where_cases_are_rare():
    assert workflows.plan(class_shares=[95, 5], fpr=0.001).select_pays
    assert "does not pay" in str(workflows.plan(class_shares=[20, 80], fpr=0.01))
    assert "does not serve" in str(workflows.plan(class_shares=[95, 5], fnr=0.1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_shares": [1]}, "for each class"),
        ({"class_shares": [0.5, 0, 0.5]}, "positive number"),
        ({"class_shares": [0.5, 0.2]}, "add up to 0.7"),
        ({"class_shares": [1, 1], "labels": ["a"]}, "one share for each"),
        ({"class_shares": [1, 1], "fpr": [0.1, 0.2]}, "2 rates for 1 cuts"),
        ({"class_shares": [1, 1], "rows": 0}, "--rows"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        workflows.plan(**options)


@pytest.mark.slow
def test_it_imports_nothing_heavy():
    code = "import sys; from hf_cbamr.cli.main import main; main('plan --class_shares 9 1 --rows 3'.split()); "
    code += "assert not {'torch', 'datasets', 'pandas', 'sklearn'} & set(sys.modules)"
    assert (
        "not certified"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    )
