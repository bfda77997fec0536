"""The `lockstep` command.

It is a package apart from `lockstep`, whose import brings in PyTorch: help and usage errors come at
once, and the launcher can set thread counts before PyTorch reads them.
"""
