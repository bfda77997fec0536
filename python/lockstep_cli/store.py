"""The store through which the launcher's ranks meet."""

import socket

import torch.distributed as dist


def serve(listener: socket.socket) -> dist.TCPStore:
    """A store on this socket alone. Left to itself, a TCPStore listens on every interface."""
    address, port = listener.getsockname()
    return dist.TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
