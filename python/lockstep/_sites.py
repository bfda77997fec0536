"""Finds the line of the user's own code that the current thread has come from."""

import functools
import os
import sys
import sysconfig
from types import FrameType

import torch

_OURS = os.path.dirname(__file__)
_PLUMBING = (
    *(os.path.join(folder, "") for folder in (_OURS, _OURS + "_cli", *torch.__path__)),
    "<frozen",
    "<eval_with_key>",
)
_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")


@functools.lru_cache(maxsize=4096)
def _relevance(file: str) -> int:
    """2 for the user's files, 1 for installed packages such as frameworks, and 0 for plumbing."""
    if file.startswith(_PLUMBING):
        return 0
    if "/site-packages/" in file or "/dist-packages/" in file:
        return 1
    return 0 if file.startswith(_STANDARD) else 2


def call_site() -> str:
    """Such as "train.py:61 in train_epoch", or "" on a thread that has no user's code."""
    best: FrameType | None = None
    found = 0
    frame: FrameType | None = sys._getframe()
    while frame is not None and found < 2:
        file = frame.f_code.co_filename
        if _relevance(file) > found:
            best, found = frame, _relevance(file)
        if file.startswith(_OURS + "_cli"):  # beyond this lies only the launcher
            break
        frame = frame.f_back
    if best is None:
        return ""
    code = best.f_code
    return f"{os.path.basename(code.co_filename)}:{best.f_lineno} in {code.co_name}"
