"""Rows for the causal convolution, on a slice of a wider projection. A training row is both passes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tegula.bench import TYPE_NAMES, Call, Dice, Row, Training, Work
from tegula.compat.causal_conv1d import causal_conv1d_fn, causal_conv1d_update
from tegula.conv import causal_conv, causal_conv_step

WIDTH = 4
Inputs = dict[str, Tensor]


class Shape(NamedTuple):
    batch: int
    length: int
    channels: int
    dtype: torch.dtype = torch.bfloat16
    margin: int | None = 128
    """The projection's other columns. None makes each channel's tokens contiguous instead."""

    def bytes(self) -> int:
        return self.dtype.itemsize * self.batch * self.length * self.channels


GPU_SHAPES = {
    "mamba2-2.7b": Shape(8, 4096, 5376),
    "granite-small": Shape(1, 16384, 8448),
    "nemotron-h-8b": Shape(4, 8192, 10240),
}
CPU_SHAPES = {"mamba2-130m": Shape(1, 2048, 1792)}


def rows(device: torch.device) -> Iterator[Row]:
    for model, shape in (CPU_SHAPES if device.type == "cpu" else GPU_SHAPES).items():
        yield _row(device, model, shape, trains=False)
        yield _row(device, f"train {model}", shape, trains=True)
    yield _step_row(device, "step", Shape(1, 1, 1792) if device.type == "cpu" else Shape(128, 1, 10240))


def _inputs(device: torch.device, shape: Shape) -> Inputs:
    batch, length, channels, dtype, margin = shape
    random = partial(torch.randn, dtype=dtype, device=device)
    x = random(batch, channels, length).mT if margin is None else random(batch, length, channels + margin)
    return {"x": x[..., :channels], "weight": random(channels, WIDTH), "bias": random(channels)}


def _stand_in(x: Tensor, weight: Tensor, bias: Tensor) -> object:
    out = causal_conv1d_fn(x.mT, weight, bias, activation="silu")
    assert isinstance(out, Tensor)
    return out.mT


def _row(device: torch.device, model: str, shape: Shape, trains: bool) -> Row:
    def prepare(function: Callable[..., object], inputs: Inputs) -> Call:
        return Training(function, inputs, torch.randn_like(inputs["x"])) if trains else partial(function, **inputs)

    size = shape.bytes()
    work = Work(size, size)
    return Row(
        f"{model} {shape.batch}x{shape.length}",
        work.trained() if trains else work,
        partial(_inputs, device, shape),
        partial(prepare, causal_conv),
        {"PyTorch bf16": partial(prepare, _pytorch)} if device.type == "cpu" and not trains else {},
        stand_in=partial(prepare, _stand_in),
    )


def _pytorch(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    sums = functional.conv1d(x.mT, weight[:, None], bias, padding=WIDTH - 1, groups=len(weight))
    return functional.silu(sums[..., : x.shape[1]]).mT


def _step_row(device: torch.device, name: str, shape: Shape) -> Row:
    def inputs() -> Inputs:
        state = torch.randn(shape.batch, shape.channels, WIDTH - 1, dtype=shape.dtype, device=device)
        return {"state": state, **_inputs(device, shape)}

    def stand_in(made: Inputs) -> Call:
        return partial(causal_conv1d_update, made["x"].mT, made["state"], made["weight"], made["bias"], "silu")

    size = shape._replace(length=shape.length + WIDTH - 1).bytes()
    name = f"{name} {shape.batch}x{shape.channels}"
    return Row(name, Work(size, size), inputs, lambda made: partial(causal_conv_step, **made), stand_in=stand_in)


def draw(device: torch.device, dice: Dice, most_bytes: int) -> Row:
    channels, kind, dtype = 32 * dice.size(576, 16), dice.choice(["forward", "train", "step"]), dice.dtype()
    if kind == "step":
        shape = Shape(dice.size(1024), dice.choice([1, 1, 2, 4]), channels, dtype, dice.margin())
        return _step_row(device, f"step {TYPE_NAMES[dtype]} +{shape.margin} tokens{shape.length}", shape)
    margin = None if dice.random() < 0.2 else dice.margin()
    shape = Shape(*dice.rows(most_bytes // (5 * dtype.itemsize * channels)), channels, dtype, margin)
    name = f"{kind} {TYPE_NAMES[dtype]} c{channels}{' transposed' if margin is None else f'+{margin}'}"
    return _row(device, name, shape, trains=kind == "train")
