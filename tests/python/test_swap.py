"""Scripts that never mention Lockstep run on it."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch
from commands import LOCKSTEP, assert_trained, finish, free_port, launch, start

SCRIPTS = Path(__file__).parent / "scripts"
ON = "lockstep: on, in place of"
pytestmark = pytest.mark.filterwarnings("ignore")


def python(code, **variables):
    return finish(start([sys.executable, "-c", code], **variables))


def test_switched_off_it_changes_and_loads_nothing():
    code = """if True:
    import sys, torch
    assert torch.nn.parallel.DistributedDataParallel.__module__.startswith("torch.")
    print([name for name in sys.modules if "lockstep" in name and "editable" not in name])
    """
    result = python(code, LOCKSTEP="0")
    assert (result.stdout, result.stderr) == ("['_lockstep_autoload']\n", "")


def test_switched_on_it_says_so_and_warns_if_nothing_used_it():
    code = """if True:
    import lockstep, torch
    assert torch.nn.parallel.DistributedDataParallel is lockstep.DistributedDataParallel
    torch.nn.DataParallel(torch.nn.Linear(2, 1))(torch.ones(4, 2)).sum().backward()
    """
    result = python(code, LOCKSTEP=" True")
    first, last = result.stderr.splitlines()
    assert first.startswith(ON)
    assert "no rank used Lockstep" in last


@pytest.mark.parametrize(
    ("style", "launcher"), [("spawn", True), ("fork", False), ("tcp", True), ("file", False)]
)
def test_hand_made_launchers(style, launcher, tmp_path):
    command = [SCRIPTS / "stock_styles.py", style, free_port(), tmp_path]
    result = (
        launch("run", *command)
        if launcher
        else finish(start([sys.executable, *command], LOCKSTEP="1"))
    )
    assert_trained([result], 2)
    said = [line for line in result.stderr.splitlines() if line.startswith("lockstep:")]
    assert [line[:19] for line in said] == [ON[:19], "lockstep: 2 rounds,"]


def test_a_whole_wrapper_pickled_by_stock_or_by_the_first_release(tmp_path):
    path = tmp_path / "pickles.py"
    path.write_text(f"""if True:
    import sys, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    if sys.argv[1] == "save":
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        model(torch.ones(2)).backward()
        torch.save(model, {str(tmp_path / "stock.pt")!r})
    else:
        for file in sys.argv[1:]:
            model = torch.load(file, weights_only=False)
            model(torch.ones(2) * dist.get_rank()).backward()
            assert model.module.weight.grad.eq(0.5).all()
    """)
    assert launch("run", "--no-swap", path, "save").returncode == 0
    result = launch(
        "run", "-n", "2", path, tmp_path / "stock.pt", SCRIPTS.with_name("stored") / "wrapper.pt"
    )
    assert (result.returncode, "2 rounds" in result.stderr) == (0, True), result.stderr


def trained(folder, command, **variables):
    folder.mkdir()
    result = finish(
        start([str(part).replace("FOLDER", str(folder)) for part in command], **variables), 300
    )
    assert result.returncode == 0, result.stderr[-4000:]
    ranks = [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]
    assert ranks[0] == ranks[1]
    return ranks[0], result.stderr


def assert_same_as_stock(tmp_path, *command):
    """Each result is named after the class of its model, as are its rounds in the trace."""
    run, trace = [*LOCKSTEP, "run", "-n", "2"], tmp_path / "trace.json"
    stock, said = trained(tmp_path / "stock", [*run, "--no-swap", *command])
    assert "lockstep:" not in said
    ours, _ = trained(tmp_path / "ours", [*run, "--trace", trace, *command])
    names = "\n".join(event["name"] for event in json.loads(trace.read_text())["traceEvents"])
    for model, parameters in stock.items():
        assert ours[model] == parameters, model
        assert re.search(rf"gradient round 3 of {model}\b", names), model
    return stock


def test_lightning_and_fabric(tmp_path):
    script = SCRIPTS / "with_lightning.py"
    stock = assert_same_as_stock(tmp_path, script, "FOLDER", "ddp")
    # By the strategy's name, without the swap, and under Lightning's own launcher.
    named = tmp_path / "named.py"
    record = """
import lockstep
made, make = [], lockstep.DistributedDataParallel.__init__
lockstep.DistributedDataParallel.__init__ = lambda w, *a, **k: made.append(w) or make(w, *a, **k)
"""
    proof = "assert sum(each.stats().rounds for each in made) == 24"
    named.write_text(f"{record}\n{script.read_text()}\n{proof}")
    ours, _ = trained(
        tmp_path / "named", [sys.executable, named, "FOLDER", "lockstep"], OMP_NUM_THREADS="1"
    )
    assert ours == stock


def test_accelerate_trainer_peft_and_distributed_checkpoints(tmp_path):
    assert_same_as_stock(tmp_path, SCRIPTS / "with_hugging_face.py", "FOLDER")
