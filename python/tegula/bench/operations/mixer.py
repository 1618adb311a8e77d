"""Rows for the mixer of Mamba2-2.7B: between its two projections, and as a whole layer with them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tegula.bench import Call, Dice, Row, Training, Work, import_peer
from tegula.bench.operations.conv import WIDTH
from tegula.bench.operations.ssd import Inputs, Shape, describe, draw_model
from tegula.compat import causal_conv1d
from tegula.compat.mamba_ssm.ops.triton import layernorm_gated, selective_state_update
from tegula.compat.mamba_ssm.ops.triton.ssd_combined import mamba_split_conv1d_scan_combined
from tegula.mixer import mamba2_mixer, mamba2_mixer_step

HIDDEN, HEADS = 2560, 80
EPS = 1e-5


def rows(device: torch.device) -> Iterator[Row]:
    on_cpu = device.type == "cpu"
    for whole in [False] if on_cpu else [False, True]:
        for batch, length in [(1, 2048)] if on_cpu else [(8, 4096), (1, 2048)]:
            yield _sequence_row(device, Shape(batch, length, HEADS), whole, trains=False)
            yield _sequence_row(device, Shape(batch, length, HEADS), whole, trains=True)
        for batch in [1] if on_cpu else [1, 16, 128]:
            yield _step_row(device, Shape(batch, 1, HEADS), whole)


def _widths(shape: Shape) -> tuple[int, int, int]:
    """Of the output, the convolution and the projection."""
    inner = shape.heads * shape.head_dim
    channels = inner + 2 * shape.groups * shape.state
    return inner, channels, inner + channels + shape.heads


def _inputs(device: torch.device, shape: Shape, whole: bool) -> Inputs:
    random = partial(torch.randn, dtype=shape.dtype, device=device)
    inner, channels, values = _widths(shape)
    return {
        "tokens": random(shape.batch, shape.length, HIDDEN if whole else values),
        "conv_weight": random(channels, WIDTH) / 2,
        "conv_bias": random(channels),
        "dt_bias": torch.empty(shape.heads, device=device).uniform_(-7, -2),
        "A": torch.empty(shape.heads, device=device).uniform_(-16, -1),
        "D": torch.randn(shape.heads, device=device),
        "norm_weight": random(inner),
        "in_weight": random(values, HIDDEN) / HIDDEN**0.5 if whole else None,
        "out_weight": random(HIDDEN, inner) / inner**0.5 if whole else None,
        "head_dim": shape.head_dim,
        "groups": shape.groups,
    }


def _project(x: Tensor, weight: Tensor | None) -> Tensor:
    return x if weight is None else functional.linear(x, weight)


def _weights(layer: Inputs) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    return layer["conv_weight"], layer["conv_bias"], layer["dt_bias"], layer["A"], layer["D"]


def _combined(function: Callable[..., Any], **layer: Any) -> Any:
    return function(
        _project(layer["tokens"], layer["in_weight"]), *_weights(layer), 256, rmsnorm_weight=layer["norm_weight"],
        rmsnorm_eps=EPS, outproj_weight=layer["out_weight"], headdim=layer["head_dim"], ngroups=layer["groups"],
        norm_before_gate=False,
    )  # fmt: skip


def _ours(kernel: str | None = None, **layer: Any) -> Any:
    """A whole layer goes through the stand-in, which saves no more than mamba_ssm does, and cannot force a kernel."""
    if layer["out_weight"] is not None and kernel is None:
        return _combined(mamba_split_conv1d_scan_combined, **layer)
    zxbcdt = _project(layer["tokens"], layer["in_weight"])
    out = mamba2_mixer(
        zxbcdt, *_weights(layer), groups=layer["groups"], norm_weight=layer["norm_weight"], eps=EPS, kernel=kernel
    )
    return _project(out, layer["out_weight"])


def _upstream(device: torch.device, module: str) -> Any:
    """mamba_ssm's mixer needs causal-conv1d too."""
    has_convolution = device.type == "cuda" and import_peer("causal_conv1d")
    return import_peer(f"mamba_ssm.ops.triton.{module}") if has_convolution else None


def _sequence_row(device: torch.device, shape: Shape, whole: bool, trains: bool) -> Row:
    inner, _, values = _widths(shape)
    width, projections = (HIDDEN, HIDDEN * (values + inner)) if whole else (inner, 0)

    def prepare(forward: Callable[..., Tensor], inputs: Inputs) -> Call:
        if not trains:
            return partial(forward, **inputs)
        return Training(forward, inputs, torch.randn(*shape[:2], width, dtype=shape.dtype, device=device))

    peers = {}
    if peer := _upstream(device, "ssd_combined"):
        peers["mamba_ssm"] = partial(prepare, partial(_combined, peer.mamba_split_conv1d_scan_combined))
    tokens, size = shape.batch * shape.length, shape.dtype.itemsize
    read, written = size * (tokens * (HIDDEN if whole else values) + projections), size * tokens * width
    work = Work(read, written, tokens * (4 * inner * shape.state + 2 * projections), shape.dtype)
    return Row(
        f"{'layer ' * whole}{'train' if trains else 'prefill'} {shape.batch}x{shape.length}",
        work.trained() if trains else work,
        partial(_inputs, device, shape, whole),
        partial(prepare, _ours),
        peers,
        stand_in=partial(prepare, partial(_combined, mamba_split_conv1d_scan_combined)),
    )


def _step_row(device: torch.device, shape: Shape, whole: bool) -> Row:
    inner, channels, values = _widths(shape)
    batch, _, heads, head_dim, state, groups = shape[:6]

    def inputs() -> Inputs:
        layer = _inputs(device, shape, whole)
        layer["tokens"] = layer["tokens"][:, 0]
        layer["conv_state"] = torch.randn(batch, channels, WIDTH, dtype=shape.dtype, device=device)
        layer["state"] = torch.randn(batch, heads, head_dim, state, device=device)
        return layer

    def ours(layer: Inputs, **options: Any) -> Tensor:
        arguments = (
            layer["conv_state"],
            layer["state"],
            _project(layer["tokens"], layer["in_weight"]),
            *_weights(layer),
        )
        out = mamba2_mixer_step(*arguments, groups=groups, norm_weight=layer["norm_weight"], **options)
        return _project(out, layer["out_weight"])

    def in_stages(conv: Any, step: Any, norm: Any, layer: Inputs) -> Tensor:
        z, xBC, dt = _project(layer["tokens"], layer["in_weight"]).split([inner, channels, heads], -1)
        xBC = conv.causal_conv1d_update(xBC, layer["conv_state"], layer["conv_weight"], layer["conv_bias"], "silu")
        x, B, C = xBC.split([inner, groups * state, groups * state], -1)
        x, B, C = x.unflatten(-1, (heads, -1)), B.unflatten(-1, (groups, -1)), C.unflatten(-1, (groups, -1))
        dt, D, dt_bias = (each[..., None].expand(*each.shape, head_dim) for each in (dt, layer["D"], layer["dt_bias"]))
        A = layer["A"][:, None, None].expand(-1, head_dim, state)
        y = step.selective_state_update(layer["state"], x, dt, A, B, C, D, None, dt_bias, True).flatten(1)
        return _project(
            norm.rmsnorm_fn(y, layer["norm_weight"], None, z, EPS, inner // groups, False), layer["out_weight"]
        )

    def staged(conv: Any, step: Any, norm: Any) -> Callable[[Inputs], Call]:
        return lambda layer: partial(in_stages, conv, step, norm, layer)

    upstream = [_upstream(device, module) for module in ("selective_state_update", "layernorm_gated")]
    size = shape.dtype.itemsize
    states = batch * (4 * inner * state + size * channels * WIDTH)
    return Row(
        f"{'layer ' * whole}step {batch}",
        Work(states + size * (HIDDEN * (values + inner) if whole else batch * values), states + size * batch * inner),
        inputs,
        lambda layer: partial(ours, layer),
        {"mamba_ssm": staged(import_peer("causal_conv1d"), *upstream)} if all(upstream) else {},
        stand_in=staged(causal_conv1d, selective_state_update, layernorm_gated),
    )


def draw(device: torch.device, dice: Dice, most_bytes: int) -> Row:
    shape, kind = draw_model(dice), dice.choice(["prefill", "train", "step"])
    if kind == "step":
        batch = dice.size(min(most_bytes // (8 * shape.state_values(1)), 1024))
        row = _step_row(device, shape._replace(batch=batch), whole=False)
    else:
        batch, length = dice.rows(most_bytes // (16 * shape.token_bytes()[1]))
        row = _sequence_row(device, shape._replace(batch=batch, length=length), whole=False, trains=kind == "train")
    return replace(row, name=f"{describe(shape)} {row.name}")
