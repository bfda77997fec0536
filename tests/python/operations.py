"""Random collectives, each held against a serial reference.

All ranks draw the same plan from one seed, and each can reproduce the others' data.
"""

import functools
import random

import torch
import torch.distributed as dist

Op = dist.ReduceOp
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
DTYPES = [torch.bool, *INTEGERS, *FLOATS, torch.complex64, torch.complex128]
COMBINE = {
    Op.SUM: torch.add,
    Op.AVG: torch.add,
    Op.PRODUCT: torch.mul,
    Op.MIN: torch.minimum,
    Op.MAX: torch.maximum,
    Op.BAND: torch.bitwise_and,
    Op.BOR: torch.bitwise_or,
    Op.BXOR: torch.bitwise_xor,
}
SMALL = [0, 1, 2, 3, 7, 12, 13, 100, 1023, 1025]
LARGE = [*SMALL, 5000, 33_000, 70_001, 150_000]


class Draw:
    """One operation among `ranks`. `start` returns a function that checks the result."""

    def __init__(self, seed, ranks, group, counts=LARGE):
        self.random = random.Random(seed)
        self.own_random = random.Random(seed * 31 + dist.get_rank())  # strides differ by rank
        self.seed, self.ranks, self.group = seed, ranks, group
        self.me, self.size = ranks.index(dist.get_rank()), len(ranks)
        self.dtype = self.random.choice(DTYPES)
        self.count = self.random.choice(counts)
        self.root = self.random.randrange(self.size)
        self.uneven = [self.random.choice(counts) for _ in ranks]
        if self.dtype.is_complex:
            self.op = self.random.choice([Op.SUM, Op.AVG])
        else:
            self.op = self.random.choice(list(COMBINE)[: 5 if self.dtype in FLOATS else 8])
        self.operation = self.random.choice(OPERATIONS)

    def start(self, async_op):
        works, pairs = self.operation(self, {"group": self.group, "async_op": async_op})

        def check():
            for work in works if isinstance(works, list) else [works]:
                if work is not None:
                    work.wait()
            for actual, expected in pairs:
                what = f"{self.operation.__name__} {self.dtype} {self.op} seed {self.seed}"
                rounded = self.op == Op.AVG and self.dtype == torch.float16  # divided host by host
                tolerance = {"rtol": 0, "atol": 4e-3} if rounded else {}
                torch.testing.assert_close(actual, expected, msg=what, **tolerance)

        return check

    def data(self, count, *salt):
        """Small whole numbers, whose sums and products every dtype holds exactly."""
        generator = torch.Generator().manual_seed(hash((self.seed, *salt)) % 2**62)
        values = torch.randint(
            0 if self.dtype == torch.uint8 else -2, 3, (count,), generator=generator
        )
        return values.to(self.dtype) * (1 + 2j) if self.dtype.is_complex else values.to(self.dtype)

    def own(self, count, *salt):
        step = self.own_random.choice([1, 1, 3])
        return torch.zeros(count * step, dtype=self.dtype)[::step].copy_(
            self.data(count, self.me, *salt)
        )

    def blank(self, count):
        return self.own(count, -1)

    def each(self, count, *salt):
        return [self.data(count, rank, *salt) for rank in range(self.size)]

    def reduced(self, count, *salt):
        parts = self.each(count, *salt)
        if self.op != Op.AVG:
            return functools.reduce(COMBINE[self.op], parts)
        if self.dtype.is_floating_point or self.dtype.is_complex:
            return sum(parts) / self.size
        return (
            sum(part.long() for part in parts).div(self.size, rounding_mode="trunc").to(self.dtype)
        )


def barrier(draw, options):
    return dist.barrier(**options), []


def broadcast(draw, options):
    tensor = draw.own(draw.count)
    work = dist.broadcast(tensor, group_src=draw.root, **options)
    return work, [(tensor, draw.data(draw.count, draw.root))]


def all_reduce(draw, options):
    tensor = draw.own(draw.count)
    return dist.all_reduce(tensor, draw.op, **options), [(tensor, draw.reduced(draw.count))]


def all_reduce_coalesced(draw, options):
    tensors = [draw.own(count, i) for i, count in enumerate(draw.uneven)]
    settings = dist.AllreduceCoalescedOptions()
    settings.reduceOp, settings.asyncOp = draw.op, options["async_op"]
    work = (draw.group or dist.group.WORLD).allreduce_coalesced(tensors, settings)
    return work, [(tensor, draw.reduced(len(tensor), i)) for i, tensor in enumerate(tensors)]


def reduce(draw, options):
    tensor = draw.own(draw.count)
    work = dist.reduce(tensor, op=draw.op, group_dst=draw.root, **options)
    expected = draw.reduced(draw.count) if draw.me == draw.root else draw.data(draw.count, draw.me)
    return work, [(tensor, expected)]


def all_gather(draw, options):
    outputs = [draw.blank(count) for count in draw.uneven]
    work = dist.all_gather(outputs, draw.own(draw.uneven[draw.me]), **options)
    return work, [(output, draw.data(len(output), rank)) for rank, output in enumerate(outputs)]


def all_gather_into_tensor(draw, options):
    output = draw.blank(draw.count * draw.size)
    work = dist.all_gather_into_tensor(output, draw.own(draw.count), **options)
    return work, [(output, torch.cat(draw.each(draw.count)))]


def gather(draw, options):
    outputs = [draw.blank(draw.count) for _ in draw.ranks] if draw.me == draw.root else None
    work = dist.gather(draw.own(draw.count), outputs, group_dst=draw.root, **options)
    return work, list(zip(outputs or [], draw.each(draw.count), strict=False))


def scatter(draw, options):
    inputs = [draw.own(draw.count, to) for to in range(draw.size)] if draw.me == draw.root else None
    output = draw.blank(draw.count)
    work = dist.scatter(output, inputs, group_src=draw.root, **options)
    return work, [(output, draw.data(draw.count, draw.root, draw.me))]


def reduce_scatter(draw, options):
    inputs = [draw.own(count, to) for to, count in enumerate(draw.uneven)]
    output = draw.blank(draw.uneven[draw.me])
    work = dist.reduce_scatter(output, inputs, draw.op, **options)
    return work, [(output, draw.reduced(len(output), draw.me))]


def reduce_scatter_tensor(draw, options):
    output = draw.blank(draw.count)
    work = dist.reduce_scatter_tensor(output, draw.own(draw.count * draw.size), draw.op, **options)
    whole = draw.reduced(draw.count * draw.size)
    return work, [(output, whole.view(draw.size, draw.count)[draw.me])]


def _traffic(draw):
    """What this rank sends to each, and what it should get from each."""
    peers = range(draw.size)
    sent = [draw.own(draw.uneven[(draw.me + 2 * to) % draw.size], to) for to in peers]
    due = [draw.data(draw.uneven[(by + 2 * draw.me) % draw.size], by, draw.me) for by in peers]
    return sent, due


def all_to_all(draw, options):
    sent, due = _traffic(draw)
    outputs = [draw.blank(len(part)) for part in due]
    return dist.all_to_all(outputs, sent, **options), list(zip(outputs, due, strict=True))


def all_to_all_single(draw, options):
    sent, due = _traffic(draw)
    output = draw.blank(sum(map(len, due)))
    splits = list(map(len, due)), list(map(len, sent))
    return dist.all_to_all_single(output, torch.cat(sent), *splits, **options), [
        (output, torch.cat(due))
    ]


def send_and_receive(draw, options):
    sent, due = _traffic(draw)
    peers = [peer for peer in range(draw.size) if peer != draw.me]
    outputs = {peer: draw.blank(len(due[peer])) for peer in peers}
    common = {"group": draw.group, "tag": draw.seed % 3}
    calls = [dist.P2POp(dist.isend, sent[peer], group_peer=peer, **common) for peer in peers]
    calls += [dist.P2POp(dist.irecv, outputs[peer], group_peer=peer, **common) for peer in peers]
    draw.own_random.shuffle(calls)
    return dist.batch_isend_irecv(calls) if calls else [], [(outputs[p], due[p]) for p in peers]


OPERATIONS = [
    *(barrier, broadcast, all_reduce, all_reduce_coalesced, reduce, all_gather),
    *(all_gather_into_tensor, gather, scatter, reduce_scatter, reduce_scatter_tensor),
    *(all_to_all, all_to_all_single, send_and_receive),
]


def random_groups(seed, count):
    """The default group, and some random ones. All ranks have to call this."""
    chooser, world = random.Random(seed), list(range(dist.get_world_size()))
    subsets = [sorted(chooser.sample(world, chooser.randint(1, len(world)))) for _ in range(count)]
    return [(world, None)] + [(ranks, dist.new_group(ranks)) for ranks in subsets]


def run_operations(seeds, groups, counts=LARGE, between=None):
    """Each rank decides for itself whether a call blocks, and when to wait if it does not."""
    own = random.Random(dist.get_rank())
    unchecked = []
    for seed in seeds:
        ranks, group = random.Random(-seed).choice(groups)
        if dist.get_rank() in ranks:
            unchecked.append(Draw(seed, ranks, group, counts).start(own.random() < 0.5))
        if between:
            between(seed)
        while unchecked and own.random() < 0.6:
            unchecked.pop(own.randrange(len(unchecked)))()
    for check in unchecked:
        check()
