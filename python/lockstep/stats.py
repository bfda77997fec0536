"""What synchronising a model has cost."""

from dataclasses import dataclass

from ._extension import core


@dataclass(frozen=True, repr=False)
class Stats:
    """One rank's figures since the model was wrapped. Prints as a table."""

    rounds: int
    #: Gradients averaged, and the part of them that left during backward.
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
    #: False while the replicas are taken to differ on purpose, and so are not compared.
    comparing: bool

    def __repr__(self) -> str:
        return str(core.tabulate_stats(vars(self)))
