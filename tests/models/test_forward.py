import torch

from hf_cbamr.models import forward


def test_tf32_is_switched_off_and_back():
    before = torch.backends.cudnn.conv.fp32_precision
    with forward._without_tf32():
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == before
