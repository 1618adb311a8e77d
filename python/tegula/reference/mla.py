"""The definition of MLA decode, in plain PyTorch and float64."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tegula.mla_cache import MlaCache
from tegula.reference.mla_cache import dequantize

_Keys = Iterator[tuple[Any, Tensor]]
"""For each request: the index of its queries in q, and its keys, [key, KV head, column]."""


def mla_decode(
    q: Tensor,
    cache: Tensor | MlaCache,
    lengths: Tensor | None = None,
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
    indices: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_cache: Tensor | MlaCache | None = None,
    extra_indices: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    q_scale: Tensor | None = None,
    max_scores: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute what `tegula.mla_decode` does, one request at a time."""
    first = _pool(cache)
    parts = [first] if cache_rope is None else [first, replace(first, data=cache_rope)]
    value_width = value_width or first.value_width or (first.data if q_rope is None else q).shape[-1]
    q = q.double() if q_rope is None else torch.cat([q.double(), q_rope.double()], -1)
    scale = (q.shape[-1] ** -0.5 if scale is None else scale) * (1 if q_scale is None else q_scale.item())
    out = q.new_zeros((*q.shape[:-1], value_width))
    lse, top = q.new_full((2, *q.shape[:-1]), -math.inf)

    if indices is None:
        assert lengths is not None
        requests = _dense_keys(parts, lengths, page_table, page_starts, query_starts)
    else:
        requests = _listed_keys(parts, indices, topk_length)
    if extra_cache is not None and extra_indices is not None:
        both = zip(requests, _listed_keys([_pool(extra_cache)], extra_indices, extra_topk_length), strict=True)
        requests = ((own, torch.cat([keys, more])) for (own, keys), (_, more) in both)

    for own, keys in requests:
        queries = q[own].unflatten(1, (keys.shape[1], -1))  # [query, KV head, head of its group, column]
        positions = torch.arange(len(keys), device=q.device)
        visible = _visible(len(queries), positions, causal, None if mask is None else mask[own])
        scores = torch.einsum("qkgd,tkd->qkgt", queries, keys) * scale
        scores = scores.masked_fill(~visible[:, None, None], -math.inf)
        weights = scores.softmax(-1).masked_fill(~visible[:, None, None], 0)
        out[own] = torch.einsum("qkgt,tkd->qkgd", weights, keys[..., :value_width]).flatten(1, 2)
        lse[own] = scores.logsumexp(-1).flatten(1, 2)
        if len(keys) > 0:
            top[own] = scores.amax(-1).flatten(1, 2)

    if sinks is not None:
        out *= torch.sigmoid(lse - sinks).masked_fill(lse == -math.inf, 0)[..., None]
    if max_scores is not None:
        max_scores.copy_(top)
    return out, lse


def _pool(cache: Tensor | MlaCache) -> MlaCache:
    return cache if isinstance(cache, MlaCache) else MlaCache(cache)


def _rows(parts: list[MlaCache], pages: Tensor, tokens: Tensor) -> Tensor:
    return torch.cat([dequantize(part, pages, tokens) for part in parts], -1)


def _dense_keys(
    parts: list[MlaCache], lengths: Tensor, table: Tensor | None, page_starts: Tensor | None, starts: Tensor | None
) -> _Keys:
    page_size = parts[0].data.shape[1]
    for request, length in enumerate(lengths.tolist()):
        positions = torch.arange(length, device=lengths.device)
        entries = positions // page_size
        if table is None:
            pages = entries + request
        else:
            pages = table[request, entries] if page_starts is None else table[page_starts[request] + entries]
        own = request if starts is None else slice(*starts[request : request + 2].tolist())
        yield own, _rows(parts, pages, positions % page_size)


def _listed_keys(parts: list[MlaCache], indices: Tensor, lengths: Tensor | None) -> _Keys:
    pages, page_size = parts[0].data.shape[:2]
    for request, lists in enumerate(indices):
        count = None if lengths is None else max(int(lengths[request]), 0)
        for query, listed in enumerate(torch.atleast_2d(lists)[:, :count].long()):
            slots = listed[(listed >= 0) & (listed < pages * page_size)]
            own = slice(request, request + 1) if indices.dim() == 2 else (request, slice(query, query + 1))
            yield own, _rows(parts, slots // page_size, slots % page_size)


def _visible(queries: int, positions: Tensor, causal: bool, mask: Tensor | None) -> Tensor:
    """[query, key] booleans."""
    new_key = positions - (len(positions) - queries)
    visible = positions.new_ones((queries, len(positions)), dtype=torch.bool)
    if causal:
        visible &= new_key <= torch.arange(queries, device=positions.device)[:, None]
    if mask is not None:
        visible &= (new_key < 0) | mask[:, new_key.clamp(min=0)].bool()
    return visible
