"""What the backward passes share."""

from typing import Any

import torch
from torch import Tensor


def empty_gradients(*inputs: Tensor | None, dense: bool = False) -> tuple[Any, ...]:
    """Each keeps its input's order of axes in memory, unless `dense`."""
    order = torch.contiguous_format if dense else torch.preserve_format
    return tuple(None if x is None else torch.empty_like(x, memory_format=order) for x in inputs)
