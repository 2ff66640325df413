"""Two real processes with batches of 32, against one with batches of 64."""

import socket
from pathlib import Path

import pandas as pd
import pytest
import torch
from support.children import exit_status, start_python
from support.processes import SCENARIOS, run_scenarios
from support.stock import assert_within
from support.tiny import write_photos

from hf_cbamr import Ranker

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::hf_cbamr.metrics.FewNegativesWarning")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    write_photos(folder / "photos", per_class=64)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    common |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    logs = [folder / f"log-{rank}" for rank in range(2)]
    children = []
    for rank, log in enumerate(logs):
        env = common | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        children.append(
            start_python("-m", "support.processes", folder, log=log, cwd=Path(__file__).parents[1], env=env)
        )
    assert [exit_status(child) for child in children] == [0, 0], [log.read_text()[-3000:] for log in logs]
    (folder / "stdout").write_text("".join(log.read_text() for log in logs))
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [torch.load(folder / f"rank-{rank}.pt") for rank in range(2)]


@pytest.fixture(scope="module")
def single(folder):
    return run_scenarios(folder, 1)


@pytest.mark.parametrize("scenario", [*SCENARIOS, "evaluation"])
def test_two_processes_equal_one(scenario, ranks, single):
    torch.testing.assert_close(ranks[0][scenario], single[scenario], atol=2e-5, rtol=0)


@pytest.mark.parametrize("scenario", [*SCENARIOS, "uneven"])
def test_processes_hold_the_same_weights_and_loss_state(scenario, ranks):
    torch.testing.assert_close(ranks[0][scenario], ranks[1][scenario], atol=0, rtol=0)


def test_resuming_equals_not_stopping(ranks):
    torch.testing.assert_close(ranks[1]["resumed"], ranks[1]["uneven"], atol=1e-6, rtol=0)


def test_two_processes_do_what_a_stock_trainer_does(ranks):
    assert_within(*ranks[0]["stock and ours"])


def test_all_processes_may_ask_to_save_one_ranker(folder):
    assert Ranker.from_pretrained(folder / "ranker").calibration.basis != "void"


def test_unequal_batches_are_refused(ranks):
    assert "equal size" in ranks[0]["refusal"]


def test_one_process_writes_the_recipes_results(folder):
    splits = pd.read_csv(folder / "recipe/splits.csv")
    assert list(pd.read_csv(folder / "recipe/test_predictions.csv")["id"]) == list(
        splits.query("split == 'test'")["id"]
    )
    assert (folder / "stdout").read_text().count("report.html are in") == 1
