"""Saving a job so that it can resume exactly."""

import operator
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from . import _checkpoint_files as files
from . import _termination, _torch
from ._random import GeneratorState, RandomState
from ._stock import Stock
from .errors import CheckpointError

Result = TypeVar("Result")
#: The file of each of a rank's entries, and its hash.
Wanted = dict[str, tuple[str, str]]


class Checkpointer:
    """Saves and restores `entries`, and each rank's random state. All ranks call each method.

    A checkpoint appears only when all of it is on disk, so a job may be killed at any moment.

    Args:
        directory: one that all ranks reach, and that no other job saves to.
        keep: how many checkpoints to keep.
        entries: models, optimizers, samplers, torch.Generators, and anything else that has
            `state_dict()` and `load_state_dict()`. Ranks need not have the same ones.
    """

    def __init__(self, directory: str | os.PathLike[str], *, keep: int = 3, **entries: Any) -> None:
        if operator.index(keep) < 1:
            raise ValueError(f"keep has to be at least 1, not {keep}.")
        self.directory, self.keep = Path(directory).expanduser().absolute(), keep
        # The random state is restored first, for a sampler to take note of.
        self._entries: dict[str, Any] = {files.RANDOM: RandomState()}
        for name in sorted(entries):
            if name in self._entries or not (name.isascii() and name.isidentifier()):
                raise ValueError(f"An entry cannot be called {name!r}.")
            self._entries[name] = entry = _stateful(entries[name])
            if not (hasattr(entry, "state_dict") and hasattr(entry, "load_state_dict")):
                raise TypeError(f"{name} needs state_dict() and load_state_dict() to be saved.")
            if hasattr(entry, "consolidate_state_dict"):
                raise TypeError(
                    f"{name} gives its state only after consolidate_state_dict(), and on one rank. "
                    "Use lockstep.ShardedOptimizer in place of ZeroRedundancyOptimizer."
                )

    def save(self, step: int) -> Path:
        """Returns the new checkpoint's folder. `step` is what `load()` will return.

        Raises:
            CheckpointError: on every rank, if any could not write. Earlier checkpoints are intact.
        """
        if (step := operator.index(step)) < 0:
            raise ValueError(f"step cannot be negative, and is {step}.")
        states = {name: _portable(entry.state_dict()) for name, entry in self._entries.items()}
        failure, first = f"cannot save step {step} to {self.directory}", _rank() == 0
        begun = _together(failure, lambda: (step, files.begin(self.directory) if first else ""))
        partial = self.directory / begun[0][1]
        try:
            if len(steps := {each for each, _ in begun}) > 1:
                raise CheckpointError(f"{failure}: the ranks are at the steps {sorted(steps)}.")
            manifest = _write(failure, partial, step, states)
            name = _together(failure, lambda: self._commit(partial, manifest) if first else "")[0]
        except CheckpointError:
            if first:
                files.abandon(partial)
            raise
        return self.directory / name

    def _commit(self, partial: Path, manifest: files.Manifest) -> str:
        name = files.commit(partial, manifest)
        files.prune(self.directory, self.keep)
        return name

    def load(self, step: int | None = None) -> int:
        """Restores the newest checkpoint, or that of `step`. Returns its step, or 0 without any.

        Raises:
            CheckpointError: on every rank, if it is damaged, in which case nothing has changed,
                or if an entry refuses its state.
        """
        failure = f"cannot load from {self.directory}"
        listed = _together(failure, lambda: [] if _rank() else files.checkpoints(self.directory))[0]
        chosen = [folder for saved, folder in listed if step in (None, saved)]
        others = [saved for saved, folder in listed if folder not in chosen[-1:]]
        advice = f"\nload(step) takes one of the steps {others}." if others else ""
        if not chosen:
            if step is None:
                return 0
            raise CheckpointError(f"{failure}: it has no step {step}.{advice}")
        states: dict[str, Any] = {}
        folder = self.directory / chosen[-1].name
        plans = _together(failure, lambda: self._plan(folder), advice)
        _together(failure, lambda: _read(folder, [wanted for _, wanted in plans], states), advice)
        _together(f"{failure}, and has restored only some entries", lambda: self._restore(states))
        return plans[0][0]

    def _restore(self, states: dict[str, Any]) -> None:
        for name in list(states):
            try:
                self._entries[name].load_state_dict(states.pop(name))
            except Exception as error:
                raise ValueError(
                    f"{name!r} does not take its saved state: {error}".rstrip(". ")
                ) from error

    def _plan(self, folder: Path) -> tuple[int, Wanted]:
        manifest, wanted = files.manifest_of(folder), {}
        own = manifest.ranks[_rank() : _rank() + 1]
        for name in self._entries:
            # On another number of ranks, all take the first rank's, except for the random state.
            if len(manifest.ranks) == _size() or name == files.RANDOM:
                holders = own
            else:
                holders = manifest.ranks
            if file := next((each[name] for each in holders if name in each), None):
                wanted[name] = file, manifest.sha256[file]
            elif name != files.RANDOM:
                raise LookupError(f"{folder.name} has no entry {name!r}")
        return manifest.step, wanted

    def should_stop(self) -> bool:
        """Whether any rank has got SIGTERM. All get the same answer, so they stop at the same step.

        From the first call on, SIGTERM no longer ends the process by itself.
        """
        return _termination.requested_anywhere()


def _stateful(entry: Any) -> Any:
    """Without the wrappers, whose prefixes would keep a plain module from loading the weights."""
    if isinstance(entry, torch.Generator):
        return GeneratorState(entry)
    entry = _torch.uncompiled(entry)
    return _stateful(entry.module) if isinstance(entry, Stock) else entry


def _portable(state: Any) -> Any:
    """The same on ranks with different GPUs, and without NumPy's scalars, as schedules give."""
    if numpy := sys.modules.get("numpy"):
        state = _torch.map_leaves(numpy.generic, lambda value: value.item(), state)
    return _torch.map_leaves(torch.Tensor, torch.Tensor.cpu, state)


def _read(folder: Path, wanted: list[Wanted], states: dict[str, Any]) -> None:
    """The ranks that read the same files take turns at checking them."""
    for name, (file, sha256) in wanted[_rank()].items():
        readers = [rank for rank, each in enumerate(wanted) if each.get(name) == (file, sha256)]
        turn = list(wanted[readers[0]]).index(name) % len(readers)
        states[name] = files.read(folder / file, sha256, check=readers[turn] == _rank())


def _write(failure: str, partial: Path, step: int, states: dict[str, Any]) -> files.Manifest:
    """A state that several ranks have is written once, by the first of them."""
    rank = _rank()

    def digest_all() -> dict[str, str]:
        if not partial.is_dir():
            raise OSError("this rank does not see the folder that rank 0 has made there")
        return {
            name: files.digest(state, None if rank else partial / f"{name}.pt")
            for name, state in states.items()
        }

    known: dict[str, dict[str, str]] = {}  # by entry and digest
    ranks: list[dict[str, str]] = []
    own: dict[str, str] = {}
    for holder, digests in enumerate(_together(failure, digest_all)):
        for name, digest in digests.items():
            if digest not in (versions := known.setdefault(name, {})):
                versions[digest] = f"{name}.rank{holder}.pt" if versions else f"{name}.pt"
                if holder == rank != 0:
                    own[versions[digest]] = name
        ranks.append({name: known[name][digest] for name, digest in digests.items()})
    sha256 = {file: digest for versions in known.values() for digest, file in versions.items()}
    for written in _together(
        failure, lambda: {file: files.digest(states[own[file]], partial / file) for file in own}
    ):
        sha256 |= written
    return files.Manifest(files.FORMAT, step, ranks, sha256)


def _together(failure: str, action: Callable[[], Result], advice: str = "") -> list[Result]:
    """Every rank's result. If one rank fails, all raise."""
    cause = None
    try:
        own: tuple[Any, str | None] = (action(), None)
    except Exception as error:
        cause, own = error, (None, str(error) or repr(error))
    outcomes = [own] * _size()
    if len(outcomes) > 1:
        dist.all_gather_object(outcomes, own)
    for rank, (_, reason) in enumerate(outcomes):
        if reason:
            raise CheckpointError(f"rank {rank} {failure}: {reason}.{advice}") from cause
    return [result for result, _ in outcomes]


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def _size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1
