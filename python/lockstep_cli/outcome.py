"""How each rank ended, and which of them is the cause of a failure."""

import json
import os
import signal
import time
from dataclasses import asdict, dataclass
from typing import IO

#: The errors that another attempt would only meet again.
LASTING = ("MismatchError", "DeadlockError", "DivergenceError")


@dataclass(frozen=True)
class Report:
    """What a rank says as soon as its script has failed."""

    time: float
    status: int
    headline: str  # with a place for "{ranks}"; empty if the script's own message says it all
    text: str = ""
    shared: bool = False  # an error of Lockstep's, which all ranks raise
    lasting: bool = False  # there is no point in a restart

    def write(self, file: IO[str]) -> None:
        file.write(json.dumps(asdict(self)) + "\n")
        file.flush()


@dataclass
class Outcome:
    rank: int
    reports: IO[str]  # where the rank writes its report
    last_error: IO[bytes] | None = None  # all that an executable says
    pid: int = 0
    ended: bool = False
    report: Report | None = None
    terminated: bool = False  # by the launcher, after another rank had failed

    def update(self, status: int | None) -> None:
        """`status` is None while the process runs, and negative if a signal ended it."""
        self.ended = status is not None
        if self.report or self.terminated:
            return
        # A process is reported some time after it has died, and its peers may be quicker.
        ended_at = time.monotonic() - 0.2
        file = self.reports.fileno()
        line = os.pread(file, os.fstat(file).st_size, 0)
        if line.endswith(b"\n"):
            self.report = Report(**json.loads(line))
        elif status and (status > 0 or status == -signal.SIGABRT) and (error := self._last_error()):
            code, lasting = status if status > 0 else 128 - status, error.startswith(LASTING)
            self.report = Report(ended_at, code, "{ranks} failed:", error, True, lasting)
        elif status and status < 0:
            cause = f"signal {-status} ({signal.strsignal(-status)})"
            self.report = Report(ended_at, 128 - status, f"{{ranks}} ended by {cause}")
        elif status:
            self.report = Report(ended_at, status, f"{{ranks}} exited with status {status}")

    def _last_error(self) -> str:
        noted = self.last_error.read() if self.last_error else b""
        return noted.partition(b"\0")[0].decode(errors="backslashreplace")


def _failures(outcomes: list[Outcome]) -> list[tuple[Report, int]]:
    """With their ranks, and the root cause first."""
    failures = [(outcome.report, outcome.rank) for outcome in outcomes if outcome.report]
    return sorted(failures, key=lambda failure: (failure[0].shared, failure[0].time))


def would_recur(outcomes: list[Outcome]) -> bool:
    """An error of Lockstep's does not count if it has come of a rank's own exception."""
    reports = [report for report, _ in _failures(outcomes)]
    raised = any(each.text and not each.shared for each in reports)
    return any(each.lasting and not (each.shared and raised) for each in reports)


def explain(outcomes: list[Outcome]) -> tuple[str, int]:
    """What to print, with each distinct error once and the root cause last, and the exit status."""
    if not (failures := _failures(outcomes)):
        return "", 0
    cause = failures[0][0]
    ranks: dict[tuple[str, str], list[int]] = {}
    for report, rank in failures:
        ranks.setdefault((report.headline, report.text), []).append(rank)
        # Lockstep's report is the same on all ranks, and adds nothing to a rank's own error.
        if report.shared:
            if cause.text and not cause.shared:
                ranks.popitem()
            break
    lines = []
    for (headline, text), same in reversed(ranks.items()):
        names = f"rank{'s' * (len(same) > 1)} {', '.join(map(str, sorted(same)))}"
        lines += [headline and "lockstep: " + headline.format(ranks=names), text]
    return "".join(line + "\n" for line in lines if line), cause.status
