"""What a sampler has to know of the DataLoader that draws on it, from its private parts."""

import contextlib
import os
import sys
import traceback
import weakref
from typing import Any

import torch
from torch.utils.data import BatchSampler, dataloader


class Pass:
    """How far the training loop has come in one pass over a sampler, which workers run ahead of."""

    def __init__(self, sampler: object, length: int) -> None:
        """Call when the first index is drawn."""
        self.drawn = 0
        self.exhausted = False
        self._length = length
        self._loader: dict[str, Any] | None = None
        # Without this frame, or the list would hold itself, and with that the iterator.
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
        owners = (f.f_locals.get("self") for f in frames if f.f_code.co_filename == _FILE)
        iterator = next((each for each in owners if isinstance(each, _Iterator)), None)
        if iterator is None:
            return
        # Not the iterator itself, whose workers have to end when a loop breaks off.
        self._loader = vars(iterator)
        batches = iterator._index_sampler
        plain = type(batches) is BatchSampler and batches.sampler is sampler
        self._batch_size = batches.batch_size if plain else 1 if batches is sampler else 0
        if any(f.f_globals.get("__name__") == "accelerate.data_loader" for f in frames):
            self._batch_size = 0  # it holds a batch back
        _workers.update(self._loader.get("_workers", ()))
        self._ended = not length or (plain and batches.drop_last and length < self._batch_size)
        self._notice_the_end(iterator)

    def _notice_the_end(self, iterator: Any) -> None:
        stock, weak = type(iterator)._next_data, weakref.ref(iterator)

        def next_data() -> Any:
            try:
                return stock(weak())
            except StopIteration:
                self._ended = True
                raise

        iterator._next_data = next_data

    @property
    def ended(self) -> bool:
        """The loop has asked for more than there is."""
        return self._ended if self._loader else self.exhausted

    @property
    def keeps_workers(self) -> bool:
        return bool(self._loader and self._loader["_persistent_workers"])

    def batches(self) -> int:
        return self._loader["_num_yielded"] if self._loader else self.drawn

    def consumed(self) -> int:
        if not self._loader:
            return self.drawn
        if not (self._batch_size and self._loader.get("_in_order", True)):
            raise NotImplementedError(
                "The sampler cannot tell which samples have been trained on, because the loader "
                "has in_order=False or a batch sampler of its own, or is Accelerate's. "
                "Save between epochs."
            )
        return min(self._length, self.batches() * self._batch_size)


_Iterator = dataloader._BaseDataLoaderIter
_FILE = _Iterator.__next__.__code__.co_filename
_workers: "weakref.WeakSet[Any]" = weakref.WeakSet()


def shelter_workers() -> None:
    """From signals to this process's group. They end by themselves when this process has."""
    while _workers:
        with contextlib.suppress(OSError, ValueError, KeyError):  # it has ended, or was not forked
            pid = _workers.pop().pid
            os.setpgid(pid, pid)


def take_back_the_seed(before: torch.Tensor) -> None:
    """Undoes a new iterator's draw from PyTorch's generator, if that is all since `before`."""
    probe = torch.Generator().set_state(before)
    torch.empty((), dtype=torch.int64).random_(generator=probe)
    if torch.equal(probe.get_state(), torch.get_rng_state()):
        torch.set_rng_state(before)
