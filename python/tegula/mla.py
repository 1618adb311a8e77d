"""Multi-head latent attention over a paged cache."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled, is_grad_enabled

from tegula._library import native_for
from tegula._mla_results import new_results
from tegula._operator import is_intercepted, mark_written, operator
from tegula.mla_cache import MlaCache

_SCHEDULE_COLUMNS = 6
_KEPT, _FRESH, _MEASURED = range(3)
"""What a decode does about a workspace that it was not given."""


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
    schedule: Tensor | None = None,
    batch_invariant: bool = False,
    empty_lse: float = -math.inf,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    max_scores: Tensor | None = None,
    workspace: Tensor | None = None,
    kernel: str | None = None,
    _measure: bool = False,
) -> tuple[Tensor, Tensor]:
    """Attend to a latent cache, and return the output and the natural log-sum-exp of the scores.

    A cached token's whole row is its key. The leading `value_width` columns, the latent part, are also its value.

    Args:
        q: [batch, queries, heads, width], in bfloat16 or float16. An e4m3 cache also takes e4m3 queries, and then
            the output is bfloat16.
        cache: [pages, page_size, kv_heads, width], or an `MlaCache` in any format.
        lengths: [batch] cached tokens, the queries' own included. A sparse call has `indices` instead.
        page_table: [batch, max_pages]; with `page_starts`, [entries]. Without it, request i has page i alone.
        value_width: Needed unless `q_rope`, `cache_rope`, `out` or the format shows it.
        scale: Of the scores; width ** -0.5 by default.
        causal: Query i of n sees the keys up to length - n + i.
        mask: [batch, queries, queries] booleans: which of the last n keys each query sees.
        sinks: [heads] float32. The output is multiplied by sigmoid(lse - sink).
        q_rope: The RoPE part of the queries, if `q` holds only the latent part.
        cache_rope: Likewise for the cache.
        page_starts: [batch + 1] starts of each request's entries in a flat `page_table`.
        query_starts: [batch + 1] starts of ragged queries. One axis of tokens then replaces [batch, queries].
        indices: [batch, queries, topk] slots, each page * page_size + token: the keys of each query. Slots outside
            the pool are ignored. One axis of tokens may replace [batch, queries] in every tensor.
        topk_length: [batch], or [tokens]: only so many leading indices count.
        extra_cache: A second pool in the same format, whose keys fall under the same softmax.
        extra_indices: Like `indices`, for the second pool.
        extra_topk_length: Likewise.
        q_scale: One float32, by which the queries are multiplied.
        schedule: From `mla_schedule`, so that shared prefixes are read once. A stale one only costs time.
        batch_invariant: Make the bits of a request's result independent of the other requests.
        empty_lse: The log-sum-exp of a row that sees no key. Its output is zeros.
        out: Where to write the output, [batch, queries, heads, value_width].
        lse: Where to write the log-sum-exp, [batch, queries, heads] in float32.
        max_scores: If given, it gets each row's largest score. Like `lse`.
        workspace: Scratch memory of at least `mla_decode_workspace` bytes. PyTorch allocates it by default.
        kernel: Forces one of `tegula.kernels()`.
    """
    format, cache_scale = "plain", None
    if extra_cache is not None:
        extra_cache = _second_pool(cache, extra_cache)
    if isinstance(cache, MlaCache):
        if value_width is None:
            value_width = cache.value_width
        format, cache_scale, cache = cache.format, cache.scale, cache.data
    run = _measure_decode if _measure else decode_entry(q, cache, sinks, extra_cache, q_rope, cache_rope)
    # Python is much slower to pass more than 30 arguments.
    results = run(
        q, cache, lengths, page_table, value_width, scale, causal, sinks, schedule, empty_lse, False, format,
        cache_scale, q_scale, indices, topk_length, extra_cache, extra_indices, extra_topk_length, max_scores, mask,
        q_rope, cache_rope, page_starts, query_starts, batch_invariant, out, lse, workspace, kernel,
    )  # fmt: skip
    if run is _mla_decode and (out is not None or lse is not None or max_scores is not None):
        mark_written([x for x in (out, lse, max_scores) if x is not None])
    return results


def _mla_decode(
    q: Tensor,
    cache: Tensor,
    lengths: Tensor | None,
    page_table: Tensor | None,
    value_width: int | None,
    scale: float | None,
    causal: bool,
    sinks: Tensor | None,
    schedule: Tensor | None,
    empty_lse: float,
    heads_first: bool,
    format: str,
    cache_scale: Tensor | None = None,
    q_scale: Tensor | None = None,
    indices: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_cache: Tensor | None = None,
    extra_indices: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    max_scores: Tensor | None = None,
    mask: Tensor | None = None,
    q_rope: Tensor | None = None,
    cache_rope: Tensor | None = None,
    page_starts: Tensor | None = None,
    query_starts: Tensor | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    workspace: Tensor | None = None,
    kernel: str | None = None,
    _scratch: int = _KEPT,
) -> tuple[Tensor, Tensor]:
    """`mla_decode` on bare tensors. With `heads_first`, lse has its last two axes exchanged."""
    if out is None:
        if type(value_width) is not int or value_width < 1:
            value_width = _value_width(value_width, q, cache, q_rope, cache_rope)
        out, lse = new_results(q, value_width, lse, heads_first)
    elif value_width is not None and out.shape[-1:] != (value_width,):
        raise ValueError(f"mla_decode: out must have value_width={value_width} columns, found shape {list(out.shape)}")
    elif lse is None:
        lse = out.new_empty(out.shape[:-1], dtype=torch.float32)
    size = native_for(q).mla_decode(
        q, cache, lengths, out, lse, page_table, page_starts, query_starts, q_rope, cache_rope, causal, mask, sinks,
        scale, empty_lse, schedule, batch_invariant, format, cache_scale, q_scale, indices, topk_length, extra_cache,
        extra_indices, extra_topk_length, max_scores, workspace, kernel, heads_first, _scratch,
    )  # fmt: skip
    return size if _scratch == _MEASURED else (out, lse)


_measure_decode = functools.partial(_mla_decode, _scratch=_MEASURED)
_decode_operator = operator(
    outputs=["out", "lse"],
    writes=["max_scores", "workspace"],
    same_dtype=["q", "q_rope", "cache"],
    private={"_scratch": _FRESH},  # A compiler accounts for all memory, so its operators may keep none.
)(_mla_decode)


def decode_entry(*floating: Tensor | None) -> Callable[..., tuple[Tensor, Tensor]]:
    """`_mla_decode` or its operator, which would spend a tenth of a call's time looking at every argument."""
    if is_intercepted(floating[0]) or _is_any_autocast_enabled():
        return _decode_operator
    if is_grad_enabled():
        for x in floating:
            if x is not None and getattr(x, "requires_grad", False):
                return _decode_operator
    return _mla_decode


def _second_pool(first: Tensor | MlaCache, second: Tensor | MlaCache) -> Tensor:
    one, other = (pool if isinstance(pool, MlaCache) else MlaCache(pool) for pool in (first, second))
    if one.format != other.format:
        raise ValueError(f"mla_decode: extra_cache must have cache's format {one.format}, found {other.format}")
    if one.scale is not other.scale:
        raise ValueError("mla_decode: extra_cache must have the very tensor that is cache's scale, found another")
    return other.data


def _value_width(given: int | None, q: Tensor, cache: Tensor, q_rope: Tensor | None, cache_rope: Tensor | None) -> int:
    if given is not None and given > 0:
        return int(given)
    if given is None and (q_rope is not None or cache_rope is not None):
        return (cache if q_rope is None else q).size(-1)
    raise ValueError(f"mla_decode: value_width must be the positive width of the latent part, found {given}")


def mla_decode_workspace(*arguments: Any, **options: Any) -> int:
    """Return the bytes of workspace that `mla_decode` needs for the same arguments. Only their layouts matter."""
    size: Any = mla_decode(*arguments, **options, _measure=True)
    if size is None:
        raise ValueError("mla_decode_workspace: q must be on the device of the call, found a fake or meta tensor")
    return int(size)


@operator(outputs=["out"])
def mla_schedule(
    lengths: Tensor, page_table: Tensor, page_size: int, *, page_starts: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """Find the requests that begin with the same pages, on the device. One schedule serves every layer of a step."""
    if out is None and isinstance(lengths, Tensor):
        out = lengths.new_empty((lengths.numel(), _SCHEDULE_COLUMNS), dtype=torch.int32)
    native_for(lengths).mla_schedule(lengths, page_table, page_size, page_starts, out)
    assert out is not None
    return out


def merge_attention(
    outs: Sequence[Tensor] | Tensor,
    lses: Sequence[Tensor] | Tensor,
    *,
    out: Tensor | None = None,
    lse: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Join attention over disjoint sets of keys, and return the output and log-sum-exp over all of them.

    Args:
        outs: Up to 32 parts, in a sequence or stacked. Each is [batch, queries, heads, width] or
            [tokens, heads, width].
        lses: Their natural log-sum-exps, in float32. An infinite one, of either sign, marks an empty row.
        out: Where to write the output.
        lse: Where to write the log-sum-exp.
    """
    outs, lses = list(outs), list(lses)
    if not outs or not isinstance(outs[0], Tensor):
        raise ValueError(f"merge_attention: outs must hold at least one tensor, found {outs[:1]}")
    return _merge_attention(outs, lses, out, lse)


@operator(outputs=["out", "lse"])
def _merge_attention(
    outs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor | None = None, lse: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    first = outs[0]
    merged = (
        first.new_empty(first.shape) if out is None else out,
        first.new_empty(first.shape[:-1], dtype=torch.float32) if lse is None else lse,
    )
    native_for(first).merge_attention(outs, lses, *merged)
    return merged
