"""Reads a process's place in its job from the variables that launchers set."""

import re
import socket
import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Place:
    rank: int = 0
    size: int = 1
    local_rank: int | None = 0
    local_size: int | None = 1
    address: str = LOOPBACK
    port: int = 0


@dataclass(frozen=True)
class _Launcher:
    name: str
    rank: str
    sizes: tuple[str, ...]  # the first that is set counts
    local_rank: str
    local_size: str


# Innermost first: torchrun may run under mpirun, and either of them under srun.
_TORCHRUN = _Launcher("torchrun", "RANK", ("WORLD_SIZE",), "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_OPEN_MPI = _Launcher(
    "Open MPI",
    "OMPI_COMM_WORLD_RANK",
    ("OMPI_COMM_WORLD_SIZE",),
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
)
_MPICH = _Launcher("MPICH", "PMI_RANK", ("PMI_SIZE",), "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
_SLURM = _Launcher(
    "srun", "SLURM_PROCID", ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"), "SLURM_LOCALID", ""
)
_LAUNCHERS = (_TORCHRUN, _OPEN_MPI, _MPICH, _SLURM)
RANK_VARIABLES = [launcher.rank for launcher in _LAUNCHERS]


def discover(environment: Mapping[str, str]) -> Place:
    """Without any launcher's variables, the place of a lone process."""
    env = {name: value.strip() for name, value in environment.items() if value.strip()}
    launcher = next((each for each in _LAUNCHERS if each.rank in env), None)
    if launcher is None:
        _refuse_strays(env)
        return Place()
    size_name = next((name for name in launcher.sizes if name in env), launcher.sizes[-1])
    if launcher is _SLURM and _in_batch_script(env):
        if env.get(size_name, "1") != "1":
            raise ValueError(
                f"{size_name} is {env[size_name]}, but this process was started by the batch "
                "script itself. Put `srun` before the command."
            )
        return Place()
    rank = _number(env, launcher.rank, launcher.rank)
    size = _number(env, size_name, launcher.rank)
    if rank >= size:
        raise ValueError(
            f"{launcher.rank} is {rank}, but has to be below {size_name}, which is {size}."
        )
    if "WORLD_SIZE" in env and _number(env, "WORLD_SIZE", launcher.rank) != size:
        raise ValueError(
            f"WORLD_SIZE is {env['WORLD_SIZE']}, but {launcher.name} started {size} ranks."
        )
    if size == 1 and "MASTER_PORT" not in env:
        return Place()
    local_rank, local_size = (
        _number(env, name, launcher.rank) if name in env else None
        for name in (launcher.local_rank, launcher.local_size)
    )
    if launcher is _MPICH and local_rank is None and "SLURM_LOCALID" in env:  # srun --mpi=pmi2
        local_rank = _number(env, "SLURM_LOCALID", launcher.rank)
    if launcher is not _TORCHRUN and env.get("SLURM_STEP_NUM_NODES") == "1" and local_size is None:
        local_size = size
    address = _address(env, launcher, one_host=local_size == size)
    return Place(rank, size, local_rank, local_size, address, _port(env, launcher))


def first_host(node_list: str) -> str:
    """Of a list in SLURM's notation, such as "gpu[07-09,12],login1"."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _in_batch_script(env: Mapping[str, str]) -> bool:
    """A batch script has SLURM_PROCID too, although nothing has started the other tasks."""
    return env.get("ENVIRONMENT") == "BATCH" and not {"SLURM_STEP_ID", "SLURM_STEPID"} & env.keys()


def _missing(name: str, because: str) -> ValueError:
    return ValueError(
        f"{because} is set, but {name} is not. Set it, or start the job with `lockstep run`, "
        "torchrun, srun or mpirun."
    )


def _refuse_strays(env: Mapping[str, str]) -> None:
    for launcher in _LAUNCHERS:
        sizes = [name for name in launcher.sizes if env.get(name, "1") != "1"]
        others = ["MASTER_ADDR", "MASTER_PORT"] if launcher is _TORCHRUN else []
        for name in (*sizes, launcher.local_rank, *others):
            if name in env:
                raise _missing(launcher.rank, name)


def _number(env: Mapping[str, str], name: str, because: str) -> int:
    if name not in env:
        raise _missing(name, because)
    if not env[name].isdecimal():
        raise ValueError(f"{name} has to be a whole number, not {env[name]!r}.")
    return int(env[name])


def _address(env: Mapping[str, str], launcher: _Launcher, *, one_host: bool) -> str:
    if "MASTER_ADDR" in env:
        return env["MASTER_ADDR"]
    if launcher is _TORCHRUN:
        raise _missing("MASTER_ADDR", launcher.rank)
    if one_host:
        return LOOPBACK
    # Under mpirun the step, if there is one, is that of MPI's own daemons.
    lists = ["SLURM_JOB_NODELIST", "SLURM_NODELIST"]
    if launcher.local_size not in env:
        lists.insert(0, "SLURM_STEP_NODELIST")
    for name in lists:
        if name in env:
            return first_host(env[name])
    raise ValueError(
        f"{launcher.name} does not say where rank 0 runs. Set MASTER_ADDR to it on all ranks."
    )


def _port(env: Mapping[str, str], launcher: _Launcher) -> int:
    if "MASTER_PORT" in env or launcher is _TORCHRUN:
        port = _number(env, "MASTER_PORT", launcher.rank)
        if not 0 < port < 65536:
            raise ValueError(f"MASTER_PORT has to be between 1 and 65535, not {port}.")
        return port
    # All ranks derive the same port from whatever names the job, below the ephemeral range.
    names = ["SLURM_JOB_ID", "PMIX_NAMESPACE"]
    if launcher.local_size not in env:
        names.append("SLURM_STEP_ID")
    job = [env.get(name, "") for name in names]
    if "PMI_FD" in env and env.get("MPI_LOCALNRANKS") == env.get("PMI_SIZE"):
        # MPICH names no job, but on one host all ranks hold a socket to the same proxy.
        with socket.fromfd(int(env["PMI_FD"]), socket.AF_UNIX, socket.SOCK_STREAM) as link:
            peer = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
        job.append(peer.hex())
    return 15000 + zlib.crc32(" ".join(job).encode()) % 14000
