"""Also the script that the two-process test launches."""

import json
import socket
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import minimize
from sklearn.metrics import roc_auc_score
from support.children import exit_status, start_python

from hf_cbamr.pairs import partitioned_mean, partitioned_sgd, partitioned_variance, partitions

pytestmark = pytest.mark.slow

PRODUCT = (0, 0, 1)
SUM = (1, 1, 2)


@pytest.mark.parametrize(
    ("components", "sizes", "design", "expected"),
    [
        (PRODUCT, (200, 50), {}, 0.0001),
        (PRODUCT, (200, 50), {"num_workers": 10}, 0.001),
        (PRODUCT, (200, 50), {"num_workers": 10, "num_partitions": 4}, 0.000325),
        (SUM, (200, 50), {"pairs_per_worker": 100}, 0.04475),
        (SUM, (10, 10), {}, 0.2),
    ],
)
def test_variance_has_its_known_values(components, sizes, design, expected):
    assert partitioned_variance(components, sizes, **design) == pytest.approx(expected)


@pytest.mark.parametrize(
    "design",
    [
        {},
        {"pairs_per_worker": 10},
        {"num_workers": 3},
        {"num_workers": 3, "num_partitions": 2},
        {"num_workers": 2, "num_partitions": 2, "pairs_per_worker": 3},
    ],
)
def test_estimates_are_unbiased_with_the_stated_variance(design):
    # h = 1 + x/4 + z/8 + xz has all three components. Signs keep the variance's own error near 3%.
    samples = np.random.default_rng(0).choice([-1.0, 1.0], size=(4000, 18))
    estimates = [
        partitioned_mean(lambda x, z: 1 + x / 4 + z / 8 + x * z, sample[:12], sample[12:], seed=seed, **design)
        for seed, sample in enumerate(samples)
    ]
    variance = partitioned_variance((1 / 16, 1 / 64, 1 + 5 / 64), (12, 6), **design)
    assert np.mean(estimates) == pytest.approx(1, abs=4 * np.sqrt(variance / 4000))
    assert np.var(estimates) == pytest.approx(variance, rel=0.1)


def test_complete_statistic_is_the_auc(monkeypatch):
    monkeypatch.setattr(partitions, "BLOCK_SIZE", 100)
    scores = np.random.default_rng(0).normal(size=70)
    expected = roc_auc_score(np.arange(70) < 30, scores)
    assert partitioned_mean(np.greater, scores[:30], scores[30:]) == pytest.approx(expected)


def two_samples():
    rng = np.random.default_rng(0)
    return rng.normal([1, 0.5], size=(40, 2)), rng.normal(size=(60, 2))


def test_repartitioning_brings_sgd_to_the_minimum_over_all_pairs():
    positives, negatives = two_samples()
    gaps = (positives[:, None] - negatives).reshape(-1, 2)
    best = minimize(lambda w: np.maximum(0, 1 - gaps @ w).mean() + 0.025 * w @ w, [0, 0], method="Nelder-Mead").x
    errors = {
        every: np.mean(
            [
                np.linalg.norm(
                    partitioned_sgd(
                        positives, negatives, num_workers=20, repartition_every=every, num_steps=300, seed=seed
                    )
                    - best
                )
                for seed in range(5)
            ]
        )
        for every in (1, None)
    }
    assert errors[1] < 0.08 < errors[None]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: partitioned_mean(np.add, [1, 2], [1, 2, 3], num_workers=3), "fewer workers"),
        (lambda: partitioned_mean(np.greater, [1, np.nan], [1]), "NaN or infinite"),
        (lambda: partitioned_mean(np.outer, [1, 2], [1]), "one value each"),
        (lambda: partitioned_variance((1, 1, 1), (5, 5)), "v1 \\+ v2 <= v"),
        (lambda: partitioned_sgd(np.eye(2), np.eye(3)), "2 features"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def estimates(accelerator=None):
    calls = []

    def kernel(x, z):
        calls.append(len(x))
        return np.vecdot(x, z)

    options = {"num_workers": 5, "pairs_per_worker": 7, "accelerator": accelerator}
    mean = partitioned_mean(kernel, *two_samples(), num_partitions=3, **options)
    return {"values": [mean, *partitioned_sgd(*two_samples(), num_steps=30, **options)], "calls": len(calls)}


def test_two_processes_divide_the_work_and_agree_with_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "ACCELERATE_USE_CPU": "true",
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
    }
    program = f"import runpy; runpy.run_path({__file__!r}, run_name='__main__')"
    logs = [tmp_path / f"{rank}.log" for rank in range(2)]
    children = [
        start_python("-c", program, tmp_path, log=log, env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
        for rank, log in enumerate(logs)
    ]
    assert [exit_status(child) for child in children] == [0, 0], [log.read_text() for log in logs]
    results = [json.loads((tmp_path / f"{process}.json").read_text()) for process in range(2)]
    assert [result["calls"] for result in results] == [9, 6]
    assert results[0]["values"] == results[1]["values"] == pytest.approx(estimates()["values"], rel=1e-12)


if __name__ == "__main__":
    from accelerate import Accelerator

    accelerator = Accelerator()
    Path(sys.argv[1], f"{accelerator.process_index}.json").write_text(json.dumps(estimates(accelerator)))
    accelerator.end_training()
