"""The Mamba-2 recurrence in float64, one token at a time. It shares nothing with the kernels.

Autograd through the scan defines its gradients.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tegula.reference._sequences import pieces, state_of


def _step_sizes(dt: Tensor, dt_bias: Tensor | None, dt_softplus: bool) -> Tensor:
    steps = dt.double() if dt_bias is None else dt.double() + dt_bias.double()
    return torch.logaddexp(steps, torch.zeros_like(steps)) if dt_softplus else steps


def _skip_and_gate(y: Tensor, x: Tensor, D: Tensor | None, z: Tensor | None) -> Tensor:
    if D is not None:
        y = y + (D if D.dim() > 1 else D[:, None]).double() * x.double()
    return y if z is None else y * z.double() * torch.sigmoid(z.double())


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
) -> Tensor:
    """What `tegula.ssd_scan` computes. The output is float64; the states that it writes may be float64 too."""
    length, heads, head_dim = x.shape[-3:]
    groups, size = B.shape[-2:]
    batch = math.prod(x.shape[:-3])
    steps = _step_sizes(dt, dt_bias, dt_softplus).clamp(*dt_limit)

    # A token of a group is one matrix, whose rows are the group's heads and channels.
    tokens_in_all, rows = batch * length, heads // groups * head_dim
    decays = (
        torch.exp(steps * A.double()).repeat_interleave(head_dim, -1).reshape(tokens_in_all, groups, rows, 1).unbind()
    )
    inputs = (steps[..., None] * x.double()).reshape(tokens_in_all, groups, rows, 1).unbind()
    B_rows = B.double().reshape(tokens_in_all, groups, 1, size).unbind()
    C_columns = C.double().reshape(tokens_in_all, groups, size, 1).unbind()
    y = []

    saves: dict[int, list[Tensor]] = {}
    for entry, position in enumerate([] if save_positions is None else save_positions.tolist()):
        if (target := state_of(saved_states, saved_slots, entry, pad_slot)) is not None:
            saves.setdefault(position, []).append(target)

    for row, begin, end, first, last, _ in pieces(batch, length, cu_seqlens, seq_idx, initial_slots, final_slots):
        state = steps.new_zeros(groups, rows, size)
        if (source := state_of(initial_states, initial_slots, first, pad_slot)) is not None:
            state = state + source.reshape(state.shape)
        for token in range(row * length + begin, row * length + end):
            state = (state * decays[token]).addcmul_(inputs[token], B_rows[token])
            y.append(state @ C_columns[token])
            for target in saves.get(token, ()):
                target.copy_(state.view(target.shape))
        if (target := state_of(final_states, final_slots, last, pad_slot)) is not None:
            target.copy_(state.view(target.shape))
    return _skip_and_gate(torch.stack(y).view(x.shape) if y else x.double(), x, D, z)


@torch.no_grad()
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
) -> Tensor:
    """What `tegula.ssd_step` computes. The output is float64; `state` may be float64 too."""
    # Mamba-1 is one head in one group.
    pool = state if state.dim() == 4 else state[:, None]
    _, heads, head_dim, size = pool.shape
    batch, tokens = len(x), x.shape[1] if x.dim() == state.dim() else 1

    def by_channel(tensor: Tensor, *leading: int) -> Tensor:
        return tensor.double().reshape(*leading, heads, -1)

    def by_head(tensor: Tensor) -> Tensor:
        grouped = tensor.double().reshape(batch, tokens, -1, 1, size)
        return grouped.repeat_interleave(heads // grouped.shape[2], dim=2)

    bias = None if dt_bias is None else by_channel(dt_bias)
    steps = _step_sizes(by_channel(dt, batch, tokens), bias, dt_softplus).clamp(*dt_limit)[..., None]
    rates = A.double().reshape((heads, 1, 1) if A.dim() == 1 else (heads, head_dim, size))
    inputs, B, C = by_channel(x, batch, tokens), by_head(B), by_head(C)
    y = torch.zeros_like(inputs)
    is_padding = torch.zeros(batch, 1, 1, 1, dtype=torch.bool, device=x.device)

    for row in range(batch):
        source = state_of(pool, slots, row, pad_slot)
        targets: list[Tensor | None] = [None] * tokens
        if write_slots is not None and write_slots.dim() == 2:
            targets = [state_of(pool, write_slots[row], token, pad_slot) for token in range(tokens)]
        else:
            targets[-1] = state_of(pool, slots if write_slots is None else write_slots, row, pad_slot)
        is_padding[row] = all(slot is None for slot in [source, *targets])
        current = 0.0 if source is None else source.double()
        for token, target in enumerate(targets):
            step = steps[row, token]
            current = torch.exp(step * rates) * current + step * inputs[row, token, ..., None] * B[row, token]
            y[row, token] = (current * C[row, token]).sum(-1)
            if target is not None:
                target.copy_(current)

    y = _skip_and_gate(y, inputs, None if D is None else by_channel(D), None if z is None else z.reshape(y.shape))
    return y.masked_fill(is_padding, 0).view(x.shape)
