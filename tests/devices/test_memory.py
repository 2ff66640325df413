"""A layer that refuses large batches stands in for a full device."""

import numpy as np
import pytest
import torch
from support.training import assert_same_state, small_trainer

from hf_cbamr.memory import is_out_of_memory

ERRORS = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."),
    RuntimeError("MPS backend out of memory (MPS allocated: 9.02 GB, max allowed: 9.07 GB)."),
    RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8000000000 bytes."),
    MemoryError(),
]
pytestmark = pytest.mark.filterwarnings("ignore::hf_cbamr.metrics.FewNegativesWarning")


def limit(model, rows, error):
    def check(_, inputs):
        if len(inputs[0]) > rows:
            raise error

    next(layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)).register_forward_pre_hook(check)


def test_the_allocators_own_error_is_known_and_others_are_not():
    with pytest.raises(RuntimeError) as real:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(real.value)
    assert not any(map(is_out_of_memory, [RuntimeError("shapes differ"), ValueError("the text 'out of memory'")]))


@pytest.mark.slow
@pytest.mark.parametrize("error", ERRORS)
def test_scoring_lowers_its_batch_or_ends_with_advice(error, ranker, photos):
    expected = ranker.score(photos)
    limit(ranker.model, 2, error)
    np.testing.assert_allclose(ranker.score(photos), expected, atol=1e-5)
    limit(ranker.model, 0, error)
    with pytest.raises(ValueError, match=r"a single input.*--device cpu"):
        ranker.predict(photos)


@pytest.mark.slow
@pytest.mark.parametrize("error", ERRORS[:2])
def test_training_in_parts_takes_the_same_steps(error, tmp_path):
    options = {"loss": "fh", "cache_size": 1024, "max_steps": 3, "per_device_train_batch_size": 11}
    whole, split = (small_trainer("text", tmp_path, name, **options) for name in "ab")
    whole.train()
    limit(split.model, 3, error)
    with pytest.warns(UserWarning, match="in parts of 3 rows"):
        split.train()
    assert_same_state(whole, split, 1e-5)
    assert split.evaluate()["eval_auc"] == whole.evaluate()["eval_auc"]


def test_the_advice_names_only_what_is_not_in_use(tmp_path):
    trainer = small_trainer("text", tmp_path, bf16=True)
    limit(trainer.model, 1, ERRORS[1])
    with pytest.raises(ValueError, match=r"at 2 rows.*--activation_checkpointing") as found, pytest.warns(UserWarning):
        trainer.train()
    assert not any(flag in str(found.value) for flag in ("bf16", "batch_size", "image_size"))
