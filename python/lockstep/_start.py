"""lockstep.init()."""

import functools
import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist

from _lockstep_autoload import STORE_PORT

from . import _backend
from ._environment import LOOPBACK, Place, discover


def init(timeout: timedelta = dist.default_pg_timeout) -> None:
    """Creates the default process group, unless there is one already.

    Finds this process's rank under `lockstep run`, torchrun, srun, Open MPI or MPICH, and runs as
    the only rank without a launcher. Afterwards RANK, WORLD_SIZE and, if the launcher says,
    LOCAL_RANK are in the environment.

    Args:
        timeout: the longest that a rank waits for a slow one, at the start and in any call.
    """
    if dist.is_initialized():
        return
    place = discover(os.environ)
    if place.local_size and "OMP_NUM_THREADS" not in os.environ:
        share = max(1, (os.cpu_count() or 1) // place.local_size)
        torch.set_num_threads(min(share, torch.get_num_threads()))
    store = (
        _store(place.address, place.port, place.rank, timeout) if place.port else dist.HashStore()
    )
    dist.init_process_group(
        _backend.NAME, store=store, rank=place.rank, world_size=place.size, timeout=timeout
    )
    _export(place)


def listen_on_loopback(port: int = 0) -> socket.socket:
    return socket.create_server((LOOPBACK, port), backlog=socket.SOMAXCONN)


def serve_store(listener: socket.socket) -> dist.TCPStore:
    """A store on this socket alone. Left to itself, a TCPStore listens on every interface."""
    address, port = listener.getsockname()
    return dist.TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


# A later init() gets the same server, which the other ranks may have reached already.
@functools.cache
def _server(address: str, port: int) -> dist.TCPStore:
    try:
        if address in (LOOPBACK, "localhost"):
            return serve_store(listen_on_loopback(port))
        return dist.TCPStore(address, port, is_master=True, wait_for_workers=False)
    except (OSError, dist.DistNetworkError) as error:
        raise dist.DistNetworkError(
            f"rank 0 cannot listen on port {port}. Set MASTER_PORT to a free one for all ranks."
        ) from error


def _store(address: str, port: int, rank: int, timeout: timedelta) -> dist.Store:
    served = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if rank == 0 and not (served and os.environ.get(STORE_PORT, str(port)) == str(port)):
        return _server(address, port)
    try:
        return dist.TCPStore(LOOPBACK if address == "localhost" else address, port, timeout=timeout)
    except dist.DistError as error:
        raise _backend.rank_0_absent(address, port, timeout) from error


def _export(place: Place) -> None:
    variables = {
        "RANK": place.rank,
        "WORLD_SIZE": place.size,
        "LOCAL_RANK": place.local_rank,
        "LOCAL_WORLD_SIZE": place.local_size,
    }
    os.environ.update({name: str(value) for name, value in variables.items() if value is not None})
    if place.port:
        os.environ.update(MASTER_ADDR=place.address, MASTER_PORT=str(place.port))
