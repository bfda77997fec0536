import os
import signal

# Ranks are forked from this process, so it must not have started any thread of PyTorch's.
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
# A busy machine must not pass for a lost host. The tests of that limit take it back.
os.environ["LOCKSTEP_SILENCE_SECONDS"] = "60"

import pytest
import torch._dynamo  # noqa: F401  (optimizers import it lazily: do that once, before forking)

# A shell has its background jobs ignore Ctrl-C, and the ranks would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest.register_assert_rewrite("reports", "ranks", "oracle", "programs", "operations", "commands")
