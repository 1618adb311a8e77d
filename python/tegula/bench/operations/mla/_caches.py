"""The caches that rows read."""

import torch

from tegula.mla_cache import MlaCache


def random_cache(
    pages: int, page_size: int, format: str, width: int, device: torch.device, dtype: torch.dtype = torch.bfloat16
) -> MlaCache:
    """Normal values. A large pool repeats its first pages, which is quicker to make and no quicker to read."""
    scale = 1.0 if format in ("e4m3", "e5m2") else None
    cache = MlaCache.zeros(pages, page_size, format, width=width, dtype=dtype, scale=scale, device=device)
    first = min(pages, max(32768 // page_size, 1))
    values = torch.randn(first * page_size, width, dtype=dtype, device=device)
    cache.write(values, None, torch.arange(len(values), device=device))
    raw = cache.data.view(torch.uint8)
    while first < pages:
        raw[first : 2 * first] = raw[: min(first, pages - first)]
        first *= 2
    return cache


def token_bytes(format: str, width: int) -> int:
    return MlaCache.zeros(1, 1, format, width=width, device="meta").data.nbytes
