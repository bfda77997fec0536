"""Long use leaves memory, descriptors and threads flat. SOAK=1 is the full length."""

import contextlib
import gc
import os
import re
import socket
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from oracle import mlp, one_pass
from ranks import on, run, wrap

import lockstep

SHARE = float(os.environ.get("SOAK", "0.02"))


def usage():
    gc.collect()
    dist.barrier()
    status = Path("/proc/self/status").read_text()
    kibibytes = sum(map(int, re.findall(r"^Rss(?:Anon|Shmem):\s+(\d+)", status, re.MULTILINE)))
    return kibibytes, len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))


def collectives():
    tensor = torch.zeros(16)

    def each(number):
        dist.all_reduce(tensor, async_op=True).wait() if number % 50 == 0 else dist.all_reduce(
            tensor
        )

    return 1_000_000, each


def steps():
    model = wrap(mlp(torch.nn.BatchNorm1d(7)), bucket_cap_mb=1e-5)
    optimizer = lockstep.ShardedOptimizer(model, torch.optim.AdamW)

    def each(number):
        optimizer.zero_grad()
        one_pass(model, dist.get_rank(), number)
        optimizer.step()

    return 10_000, each


def groups_and_wrappers():
    def each(_):
        group = dist.new_group()
        model = wrap(torch.nn.Sequential(mlp(), torch.nn.Linear(2, 20_000)), process_group=group)
        for _ in range(2):
            one_pass(model, dist.get_rank())
        dist.destroy_process_group(group)

    return 500, each


@pytest.mark.parametrize("work", [collectives, steps, groups_and_wrappers])
@on("aa", "ab", seconds=300 + 3000 * SHARE)
def test_usage_stays_flat(rank, work):
    count, each = work()
    count = max(500, int(count * SHARE))
    for number in range(max(20, count // 10)):
        each(number)
    memory, descriptors, threads = usage()
    for number in range(count):
        each(number)
    after = usage()
    print(work.__name__, count, (memory, descriptors, threads), after)
    assert after[0] < memory + 3000
    assert after[1] == descriptors
    deadline = time.monotonic() + 20  # idle helpers stay for a while
    while len(os.listdir("/proc/self/task")) > threads + 2:
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_strangers_on_the_socket_do_not_disturb_the_start():
    def own_sockets():
        inodes = {link[8:-1] for fd in Path("/proc/self/fd").iterdir() if (link := target(fd))}
        lines = map(str.split, Path("/proc/net/unix").read_text().splitlines())
        return [
            line[7] for line in lines if line[6] in inodes and line[7:] and "lockstep" in line[7]
        ]

    def target(descriptor):
        try:
            return os.readlink(descriptor)
        except OSError:
            return ""

    def intrude(store, strangers):
        while not (names := own_sockets()):
            time.sleep(0.001)
        for message in (b"", b"GET / HTTP/1.1\r\n\r\n", os.urandom(9000)):
            strangers.append(stranger := socket.socket(socket.AF_UNIX))
            stranger.connect("\0" + names[0][1:])
            stranger.sendall(message)
        store.set("intruded", "")

    def body(rank, store):
        strangers = []
        if rank == 0:
            threading.Thread(target=intrude, args=(store.clone(), strangers)).start()
        else:
            store.wait(["intruded"])
        dist.init_process_group("lockstep", store=store, rank=rank, world_size=2)
        dist.all_reduce(total := torch.ones(1))
        for stranger in strangers:
            with contextlib.suppress(ConnectionResetError):
                assert socket.recv_fds(stranger, 1, 1)[:2] == (b"", [])
        return total.item()

    assert run(body, backend=None) == [2, 2]
