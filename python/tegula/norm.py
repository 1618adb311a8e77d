"""The grouped, gated RMS norm that ends a Mamba-2 mixer."""

from typing import Any

import torch
from torch import Tensor

from tegula import _library
from tegula._gradients import empty_gradients, first_order, needs_gradient


def rms_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    kernel: str | None = None,
) -> Tensor:
    """Normalize each group of channels, and return a contiguous tensor like `x`. Gradients go to all four tensors.

        norm(u) = u / sqrt(mean(u * u) + eps) * weight + bias

    Args:
        x, z: [..., channels] in one of float32, float16 and bfloat16, with any strides.
        weight, bias: [channels], each in any of the three types.
        group_size: The number of neighbouring channels in a mean. Left out, all of them.
        norm_before_gate: True gives norm(x) * silu(z), and False gives norm(x * silu(z)).
        kernel: Forces a kernel of `tegula.kernels()`.
    """
    shape = x.shape
    if z is not None and z.shape != shape:
        raise ValueError(f"rms_norm: z must have shape {list(shape)}, found {list(z.shape)}")
    if not shape:
        raise ValueError("rms_norm: x must have shape [..., channels], found []")
    if len(shape) != 2:
        rows = (shape[:-1].numel(), shape[-1])
        x, z = x.reshape(rows), None if z is None else z.reshape(rows)
    options = (eps, shape[-1] if group_size is None else group_size, norm_before_gate, kernel)
    run = _RmsNorm.apply if needs_gradient(x, weight, bias, z) else _forward
    out: Tensor = run(x, weight, bias, z, options)
    return out if len(shape) == 2 else out.view(shape)


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, z: Tensor | None, options: tuple[Any, ...]) -> Tensor:
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    _library.native.run_rms_norm(x, weight, bias, z, out, *options)
    return out


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *inputs, ctx.options = arguments
        out = _forward(*arguments)
        ctx.save_for_backward(*inputs)
        return out

    @staticmethod
    def backward(ctx: Any, *douts: Tensor) -> Any:
        inputs = ctx.saved_tensors
        gradients = empty_gradients(*inputs)
        _library.native.run_rms_norm_backward(*inputs, *douts, *gradients, *ctx.options)
        return *first_order("rms_norm", gradients, (*inputs, *douts)), None
