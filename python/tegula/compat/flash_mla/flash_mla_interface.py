"""FlashMLA's calls under their own signatures."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tegula.mla import mla_decode, mla_schedule
from tegula.mla_cache import MlaCache

_FORMAT_OF_WIDTH = {576: "deepseek_v32", 512: "deepseek_v4"}


@dataclass
class FlashMLASchedMeta:
    """Holds the schedule that the first call makes. Lengths, pages and shapes may all change under it."""

    have_initialized: bool = False
    config: object = None
    """What the schedule was made for."""
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None
    """Always None: the work is split anew in each call."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """Return the `tile_scheduler_metadata` and `num_splits` for one step. The arguments are ignored."""
    return FlashMLASchedMeta(), None


get_mla_metadata_dense_fp8 = get_mla_decoding_metadata_dense_fp8 = get_mla_metadata


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | None,
    num_splits: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return out [batch, queries, heads, head_dim_v] and lse [batch, heads, queries]: +inf for an empty row."""
    lse = _new_lse("flash_mla_with_kvcache", q, k_cache)
    cache: Tensor | MlaCache = k_cache
    extra: Tensor | MlaCache | None = extra_k_cache
    if is_fp8_kvcache:
        format = _FORMAT_OF_WIDTH.get(q.shape[-1])
        if format is None:
            raise ValueError(f"flash_mla_with_kvcache: q must have width 576 or 512 for FP8, found {q.shape[-1]}")
        cache = MlaCache(k_cache, format)
        extra = None if extra_k_cache is None else MlaCache(extra_k_cache, format)
    if indices is not None:  # Engines pass stand-ins for these, which upstream does not read.
        block_table = cache_seqlens = None
    out, _ = mla_decode(
        q,
        cache,
        cache_seqlens,
        block_table,
        value_width=head_dim_v,
        scale=softmax_scale,
        causal=causal,
        sinks=attn_sink,
        indices=indices,
        topk_length=topk_length,
        extra_cache=extra,
        extra_indices=extra_indices_in_kvcache,
        extra_topk_length=extra_topk_length,
        schedule=_schedule(tile_scheduler_metadata, k_cache, block_table, cache_seqlens),
        empty_lse=math.inf,
        lse=lse,
    )
    return out, lse.mT


def flash_mla_with_kvcache_fp8(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | None,
    num_splits: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The forks' call for an e4m3 or e5m2 cache. It returns what `flash_mla_with_kvcache` does."""
    lse = _new_lse("flash_mla_with_kvcache_fp8", q, k_cache)
    out, _ = mla_decode(
        q,
        MlaCache(k_cache, "e5m2" if k_cache.dtype is torch.float8_e5m2 else "e4m3", descale_k),
        cache_seqlens,
        block_table,
        value_width=head_dim_v,
        scale=softmax_scale,
        causal=causal,
        q_scale=descale_q,
        schedule=_schedule(tile_scheduler_metadata, k_cache, block_table, cache_seqlens),
        empty_lse=math.inf,
        lse=lse,
    )
    return out, lse.mT


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return out [tokens, heads, d_v], and max_logits and lse [tokens, heads]: -inf and +inf for an empty row."""
    if q.dim() != 3 or kv.dim() != 3 or indices.dim() != 3 or indices.shape[1] != 1:
        raise ValueError(
            "flash_mla_sparse_fwd: q, kv and indices must have shapes [tokens, heads, width], [keys, 1, width] and "
            f"[tokens, 1, topk], found {list(q.shape)}, {list(kv.shape)} and {list(indices.shape)}"
        )
    max_logits = q.new_empty(q.shape[:2], dtype=torch.float32)
    out, lse = mla_decode(
        q,
        kv[None],
        value_width=d_v,
        scale=sm_scale,
        sinks=attn_sink,
        indices=indices[:, 0],
        topk_length=topk_length,
        empty_lse=math.inf,
        max_scores=max_logits,
    )
    return out, max_logits, lse


def _new_lse(name: str, q: Tensor, cache: Tensor) -> Tensor:
    """[batch, queries, heads], whose transpose is contiguous."""
    if q.dim() != 4 or cache.dim() != 4:
        raise ValueError(f"{name}: q and k_cache must have 4 axes, found {list(q.shape)} and {list(cache.shape)}")
    batch, queries, heads, _ = q.shape
    return q.new_empty_strided((batch, queries, heads), (heads * queries, 1, queries), dtype=torch.float32)


def _schedule(metadata: object, cache: Tensor, table: Tensor | None, lengths: Tensor | None) -> Tensor | None:
    if not isinstance(metadata, FlashMLASchedMeta) or table is None or lengths is None or lengths.numel() < 2:
        return None
    config = (lengths.shape, lengths.device)
    if not metadata.have_initialized or metadata.config != config:
        metadata.tile_scheduler_metadata = mla_schedule(lengths, table, cache.shape[1])
        metadata.have_initialized, metadata.config = True, config
    return metadata.tile_scheduler_metadata
