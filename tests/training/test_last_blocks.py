import copy

import pytest
import torch
from support.tiny import timm_model, tiny_model

from hf_cbamr.models.blocks import find_blocks
from hf_cbamr.models.preprocessing import Preprocessor
from hf_cbamr.training import last_blocks
from hf_cbamr.training.last_blocks import LastBlocks


def test_all_before_the_last_block_stays_as_it_was():
    model = timm_model(norm_layer="batchnorm2d", zero_init_last=False)
    before = copy.deepcopy(model.state_dict())
    with LastBlocks(model, 1, remembers=True):
        optimizer = torch.optim.AdamW(model.parameters())
        model.train()(torch.randn(4, 3, 32, 32)).square().sum().backward()
        optimizer.step()
    changed = {name for name, value in model.state_dict().items() if not value.equal(before[name])}
    assert changed == {name for name in before if name.startswith(("layer4", "fc"))}
    assert all(weight.requires_grad for weight in model.parameters())


@pytest.mark.parametrize("kind", ["dinov2", "text"])
@pytest.mark.parametrize("has_room", [True, False])
def test_known_inputs_skip_the_frozen_blocks_and_score_alike(kind, has_room, tmp_path, monkeypatch):
    monkeypatch.setattr(last_blocks, "MOST_BYTES", 2**20 * has_room)
    model, processor = tiny_model(kind, tmp_path, layers=3)
    both, calls = Preprocessor(processor).example(torch.device("cpu")), []
    # The shorter text alone has no padding.
    first = {name: tensor[:1, : 4 if kind == "text" else None] for name, tensor in both.items()}
    exact = model(**both).logits
    find_blocks(model)[1].attention.register_forward_hook(lambda *_: calls.append(1))
    with LastBlocks(model, 1, remembers=True):
        computed, recalled, alone = model(**both).logits, model(**both).logits, model(**first).logits
    assert len(calls) == (1 if has_room else 3)
    torch.testing.assert_close((recalled, alone), (computed, computed[:1]), atol=1e-5 if has_room else 1e-2, rtol=0)
    torch.testing.assert_close(computed, exact, atol=2e-2, rtol=0)
    assert model(**both).logits.equal(exact)


def test_more_blocks_than_the_model_has_are_refused():
    with pytest.raises(ValueError, match="has 4 blocks"):
        LastBlocks(timm_model(), 5, remembers=False)
