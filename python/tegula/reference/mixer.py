"""The mixer in float64, from the definitions of its stages. Autograd through it defines the gradients."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from tegula.reference.conv import causal_conv
from tegula.reference.norm import rms_norm
from tegula.reference.ssd import ssd_scan


def mamba2_mixer(
    zxbcdt: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    dt_bias: Tensor | None,
    A: Tensor,
    D: Tensor | None,
    *,
    groups: int = 1,
    norm_weight: Tensor | None = None,
    eps: float = 1e-5,
    norm_group_size: int | None = None,
    norm_before_gate: bool = False,
    silu: bool = True,
    dt_limit: Sequence[float] = (0.0, math.inf),
    initial_conv_states: Tensor | None = None,
    initial_states: Tensor | None = None,
    final_conv_states: Tensor | None = None,
    final_states: Tensor | None = None,
    **sequences: Any,
) -> Tensor:
    """Define `tegula.mamba2_mixer`, for zxbcdt with a batch axis. `sequences` are its boundaries and slots."""
    heads, channels = len(A), len(conv_weight)
    inner = zxbcdt.shape[-1] - channels - heads
    z, xBC, dt = zxbcdt.double().tensor_split([inner, inner + channels], -1)
    xBC = causal_conv(
        xBC,
        conv_weight,
        conv_bias,
        silu=silu,
        initial_states=initial_conv_states,
        final_states=final_conv_states,
        **sequences,
    )
    x = xBC[..., :inner].unflatten(-1, (heads, -1))
    B, C = xBC[..., inner:].unflatten(-1, (2, groups, -1)).unbind(-3)
    y = ssd_scan(
        x,
        dt,
        A,
        B,
        C,
        D=D,
        dt_bias=dt_bias,
        dt_softplus=True,
        dt_limit=dt_limit,
        initial_states=initial_states,
        final_states=final_states,
        **sequences,
    ).flatten(-2)
    if norm_weight is None:
        return y * functional.silu(z)
    size = norm_group_size or inner // groups
    return rms_norm(y, norm_weight, z=z, eps=eps, group_size=size, norm_before_gate=norm_before_gate)
