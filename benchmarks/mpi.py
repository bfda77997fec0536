"""Lockstep beside Open MPI and MPICH. Prints tables of speed-ups, and draws the manual's plot.

python benchmarks/mpi.py OPEN_MPI_PREFIX MPICH_PREFIX

Needs matplotlib, and mpi4py's wheel, which works with either.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from plots import all_reduce_plot

HERE = Path(__file__).resolve().parent
KIB, MIB = 1 << 10, 1 << 20
ALL_REDUCE = [
    8,
    32,
    64,
    256,
    KIB,
    4 * KIB,
    12_000,
    64 * KIB,
    200_000,
    MIB,
    5_000_000,
    25 * MIB,
    256 * MIB,
]
LARGE = [64 * KIB, 300_000, MIB, 25 * MIB]
OTHERS = [
    "all_reduce_float16",
    "all_reduce_bfloat16",
    "broadcast",
    "reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "ping_pong",
]
VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_btl": "self,sm",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


class Mpi:
    def __init__(self, name: str, prefix: str) -> None:
        self.name, self.prefix = name, Path(prefix)
        build = HERE.parent / "build" / f"bench-{self.prefix.name}"
        lockstep = subprocess.check_output(["lockstep", "--cmake-prefix"], text=True).strip()
        options = [f"-DCMAKE_PREFIX_PATH={lockstep}", f"-DMPI_C_COMPILER={prefix}/bin/mpicc"]
        variables = os.environ | {"OMPI_CC": "cc", "MPICH_CC": "cc"}
        for command in (
            ["-S", HERE / "cpp", "-B", build, *options],
            ["--build", build, "-t", "collectives"],
        ):
            subprocess.run(["cmake", *command], check=True, stdout=sys.stderr, env=variables)
        self.program = build / "collectives"

    def time(self, call: str, sizes: list[int], ranks: int = 2) -> list[dict[str, float]]:
        python = [sys.executable, HERE / "mpi_from_python.py"]
        program = python if call == "from Python" else [self.program, call]
        command = [self.prefix / "bin/mpirun", "-n", str(ranks), *program, *map(str, sizes)]
        library = {"MPI4PY_LIBMPI": str(self.prefix / "lib/libmpi.so")}
        lines = subprocess.check_output(command, env=os.environ | VARIABLES | library)
        results = [json.loads(line) for line in lines.splitlines()]
        ratios = (f"{each['mpi'] / each['lockstep']:.2f}" for each in results)
        print("", call, ranks, self.name, *ratios, "", sep=" | ", flush=True)
        return results


def heading(sizes: list[int]) -> None:
    print("", "Call", "Ranks", "Peer", *(f"{size:,} B" for size in sizes), "", sep=" | ")


def main() -> None:
    peers = [Mpi(*each) for each in zip(("Open MPI", "MPICH"), sys.argv[1:], strict=True)]
    heading(ALL_REDUCE)
    results = {peer.name: peer.time("all_reduce", ALL_REDUCE) for peer in peers}
    own = (f"{1e6 * each['lockstep']:.3g}" for each in results[peers[0].name])
    print("", "all_reduce", 2, "Lockstep, µs", *own, "", sep=" | ")
    all_reduce_plot(results)
    for calls, sizes in ((OTHERS, LARGE), (["from Python"], [200_000, MIB, 25 * MIB, 256 * MIB])):
        heading(sizes)
        for call in calls:
            for peer in peers:
                peer.time(call, sizes)
    heading(sizes := [8, KIB, 64 * KIB, MIB, 25 * MIB])
    for ranks in (4, 8):  # MPICH spins, and would take minutes
        peers[0].time("all_reduce", sizes, ranks)


if __name__ == "__main__":
    main()
