"""Tell whether a model in memory is still the same."""

from collections.abc import Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from .preprocessing import ADDED_SETTINGS, describe_processor

_GLANCE = 64
_SMALL = 2**14
# Saving and loading change these, but no score.
_INCIDENTAL = ("architectures", "dtype", "transformers_version", "name_or_path", "problem_type", *ADDED_SETTINGS)


def describe_config(config: Any) -> str:
    settings = vars(config)  # `to_dict` would copy them all, at every call of a scorer
    names = sorted(name for name in settings if not name.startswith("_") and name not in _INCIDENTAL)
    return repr([(name, repr(settings[name])) for name in names])


def digest_of_model(model: nn.Module, processor: Any, without: Sequence[nn.Module] = ()) -> str:
    """Changes with any weight outside the modules `without`, and with the preprocessing."""
    skipped = {id(weight) for module in without for weight in module.parameters()}
    digest = xxhash.xxh3_128(repr(describe_processor(processor)).encode())
    for tensor in model.state_dict(keep_vars=True).values():
        if id(tensor) not in skipped:
            digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()


class WeightChecksum:
    """A checksum of a model's weights, on any device and in any layout. It is renewed when a glance shows a change."""

    def __init__(self) -> None:
        self._glance: Any = None
        self._checksum = ""
        self._places: list[tuple] = []
        self._views: list[Tensor] = []

    @torch.no_grad()
    def __call__(self, model: nn.Module) -> str:
        tensors = [one for one in (*model.parameters(), *model.buffers()) if one.is_floating_point() and one.numel()]
        places = [(one.data_ptr(), one.is_inference() or one._version) for one in tensors]
        if places != self._places:
            self._views = [_as_stored(one, step=max(1, one.numel() // _GLANCE)) for one in tensors]
            are_views = all(view.data_ptr() == one.data_ptr() for view, one in zip(self._views, tensors, strict=True))
            self._places = places if are_views else []
        glance = (places, _on_host(self._views))
        if glance != self._glance:
            self._glance = glance
            self._checksum = _checksum_of(tensors)
        return self._checksum

    def __reduce__(self) -> tuple:
        return type(self), ()  # a copy has other places


def _checksum_of(tensors: list[Tensor]) -> str:
    """A sum is blind to the order of the rows, so small tensors and each row's first value go in whole."""
    in_order = []
    sums = []
    for tensor in tensors:
        kept = tensor
        if tensor.numel() > _SMALL:
            kept = tensor.as_strided(tensor.shape[:1], tensor.stride()[:1])
        in_order.append(kept.float().flatten())
        bits = _as_stored(tensor, step=1).float().view(torch.int32)
        sums.append(bits.sum(dtype=torch.int32)[None])
    return xxhash.xxh3_128_hexdigest(_on_host(in_order) + _on_host(sums))


def _on_host(vectors: list[Tensor]) -> bytes:
    """Joined where they are, so that the host waits for a device once."""
    device = vectors[0].device
    joined = torch.cat([one if one.device == device else one.to(device) for one in vectors])
    return joined.cpu().view(torch.uint8).numpy().tobytes()


def _as_stored(tensor: Tensor, step: int) -> Tensor:
    """Every `step`-th value, in the order of memory."""
    is_dense = tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)
    return (tensor if is_dense else tensor.contiguous()).detach().as_strided((tensor.numel() // step,), (step,))
