"""PyTorch's own distributed_test suite: every test that runs on Gloo has to pass here."""

import json
import sys
from pathlib import Path

import pytest
from commands import finish, start

GLOOS_WORDING = dict.fromkeys(
    (
        "test_monitored_barrier_gloo",
        "test_monitored_barrier_gloo_rank_0_timeout",
        "test_monitored_barrier_gloo_subgroup",
    ),
    "expects the wording of Gloo's timeout; ours names the same ranks",
)
EXPECTED_FAILURES = {
    "stock": {
        **GLOOS_WORDING,
        "test_ddp_logging_data_cpu": 'stock logs the name of any third-party backend as "custom"',
    },
    "lockstep": {
        **GLOOS_WORDING,
        "test_ddp_logging_data_cpu": "reads the timers of stock's reducer",
        "test_DistributedDataParallel_requires_grad": "expects stock to refuse a frozen module",
        "test_static_graph_api_cpu": "expects stock to refuse _set_static_graph after a step",
    },
}
RUNS = [("stock", 2), ("stock", 3), ("lockstep", 2)]


@pytest.mark.parametrize(("wrapper", "ranks"), RUNS)
def test_pytorchs_suite(wrapper, ranks, tmp_path):
    output = tmp_path / "outcomes.json"
    runner = str(Path(__file__).with_name("conformance.py"))
    result = finish(start([sys.executable, runner, "lockstep", wrapper, str(ranks), output]), 600)
    assert result.returncode == 0, result.stderr[-3000:]
    outcomes = json.loads(output.read_text())
    failures = {name: text for name, text in outcomes.items() if text not in ("passed", "skipped")}
    for name in EXPECTED_FAILURES[wrapper]:
        failures.pop(name, None)
    assert not failures, "\n".join(f"{name}\n{text}" for name, text in failures.items())
    assert list(outcomes.values()).count("passed") >= 80
