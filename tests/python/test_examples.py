"""The examples, as their docstrings say to run them."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
from commands import finish, launch, start

EXAMPLES = Path(__file__).parents[2] / "examples"
EXAMPLE = EXAMPLES / "train_lm.py"


def test_the_example_learns_and_resumes(tmp_path):
    arguments = (EXAMPLE, "--steps", "40", "--save", tmp_path)
    result = launch("run", "-n", "2", *arguments)
    losses = [float(loss) for loss in re.findall(r"validation loss ([\d.]+)", result.stdout)]
    assert losses[-1] < losses[0] - 1
    assert "replicas are identical" in result.stdout
    assert "40 rounds" in result.stderr
    assert f"40  validation loss {losses[-1]:.3f}" in launch("run", "-n", "3", *arguments).stdout


@pytest.mark.parametrize(("content", "message"), [(None, "No such file"), ("", "is empty")])
def test_the_example_refuses_a_bad_file_in_one_line(tmp_path, content, message):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_text(content)
    result = launch("run", "-n", "2", EXAMPLE, "--text", str(path))
    assert result.returncode == 1
    _, line = result.stderr.splitlines()
    assert message in line


def test_the_five_stories_end_badly_on_stock_and_well_on_lockstep():
    stock, ours = (
        launch("run", "-n", "2", *flag, EXAMPLES / "five_stories.py").stdout
        for flag in (["--no-swap"], [])
    )
    assert re.search(
        r"(?s)1\. .*WRONG.*2\. .*UNKNOWN.*3\. .*(Error|WRONG).*4\. .*WRONG.*5\. .*Error", stock
    )
    endings = ["averaged", "rounds +1", "has the accuracy", "averaged", "rank 0 is not a member"]
    assert re.search(
        "".join(rf".*{n}\. .*{ending}" for n, ending in enumerate(endings, 1)), ours, re.S
    )


def test_the_gan_finds_the_real_points():
    result = launch("run", "-n", "4", EXAMPLES / "gan.py")
    x, y = map(float, re.search(r"centre on \((\S+), (\S+)\),", result.stdout).groups())
    assert abs(x - 3) + abs(y + 2) < 1.5


def test_the_batch_file_with_the_variables_that_srun_sets(tmp_path):
    srun = tmp_path / "srun"
    srun.write_text("""#!/bin/sh
        shift
        export SLURM_JOB_ID=$$ SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=localhost
        SLURM_PROCID=1 SLURM_LOCALID=1 "$@" &
        SLURM_PROCID=0 SLURM_LOCALID=0 "$@" && wait $!
    """)
    srun.chmod(0o755)
    path = os.pathsep.join([str(tmp_path), os.path.dirname(sys.executable), os.environ["PATH"]])
    command = ["env", "-C", EXAMPLES.parent, "bash", EXAMPLES / "train_lm.sbatch", "--steps", "2"]
    result = finish(start(command, PATH=path))
    assert "identical on all 2 ranks" in result.stdout, result.stderr


def test_bench_reports_every_rival():
    report = json.loads(launch("bench", "--json", "--seconds", "1", "small").stdout)
    (case,) = report["cases"]
    assert all(case[way]["seconds"] > 0 for way in ("alone", "stock", "lockstep", "sharded"))
    assert "geometric mean" in launch("bench", "--seconds", "1", "small").stdout
    refused = launch("bench", "resent")
    assert refused.returncode == 1
    assert refused.stderr.count("cannot time 'resent'") == 1
