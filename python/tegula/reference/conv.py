"""The causal convolution in float64, one sequence at a time. Autograd through it defines the gradients."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional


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
    for row, begin, end, entry in _sequences(x, cu_seqlens, seq_idx):
        before = out.new_zeros(x.shape[2], history)
        if initial is not None:
            by_row = row if begin == 0 else -1
            slot = _slot(initial, initial_slots, entry, entry if seq_idx is None else by_row, pad_slot)
            before = before if slot is None else initial[slot]
        inputs = torch.cat([before, x[row, begin:end].T.double()], dim=1)
        out[row, begin:end] = _filter(inputs, weight, bias, silu)
        if final_states is not None:
            by_row = row if end == x.shape[1] else -1
            slot = _slot(final_states, final_slots, entry, entry if seq_idx is None else by_row, pad_slot)
            if slot is not None:
                final_states[slot] = inputs[:, -history:]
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
        slot = _slot(state, slots, row, row, pad_slot)
        if slot is not None:
            turn, next_turn = (0, 0) if positions is None else (int(positions[row]), int(positions[row]) + tokens)
            inputs = torch.cat([state[slot].roll(-turn, 1).double(), x[row].T.double()], dim=1)
            out[row] = _filter(inputs[:, size - (weight.shape[1] - 1) :], weight, bias, silu)
            state[slot] = inputs[:, -size:].roll(next_turn, 1)
    return out


def _filter(inputs: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    """From [channels, width - 1 + tokens] to [tokens, channels]."""
    tokens = inputs.shape[1] - (weight.shape[1] - 1)
    out = torch.stack([inputs[:, k : k + tokens].T * tap for k, tap in enumerate(weight.double().T)]).sum(0)
    if bias is not None:
        out = out + bias.double()
    return functional.silu(out) if silu else out


def _sequences(x: Tensor, cu_seqlens: Tensor | None, seq_idx: Tensor | None) -> Iterator[tuple[int, int, int, int]]:
    """Give each sequence's row, first token, end, and entry in a list of slots."""
    if cu_seqlens is not None:
        for entry, (begin, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
            yield 0, begin, end, entry
    elif seq_idx is None:
        yield from ((row, 0, x.shape[1], row) for row in range(len(x)))
    else:
        for row, labels in enumerate(seq_idx.tolist()):
            end = 0
            for label, run in itertools.groupby(labels):
                begin, end = end, end + len(list(run))
                yield row, begin, end, label


def _slot(states: Tensor, slots: Tensor | None, entry: int, unslotted: int, pad_slot: int) -> int | None:
    if slots is None:
        return unslotted if unslotted >= 0 else None
    slot = int(slots[entry]) if 0 <= entry < len(slots) else -1
    return slot if 0 <= slot < len(states) and slot != pad_slot else None
