"""FlashMLA's calls under their own signatures."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tegula.mla import decode_entry, mla_decode, mla_schedule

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
    format = _FORMAT_OF_WIDTH.get(q.shape[-1]) if is_fp8_kvcache else "plain"
    if format is None:
        raise ValueError(f"flash_mla_with_kvcache: q must have width 576 or 512 for FP8, found {q.shape[-1]}")
    if indices is not None:
        if q.dim() != 4:
            raise ValueError(f"flash_mla_with_kvcache: q must have 4 axes, found {list(q.shape)}")
        block_table = cache_seqlens = None  # Engines pass stand-ins for these, which upstream does not read.
    schedule = _schedule(tile_scheduler_metadata, k_cache, block_table, cache_seqlens)
    return decode_entry(q, k_cache, attn_sink, extra_k_cache)(
        q, k_cache, cache_seqlens, block_table, head_dim_v, softmax_scale, causal, attn_sink, schedule, math.inf, True,
        format, None, None, indices, topk_length, extra_k_cache, extra_indices_in_kvcache, extra_topk_length,
    )  # fmt: skip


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
    format = "e5m2" if k_cache.dtype is torch.float8_e5m2 else "e4m3"
    schedule = _schedule(tile_scheduler_metadata, k_cache, block_table, cache_seqlens)
    return decode_entry(q, k_cache)(
        q, k_cache, cache_seqlens, block_table, head_dim_v, softmax_scale, causal, None, schedule, math.inf, True,
        format, descale_k, descale_q,
    )  # fmt: skip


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


def _schedule(metadata: object, cache: Tensor, table: Tensor | None, lengths: Tensor | None) -> Tensor | None:
    if not isinstance(metadata, FlashMLASchedMeta) or table is None or lengths is None:
        return None
    batch = lengths.numel()
    config = (batch, lengths.device)
    if not metadata.have_initialized or metadata.config != config:
        metadata.tile_scheduler_metadata = mla_schedule(lengths, table, cache.size(1)) if batch > 1 else None
        metadata.have_initialized, metadata.config = True, config
    return metadata.tile_scheduler_metadata
