"""A workflow's signature and docstring tell its user all that it takes."""

import inspect
from dataclasses import fields

import numpy as np
import pytest
from transformers import TrainingArguments

from hf_cbamr import workflows
from hf_cbamr.cli.main import NAMES
from hf_cbamr.signatures import not_at_default


@pytest.mark.parametrize("name", [name for name in NAMES if name != "register-metric"])
def test_a_workflow_describes_each_argument(name):
    workflow = getattr(workflows, name)
    inherited = {field.name for field in fields(TrainingArguments)} if name in ("train", "compare") else set()
    arguments = inspect.signature(workflow).parameters.keys() - inherited
    assert not [one for one in arguments if f"{one}: " not in workflow.__doc__]


def test_an_option_is_given_when_it_is_not_the_default():
    def command(device=None, rates=None, cuts=None, batch_size=32, is_new=False): ...

    given = not_at_default(command, device=0, rates=np.zeros(2), cuts=None, batch_size=32, is_new=True)
    assert given == ["device", "rates", "is_new"]
