"""The decoding step under mamba_ssm's name."""

import math

from torch import Tensor

from tegula.ssd import ssd_step

_NO_LIMIT = (-math.inf, math.inf)


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """Advance `state` in place by one token, and return the output. A negative index gives zeros."""
    if B.dim() != x.dim():  # One group may come with or without its axis, in either form.
        B, C = (t.unsqueeze(1) if t.dim() < x.dim() else t.squeeze(1) for t in (B, C))
    return ssd_step(
        state, x, dt, A, B, C,
        D=D, z=z, dt_bias=dt_bias, dt_softplus=dt_softplus, dt_limit=_NO_LIMIT, slots=state_batch_indices,
    )  # fmt: skip
