"""Two pretend hosts: network namespaces joined by a veth pair."""

import ctypes
import functools
import os
import shutil
import subprocess

import pytest

ADDRESSES = ("10.77.0.1", "10.77.0.2")
DEVICE = "veth0"
_CLONE_NEWNET = 0x40000000


@functools.cache
def available():
    command = ["unshare", "--net", "ip", "link", "add", "one", "type", "veth", "peer", "two"]
    tools = shutil.which("ip") and shutil.which("unshare")
    return bool(tools) and subprocess.run(command, capture_output=True, check=False).returncode == 0


needs_namespaces = pytest.mark.skipif(
    not available(), reason="needs the privilege to make network namespaces"
)


class Network:
    def __init__(self):
        self.names = [f"lockstep-{os.getpid()}-{side}" for side in (0, 1)]

    def __enter__(self):
        for name in self.names:
            subprocess.run(["ip", "netns", "add", name], check=True)
        self.ip(0, "link", "add", DEVICE, "type", "veth", "peer", DEVICE, "netns", self.names[1])
        for side, address in enumerate(ADDRESSES):
            self.ip(side, "address", "add", f"{address}/24", "dev", DEVICE)
            for device in ("lo", DEVICE):
                self.ip(side, "link", "set", device, "up")
        return self

    def __exit__(self, *_):
        for name in self.names:
            subprocess.run(["ip", "netns", "delete", name], check=True)

    def ip(self, side, *arguments):
        subprocess.run(["ip", "-n", self.names[side], *arguments], check=True)

    def prefix(self, side):
        """Of a command that is to run on that host."""
        return ["ip", "netns", "exec", self.names[side], "env", f"GLOO_SOCKET_IFNAME={DEVICE}"]

    def enter(self, side):
        """Moves the calling thread there. Sockets that are open already stay where they are."""
        with open(f"/run/netns/{self.names[side]}") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET) != 0:
                raise OSError(ctypes.get_errno(), "setns")
        os.environ["GLOO_SOCKET_IFNAME"] = DEVICE
        os.environ.pop("LOCKSTEP_HOST_ID", None)

    def cut(self):
        self.ip(1, "link", "set", DEVICE, "down")

    def limit(self, rate):
        """Such as "1gbit", in each direction."""
        for side in (0, 1):
            shape = ["tbf", "rate", rate, "burst", "1mb", "latency", "100ms"]
            subprocess.run(
                [*self.prefix(side), "tc", "qdisc", "replace", "dev", DEVICE, "root", *shape],
                check=True,
            )

    @staticmethod
    def bytes_sent():
        """By the host that the calling thread is on."""
        with open("/proc/thread-self/net/dev") as table:
            return int(next(line for line in table if DEVICE in line).split(":")[1].split()[8])
