"""What the backward passes share."""

from typing import Any

import torch
from torch import Tensor

from tegula.layout import convert


def laid_out_like(x: Tensor, dout: Tensor) -> Tensor:
    """A copy of `dout`, unless its contiguous axis is that of `x`. Kernels take mixed orders one element at a time."""
    if (dout.stride()[-1:] == (1,)) == (x.stride()[-1:] == (1,)) or dout.shape != x.shape:
        return dout
    return convert(dout, out=torch.empty_like(x, dtype=dout.dtype))


def empty_gradients(*inputs: Tensor | None, dense: bool = False) -> tuple[Any, ...]:
    """Each keeps its input's order of axes in memory, unless `dense`."""
    order = torch.contiguous_format if dense else torch.preserve_format
    return tuple([None if x is None else torch.empty_like(x, memory_format=order) for x in inputs])
