import itertools

import pytest
import torch

from hf_cbamr.hub import forward


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_convolutions_are_unchanged(memory_format):
    torch.manual_seed(0)
    for size, kernel, stride, padding, dilation, groups, bias in itertools.product(
        [(3, 5), (4, 4), (9, 9)], [1, (3, 2)], [1, (2, 1)], [0, (1, 2)], [1, (1, 2)], [1, 2], [True, False]
    ):
        convolution = torch.nn.Conv2d(4, 6, kernel, stride, padding, dilation, groups, bias)
        maps = torch.randn(2, 4, *size).contiguous(memory_format=memory_format)
        with forward._SmallMapConvolutions():
            result = convolution(maps)
        torch.testing.assert_close(result, convolution(maps))


def test_only_small_plain_convolutions_become_products(monkeypatch):
    sizes, product = [], forward._convolve_as_product
    monkeypatch.setattr(
        forward, "_convolve_as_product", lambda maps, *rest: sizes.append(maps.shape[2]) or product(maps, *rest)
    )
    with forward._SmallMapConvolutions():
        for size, padding in [(2, 1), (16, 1), (3, "same")]:
            torch.nn.Conv2d(1, 1, 3, padding=padding)(torch.zeros(1, 1, size, size))
    assert sizes == [2]


def test_tf32_is_switched_off_and_back():
    before = torch.backends.cudnn.conv.fp32_precision
    with forward._without_tf32():
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == before
