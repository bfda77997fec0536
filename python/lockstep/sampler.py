"""A sampler that can resume in the middle of an epoch."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data

from ._loader import Pass, take_back_the_seed


class DistributedSampler(data.DistributedSampler[int]):
    """PyTorch's DistributedSampler, with the same order of samples in each epoch, and in addition:

    - A pass that no `set_epoch()` has come before is the next epoch. A look at the first batch
      alone does not count as a pass.
    - `state_dict()` says how far the loop has come, whatever the DataLoader has fetched ahead.
      After `load_state_dict()`, on any number of ranks, the next pass is the rest of that epoch.
    - With `exact=True` each sample comes once, so that some ranks may get one fewer than others.
    """

    def __init__(
        self,
        dataset: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        exact: bool = False,
    ) -> None:
        if exact and drop_last:
            raise ValueError("exact=True loses no sample, so it cannot go with drop_last=True.")
        self.exact = exact
        self._loads = 0
        self._resumed_with: torch.Tensor | None = None  # the random state
        self._begin(0)
        super().__init__(dataset, num_replicas, rank, shuffle, seed, drop_last)

    def _begin(self, epoch: int, start: int = 0) -> None:
        self._epoch = epoch
        self._start = start  # in the epoch's order, over all ranks
        self._pass: Pass | None = None

    @property
    def epoch(self) -> int:
        """The epoch that is going on, or else the one to come."""
        return self._epoch + bool(self._pass and self._pass.ended)

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        if self._made_a_pass():
            self._resumed_with = None
        if epoch != self._epoch or self._made_a_pass():
            self._begin(epoch)

    def _made_a_pass(self) -> bool:
        return bool(self._pass and (self._pass.ended or self._pass.batches() > 1))

    def _count(self, start: int) -> int:
        left = len(self.dataset) - start  # type: ignore[arg-type]
        if self.drop_last:
            return left // self.num_replicas
        return len(range(self.rank if self.exact else 0, left, self.num_replicas))

    def __len__(self) -> int:
        """Of a whole epoch, also after resuming: schedules are computed from it."""
        return self._count(0)

    def __iter__(self) -> Iterator[int]:
        if self._made_a_pass():
            self.epoch = self._epoch + 1
        size = len(self.dataset)  # type: ignore[arg-type]
        shuffler = torch.Generator().manual_seed(self.seed + self._epoch)
        order = torch.randperm(size, generator=shuffler) if self.shuffle else torch.arange(size)
        places = torch.arange(self._count(self._start)) * self.num_replicas + self.rank
        # Padding comes from the epoch's beginning, so never from what is left after resuming.
        indices = order[(self._start + places) % max(size, 1)].tolist()
        self._pass = this = Pass(self, len(indices))
        # The run that was not interrupted had its loader's iterator, or its workers, already.
        if self._resumed_with is not None and (self._start or (this.keeps_workers and self._epoch)):
            take_back_the_seed(self._resumed_with)
        loads = self._loads
        for this.drawn, index in enumerate(indices, 1):
            yield index
            if self._loads != loads:
                raise RuntimeError(
                    "The sampler's state was loaded during a pass. Load it before iter(loader)."
                )
        this.exhausted = True

    def state_dict(self) -> dict[str, int]:
        size, position = len(self.dataset), self._start  # type: ignore[arg-type]
        if self._pass:
            consumed = 0 if self._pass.ended else self._pass.consumed() * self.num_replicas
            position = 0 if self._pass.ended else min(size, position + consumed)
        return {"epoch": self.epoch, "position": position, "size": size, "seed": self.seed}

    def load_state_dict(self, state: dict[str, int]) -> None:
        size = len(self.dataset)  # type: ignore[arg-type]
        if state["position"] and state["size"] != size:
            raise ValueError(
                f"The sampler was saved in the middle of an epoch of {state['size']} samples, and "
                f"the dataset now has {size}."
            )
        self.seed = state["seed"]
        self._begin(state["epoch"], state["position"])
        self._resumed_with = torch.get_rng_state()
        self._loads += 1

    def __getstate__(self) -> dict[str, Any]:
        """A copy is at the beginning of its pass."""
        start = self._start if self.epoch == self._epoch else 0
        return vars(self) | {"_pass": None, "_epoch": self.epoch, "_start": start}
