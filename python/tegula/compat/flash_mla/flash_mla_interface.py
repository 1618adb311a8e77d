"""FlashMLA's calls under their own signatures."""

import math
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from tegula.mla import mla_decode, mla_schedule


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


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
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
    if is_fp8_kvcache:
        raise NotImplementedError("flash_mla_with_kvcache: is_fp8_kvcache must be False: tegula has no FP8 cache yet")
    sparse = (indices, extra_k_cache, extra_indices_in_kvcache, topk_length, extra_topk_length)
    if sparse.count(None) < len(sparse):
        raise NotImplementedError(
            "flash_mla_with_kvcache: indices, topk_length and the extra_* arguments must be None: "
            "tegula has no sparse attention yet"
        )
    if q.dim() != 4 or k_cache.dim() != 4:
        raise ValueError(
            f"flash_mla_with_kvcache: q and k_cache must have 4 axes, found {list(q.shape)} and {list(k_cache.shape)}"
        )
    batch, queries, heads, _ = q.shape
    lse = q.new_empty_strided((batch, queries, heads), (heads * queries, 1, queries), dtype=torch.float32)
    out, _ = mla_decode(
        q,
        k_cache,
        cache_seqlens,
        block_table,
        value_width=head_dim_v,
        scale=softmax_scale,
        causal=causal,
        sinks=attn_sink,
        schedule=_schedule(tile_scheduler_metadata, k_cache, block_table, cache_seqlens) if batch > 1 else None,
        empty_lse=math.inf,
        lse=lse,
    )
    return out, lse.mT


def _schedule(metadata: object, cache: Tensor, table: Tensor, lengths: Tensor) -> Tensor | None:
    if not isinstance(metadata, FlashMLASchedMeta):
        return None
    config = (lengths.shape, lengths.device)
    if not metadata.have_initialized or metadata.config != config:
        metadata.tile_scheduler_metadata = mla_schedule(lengths, table, cache.shape[1])
        metadata.have_initialized, metadata.config = True, config
    return metadata.tile_scheduler_metadata


def flash_mla_sparse_fwd(*args: Any, **kwargs: Any) -> NoReturn:
    """Not available. The name exists so that engines which import it still load."""
    raise NotImplementedError("flash_mla_sparse_fwd: tegula has no sparse attention yet")
