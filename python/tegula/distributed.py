"""Context parallelism: one sequence across the ranks of a `torch.distributed` group.

Every rank of the group makes the same calls in the same order, backward passes included.
"""

from __future__ import annotations  # A PyTorch without distributed support has no ProcessGroup.

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tegula import mla, ssd

__all__ = ["locate", "mla_decode", "shard_lengths", "ssd_scan"]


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
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    final_states: Tensor | None = None,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """`tegula.ssd_scan` of rows that are cut into one piece for each rank, in rank order. Returns this rank's piece.

    Ranks exchange one state and one total decay for each row and head. The gradients of A, D and dt_bias are this
    rank's share: sum them over the group.

    Args:
        x, dt, B, C, z, seq_idx: This rank's tokens, with a batch axis. Pieces may differ in length. With `seq_idx`,
            none is empty.
        initial_states: The states before the first token. Only rank 0 reads them.
        final_states: Gets the states after this rank's last token. On the last rank, those end the rows.
        group: By default, all ranks.
    """
    if x.dim() != 4 or (seq_idx is not None and x.shape[1] == 0):
        raise ValueError(
            "distributed.ssd_scan: x must have shape [batch, length, heads, head_dim], and with seq_idx at least one "
            f"token, found {list(x.shape)}"
        )
    rank = dist.get_rank(group)
    first = initial_states if rank == 0 else None
    options: dict[str, Any] = {"dt_bias": dt_bias, "dt_softplus": dt_softplus, "dt_limit": dt_limit, "seq_idx": seq_idx}

    # The recurrence is linear, so a piece turns the state before it into `decay * state + own`.
    own = x.new_empty((len(x), *x.shape[2:], B.shape[-1]), dtype=torch.float32)
    ssd.ssd_scan(x, dt, A, B, C, initial_states=first, final_states=own, **options)
    steps = dt.float() if dt_bias is None else dt.float() + dt_bias
    steps = (torch.nn.functional.softplus(steps) if dt_softplus else steps).clamp(*dt_limit)
    decay = (steps.sum(1) * A).exp()
    pieces = _gather(torch.cat([own.flatten(2), decay[..., None]], dim=-1), group)
    joins, unbroken = _continuity(seq_idx, len(pieces), group)

    state = pieces[:0, ..., :-1].sum(0)  # Zeros that depend on the exchange, so that rank 0 joins its backward pass.
    for earlier, piece in enumerate(pieces[:rank]):
        state = _only_in(unbroken[earlier], piece[..., -1:] * state) + piece[..., :-1]
        state = _only_in(joins[earlier], state)
    state = state.view(own.shape) if first is None else state.view(own.shape) + first
    return ssd.ssd_scan(x, dt, A, B, C, D=D, z=z, initial_states=state, final_states=final_states, **options)


def _continuity(seq_idx: Tensor | None, ranks: int, group: dist.ProcessGroup | None) -> tuple[Any, Any]:
    """For each piece and row: whether the next piece goes on with its last sequence, and whether it holds only one."""
    if seq_idx is None:
        return [None] * ranks, [None] * ranks
    single = (seq_idx == seq_idx[:, :1]).all(1).to(seq_idx.dtype)
    firsts, lasts, singles = _gather(torch.stack([seq_idx[:, 0], seq_idx[:, -1], single]), group).unbind(1)
    return lasts[:-1] == firsts[1:], singles.bool()


def _only_in(rows: Tensor | None, states: Tensor) -> Tensor:
    return states if rows is None else states.where(rows[:, None, None], 0)


def locate(positions: Tensor, *, interleave: int = 1, group: dist.ProcessGroup | None = None) -> tuple[Tensor, Tensor]:
    """Return the rank that caches each position of a request, and the position in that rank's shard.

    Blocks of `interleave` tokens are dealt to the ranks in turn.
    """
    ranks = dist.get_world_size(group)
    blocks = positions // _positive(interleave)
    return blocks % ranks, blocks // ranks * interleave + positions % interleave


def shard_lengths(lengths: Tensor, *, interleave: int = 1, group: dist.ProcessGroup | None = None) -> Tensor:
    """Return how many of each request's tokens this rank caches."""
    turn = _positive(interleave) * dist.get_world_size(group)
    return lengths // turn * interleave + (lengths % turn - dist.get_rank(group) * interleave).clamp(0, interleave)


def mla_decode(
    q: Tensor,
    cache: Any,
    lengths: Tensor,
    page_table: Tensor | None = None,
    *,
    interleave: int = 1,
    causal: bool = False,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
    group: dist.ProcessGroup | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """`tegula.mla_decode` over a cache that is sharded as `locate` says. Every rank gets the whole result.

    Args:
        q: [batch, queries, heads, width], the same on every rank.
        cache, page_table: This rank's shard.
        lengths: [batch] tokens of each whole request, the queries' own included.
        interleave: As in `locate`.
        causal, mask, sinks: As in `tegula.mla_decode`, for whole requests.
        group: By default, all ranks.
        options: Passed on, such as value_width, scale, q_rope, cache_rope, page_starts and schedule.
    """
    for name in ("query_starts", "indices", "empty_lse", "out", "lse", "max_scores"):
        if name in options:
            raise ValueError(f"distributed.mla_decode: {name} must be left out, found it given")
    if q.dim() != 4:
        raise ValueError(f"distributed.mla_decode: q must have 4 axes, found shape {list(q.shape)}")
    batch, queries = q.shape[:2]
    if mask is not None and (mask.shape != (batch, queries, queries) or mask.dtype != torch.bool):
        raise ValueError(
            f"distributed.mla_decode: mask must be {[batch, queries, queries]} booleans, "
            f"found {list(mask.shape)} in {mask.dtype}"
        )
    if causal and queries > 1:
        mask = (q.new_ones((batch, queries, queries), dtype=torch.bool) if mask is None else mask).tril()
    local = shard_lengths(lengths, interleave=interleave, group=group)
    if mask is not None:
        mask = _shard_mask(mask, lengths, local, interleave, group)

    part, part_lse = mla.mla_decode(q, cache, local, page_table, mask=mask, **options)
    out, lse = mla.merge_attention(_gather(part, group), _gather(part_lse, group))
    if sinks is not None:
        out = (out * torch.sigmoid(lse - sinks).where(lse != -math.inf, 0)[..., None]).to(out.dtype)
    return out, lse


def _shard_mask(
    mask: Tensor, lengths: Tensor, local: Tensor, interleave: int, group: dist.ProcessGroup | None
) -> Tensor:
    """Turn a mask of a request's last keys into one of as many last keys of this rank's shard."""
    count = mask.shape[-1]
    places = local[:, None] + torch.arange(-count, 0, device=mask.device)
    blocks = places // interleave * dist.get_world_size(group) + dist.get_rank(group)
    columns = (blocks * interleave + places % interleave - (lengths[:, None] - count))[:, None].expand_as(mask)
    return mask.gather(2, columns.clamp(0, count - 1)) | (columns < 0)


def _positive(interleave: int) -> int:
    if interleave < 1:
        raise ValueError(f"tegula.distributed: interleave must be positive, found {interleave}")
    return interleave


def _gather(x: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """Stack every rank's `x`."""
    stacked: Tensor = _Gather.apply(x, group)  # type: ignore[no-untyped-call]
    return stacked


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        ctx.group = group
        stacked = x.new_empty((dist.get_world_size(group), *x.shape))
        dist.all_gather_into_tensor(stacked, x[None].contiguous(), group)
        return stacked

    @staticmethod
    def backward(ctx: Any, *douts: Tensor) -> tuple[Tensor, None]:
        own = douts[0].new_empty(douts[0].shape[1:])
        dist.reduce_scatter_tensor(own[None], douts[0].contiguous(), group=ctx.group)
        return own, None
