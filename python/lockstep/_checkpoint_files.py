"""Checkpoints on disk. docs/checkpoints.md describes the layout."""

import contextlib
import functools
import hashlib
import json
import os
import pickle
import re
import shutil
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any

import torch

FORMAT = 1
RANDOM = "random"
_BLOCK = 1 << 20
_MANIFEST = "checkpoint.json"
_RETIRED = "deleting.json"
_PARTIAL = ".lockstep-partial-"
_FOLDER = re.compile(r"(\d{6,})-step-(\d+)")
_FILE = re.compile(r"\w+(\.rank\d+)?\.pt")


@dataclass(frozen=True)
class Manifest:
    format: int
    step: int
    #: For each rank, the file of each of its entries.
    ranks: list[dict[str, str]]
    sha256: dict[str, str]

    @staticmethod
    def read(path: Path) -> "Manifest":
        try:
            fields = json.loads(path.read_bytes())
            if (version := fields["format"]) > FORMAT:
                raise OSError(f"{path} has format {version}, which needs a newer Lockstep")
            manifest = Manifest(**fields)
            named = {file for entries in manifest.ranks for file in entries.values()}
            if named and named == set(manifest.sha256) and all(map(_FILE.fullmatch, named)):
                return manifest
        except (ValueError, TypeError, KeyError, AttributeError):
            pass
        raise OSError(f"{path} is damaged")


def _meanwhile(helper: Executor | None, work: Callable[[Any], Any], on: Any) -> Callable[[], Any]:
    """Call what this gives for the result."""
    with contextlib.suppress(RuntimeError):  # in an exit handler, no thread takes work
        if helper:
            return helper.submit(work, on).result
    return lambda: work(on)


class _Digest:
    """Hashes what torch.save writes. Keeps an error back, which torch.save would disguise."""

    def __init__(self, file: IO[bytes] | None, helper: Executor) -> None:
        self.file, self.hash, self._helper = file, hashlib.sha256(), helper
        self.error: OSError | None = None

    def write(self, data: bytes) -> None:
        large = self.file and len(data) >= _BLOCK
        hashed = _meanwhile(self._helper if large else None, self.hash.update, data)
        try:
            if self.file and not self.error:
                self.file.write(data)
        except OSError as error:
            self.error = error
        finally:
            hashed()  # before `data` is gone

    def flush(self) -> None:
        pass


def digest(state: object, path: Path | None = None) -> str:
    """Of the state's file, which is safely on disk afterwards if there is a path."""
    with (
        path.open("xb") if path else contextlib.nullcontext() as file,
        ThreadPoolExecutor(1) as helper,
    ):
        sink: Any = _Digest(file, helper)
        torch.save(state, sink)
        if sink.error:
            raise sink.error
    if path:
        _sync(path)
        try:
            torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError as error:
            classes = torch.serialization.get_unsafe_globals_in_checkpoint(path) or ["an object"]
            raise TypeError(
                f"{path.name} would hold {', '.join(classes)}, which cannot be loaded without "
                "running code. Have state_dict() give tensors, numbers, strings, lists and dicts"
            ) from error
    return str(sink.hash.hexdigest())


def read(path: Path, sha256: str, *, check: bool) -> Any:
    """Without `check`, another rank makes sure that the file is whole."""
    with ThreadPoolExecutor(1) as helper:
        checked = _meanwhile(helper if check else None, functools.partial(_check, path), sha256)
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
        except Exception:
            checked()
            raise
        if check:
            checked()
    return state


def _check(path: Path, sha256: str) -> None:
    found = hashlib.sha256()
    with path.open("rb") as stream:
        while block := stream.read(_BLOCK):
            found.update(block)
    if found.hexdigest() != sha256:
        raise OSError(f"{path} is damaged")


def manifest_of(folder: Path) -> Manifest:
    return Manifest.read(folder / _MANIFEST)


def _numbered(directory: Path) -> list[tuple[int, int, Path]]:
    """The number, step and path of the folders that are named like checkpoints, oldest first."""
    names = map(_FOLDER.fullmatch, os.listdir(directory) if directory.exists() else ())
    return sorted((int(name[1]), int(name[2]), directory / name[0]) for name in names if name)


def checkpoints(directory: Path) -> list[tuple[int, Path]]:
    """Each one's step and folder, oldest first, damaged or not."""
    return [
        (step, folder)
        for _, step, folder in _numbered(directory)
        if not (folder / _RETIRED).exists()
        and any((folder / file).exists() for file in (_MANIFEST, f"{RANDOM}.pt"))
    ]


def begin(directory: Path) -> str:
    """Clears away what interrupted saves have left, and makes a folder for this one."""
    directory.mkdir(parents=True, exist_ok=True)
    for partial in directory.glob(_PARTIAL + "*"):
        abandon(partial)
    name = _PARTIAL + os.urandom(8).hex()
    (directory / name).mkdir()
    return name


def abandon(partial: Path) -> None:
    shutil.rmtree(partial, ignore_errors=True)


def commit(partial: Path, manifest: Manifest) -> str:
    """Makes the checkpoint visible, in one step."""
    (partial / _MANIFEST).write_text(json.dumps(asdict(manifest), indent=1) + "\n")
    _sync(partial / _MANIFEST)
    _sync(partial)
    number = max((number for number, _, _ in _numbered(partial.parent)), default=0) + 1
    name = f"{number:06}-step-{manifest.step}"
    partial.rename(partial.with_name(name))
    _sync(partial.parent)
    return name


def prune(directory: Path, keep: int) -> None:
    """Deletes only files that a manifest lists, and goes on where a crash has stopped it."""
    readable = []
    for _, folder in checkpoints(directory):
        with contextlib.suppress(OSError):
            manifest_of(folder)
            readable.append(folder)
    for folder in readable[:-keep]:
        if not folder.is_symlink():
            (folder / _MANIFEST).rename(folder / _RETIRED)
    for _, _, folder in _numbered(directory):
        with contextlib.suppress(OSError):  # it is not retired, or holds files of the user's
            for file in (*Manifest.read(folder / _RETIRED).sha256, _RETIRED):
                (folder / file).unlink(missing_ok=True)
            folder.rmdir()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
