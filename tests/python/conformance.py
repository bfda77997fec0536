"""Runs PyTorch's own distributed_test suite, and writes each test's outcome as JSON.

    python conformance.py BACKEND WRAPPER RANKS OUTPUT

The suite decides which tests to skip while it is imported, so it is imported as for Gloo: it then
runs the same tests on any backend.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import time
import types
import unittest

backend, wrapper, ranks, output = sys.argv[1:]
del sys.argv[1:]
folder = tempfile.TemporaryDirectory()
os.environ.update(
    BACKEND="gloo",
    WORLD_SIZE=ranks,
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo",
    CUDA_VISIBLE_DEVICES="",
    INIT_METHOD=f"file://{folder.name}/store",
)

import torch._dynamo  # noqa: E402

import lockstep  # noqa: E402

if wrapper == "lockstep":
    for module in (torch.nn.parallel, torch.nn.parallel.distributed):
        module.DistributedDataParallel = lockstep.DistributedDataParallel

from torch.testing._internal import common_distributed  # noqa: E402
from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402

suite.BACKEND = backend
suite.PROFILING_SUPPORTED_BACKENDS.append(backend)
suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append(backend)
for backends in common_distributed.DistTestCases.backend_feature.values():
    backends.add(backend)
# The suite's barrier polls a folder ten times a second, which would be most of the run.
suite.time = types.SimpleNamespace(**vars(time))
suite.time.sleep = lambda seconds: time.sleep(0.003 if seconds == 0.1 else seconds)


class Suite(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    world_size = int(ranks)

    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)

    def run_test(self, name, pipe):
        assert torch.distributed.get_backend() == backend
        if "accumulate_gradients" in name:  # these build a model only for backends that they know
            suite.BACKEND = "gloo"
        super().run_test(name, pipe)


outcomes = {}
for test in unittest.defaultTestLoader.loadTestsFromTestCase(Suite):
    result = unittest.TestResult()
    unittest.TestSuite([test]).run(result)
    problems = [text for _, text in result.errors + result.failures]
    outcomes[test._testMethodName] = (
        "skipped" if result.skipped else "\n".join(problems) or "passed"
    )
with open(output, "w") as file:
    json.dump(outcomes, file)
