"""python -m lockstep. The launcher has to start before PyTorch is imported, so it starts anew."""

import os
import sys

os.execv(sys.executable, [sys.executable, "-m", "lockstep_cli.main", *sys.argv[1:]])
