"""Allocates MLA's results in the quickest way. On a GPU, `new_empty` costs as much as launching a kernel."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, bfloat16, float8_e4m3fn, float32
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]

_Sizes = tuple[int, ...]


def new_results(q: Tensor, width: int, lse: Tensor | None, heads_first: bool) -> tuple[Tensor, Tensor]:
    """Return `out`, and `lse` unless it is given. With `heads_first`, that is [batch, heads, queries]."""
    empty: Callable[[_Sizes, _Sizes, torch.dtype], Tensor]
    if type(q) is Tensor and q.is_cuda and q.get_device() == torch._C._cuda_getDevice():
        empty = _empty_strided_cuda  # What torch.compile's own code calls. It serves only the current device.
    elif isinstance(q, Tensor):
        empty = functools.partial(_empty_beside, q)
    else:
        raise ValueError(f"mla_decode: q must be a tensor, found {type(q).__name__}")

    shape, dtype = q.shape, q.dtype
    if dtype is float8_e4m3fn:
        dtype = bfloat16
    if len(shape) != 4:  # One axis of tokens. The library refuses any other shape.
        tokens, heads = shape[:2] if len(shape) == 3 else (0, 0)
        out = empty((tokens, heads, width), (heads * width, width, 1), dtype)
        return out, empty((tokens, heads), (heads, 1), float32) if lse is None else lse
    batch, queries, heads, _ = shape
    rows = queries * heads
    out = empty((batch, queries, heads, width), (rows * width, heads * width, width, 1), dtype)
    if lse is not None:
        return out, lse
    if heads_first:
        return out, empty((batch, heads, queries), (rows, queries, 1), float32)
    return out, empty((batch, queries, heads), (rows, heads, 1), float32)


def _empty_beside(x: Tensor, shape: _Sizes, strides: _Sizes, dtype: torch.dtype) -> Tensor:
    return x.new_empty_strided(shape, strides, dtype=dtype)
