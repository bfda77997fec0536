"""How each rank ended, and which of them is the cause of a failure."""

import json
import os
import signal
from dataclasses import asdict, dataclass
from typing import IO


@dataclass(frozen=True)
class Report:
    """What a rank says as soon as its script has failed."""

    time: float
    status: int
    traceback: str = ""
    shared: bool = False  # an error of Lockstep's, which all ranks raise

    def write(self, file: IO[str]) -> None:
        file.write(json.dumps(asdict(self)) + "\n")
        file.flush()


@dataclass
class Outcome:
    rank: int
    pid: int = 0
    status: int | None = None  # negative for a signal
    report: Report | None = None
    terminated: bool = False  # by the launcher, after another rank had failed

    @property
    def failed(self) -> bool:
        return self.report is not None or (bool(self.status) and not self.terminated)

    def update(self, report: IO[str], status: int | None) -> None:
        self.status = status
        if self.report is None and not self.terminated:
            line = os.pread(report.fileno(), os.fstat(report.fileno()).st_size, 0)
            if line.endswith(b"\n"):
                self.report = Report(**json.loads(line))


def explain(outcomes: list[Outcome]) -> tuple[str, int]:
    """What to print, with each distinct error once and the root cause last, and the exit status."""
    # A rank that vanished, or raised an error of its own, is why the others raised theirs.
    failed = sorted(
        (outcome for outcome in outcomes if outcome.failed),
        key=lambda o: (o.report.shared, o.report.time) if o.report else (False, 0),
    )
    if not failed:
        return "", 0
    cause = failed[0]
    groups: dict[str, list[Outcome]] = {}
    for outcome in failed:
        if outcome.report is None or not outcome.report.shared:
            groups.setdefault(_ending(outcome), []).append(outcome)
    shared = next((o for o in failed if o.report and o.report.shared), None)
    if shared and (cause is shared or cause.report is None):
        groups[_ending(shared)] = [shared]
    paragraphs = [
        f"lockstep: rank{'s' * (len(same) > 1)} {', '.join(map(str, sorted(o.rank for o in same)))} {ending}\n"
        for ending, same in reversed(groups.items())
    ]
    status = cause.report.status if cause.report else cause.status or 1
    return "".join(paragraphs), 128 - status if status < 0 else status


def _ending(outcome: Outcome) -> str:
    if outcome.report and outcome.report.traceback:
        return "failed:\n" + outcome.report.traceback.rstrip()
    status = outcome.report.status if outcome.report else outcome.status or 0
    if status == -signal.SIGINT:
        return "stopped at Ctrl-C"
    if status < 0:
        return f"ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"
