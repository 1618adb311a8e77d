"""Loads the compiled library. Loading makes no CUDA call, so it works without a driver."""

import importlib.util
from typing import Any

import torch  # noqa: F401  (First, so that the library shares PyTorch's OpenMP runtime.)
import tvm_ffi


def _load() -> Any:
    spec = importlib.util.find_spec("tegula._native")
    if spec is None or spec.origin is None:
        raise ImportError("tegula's compiled library is missing: install the package with `pip install .`")
    return tvm_ffi.load_module(spec.origin)


native = _load()
