"""The two distributions of Vogel, Bellet and Clémençon (2021), whose best and fair scores are known."""

import numpy as np


def square(size, seed):
    rng = np.random.default_rng(seed)
    x, groups = rng.random((size, 2)), rng.binomial(1, 0.85, size)
    return x, rng.binomial(1, x[np.arange(size), groups]), groups


def disc(size, seed):
    rng = np.random.default_rng(seed)
    groups, angle = rng.binomial(1, 0.5, size), rng.uniform(0, np.pi / 2, size)
    radius = (rng.random(size) + groups) / 2
    x = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)
    return x, rng.binomial(1, 2 * angle / np.pi), groups
