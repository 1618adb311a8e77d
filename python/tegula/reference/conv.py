"""The causal convolution in float64, one sequence at a time. Autograd through it defines the gradients."""

import torch
from torch import Tensor
from torch.nn import functional

from tegula.reference._sequences import pieces, state_of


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
) -> Tensor:
    """Define `tegula.causal_conv`, for x with a batch axis. `final_states` is written in place."""
    out = torch.zeros_like(x, dtype=torch.float64)
    initial = None if initial_states is None else initial_states.to(torch.float64, copy=True)
    history = weight.shape[1] - 1
    sequences = pieces(len(x), x.shape[1], cu_seqlens, seq_idx, initial_slots, final_slots)
    for row, begin, end, first, last, _ in (piece for piece in sequences if piece.is_listed):
        before = state_of(initial, initial_slots, first, pad_slot)
        before = out.new_zeros(x.shape[2], history) if before is None else before
        inputs = torch.cat([before, x[row, begin:end].T.double()], dim=1)
        out[row, begin:end] = _filter(inputs, weight, bias, silu)
        if (target := state_of(final_states, final_slots, last, pad_slot)) is not None:
            target.copy_(inputs[:, -history:])
    return out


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
) -> Tensor:
    """Define `tegula.causal_conv_step`, for x with a tokens axis. `state` changes in place."""
    out = torch.zeros_like(x, dtype=torch.float64)
    size, tokens = state.shape[2], x.shape[1]
    for row in range(len(x)):
        if (own := state_of(state, slots, row, pad_slot)) is not None:
            turn, next_turn = (0, 0) if positions is None else (int(positions[row]), int(positions[row]) + tokens)
            inputs = torch.cat([own.roll(-turn, 1).double(), x[row].T.double()], dim=1)
            out[row] = _filter(inputs[:, size - (weight.shape[1] - 1) :], weight, bias, silu)
            own.copy_(inputs[:, -size:].roll(next_turn, 1))
    return out


def _filter(inputs: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    """From [channels, width - 1 + tokens] to [tokens, channels]."""
    tokens = inputs.shape[1] - (weight.shape[1] - 1)
    out = torch.stack([inputs[:, k : k + tokens].T * tap for k, tap in enumerate(weight.double().T)]).sum(0)
    if bias is not None:
        out = out + bias.double()
    return functional.silu(out) if silu else out
