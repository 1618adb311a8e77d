"""The causal depthwise convolution in front of a Mamba scan: over whole sequences, and as a step for decoding."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tegula import _library
from tegula._autograd import forward_only
from tegula._gradients import empty_gradients, first_order, needs_gradient, steady_states, tie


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
    packed = x.dim() == 2
    if packed:
        x, seq_idx = x[None], None if seq_idx is None else seq_idx[None]
    indices, options = (initial_slots, cu_seqlens, seq_idx), (silu, pad_slot, kernel)
    if not needs_gradient(x, weight, bias, initial_states):
        out = _forward(x, weight, bias, initial_states, *indices, final=(final_states, final_slots), options=options)
        return out[0] if packed else out

    initial_states = steady_states("causal_conv", initial_states, initial_slots, final_states)
    apply: Callable[..., tuple[Tensor, Tensor | None]] = _CausalConv.apply
    out, final = apply(x, weight, bias, initial_states, *indices, (final_states, final_slots), options)
    tie(final_states, final)
    return out[0] if packed else out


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
    _library.native.run_causal_conv_step(state, tokens, weight, bias, outs, silu, slots, positions, pad_slot, kernel)
    return forward_only("causal_conv_step", out, state, x, weight, bias)


def _forward(x: Tensor, *inputs: Tensor | None, final: tuple[Any, Any], options: tuple[Any, ...]) -> Tensor:
    out = torch.empty_like(x)
    _library.native.run_causal_conv(x, *inputs, out, *final, *options)
    return out


class _CausalConv(torch.autograd.Function):
    """Writes final states in place. Returns the output, and an alias of final states that have no slots."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        *inputs, (states, slots), ctx.options = arguments
        out = _forward(*inputs, final=(states, slots), options=ctx.options)
        ctx.save_for_backward(*inputs)
        return out, states.detach() if states is not None and slots is None else None

    @staticmethod
    def backward(ctx: Any, *douts: Tensor | None) -> Any:
        inputs = ctx.saved_tensors
        gradients = empty_gradients(*inputs[:3], inputs[3] if ctx.needs_input_grad[3] else None)
        _library.native.run_causal_conv_backward(*inputs, *douts, *gradients, *ctx.options)
        return *first_order("causal_conv", gradients, (*inputs, *douts)), None, None, None, None, None
