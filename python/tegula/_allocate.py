"""The quickest way to allocate a result. On a GPU, `new_empty` costs as much as launching a kernel."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cuda

Allocate = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]
"""Takes a shape, strides and a type."""


def allocator_for(x: Tensor) -> Allocate:
    """Allocates on the device of `x`. What torch.compile's own code calls serves only the current device."""
    if type(x) is Tensor and x.is_cuda and x.get_device() == torch._C._cuda_getDevice():
        return _empty_strided_cuda
    return lambda shape, strides, dtype: x.new_empty_strided(shape, strides, dtype=dtype)
