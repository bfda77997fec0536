"""What synchronising a model has cost."""

from dataclasses import dataclass

from ._text import size, table


@dataclass(frozen=True, repr=False)
class Stats:
    """One rank's figures since the model was wrapped. Prints as a table."""

    rounds: int
    #: Gradients averaged, and the part of them that left for other hosts during backward.
    bytes: int
    early_bytes: int
    reducing_seconds: float
    #: Time spent waiting for other ranks to finish their backward, and the same by who came last.
    waiting_seconds: float
    waiting_for: dict[int, float]
    #: Trainable parameters that got a gradient on no rank in the last round.
    unused_parameters: list[str]
    #: The last round after which all parameters have been found equal on all ranks.
    verified_round: int | None

    def __repr__(self) -> str:
        slowest = sorted(self.waiting_for.items(), key=lambda item: -item[1])[:3]
        unused = self.unused_parameters
        more = f" and {len(unused) - 5} more" if len(unused) > 5 else ""
        verified = {None: "not yet", 0: "at the start"}
        return table(
            [
                ("rounds", self.rounds),
                ("gradients averaged", size(self.bytes)),
                *([("  during backward", size(self.early_bytes))] if self.early_bytes else []),
                ("time reducing", f"{self.reducing_seconds:.3f} s"),
                ("time waiting", f"{self.waiting_seconds:.3f} s"),
                *((f"  for rank {rank}", f"{seconds:.3f} s") for rank, seconds in slowest),
                ("unused parameters", ", ".join(unused[:5]) + more or "none"),
                (
                    "replicas verified",
                    verified.get(self.verified_round, f"after round {self.verified_round}"),
                ),
            ]
        )
