"""The C++ API, through the installed package, from outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from commands import OPEN_MPI, finish, free_port, launch, script, start
from test_manual import samples

ROOT = Path(__file__).parents[2]


def build(source, folder):
    tools = os.environ | {"PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]}
    prefix = launch("--cmake-prefix").stdout.strip()
    configure = ["-S", source, "-B", folder, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}"]
    for arguments in (configure, ["--build", folder]):
        subprocess.run(["cmake", *arguments], check=True, env=tools)
    return folder


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    copy = shutil.copytree(ROOT / "examples/cpp", tmp_path_factory.mktemp("example") / "my project")
    (copy / "sample.cpp").write_text(*samples(ROOT / "docs/cpp.md", "cpp"))
    with (copy / "CMakeLists.txt").open("a") as project:
        project.write("add_executable(sample sample.cpp)\n")
        project.write("target_link_libraries(sample PRIVATE lockstep::lockstep)\n")
    return build(copy, copy / "build") / "train"


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    return build(ROOT / "tests/api", tmp_path_factory.mktemp("api"))


def assert_learned(result, ranks):
    assert result.returncode == 0, result.stderr
    assert float(re.findall(r"accuracy (\S+)", result.stdout)[-1]) > 0.95
    assert f"identical on all {ranks} ranks" in result.stdout


def test_the_example_trains_on_two_ranks_and_alone(train):
    result = launch("run", "-n", "2", train)
    assert_learned(result, 2)
    assert "1440 rounds" in result.stderr
    assert "warning" not in result.stderr
    assert_learned(finish(start([train])), 1)


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs mpirun")
def test_the_example_under_mpirun(train):
    assert_learned(finish(start(["mpirun", "-n", "2", train], **OPEN_MPI)), 2)


def test_the_manuals_sample_and_its_trace(train, tmp_path):
    result = launch("run", "-n", "2", "--trace", tmp_path / "trace", train.with_name("sample"))
    assert "gradient round 100 of" in (tmp_path / "trace").read_text(), result.stderr
    assert (result.returncode, "100 rounds" in result.stderr) == (0, True), result.stderr


def test_the_example_needs_no_python(train):
    libraries = re.findall(r"^\s*(\S+) =>", finish(start(["ldd", train])).stdout, re.M)
    assert "liblockstep.so" in libraries
    assert not [name for name in libraries if "python" in name]


def test_the_api(programs):
    result = finish(start([programs / "api_tests", "--gtest_brief=1"]), 300)
    assert result.returncode == 0, result.stdout + result.stderr


def test_an_uncaught_error_is_printed_once_and_not_retried(programs):
    result = launch("run", "-n", "3", "--max-restarts=1", programs / "partner")
    assert result.returncode == 1
    _, headline, report = result.stderr.split("\n", 2)
    assert re.fullmatch(r"lockstep: rank \d failed:", headline)
    assert report.startswith("MismatchError: ranks 0, 1 and 2 made calls that do not match.")
    assert report.count("do not match") == 1


@pytest.mark.parametrize(
    ("init", "hosts"), [("lockstep.init()", "aaa"), ("dist.init_process_group('lockstep')", "aba")]
)
def test_a_cpp_rank_among_python_ranks(programs, tmp_path, init, hosts):
    body = """
        rank = dist.get_rank()
        tensor = torch.ones(1000)
        dist.all_reduce(tensor)
        dist.broadcast(tensor, 1)
        assert tensor.eq(24).all()
        gathered = torch.zeros(3, dtype=torch.long)
        dist.all_gather_into_tensor(gathered, torch.tensor([rank]))
        assert gathered.tolist() == [0, 7, 2]
        dist.new_group([0, 2])
        pair = dist.new_group([0, 1])
        if rank == 0:
            dist.all_reduce(tensor.zero_(), dist.ReduceOp.MAX, pair)
            dist.send(tensor, 1, tag=5)
            dist.recv(tensor, 1)
            assert tensor.eq(25).all()
        dist.barrier()
    """
    python = [sys.executable, script(tmp_path, init, body)]
    job = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    ranks = [
        start(command, RANK=str(rank), LOCKSTEP_HOST_ID=hosts[rank], **job)
        for rank, command in enumerate([python, [programs / "partner"], python])
    ]
    results = [finish(rank, 60) for rank in ranks]
    assert [result.returncode for result in results] == [0, 0, 0], results
