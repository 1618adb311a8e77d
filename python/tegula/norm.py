"""The grouped, gated RMS norm that ends a Mamba-2 mixer."""

from typing import Any

import torch
from torch import Tensor

from tegula._gradients import empty_gradients, laid_out_like
from tegula._library import native_for
from tegula._operator import operator


def _backward(call: Any, dout: Tensor) -> dict[str, Tensor | None]:
    gradients = _rms_norm_backward(
        dout, call.x, call.weight, call.bias, call.z, call.eps, call.group_size, call.norm_before_gate, call.kernel
    )
    return dict(zip(("x", "weight", "bias", "z"), gradients, strict=True))


@operator(same_dtype=["x", "z"], backward=_backward)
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
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    size = shape[-1] if group_size is None else group_size
    native_for(x).run_rms_norm(_rows(x), weight, bias, _rows(z), out, eps, size, norm_before_gate, kernel)
    return out


@operator()
def _rms_norm_backward(
    dout: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None,
    eps: float,
    group_size: int | None,
    norm_before_gate: bool,
    kernel: str | None,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    inputs = (_rows(x), weight, bias, _rows(z))
    dx, dweight, dbias, dz = empty_gradients(*inputs)
    size = x.shape[-1] if group_size is None else group_size
    native_for(x).run_rms_norm_backward(
        *inputs, _rows(laid_out_like(x, dout)), dx, dweight, dbias, dz, eps, size, norm_before_gate, kernel
    )
    return dx if inputs[0] is x else dx.view(x.shape), dweight, dbias, dz if inputs[3] is z else dz.view(x.shape)


def _rows(x: Tensor | None) -> Tensor | None:
    """A matrix; or a contiguous tensor, whose leading axes the binding joins in less time."""
    return x if x is None or x.is_contiguous() or x.dim() <= 2 else x.flatten(0, -2)
