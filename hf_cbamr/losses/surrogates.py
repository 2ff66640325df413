"""Smooth stand-ins for the 0-1 loss of a margin."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

_LARGEST_EXPONENT = 20.0


def logistic(margin: Tensor) -> Tensor:
    return functional.softplus(-margin)


def hinge(margin: Tensor) -> Tensor:
    return functional.relu(1 - margin)


def exponential(margin: Tensor) -> Tensor:
    """exp(-margin), continued along its tangent where it would overflow."""
    exponent = (-margin).clamp(max=_LARGEST_EXPONENT)
    return exponent.exp() * (1 + (-margin - exponent))


SURROGATES: dict[str, Callable[[Tensor], Tensor]] = {"logistic": logistic, "hinge": hinge, "exponential": exponential}


def get_surrogate(name: str) -> Callable[[Tensor], Tensor]:
    if name not in SURROGATES:
        raise ValueError(f"Unknown surrogate {name!r}. Choose from {', '.join(SURROGATES)}.")
    return SURROGATES[name]
