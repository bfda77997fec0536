"""As in a container: an ordinary user, a small /dev/shm, and few open files. Needs root."""

import ctypes
import os
import resource
import subprocess

import pytest
import torch
import torch.distributed as dist
from oracle import check, mlp
from ranks import run, wrap

_CLONE_NEWNS = 0x20000
NOBODY = 65534


def confine(_rank):
    assert ctypes.CDLL(None).unshare(_CLONE_NEWNS) == 0
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "none", "/dev/shm"], check=True)
    limit = len(os.listdir("/proc/self/fd")) + 50
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    os.setgid(NOBODY)
    os.setuid(NOBODY)


@pytest.mark.skipif(
    subprocess.run(["unshare", "--mount", "true"], capture_output=True, check=False).returncode
    != 0,
    reason="needs the privilege to mount",
)
def test_training_and_large_tensors():
    def body(rank):
        dist.all_reduce(large := torch.ones(20_000_000))
        assert large.eq(4).all()
        for group in [dist.new_group() for _ in range(100)]:
            dist.barrier(group)
        check(wrap(mlp()))
        return os.listdir("/dev/shm")

    assert run(body, "aaaa", before=confine) == [[]] * 4
