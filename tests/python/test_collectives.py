"""The backend, on every layout."""

import os
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from operations import random_groups, run_operations
from ranks import on, run

LAYOUTS = ("a", "aaa", "abc", "aabb", "aaab", "abab")
everywhere = on(*LAYOUTS)
in_pairs = on("aa", "ab")


def size():
    return dist.get_world_size()


@everywhere
def test_random_operations(rank):
    run_operations(range(1, int(os.environ.get("OPERATIONS", "250"))), random_groups(0, 3))


@on("aaa", "abc", "abab")
def test_tensors_of_many_chunks(rank):
    run_operations(range(1000, 1022), random_groups(0, 0), counts=[600_001, 1_200_003])


@everywhere
def test_all_ranks_get_the_same_bits(rank):
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        for count in (5, 300_000):
            inputs = [
                torch.randn(count, generator=torch.manual_seed(r)).to(dtype) for r in range(size())
            ]
            dist.all_reduce(tensor := inputs[rank].clone())
            dist.all_gather(results := [torch.empty_like(tensor) for _ in inputs], tensor)
            assert all(torch.equal(tensor, other) for other in results)
            exact = sum(part.double() for part in inputs)
            assert (tensor - exact).abs().max() <= 8 * torch.finfo(dtype).eps


@in_pairs
def test_integers_are_exact_and_averages_do_not_overflow(rank):
    dist.all_reduce(large := torch.tensor([2**61 + 1 + rank]))
    assert large.item() == 2**62 + 3
    dist.all_reduce(
        small := torch.tensor([126 + rank, -7 * rank], dtype=torch.int8), dist.ReduceOp.AVG
    )
    assert small.tolist() == [126, -3]
    dist.all_reduce(half := torch.tensor([60000.0]).half(), dist.ReduceOp.AVG)
    assert half.item() == 60000
    for dtype in (torch.uint16, torch.uint32, torch.uint64):
        dist.all_reduce(unsigned := torch.tensor([30000 + rank], dtype=dtype))
        assert unsigned.item() == 60001


@in_pairs
def test_views_layouts_and_modes(rank):
    image = torch.arange(24.0).view(1, 2, 3, 4)
    own = image.clone(memory_format=torch.channels_last if rank else torch.contiguous_format)
    dist.all_reduce(own)
    assert torch.equal(own, 2 * image)
    dist.all_reduce(parameter := torch.ones(3, 2, requires_grad=True))
    assert parameter.eq(2).all()
    dist.broadcast(narrow := torch.tensor([rank + 1.0]).to(torch.float8_e4m3fn), src=1)
    assert narrow.float().item() == 2
    with torch.inference_mode():
        column = torch.ones(4, 2)[:, 0]
        work = dist.all_reduce(column, async_op=True)
    time.sleep(0.05)  # so that a helper, which is not in inference mode, does the work
    work.wait()
    assert column.eq(2).all()
    whole = torch.zeros(2, 70_000)
    dist.all_gather_into_tensor(whole.view(-1), whole[rank].fill_(rank + 1))
    assert whole.sum(1).tolist() == [70_000, 140_000]


@pytest.mark.parametrize("layout", ["aa", "ab"])
def test_more_than_2_to_the_31_elements_in_bounded_shared_memory(layout):
    with open("/proc/meminfo") as memory:
        if int(next(line for line in memory if "MemAvailable" in line).split()[1]) < 6 << 20:
            pytest.skip("needs 6 GB")

    def body(rank):
        tensor = torch.full((2**31 + 5,), rank + 1, dtype=torch.uint8)
        tensor[-1] = 100
        dist.all_reduce(tensor)
        assert (tensor[:-1].min(), tensor[:-1].max(), tensor[-1]) == (3, 3, 200)
        assert shared_bytes() < 4 << 20

    run(body, layout, seconds=300)


def shared_bytes():
    links = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
    ours = [
        link for link in links if os.path.exists(link) and "memfd:lockstep" in os.readlink(link)
    ]
    assert len(ours) == 1
    return os.stat(ours[0]).st_blocks * 512


@on("aa", "aabb")
def test_unused_groups_cost_no_memory_or_descriptors_and_used_ones_give_theirs_back(rank):
    def usage():
        dist.barrier()
        found = shared_bytes(), len(os.listdir("/proc/self/fd"))
        dist.barrier()
        return found

    before = usage()
    groups = [dist.new_group() for _ in range(200)]
    assert usage() == before
    for group in groups[:20]:
        dist.all_reduce(torch.ones(100_000), group=group)
    assert usage()[0] > before[0]
    for group in groups:
        dist.destroy_process_group(group)
    assert usage()[0] == before[0]


@on("aa")
def test_too_many_groups_are_refused(rank):
    groups = [dist.new_group() for _ in range(1023)]
    with pytest.raises(RuntimeError, match="at most 1024 process groups"):
        dist.new_group()
    dist.destroy_process_group(groups[0])
    dist.barrier(dist.new_group())


@everywhere
def test_sparse_all_reduce(rank):
    def sparse(rank):
        rows = torch.tensor([[1, 4, 1, rank]])[:, : 4 * (rank != 1)]
        return torch.sparse_coo_tensor(rows, torch.ones(rows.shape[1], 3) * (rank + 1), (6, 3))

    dist.all_reduce(tensor := sparse(rank))
    assert torch.equal(tensor.to_dense(), sum(sparse(r).to_dense() for r in range(size())))


@everywhere
def test_objects(rank):
    everyone = [{"rank": r, "text": "é" * 50_000 * r} for r in range(size())]
    dist.all_gather_object(gathered := [None] * size(), everyone[rank])
    assert gathered == everyone
    dist.gather_object(everyone[rank], gathered := [None] * size() if rank == 0 else None)
    assert gathered == (everyone if rank == 0 else None)
    dist.scatter_object_list(own := [None], everyone if rank == 0 else None)
    assert own == [everyone[rank]]
    dist.broadcast_object_list(own, src=size() - 1)
    assert own == everyone[-1:]
    dist.monitored_barrier()


@on("aaa", "aab")
def test_functional_and_coalesced_forms(rank):
    group, own = dist.group.WORLD, torch.arange(3.0) + rank
    assert functional.all_reduce(own, "avg", group).tolist() == [1, 2, 3]
    assert functional.all_to_all_single(own, None, None, group).tolist() == own.tolist()
    doubles, integers = functional.all_gather_into_tensor_coalesced(
        [own.double(), own[:1].long()], group
    )
    assert (doubles.tolist(), integers.tolist()) == ([0, 1, 2, 1, 2, 3, 2, 3, 4], [0, 1, 2])
    parts = functional.reduce_scatter_tensor_coalesced([own, own.repeat(2)], "sum", [0, 0], group)
    assert [part.tolist() for part in parts] == [[3 + 3 * rank], [[3, 6], [9, 3], [6, 9]][rank]]


@on("aaa", "aab")
@pytest.mark.parametrize("count", [3, 300_000])
def test_receive_from_any_source(rank, count):
    if rank:
        for value in range(3):
            dist.send(torch.full((count,), 10 * rank + value), dst=0, tag=7)
        return
    seen = {1: [], 2: []}
    for _ in range(6):
        source = dist.recv(tensor := torch.empty(count, dtype=torch.long), tag=7)
        seen[source] += tensor.unique().tolist()
    assert seen == {1: [10, 11, 12], 2: [20, 21, 22]}


@in_pairs
def test_many_receives_of_both_kinds_are_matched_in_order(rank):
    tensors = [torch.full((20_000,), float(-1 if rank else i)) for i in range(300)]
    if rank == 0:
        works = [dist.isend(tensor, 1) for tensor in tensors]
    dist.barrier()
    if rank == 1:
        works = [dist.irecv(tensor, 0 if i % 3 else None) for i, tensor in enumerate(tensors)]
    assert len(os.listdir("/proc/self/task")) < 100
    for work in reversed(works):
        work.wait()
    assert [tensor.unique().item() for tensor in tensors] == list(range(300))


@on("aa", "ab", "abc")
@pytest.mark.parametrize("count", [3, 200_000])
def test_inputs_may_overlap_outputs_in_any_way(rank, count):
    ranks, last = size(), size() - 1
    uneven = [
        [(1 + to + 2 * sender) * count // 9 for to in range(ranks)] for sender in range(ranks)
    ]
    sent, received = uneven[rank], [each[rank] for each in uneven]

    def rows(memory, shift=0):
        return list(memory[shift:][: ranks * count].chunk(ranks))

    calls = [
        lambda a, b: dist.all_gather(rows(a), b[:count]),
        lambda a, b: dist.all_gather_into_tensor(a[: ranks * count], b[1:][:count]),
        lambda a, b: dist.reduce_scatter(a[count // 2 :][:count], rows(b)),
        lambda a, b: dist.reduce_scatter_tensor(a[count // 2 :][:count], b[: ranks * count]),
        lambda a, b: dist.gather(b[:count], rows(a, 1) if rank == last else None, last),
        lambda a, b: dist.scatter(a[1:][:count], rows(b) if rank == last else None, last),
        lambda a, b: dist.all_to_all(rows(a)[::-1], rows(b)),
        lambda a, b: dist.all_to_all_single(a[: sum(received)], b[: sum(sent)], received, sent),
    ]
    for number, call in enumerate(calls):
        memory = torch.randn((2 * ranks + 1) * count)
        expected = memory.clone()
        call(expected, memory.clone())
        call(memory, memory)
        assert memory.equal(expected), number


@on("aa", "ab", "abc")
def test_all_to_all_in_place(rank):
    tensor = (torch.arange(size()) + 10 * rank).repeat_interleave(500_000)
    dist.all_to_all_single(tensor, tensor)
    assert torch.equal(tensor, (10 * torch.arange(size()) + rank).repeat_interleave(500_000))


@in_pairs
@pytest.mark.parametrize("source", [0, None])
def test_calls_progress_while_their_rank_does_something_else(rank, source):
    tensor, other = torch.full((2_000_000,), float(rank)), torch.ones(2_000_000)
    side = dist.new_group()
    if rank == 1:
        works = [dist.irecv(tensor, source), dist.all_reduce(other, group=side, async_op=True)]
        dist.barrier()
        while not all(work.is_completed() for work in works):
            time.sleep(0.001)
    else:
        dist.send(tensor, 1)
        dist.all_reduce(other, group=side)
        dist.barrier()
    assert tensor.eq(0).all()
    assert other.eq(2).all()


@in_pairs
def test_a_callback_may_start_collectives_and_wait_for_them(rank):
    def double(future):
        (tensor,) = future.value()
        dist.all_reduce(tensor)
        return dist.all_reduce(tensor, async_op=True).get_future().wait()

    for _ in range(20):
        future = dist.all_reduce(torch.ones(3), async_op=True).get_future()
        assert future.then(double).then(double).wait()[0].tolist() == [32] * 3
    work = dist.isend(torch.ones(1), 1) if rank == 0 else dist.irecv(torch.zeros(1), 0)
    assert work.get_future().wait()[0].item() == 1


@in_pairs
def test_a_wait_with_its_own_timeout_leaves_the_call_alone(rank):
    side = dist.new_group()
    if rank == 0:
        work = dist.all_reduce(tensor := torch.ones(1), async_op=True)
        with pytest.raises(dist.DistBackendError, match="timeout"):
            work.wait(timedelta(seconds=1.6))  # longer than it takes to call a deadlock
    dist.barrier(side)
    if rank == 1:
        work = dist.all_reduce(tensor := torch.ones(1), async_op=True)
    work.wait()
    assert tensor.item() == 2


@on("aaa", "aab")
def test_groups_on_different_threads(rank):
    groups = [[(list(range(size())), dist.new_group())] for _ in range(3)]
    finished = []

    def work(index):
        run_operations(range(100 * index + 1, 100 * index + 60), groups[index])
        finished.append(index)

    threads = [threading.Thread(target=work, args=(index,)) for index in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(finished) == [0, 1, 2]


@on("aa")
def test_calls_appear_in_the_profiler(rank):
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(torch.ones(5))
        dist.broadcast(torch.ones(6), 0, async_op=True).wait()
    events = {e.name: e.input_shapes for e in profile.events() if e.name.startswith("lockstep:")}
    assert events == {"lockstep:all_reduce": [[5]], "lockstep:broadcast": [[6]]}


@on("aa")
def test_bad_arguments_are_refused_and_the_group_stays_usable(rank):
    one = torch.ones(4)
    for call, message in [
        (lambda: dist.all_reduce(one, dist.ReduceOp.BOR), "integer or bool"),
        (lambda: dist.all_reduce(one.to(torch.float8_e5m2)), "float8_e5m2"),
        (lambda: dist.all_reduce(torch.ones(1).expand(4)), "expanded"),
        (lambda: dist.all_gather([one.clone()], one), "list of 2 tensors"),
        (lambda: dist.all_gather_into_tensor(torch.ones(7), one), "8 elements"),
        (lambda: dist.all_gather_into_tensor(torch.ones(8).double(), one), "one dtype"),
        (lambda: dist.all_to_all_single(one.clone(), one, [1, 2], [2, 2]), "cannot split 4 rows"),
        (lambda: dist.broadcast(one, group_src=2), "ranks are 0 to 1"),
        (lambda: dist.isend(one, rank), "itself"),
    ]:
        if rank == 0:
            with pytest.raises((ValueError, TypeError), match=message):
                call()
    dist.all_reduce(one)
    assert one.eq(2).all()


@in_pairs
def test_a_forked_child_is_refused_and_does_no_harm(rank):
    if (child := os.fork()) == 0:
        try:
            dist.barrier()
        except dist.DistError as error:
            dist.destroy_process_group()
            os._exit(0 if "forked child" in str(error) else 1)
    assert os.waitpid(child, 0)[1] == 0
    dist.barrier()


@pytest.mark.parametrize("layout", ["aa", "aab"])
def test_initialising_again_on_the_same_store(layout):
    def body(rank, store):
        for late in (0, 1, 0, 1):
            time.sleep(0.05 * (rank == late))
            dist.init_process_group("lockstep", store=store, rank=rank, world_size=len(layout))
            work = dist.all_reduce(tensor := torch.ones(1), group=dist.new_group(), async_op=True)
            dist.destroy_process_group()
            assert work.is_completed()
            assert tensor.item() == len(layout)

    run(body, layout, backend=None)


@on("aaa", backend="gloo")
def test_a_lockstep_group_in_a_gloo_world(rank):
    group = dist.new_group([1, 2], backend="lockstep")
    if rank:
        dist.all_reduce(tensor := torch.tensor([rank]), group=group)
        assert tensor.item() == 3


@pytest.mark.parametrize("layout", ["aa", "ab"])
def test_fsdp2_and_dtensor_give_what_they_give_on_gloo(layout):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, distribute_tensor

    def body(rank):
        mesh = init_device_mesh("cpu", (2,))
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(6, 9), torch.nn.Tanh(), torch.nn.Linear(9, 3))
        left, right = (distribute_tensor(torch.randn(6, 6), mesh, [Shard(dim)]) for dim in (1, 0))
        for part in (model[0], model[2], model):
            fully_shard(part, mesh=mesh)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        torch.manual_seed(rank)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(4, 6)).square().mean().backward()
            optimizer.step()
        return [tensor.full_tensor().tolist() for tensor in (*model.parameters(), left @ right)]

    assert run(body, layout) == run(body, layout, backend="gloo")
