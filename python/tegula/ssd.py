"""The Mamba-2 recurrence: a scan over whole sequences, and a step for decoding."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tegula._gradients import empty_gradients
from tegula._library import native_for
from tegula._operator import operator


def dt_bounds(operation: str, dt_limit: Sequence[float]) -> tuple[float, float]:
    try:
        low, high = dt_limit
    except (TypeError, ValueError):
        raise ValueError(f"{operation}: dt_limit must be a pair of numbers, found {dt_limit!r}") from None
    return low, high


def _backward(call: Any, dout: Tensor, dfinal: Tensor | None) -> dict[str, Tensor | None]:
    gradients = _ssd_scan_backward(
        dout, dfinal, call.x, call.dt, call.A, call.B, call.C, call.D, call.z, call.dt_bias, call.initial_states,
        call.initial_slots, call.cu_seqlens, call.seq_idx, call.dt_softplus, call.dt_limit, call.pad_slot, call.kernel,
    )  # fmt: skip
    return dict(zip(("x", "dt", "A", "B", "C", "D", "z", "dt_bias", "initial_states"), gradients, strict=True))


@operator(
    outputs=["out"],
    writes=["final_states", "saved_states"],
    same_dtype=["x", "B", "C", "z"],
    backward=_backward,
    carries={"final_states": "final_slots"},
)
def ssd_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] = (0.0, math.inf),
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    initial_slots: Tensor | None = None,
    final_states: Tensor | None = None,
    final_slots: Tensor | None = None,
    save_positions: Tensor | None = None,
    saved_states: Tensor | None = None,
    saved_slots: Tensor | None = None,
    pad_slot: int = -1,
    out: Tensor | None = None,
    kernel: str | None = None,
) -> Tensor:
    """Run the Mamba-2 recurrence over whole sequences, and return its output, shaped like `x`.

    For each head, with a state S of [head_dim, state]:

        d = clamp(softplus(dt + dt_bias), *dt_limit)
        S = exp(d * A) * S + d * outer(x, B)
        out = (S @ C + D * x) * silu(z)

    Gradients go to x, dt, A, B, C, D, z, dt_bias and initial_states, and come from final_states too. A pool with slots
    has none, and nor have saved states.

    Args:
        x, z: [batch, length, heads, head_dim] in float32, float16 or bfloat16, with any strides. For packed tokens,
            leave the batch axis off x, z, dt, B, C, seq_idx and out.
        dt: [batch, length, heads]. It, A, D, dt_bias and the states may each have any of the three types.
        A, dt_bias: [heads]. A is negative.
        B, C: [batch, length, groups, state] in x's type. Head h uses group h // (heads // groups).
        D: [heads] or [heads, head_dim].
        cu_seqlens: [sequences + 1] ascending starts that cut a batch of one row into sequences.
        seq_idx: [batch, length]. A sequence starts wherever the value changes.
        initial_states, final_states: [sequences, heads, head_dim, state], read and written. They may be one tensor.
            With `seq_idx` and no slots there is one for each row, for its start or end.
        initial_slots, final_slots: [sequences]. With these, the states are a pool of any size, and each sequence uses
            the slot given here. With `seq_idx`, its values are the places to look up.
        save_positions: [saves] ascending tokens, counted as row * length + token. Negative ones are skipped.
        saved_states, saved_slots: Where the state after each of those tokens goes.
        pad_slot: This slot, like any outside its pool, reads as zeros and is never written.
        out: Where to write the output. It must not overlap an input.
        kernel: Forces a kernel of `tegula.kernels()`, and the backward pass that goes with it.
    """
    result = torch.empty_like(x, memory_format=torch.contiguous_format) if out is None else out
    dt_min, dt_max = dt_bounds("ssd_scan", dt_limit)
    native_for(x).run_ssd_scan(
        x, dt, A, B, C, result, D, z, dt_bias, dt_softplus, dt_min, dt_max, cu_seqlens, seq_idx,
        initial_states, initial_slots, final_states, final_slots, save_positions, saved_states, saved_slots,
        pad_slot, kernel,
    )  # fmt: skip
    return result


@operator(outputs=["out"], writes=["state"])
def ssd_step(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] = (0.0, math.inf),
    slots: Tensor | None = None,
    write_slots: Tensor | None = None,
    pad_slot: int = -1,
    out: Tensor | None = None,
    kernel: str | None = None,
) -> Tensor:
    """Advance states in place by one token of `ssd_scan`'s recurrence, or a few, and return the output, like `x`.

    Each tensor may be float32, float16 or bfloat16, with any strides. A `state` of [slots, channels, state] selects
    the Mamba-1 form, in which no tensor has a heads or groups axis and A is [channels, state].

    Args:
        state: [slots, heads, head_dim, state].
        x, z: [batch, heads, head_dim]. For several tokens, put a tokens axis after batch in x, z, dt, B, C and out.
        dt: [batch, heads], or like x.
        A: [heads] or [heads, head_dim, state].
        B, C: [batch, groups, state].
        D, dt_bias: [heads] or [heads, head_dim].
        slots: [batch] slots to read. Left out, row i reads slot i.
        write_slots: [batch] slots for the last state, or [batch, tokens] for the state after each token. Left out, a
            row writes the slot that it read.
        pad_slot: This slot, like any outside the pool, reads as zeros and is never written. A row with no other slot
            to read or write gives zeros.
        out: Where to write the output. It must not overlap an input.
        kernel: Forces a kernel of `tegula.kernels()`.
    """
    result = torch.empty_like(x, memory_format=torch.contiguous_format) if out is None else out
    dt_min, dt_max = dt_bounds("ssd_step", dt_limit)
    native_for(x).run_ssd_step(
        state, x, dt, A, B, C, result, D, z, dt_bias, dt_softplus, dt_min, dt_max, slots, write_slots, pad_slot,
        kernel,
    )  # fmt: skip
    return result


@operator()
def _ssd_scan_backward(
    dout: Tensor,
    dfinal: Tensor | None,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    initial_states: Tensor | None,
    initial_slots: Tensor | None,
    cu_seqlens: Tensor | None,
    seq_idx: Tensor | None,
    dt_softplus: bool,
    dt_limit: Sequence[float],
    pad_slot: int,
    kernel: str | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    inputs = (x, dt, A, B, C, D, z, dt_bias)
    gradients = empty_gradients(*inputs, initial_states if initial_slots is None else None, dense=True)
    native_for(x).run_ssd_scan_backward(
        *inputs, initial_states, initial_slots, cu_seqlens, seq_idx, dout, dfinal, *gradients,
        dt_softplus, *dt_limit, pad_slot, kernel,
    )  # fmt: skip
    return gradients
