"""Loads the compiled library. Loading makes no CUDA call, so it works without a driver."""

import importlib.util
from typing import Any

import torch  # First, so that the library shares PyTorch's OpenMP runtime.
import tvm_ffi
from torch._subclasses.fake_tensor import FakeTensor


def _load() -> Any:
    spec = importlib.util.find_spec("tegula._native")
    if spec is None or spec.origin is None:
        raise ImportError("tegula's compiled library is missing: install the package with `pip install .`")
    return tvm_ffi.load_module(spec.origin)


native = _load()
tvm_ffi.register_error("tegula.OutOfMemory", torch.OutOfMemoryError)


class _Idle:
    """Has every function of the library, and each does nothing."""

    def __getattr__(self, name: str) -> Any:
        return lambda *_: None


def native_for(x: object) -> Any:
    """The library to call with `x`. For a tensor without data, it launches nothing."""
    return _Idle() if type(x) is FakeTensor or getattr(x, "is_meta", False) else native
