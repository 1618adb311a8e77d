"""What the backward passes share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tegula._autograd import forward_only


def needs_gradient(*inputs: object) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)


def empty_gradients(*inputs: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple(None if x is None else torch.empty_like(x) for x in inputs)


def first_order(name: str, gradients: tuple[Tensor | None, ...], inputs: Sequence[object]) -> tuple[Tensor | None, ...]:
    """Return `gradients`, tied to `inputs` so that differentiating them again raises rather than giving zeros."""
    return forward_only(f"{name}'s gradient", gradients, *inputs)
