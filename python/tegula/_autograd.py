"""What autograd sees of an operation that has no backward pass."""

from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, boxed: list[Any], *inputs: object) -> Any:
        ctx.operation = name
        return boxed[0]  # Passed bare, autograd would take it for an input.

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        raise NotImplementedError(f"tegula.{ctx.operation} has no backward pass")


def forward_only(name: str, result: Result, *inputs: object) -> Result:
    """Return `result`. If an input needs a gradient, a backward pass raises rather than dropping it."""
    if torch.is_grad_enabled():
        for x in inputs:
            if x is not None and getattr(x, "requires_grad", False):
                guarded: Result = _ForwardOnly.apply(name, [result], *inputs)  # type: ignore[no-untyped-call]
                return guarded
    return result
