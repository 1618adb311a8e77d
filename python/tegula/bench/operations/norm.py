"""Rows for the gated norm in Mamba-2's gate order. A training row is the forward and the backward pass."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tegula.bench import TYPE_NAMES, Call, Dice, Row, Training, Work
from tegula.compat.mamba_ssm.ops.triton.layernorm_gated import rmsnorm_fn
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


def _row(
    device: torch.device,
    model: str,
    tokens: int,
    channels: int,
    group_size: int,
    *,
    trains: bool,
    dtype: torch.dtype = torch.bfloat16,
    margin: int = 0,
) -> Row:
    """`margin` counts the other columns of the projection that z is a slice of."""
    random = partial(torch.randn, dtype=dtype, device=device)

    def inputs() -> dict[str, Tensor]:
        z = random(tokens, channels + margin)[:, :channels]
        return {"x": random(tokens, channels), "weight": random(channels), "z": z}

    def prepare(function: Callable[..., Tensor], made: dict[str, Any]) -> Call:
        made = made | {"bias": None, "group_size": group_size, "norm_before_gate": False}
        return Training(function, made, random(tokens, channels)) if trains else partial(function, **made)

    size = dtype.itemsize * tokens * channels
    work = Work(2 * size, size)
    return Row(
        f"{model} {tokens}x{channels}",
        work.trained() if trains else work,
        inputs,
        partial(prepare, rms_norm),
        {"PyTorch bf16": lambda made: partial(_pytorch, **made)} if device.type == "cpu" and not trains else {},
        stand_in=partial(prepare, rmsnorm_fn),
    )


def _pytorch(x: Tensor, weight: Tensor, z: Tensor) -> Tensor:
    """For one group."""
    return functional.rms_norm(x * functional.silu(z), weight.shape, weight, 1e-6)


def draw(device: torch.device, dice: Dice, most_bytes: int) -> Row:
    groups, kind = dice.choice([1, 1, 2, 8]), dice.choice(["forward", "train"])
    channels, dtype, margin = 256 * dice.size(64, 2), dice.dtype(), dice.margin()
    tokens = dice.size(most_bytes // (8 * dtype.itemsize * channels))
    name = f"{kind} {TYPE_NAMES[dtype]} g{groups} +{margin}"
    return _row(device, name, tokens, channels, channels // groups, trains=kind == "train", dtype=dtype, margin=margin)
