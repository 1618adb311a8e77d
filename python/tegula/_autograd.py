"""What autograd sees of an operation that has no backward pass."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, compute: Callable[[], Any], *inputs: object) -> Any:
        ctx.operation = name
        return compute()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        raise NotImplementedError(f"tegula.{ctx.operation} has no backward pass")


def forward_only(name: str, compute: Callable[[], Result], *inputs: object) -> Result:
    """Return `compute()`. If an input needs a gradient, a backward pass raises rather than dropping it."""
    if torch.is_grad_enabled():
        for x in inputs:
            if x is not None and getattr(x, "requires_grad", False):
                result: Result = _ForwardOnly.apply(name, compute, *inputs)  # type: ignore[no-untyped-call]
                return result
    return compute()
