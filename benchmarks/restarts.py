"""From the kill of a rank to the next step of a small model, under `lockstep run --max-restarts`.

python benchmarks/restarts.py
"""

import random
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests" / "python"))

from commands import LOCKSTEP, finish, start
from test_restarts import JOB, await_step, kill_after_restart

RESTARTS = 20

with tempfile.TemporaryDirectory() as name:
    folder, draw, seconds = Path(name), random.Random(0), []
    job = start(
        [*LOCKSTEP, "run", "-n", "2", f"--max-restarts={RESTARTS}", JOB, name], EPOCHS="999"
    )
    for done in range(RESTARTS):
        killed = kill_after_restart(folder, done, draw)
        seconds.append(await_step(folder, lambda _, count, *__, n=done: count > n)[0] - killed)
    job.terminate()
    finish(job)
print(f"median {statistics.median(seconds):.2f} s, longest {max(seconds):.2f} s")
