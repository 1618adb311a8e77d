"""The definition of MLA decode, in plain PyTorch and float64."""

import math

import torch
from torch import Tensor


def mla_decode(
    q: Tensor,
    cache: Tensor,
    lengths: Tensor,
    page_table: Tensor | None = None,
    *,
    value_width: int | None = None,
    scale: float | None = None,
    causal: bool = False,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
    q_rope: Tensor | None = None,
    cache_rope: Tensor | None = None,
    page_starts: Tensor | None = None,
    query_starts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute what `tegula.mla_decode` does, one request at a time."""
    if value_width is None:
        value_width = (cache if q_rope is None else q).shape[-1]
    q = (q if q_rope is None else torch.cat([q, q_rope], -1)).double()
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    out = q.new_zeros((*q.shape[:-1], value_width))
    lse = q.new_full(q.shape[:-1], -math.inf)

    for request, length in enumerate(lengths.tolist()):
        own = request if query_starts is None else slice(*query_starts[request : request + 2].tolist())
        positions = torch.arange(length, device=q.device)
        entries, slots = positions // cache.shape[1], positions % cache.shape[1]
        if page_table is None:
            pages = entries + request
        else:
            pages = page_table[request, entries] if page_starts is None else page_table[page_starts[request] + entries]
        keys = torch.cat([part[pages, slots] for part in (cache, cache_rope) if part is not None], -1).double()

        queries = q[own].unflatten(1, (cache.shape[2], -1))  # [query, KV head, head of its group, column]
        visible = _visible(len(queries), positions, causal, None if mask is None else mask[own])
        scores = torch.einsum("qkgd,tkd->qkgt", queries, keys) * scale
        scores = scores.masked_fill(~visible[:, None, None], -math.inf)
        weights = scores.softmax(-1).masked_fill(~visible[:, None, None], 0)
        out[own] = torch.einsum("qkgt,tkd->qkgd", weights, keys[..., :value_width]).flatten(1, 2)
        lse[own] = scores.logsumexp(-1).flatten(1, 2)

    if sinks is not None:
        out *= torch.sigmoid(lse - sinks).masked_fill(lse == -math.inf, 0)[..., None]
    return out, lse


def _visible(queries: int, positions: Tensor, causal: bool, mask: Tensor | None) -> Tensor:
    """[query, key] booleans."""
    new_key = positions - (len(positions) - queries)
    visible = positions.new_ones((queries, len(positions)), dtype=torch.bool)
    if causal:
        visible &= new_key <= torch.arange(queries, device=positions.device)[:, None]
    if mask is not None:
        visible &= (new_key < 0) | mask[:, new_key.clamp(min=0)].bool()
    return visible
