"""Permutations, conversions and quantization, against the plain PyTorch expression, eager and compiled."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import tegula
from tegula.bench import TYPE_NAMES, Call, Dice, Row, Work

F32, BF16, E4M3 = torch.float32, torch.bfloat16, torch.float8_e4m3fn
GROUP = 128

# The shape, the axes, the two dtypes, and torch.compile's microseconds on an H100.
PERMUTATIONS = [
    ((8192, 8192), (1, 0), BF16, BF16, 104.6),
    ((8192, 8192), (1, 0), F32, F32, 192.2),
    ((16384, 8192), (1, 0), E4M3, E4M3, 124.1),
    ((4099, 8191), (1, 0), BF16, BF16, 71.6),
    ((1024, 1024), (1, 0), BF16, BF16, 2.7),
    ((64, 256, 56, 56), (0, 2, 3, 1), BF16, BF16, 72.0),
    ((256, 3, 224, 224), (0, 2, 3, 1), BF16, BF16, 58.1),
    ((8, 4096, 32, 128), (0, 2, 1, 3), BF16, BF16, 184.5),
    ((8192, 8192), (1, 0), E4M3, BF16, 80.8),
    ((8192, 8192), (0, 1), E4M3, BF16, 70.8),
    ((8192, 8192), (1, 0), BF16, E4M3, 76.7),
]


def _peers(expression: Callable[..., object]) -> dict[str, Callable[[Any], Call]]:
    @functools.cache
    def compiled() -> Callable[..., object]:
        # Rows share their expression's code, and PyTorch falls back to eager once it has compiled that a few times.
        torch.compiler.reset()
        return torch.compile(expression, dynamic=False, fullgraph=True)

    return {
        "eager": lambda inputs: functools.partial(expression, *inputs),
        "torch.compile": lambda inputs: functools.partial(compiled(), *inputs),
    }


def _permute_row(
    device: torch.device,
    shape: tuple[int, ...],
    dims: tuple[int, ...],
    source: torch.dtype,
    target: torch.dtype,
    peer_us: float | None,
) -> Row:
    def expression(x: Tensor) -> Tensor:
        return x.permute(dims).to(target, memory_format=torch.contiguous_format, copy=True)

    types = TYPE_NAMES[source] if source == target else f"{TYPE_NAMES[source]}-{TYPE_NAMES[target]}"
    return Row(
        f"permute_{'x'.join(map(str, shape))}_{''.join(map(str, dims))}_{types}",
        Work(read=math.prod(shape) * source.itemsize, written=math.prod(shape) * target.itemsize),
        inputs=lambda: (torch.randn(shape, device=device).to(source),),
        prepare=lambda inputs: functools.partial(tegula.permute, inputs[0], dims, target),
        peers=_peers(expression),
        h100_peer_us=peer_us,
    )


def _quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    groups = x.unflatten(-1, (-1, GROUP)).float()
    scales = (groups.abs().amax(-1, keepdim=True) / torch.finfo(E4M3).max).clamp(min=torch.finfo(F32).tiny)
    return (groups / scales).to(E4M3).flatten(-2), scales.squeeze(-1)


def _dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    groups: Tensor = codes.unflatten(-1, (-1, GROUP))
    return (groups.float() * scales[..., None]).to(BF16).flatten(-2)


def _group_rows(device: torch.device, height: int, width: int) -> Iterator[Row]:
    def values() -> Tensor:
        return torch.randn(height, width, device=device, dtype=BF16)

    plain = height * width * BF16.itemsize
    quantized = height * (width + width // GROUP * F32.itemsize)
    yield Row(
        f"quantize_1x{GROUP}_{height}x{width}",
        Work(read=plain, written=quantized),
        inputs=lambda: (values(),),
        prepare=lambda inputs: functools.partial(tegula.quantize, inputs[0], E4M3, block=(1, GROUP)),
        peers=_peers(_quantize),
        h100_peer_us=119.8,
    )
    yield Row(
        f"dequantize_1x{GROUP}_{height}x{width}",
        Work(read=quantized, written=plain),
        inputs=lambda: tegula.quantize(values(), E4M3, block=(1, GROUP)),
        prepare=lambda inputs: functools.partial(tegula.dequantize, inputs[0], inputs[1], BF16, block=(1, GROUP)),
        peers=_peers(_dequantize),
        h100_peer_us=122.3,
    )


def rows(device: torch.device) -> Iterator[Row]:
    # A CPU takes a quarter of each tensor.
    share = 1 if device.type == "cuda" else 4
    for (first, *rest), dims, source, target, peer_us in PERMUTATIONS:
        yield _permute_row(device, (-(-first // share), *rest), dims, source, target, peer_us)
    yield from _group_rows(device, 16384 // share, 7168)


def draw(device: torch.device, dice: Dice, most_bytes: int) -> Row:
    elements = dice.size(most_bytes // 16, 2**14)
    if dice.random() < 0.25:
        width = GROUP * dice.size(128)
        row = dice.choice(list(_group_rows(device, elements // width, width)))
        return replace(row, h100_peer_us=None)
    shape = [elements]
    for _ in range(dice.randint(1, 3)):
        size = dice.size(shape[0] // 2, 2)
        shape[:1] = [max(shape[0] // size, 1), size]
    dims = dice.sample(range(len(shape)), len(shape))
    source, target = dice.choice([(BF16, BF16), (BF16, BF16), (F32, F32), (F32, BF16), (E4M3, BF16), (BF16, E4M3)])
    return _permute_row(device, tuple(shape), tuple(dims), source, target, None)
