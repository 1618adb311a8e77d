"""Rows for the gated norm in Mamba-2's gate order. A training row is the forward and the backward pass."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tegula.bench import Dice, Row, Work
from tegula.norm import rms_norm

# Tokens, channels and the size of a group.
GPU_SHAPES = {
    "mamba2-2.7b": (32768, 5120, 5120),
    "granite-small": (16384, 8192, 8192),
    "nemotron-h-8b": (32768, 8192, 1024),
    "decode": (128, 8192, 1024),
}
CPU_SHAPES = {"mamba2-130m": (2048, 1536, 1536)}


def rows(device: torch.device) -> Iterator[Row]:
    for model, shape in (CPU_SHAPES if device.type == "cpu" else GPU_SHAPES).items():
        yield _row(device, model, *shape, trains=False)
        if model != "decode":
            yield _row(device, f"train {model}", *shape, trains=True)


def _row(device: torch.device, model: str, tokens: int, channels: int, group_size: int, trains: bool) -> Row:
    def inputs() -> list[Tensor]:
        shapes = [(tokens, channels), (channels,), (tokens, channels), (tokens, channels)]
        return [torch.randn(shape, dtype=torch.bfloat16, device=device, requires_grad=trains) for shape in shapes]

    def call(x: Tensor, weight: Tensor, z: Tensor, dout: Tensor, **options: Any) -> object:
        with torch.set_grad_enabled(trains):
            out = rms_norm(x, weight, z=z, group_size=group_size, norm_before_gate=False, **options)
        return torch.autograd.grad(out, (x, weight, z), dout) if trains else out

    size = 2 * tokens * channels
    work = Work(5 * size, 3 * size) if trains else Work(2 * size, size)
    peers = {"PyTorch bf16": lambda made: partial(_pytorch, *made[:3])} if device.type == "cpu" and not trains else {}
    return Row(f"{model} {tokens}x{channels}", work, inputs, lambda made: partial(call, *made), peers)


def _pytorch(x: Tensor, weight: Tensor, z: Tensor) -> Tensor:
    """For one group."""
    return functional.rms_norm(x * functional.silu(z), weight.shape, weight, 1e-6)


def draw(device: torch.device, dice: Dice, most_bytes: int) -> Row:
    groups, kind = dice.choice([1, 1, 2, 8]), dice.choice(["forward", "train"])
    channels = 256 * dice.size(64, 2)
    tokens = dice.size(most_bytes // (16 * channels))
    return _row(device, f"{kind} g{groups}", tokens, channels, channels // groups, trains=kind == "train")
