"""What needs a GPU. One is enough. LOCKSTEP_TEST_DEVICE=cpu tries the cases themselves without."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

DEVICE = os.environ.get("LOCKSTEP_TEST_DEVICE", "cuda")
pytestmark = pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="no GPU")

#: The number of ranks, and how their tensors travel.
ROUTES = [(2, "shared"), (1, "nccl"), (2, "nccl"), (2, "stock nccl")]


def launch(ranks, route, *cases):
    command = [sys.executable, "-m", "lockstep", "run", "--no-swap", "-n", str(ranks)]
    command += [Path(__file__).with_name("cases.py"), DEVICE, route, *cases]
    variables = os.environ | {
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    }
    return subprocess.run(
        command, capture_output=True, text=True, timeout=100, env=variables, check=False
    )


@pytest.fixture(scope="module")
def nccl_shares():
    return launch(2, "stock nccl", "plain_call").returncode == 0


@pytest.fixture(params=ROUTES, ids=str)
def route(request, nccl_shares):
    ranks, name = request.param
    if ranks > 1 and "nccl" in name and not nccl_shares:
        pytest.skip("NCCL does not let two ranks share this GPU")
    return ranks, name


def test_stories_and_features(route):
    result = launch(*route)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("fault", "words"),
    [("mismatch", "MismatchError"), ("killed", "was killed or has crashed"), ("drift", "diverged")],
)
@pytest.mark.parametrize("name", ["shared", "nccl"])
def test_faults_end_the_job_and_are_named(nccl_shares, name, fault, words):
    if name == "nccl" and not nccl_shares:
        pytest.skip("NCCL does not let two ranks share this GPU")
    result = launch(2, name, fault)
    assert result.returncode != 0
    assert words in result.stderr
