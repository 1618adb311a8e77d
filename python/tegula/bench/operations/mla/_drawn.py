"""Rows drawn at random: decodes, the cache's writer and reader, and merges."""

import functools

import torch
from torch import Tensor

from tegula.bench import Call, Dice, Row, Work
from tegula.bench.operations.mla._caches import random_cache, token_bytes
from tegula.bench.operations.mla._dense import Shape
from tegula.bench.operations.mla._sparse import SparseShape
from tegula.mla import merge_attention
from tegula.mla_cache import MlaCache


def _transfer_row(device: torch.device, format: str, tokens: int, writes: bool) -> Row:
    width = 512 if format == "deepseek_v4" else 576

    def inputs() -> tuple[MlaCache, Tensor, Tensor]:
        cache = random_cache(tokens // 32 + 1, 64, format, width, device)
        values = torch.randn(tokens, width, dtype=torch.bfloat16, device=device)
        return cache, values, torch.randperm(64 * len(cache.data), device=device)[:tokens]

    def prepare(made: tuple[MlaCache, Tensor, Tensor]) -> Call:
        cache, values, slots = made
        return functools.partial(cache.write, values, None, slots) if writes else functools.partial(cache.gather, slots)

    sizes = (2 * tokens * width, tokens * token_bytes(format, width))
    name = f"{'write' if writes else 'gather'} {format} {tokens}"
    return Row(name, Work(*sizes) if writes else Work(sizes[1], sizes[0]), inputs, prepare)


def _merge_row(device: torch.device, parts: int, tokens: int, heads: int) -> Row:
    def inputs() -> tuple[Tensor, Tensor]:
        lses = torch.randn(parts, tokens, heads, device=device)
        return torch.randn(*lses.shape, 512, dtype=torch.bfloat16, device=device), lses

    size = tokens * heads * (2 * 512 + 4)
    name = f"merge {parts} of {tokens}x{heads}"
    return Row(name, Work(parts * size, size), inputs, lambda made: functools.partial(merge_attention, *made))


def draw(device: torch.device, dice: Dice, most_bytes: int) -> Row:
    heads, queries = dice.choice([8, 12, 16, 20, 32, 40, 64, 96, 128]), dice.choice([1, 1, 1, 2, 3, 4, 8])
    format = dice.choice(["plain"] * 4 + ["e4m3", "e5m2", "deepseek_v32", "deepseek_v4", "int8", "int4"])
    kind = dice.choice(["decode"] * 9 + ["write", "gather", "merge"])
    if kind == "merge":
        return _merge_row(device, dice.size(8, 2), dice.size(most_bytes // (heads << 14)), heads)
    if kind != "decode":
        return _transfer_row(device, format, dice.size(most_bytes >> 14), writes=kind == "write")
    most_keys = most_bytes // (1152 * -(-heads * queries // 64))
    batch = dice.size(min(1024, most_keys // 2048))
    if format != "plain" and dice.random() < 0.4:
        topk = dice.size(2048, 128)
        name = f"{format} h{heads} q{queries} {batch}xtop{topk}"
        return SparseShape(name, heads, queries, batch, topk, format).row(device)

    length, page_size = dice.size(most_keys // batch, 64), dice.choice([1, 16, 32, 64, 64, 128, 256])
    widths = [(576, 512)] * 3 + [(512, 512), (320, 256), (288, 256)] * (format == "plain")
    width, value_width = (512, 512) if format == "deepseek_v4" else dice.choice(widths)
    lengths = [dice.randint(1, 2 * length) for _ in range(batch)]
    fp8_queries = format == "e4m3" and dice.random() < 0.5
    name = f"{'fp8' if fp8_queries else format} w{width} h{heads} q{queries} {batch}x~{length} page{page_size}"
    return Shape(name, heads, queries, lengths, None, 0, page_size, width, value_width, format, fp8_queries).row(device)
