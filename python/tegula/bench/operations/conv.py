"""Rows for the causal convolution, on a slice of a wider projection. A training row is both passes."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tegula.bench import Call, Dice, Row, Work
from tegula.conv import causal_conv, causal_conv_step

WIDTH = 4

# Batch, length and channels.
GPU_SHAPES = {"mamba2-2.7b": (8, 4096, 5376), "granite-small": (1, 16384, 8448), "nemotron-h-8b": (4, 8192, 10240)}
CPU_SHAPES = {"mamba2-130m": (1, 2048, 1792)}


def rows(device: torch.device) -> Iterator[Row]:
    for model, shape in (CPU_SHAPES if device.type == "cpu" else GPU_SHAPES).items():
        yield _row(device, model, shape, trains=False)
        yield _row(device, f"train {model}", shape, trains=True)
    yield _step_row(device, *((1, 1792) if device.type == "cpu" else (128, 10240)))


def _inputs(device: torch.device, batch: int, length: int, channels: int) -> list[Tensor]:
    random = partial(torch.randn, dtype=torch.bfloat16, device=device)
    return [random(batch, length, channels + 128)[..., :channels], random(channels, WIDTH), random(channels)]


def _row(device: torch.device, model: str, shape: tuple[int, int, int], trains: bool) -> Row:
    def prepare(inputs: list[Tensor]) -> Call:
        if not trains:
            return partial(causal_conv, *inputs)
        x, weight, bias = (tensor.detach().requires_grad_() for tensor in inputs)
        dout = torch.randn_like(x)

        def train(**options: Any) -> object:
            with torch.enable_grad():
                return torch.autograd.grad(causal_conv(x, weight, bias, **options), (x, weight, bias), dout)

        return train

    size = 2 * shape[0] * shape[1] * shape[2]
    work = Work(3 * size, 2 * size) if trains else Work(size, size)
    peers = {"PyTorch bf16": lambda made: partial(_pytorch, *made)} if device.type == "cpu" and not trains else {}
    return Row(f"{model} {shape[0]}x{shape[1]}", work, partial(_inputs, device, *shape), prepare, peers)


def _pytorch(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    sums = functional.conv1d(x.mT, weight[:, None], bias, padding=WIDTH - 1, groups=len(weight))
    return functional.silu(sums[..., : x.shape[1]]).mT


def _step_row(device: torch.device, batch: int, channels: int) -> Row:
    def inputs() -> list[Tensor]:
        state = torch.randn(batch, channels, WIDTH - 1, dtype=torch.bfloat16, device=device)
        return [state, *_inputs(device, batch, 1, channels)]

    size = 2 * batch * channels * WIDTH
    return Row(f"step {batch}x{channels}", Work(size, size), inputs, lambda made: partial(causal_conv_step, *made))


def draw(device: torch.device, dice: Dice, most_bytes: int) -> Row:
    channels, kind = 32 * dice.size(576, 16), dice.choice(["forward", "train", "step"])
    if kind == "step":
        return _step_row(device, dice.size(1024), channels)
    tokens = dice.size(most_bytes // (10 * channels), 16)
    batch = dice.size(min(tokens // 64, 64))
    return _row(device, f"{kind} c{channels}", (batch, tokens // batch, channels), trains=kind == "train")
