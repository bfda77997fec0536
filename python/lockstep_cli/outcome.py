"""How each rank ended, and which of them is the cause of a failure."""

import json
import os
import signal
import time
from dataclasses import asdict, dataclass, replace
from typing import IO

#: The errors that another attempt would only meet again.
LASTING = ("MismatchError", "DeadlockError", "DivergenceError")
#: A rank that goes on for this many seconds after an error has got over it.
_RECOVERY = 60


@dataclass(frozen=True)
class Report:
    """What a rank says as soon as its script has failed."""

    time: float
    status: int
    headline: str  # with a place for "{ranks}"; empty if the script's own message says it all
    text: str = ""
    shared: bool = False  # an error of Lockstep's, which all ranks raise
    lasting: bool = False  # there is no point in a restart
    handling: bool = False  # a shared error has come while the script handled one of its own

    def write(self, file: IO[str]) -> None:
        file.write(json.dumps(asdict(self)) + "\n")
        file.flush()


@dataclass
class Outcome:
    rank: int
    reports: IO[str]  # where the rank writes its report
    last_error: IO[bytes]  # where the core leaves any error that it raises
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
            self.report = self._with_last_error(Report(**json.loads(line)))
        elif status and status < 0:
            cause = f"signal {-status} ({signal.strsignal(-status)})"
            report = Report(ended_at, 128 - status, f"{{ranks}} ended by {cause}")
            self.report = self._with_last_error(report) if status == -signal.SIGABRT else report
        elif status:
            report = Report(ended_at, status, f"{{ranks}} exited with status {status}")
            self.report = self._with_last_error(report)

    def _with_last_error(self, report: Report) -> Report:
        """An executable says nothing else, and a script may have caught or disguised it."""
        text = self.last_error.read().partition(b"\0")[0].decode(errors="backslashreplace")
        age = time.time() - os.fstat(self.last_error.fileno()).st_mtime
        if not text or age > _RECOVERY or report.shared:
            return report
        lasting = report.lasting or text.startswith(LASTING)
        if report.text or report.lasting:
            return replace(report, lasting=lasting)
        return Report(time.monotonic() - age, report.status, "{ranks} failed:", text, True, lasting)


def cause_is_to_come(outcomes: list[Outcome]) -> bool:
    """Ranks have only lost another, which still runs: it may be cleaning up after its own error."""
    return not all(each.report for each in outcomes) and all(
        each.report.shared and not each.report.lasting if each.report else not each.ended
        for each in outcomes
    )


def _failures(outcomes: list[Outcome]) -> list[tuple[Report, int]]:
    """With their ranks, and the root cause first."""

    def order(failure: tuple[Report, int]) -> tuple[float, ...]:
        report, _ = failure
        kind = (not report.handling, not report.lasting) if report.shared else ()
        return report.shared, *kind, report.time

    return sorted(((each.report, each.rank) for each in outcomes if each.report), key=order)


def would_recur(outcomes: list[Outcome]) -> bool:
    """An error of Lockstep's does not count if it has come of some ranks' own exception."""
    reports = [report for report, _ in _failures(outcomes)]
    raised = any(each.text and not each.shared for each in reports)
    raised |= len({each.handling for each in reports if each.shared}) > 1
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
