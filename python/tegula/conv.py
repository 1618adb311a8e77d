"""The causal depthwise convolution in front of a Mamba scan: over whole sequences, and as a step for decoding."""

from typing import Any

import torch
from torch import Tensor

from tegula._gradients import empty_gradients, laid_out_like
from tegula._library import native_for
from tegula._operator import operator


def _backward(call: Any, dout: Tensor, dfinal: Tensor | None) -> dict[str, Tensor | None]:
    gradients = _causal_conv_backward(
        dout, dfinal, call.x, call.weight, call.bias, call.initial_states, call.initial_slots, call.cu_seqlens,
        call.seq_idx, call.silu, call.pad_slot, call.kernel,
    )  # fmt: skip
    return dict(zip(("x", "weight", "bias", "initial_states"), gradients, strict=True))


@operator(writes=["final_states"], backward=_backward, carries={"final_states": "final_slots"})
def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    silu: bool = True,
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    initial_slots: Tensor | None = None,
    final_states: Tensor | None = None,
    final_slots: Tensor | None = None,
    pad_slot: int = -1,
    kernel: str | None = None,
) -> Tensor:
    """Convolve each channel along its sequence, and return a tensor like `x`, with the same order of axes in memory.

        out[t] = silu(bias + sum(weight[k] * x[t - (width - 1) + k] for k in range(width)))

    Gradients go to x, weight, bias and initial_states, and come from final_states too. A pool with slots has none.

    Args:
        x: [batch, length, channels] in float32, float16 or bfloat16, with any strides. For packed tokens, leave the
            batch axis off x and seq_idx.
        weight: [channels, width], for a width of 2 to 4. It, bias and the states may each have any of the three types.
        bias: [channels].
        silu: False leaves the activation out.
        cu_seqlens, seq_idx, initial_slots, final_slots, pad_slot: As in `ssd_scan`. Tokens that `cu_seqlens` leaves out
            give zeros.
        initial_states, final_states: [sequences or slots, channels, width - 1]: the inputs before a sequence, and its
            last, oldest first. They may be one tensor.
        kernel: Forces a kernel of `tegula.kernels()`.
    """
    out = torch.empty_like(x)
    tokens, indices, outs = _batched(x, seq_idx, out)
    native_for(x).run_causal_conv(
        tokens, weight, bias, initial_states, initial_slots, cu_seqlens, indices, outs, final_states, final_slots,
        silu, pad_slot, kernel,
    )  # fmt: skip
    return out


@operator(writes=["state"])
def causal_conv_step(
    state: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    silu: bool = True,
    slots: Tensor | None = None,
    positions: Tensor | None = None,
    pad_slot: int = -1,
    kernel: str | None = None,
) -> Tensor:
    """Advance states in place by one token of `causal_conv`, or a few, and return the output, like `x`.

    Args:
        state: [slots, channels, size]: the latest inputs, oldest first. The size is at least width - 1.
        x: [batch, channels] or [batch, tokens, channels].
        weight, bias, silu: As in `causal_conv`.
        slots: [batch] distinct slots. Left out, row i has slot i.
        positions: [batch] tokens seen so far. With these, a state is a ring that has token t at t % size.
        pad_slot: A row with this slot, or one outside the pool, gives zeros and changes no state.
        kernel: Forces a kernel of `tegula.kernels()`.
    """
    out = torch.empty_like(x)
    tokens, outs = (x[:, None], out[:, None]) if x.dim() == 2 else (x, out)
    native_for(x).run_causal_conv_step(state, tokens, weight, bias, outs, silu, slots, positions, pad_slot, kernel)
    return out


@operator()
def _causal_conv_backward(
    dout: Tensor,
    dfinal: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial_states: Tensor | None,
    initial_slots: Tensor | None,
    cu_seqlens: Tensor | None,
    seq_idx: Tensor | None,
    silu: bool,
    pad_slot: int,
    kernel: str | None,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    dx, dweight, dbias, dinitial = empty_gradients(x, weight, bias, initial_states if initial_slots is None else None)
    tokens, indices, douts, dtokens = _batched(x, seq_idx, laid_out_like(x, dout), dx)
    native_for(x).run_causal_conv_backward(
        tokens, weight, bias, initial_states, initial_slots, cu_seqlens, indices, douts, dfinal,
        dtokens, dweight, dbias, dinitial, silu, pad_slot, kernel,
    )  # fmt: skip
    return dx, dweight, dbias, dinitial


def _batched(x: Tensor, *others: Tensor | None) -> tuple[Tensor | None, ...]:
    """Give packed tokens a batch axis."""
    return (x, *others) if x.dim() != 2 else tuple(None if t is None else t[None] for t in (x, *others))
