"""lockstep.init() under each launcher, and across a real network."""

import functools
import os
import resource
import shutil
import sys
import time
from datetime import timedelta

import commands
import pytest
import torch
import torch.distributed as dist
from commands import LOCKSTEP, REPORTING, TRAINING, assert_trained, finish, free_port, script, start
from namespaces import ADDRESSES, Network, needs_namespaces
from oracle import check, mlp
from ranks import report_of, run, wrap
from torch import nn

import lockstep
from lockstep._extension import core

discover = core.discover
ADDRESS = {"MASTER_ADDR": "head", "MASTER_PORT": "1234"}
SRUN = {
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "5",
    "SLURM_LOCALID": "1",
    "SLURM_NTASKS": "16",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_JOB_NODELIST": "gpu[01-04]",
    "SLURM_STEP_NODELIST": "gpu[03-04]",
}
OPEN_MPI = {
    "OMPI_COMM_WORLD_RANK": "1",
    "OMPI_COMM_WORLD_SIZE": "2",
    "OMPI_COMM_WORLD_LOCAL_RANK": "1",
}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, (0, 1, 0, "127.0.0.1")),
        ({"RANK": " 1\r", "WORLD_SIZE": "2 ", "LOCAL_RANK": "", **ADDRESS}, (1, 2, None, "head")),
        (SRUN, (5, 8, 1, "gpu03")),
        ({**SRUN, **ADDRESS, "WORLD_SIZE": "8"}, (5, 8, 1, "head")),
        ({**SRUN, "PMI_RANK": "5", "PMI_SIZE": "8"}, (5, 8, 1, "gpu03")),
        ({**SRUN, "RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "3", **ADDRESS}, (3, 4, 3, "head")),
        ({**OPEN_MPI, "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, (1, 2, 1, "127.0.0.1")),
        ({**SRUN, **OPEN_MPI, "OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, (1, 2, 1, "gpu01")),
        (
            {"SLURM_PROCID": "0", "SLURM_NTASKS": "1", "ENVIRONMENT": "BATCH"},
            (0, 1, 0, "127.0.0.1"),
        ),
    ],
)
def test_discovery(environment, expected):
    place = discover(environment)
    assert (place.rank, place.size, place.local_rank, place.address) == expected


def test_slurm_steps_get_ports_of_their_own():
    assert discover(SRUN).port == discover({**SRUN, "SLURM_PROCID": "0"}).port
    assert discover(SRUN).port != discover({**SRUN, "SLURM_STEP_ID": "1"}).port


@pytest.mark.parametrize(
    ("node_list", "host"),
    [
        ("n1", "n1"),
        ("a,b", "a"),
        ("gpu[007,010-012],x", "gpu007"),
        ("r[1-2]n[05-09].ib,c[1,2]", "r1n05.ib"),
    ],
)
def test_node_lists(node_list, host):
    assert discover({**SRUN, "SLURM_STEP_NODELIST": node_list}).address == host


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"RANK": "0"}, "WORLD_SIZE is not"),
        ({"WORLD_SIZE": "2"}, "RANK is not"),
        ({"LOCAL_RANK": "0"}, "RANK is not"),
        (ADDRESS, "RANK is not"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "MASTER_ADDR is not"),
        ({"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "head"}, "MASTER_PORT is not"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "RANK is 2"),
        ({"RANK": "one", "WORLD_SIZE": "2"}, "RANK has to be a whole number"),
        ({"OMPI_COMM_WORLD_RANK": "0"}, "OMPI_COMM_WORLD_SIZE is not"),
        (OPEN_MPI, "Set MASTER_ADDR"),
        ({"SLURM_NTASKS": "4"}, "SLURM_PROCID is not"),
        ({**SRUN, "WORLD_SIZE": "4"}, "WORLD_SIZE is 4, but srun started 8"),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "ENVIRONMENT": "BATCH"}, "Put `srun`"),
    ],
)
def test_a_half_set_environment_names_the_variable(environment, message):
    with pytest.raises(ValueError, match=message):
        discover(environment)


@pytest.mark.parametrize("layout", ["a", "aaa"])
def test_init_twice_alone_and_with_sruns_variables(layout):
    def body(rank, _store):
        if len(layout) > 1:
            tasks = {
                "SLURM_PROCID": str(rank),
                "SLURM_LOCALID": str(rank),
                "SLURM_STEP_NUM_TASKS": "3",
            }
            os.environ.update(
                SRUN | tasks, SLURM_JOB_ID=str(os.getppid()), SLURM_STEP_NUM_NODES="1"
            )
        for _ in range(2):
            lockstep.init()
            lockstep.init()
            check(wrap(mlp()))
            assert (dist.get_rank(), dist.get_world_size()) == (rank, len(layout))
            assert os.environ["LOCAL_RANK"] == str(rank)
            dist.destroy_process_group()

    run(body, layout, backend=None)


def test_init_process_group_again_and_again_on_one_port():
    port = free_port()

    def body(rank, _store):
        for late in (0, 1, 0, 0):
            dist.init_process_group("lockstep", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
            dist.barrier()
            time.sleep(0.1 * (rank == late))  # meanwhile the other reaches the old server
            dist.destroy_process_group()

    run(body, backend=None)


@pytest.mark.parametrize("present", [0, 1])
@pytest.mark.parametrize(
    "init", [lockstep.init, functools.partial(dist.init_process_group, "lockstep")]
)
def test_init_names_a_rank_that_never_starts(present, init):
    def body(_rank, _store):
        os.environ.update(
            RANK=str(present), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port()
        )
        init(timeout=timedelta(seconds=0.3 if present else 2))

    assert report_of(lockstep.PeerLostError, body, "a", backend=None).startswith(
        f"rank {1 - present} did not join"
    )


def test_a_failed_allocation_of_shared_memory_is_an_error_on_every_rank():
    def limit(_rank):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    report = report_of(dist.DistBackendError, lambda _: None, "aab", before=limit)
    assert "could not grow shared memory" in report


def test_torchrun(tmp_path):
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]
    result = finish(start([*command, script(tmp_path, TRAINING, REPORTING)], LOCKSTEP="1"))
    assert_trained([result], 2)
    assert (result.stderr.count("lockstep: on"), result.stderr.count("rounds")) == (1, 1)


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs mpirun")
def test_mpirun(tmp_path):
    command = ["mpirun", "-n", "2", sys.executable, script(tmp_path, TRAINING, REPORTING)]
    assert_trained([finish(start(command, **commands.OPEN_MPI))], 2)


@needs_namespaces
def test_lockstep_run_on_two_hosts(tmp_path):
    path = script(tmp_path, TRAINING, REPORTING)
    address = [f"--master-addr={ADDRESSES[0]}", "--master-port=29500"]
    command = [*LOCKSTEP, "run", "--nnodes", "2", "-n", "2", *address]
    with Network() as network:
        jobs = [start([*network.prefix(n), *command, f"--node-rank={n}", path]) for n in (0, 1)]
        results = list(map(finish, jobs))
    assert_trained(results, 4)
    assert "1 rounds" in results[0].stderr


@needs_namespaces
def test_training_crosses_the_network_once_per_host():
    with Network() as network:

        def body(rank, store):
            network.enter(rank % 2)
            dist.init_process_group("lockstep", store=store, rank=rank, world_size=4)
            model = wrap(
                mlp(nn.Linear(7, 300), nn.Linear(300, 300), nn.Linear(300, 7)), bucket_cap_mb=0.1
            )
            check(model)
            dist.barrier()
            before, averaged = network.bytes_sent(), model.stats().bytes
            for _ in range(10):
                model(torch.ones(1, 5)).sum().backward()
            return (network.bytes_sent() - before) / (model.stats().bytes - averaged)

        assert all(0.85 < ratio < 1.1 for ratio in run(body, "aaaa", backend=None))


@pytest.mark.parametrize("sizes", [(2, 4), (4, 2), (3, 3, 5)])
def test_world_sizes_that_differ_are_named_on_all_ranks(sizes):
    def body(rank, store):
        time.sleep(0.3 * (rank == 1))
        dist.init_process_group("lockstep", store=store, rank=rank, world_size=sizes[rank])

    report = report_of(lockstep.MismatchError, body, "a" * len(sizes), backend=None)
    assert f"has a world size of {sizes[-1]}, but rank 0 has {sizes[0]}" in report


def test_a_port_that_is_taken_is_named_with_the_cause():
    def body(_rank, store):
        os.environ.update(
            RANK="0", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(store.port)
        )
        lockstep.init()

    assert "Address already in use" in report_of(dist.DistBackendError, body, "a", backend=None)
