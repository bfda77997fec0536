"""What Lockstep raises when the ranks of a job do not work together."""

from torch.distributed import DistError


class MismatchError(DistError):
    """Ranks made calls, or wrapped models, that do not fit together."""

    __module__ = "lockstep"


class DeadlockError(DistError):
    """Ranks wait for each other, and none of them can go on."""

    __module__ = "lockstep"


class PeerLostError(DistError):
    """A rank that others need has died, left, become unreachable, or never started."""

    __module__ = "lockstep"


class DivergenceError(DistError):
    """The ranks' copies of a model are no longer equal."""

    __module__ = "lockstep"


class CheckpointError(DistError):
    """A checkpoint could not be written or read."""

    __module__ = "lockstep"
