"""The definition of the cache formats, in plain PyTorch."""

import math

import torch
from torch import Tensor

from tegula.mla_cache import MlaCache

_FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_V4_ROW, _V4_SCALES = 576, 8


def dequantize(cache: Tensor | MlaCache, pages: Tensor, tokens: Tensor) -> Tensor:
    """Return the float64 rows of some tokens of some pages: [key, KV head, column]."""
    if isinstance(cache, Tensor):
        cache = MlaCache(cache)
    if cache.format == "plain":
        return cache.data[pages, tokens].double()
    data = cache.data.view(torch.uint8)
    if cache.format in _FP8:
        values = data[pages, tokens].view(_FP8[cache.format]).double()
        return values if cache.scale is None else values * cache.scale.double().reshape(())

    if cache.format == "deepseek_v4":
        rows, exponents = (block[pages, tokens] for block in _v4_blocks(data))
        codes, rope = rows[..., :448].view(torch.float8_e4m3fn), rows[..., 448:]
        scales = torch.exp2(exponents[..., :7].double() - 127).masked_fill(exponents[..., :7] == 255, math.nan)
    elif cache.format == "int4":
        packed, scale_bytes, rope = data[pages, tokens].split([256, 32, 128], -1)
        codes = (torch.stack([packed & 15, packed >> 4], -1).flatten(-2).int() ^ 8) - 8
        scales = scale_bytes.view(torch.bfloat16)
    else:
        code_bytes, scale_bytes, rope = data[pages, tokens].split([512, 16, 128], -1)
        codes = code_bytes.view(torch.int8 if cache.format == "int8" else torch.float8_e4m3fn)
        scales = scale_bytes.view(torch.float32)
    coded = codes.double().unflatten(-1, (scales.shape[-1], -1)) * scales.double()[..., None]
    return torch.cat([coded.flatten(-2), rope.view(torch.bfloat16).double()], -1)


def quantize(values: Tensor, format: str, scale: Tensor | None = None) -> MlaCache:
    """Return the cache that `MlaCache.write` makes of [pages, page_size, kv_heads, width] values."""
    if format == "plain":
        return MlaCache(values)
    if format in _FP8:
        scaled = values.float() if scale is None else values.float() / scale
        return MlaCache(_fp8(scaled.masked_fill(values.isinf(), math.nan), _FP8[format]), format, scale)

    pages, page_size, kv_heads, _ = values.shape
    cache = MlaCache.zeros(pages, page_size, format, kv_heads=kv_heads, device=values.device)
    group = {"deepseek_v4": 64, "int4": 32}.get(format, 128)
    groups = values[..., :-64].float().unflatten(-1, (-1, group))
    scales = _scales(groups, format)
    scaled = (groups / scales.float().masked_fill(scales == 0, 1)[..., None]).flatten(-2)
    rope = values[..., -64:].bfloat16()
    if format == "deepseek_v4":
        rows, exponents = _v4_blocks(cache.data)
        rows.copy_(_join(_fp8(scaled, torch.float8_e4m3fn), rope))
        exponents[..., :7] = (scales.view(torch.int32) >> 23 & 255).byte()
    elif format == "deepseek_v32":
        cache.data.copy_(_join(_fp8(scaled, torch.float8_e4m3fn), scales, rope))
    elif format == "int8":
        cache.data.copy_(_join(scaled.nan_to_num(0).round().to(torch.int8), scales, rope))
    else:
        nibbles = (scaled.nan_to_num(0).round().clamp(-8, 7).int() & 15).byte()
        cache.data.copy_(_join(nibbles[..., ::2] | nibbles[..., 1::2] << 4, scales, rope))
    return cache


def _scales(groups: Tensor, format: str) -> Tensor:
    largest = groups.abs().amax(-1)
    most = {"int8": 127, "int4": 8}.get(format, 448)
    scales = (largest.double() / most).float().clamp(min=2.0**-126)
    if format == "deepseek_v4":
        scales = torch.exp2(scales.double().log2().ceil()).float()
    if format == "int4":
        scales = torch.where(groups.amin(-1) == -largest, scales, -scales).bfloat16()
    return scales.masked_fill(largest == 0, 0).masked_fill(~largest.isfinite(), math.nan)


def _fp8(values: Tensor, dtype: torch.dtype) -> Tensor:
    most = torch.finfo(dtype).max
    return values.clamp(-most, most).to(dtype)


def _join(*parts: Tensor) -> Tensor:
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts], -1)


def _v4_blocks(data: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the rows and of the scales, each [page, token, 1, byte]."""
    page_size, pages = data.shape[1], data.flatten(1)
    rows, scales = pages[:, : page_size * _V4_ROW], pages[:, page_size * _V4_ROW :]
    return rows.unflatten(1, (page_size, 1, _V4_ROW)), scales.unflatten(1, (page_size, 1, _V4_SCALES))
