"""Rows for the mixer of Mamba2-2.7B: between its two projections, and as a whole layer with them."""

from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tegula.bench import Call, Row, Work, import_peer
from tegula.compat.mamba_ssm.ops.triton.ssd_combined import mamba_split_conv1d_scan_combined
from tegula.mixer import mamba2_mixer, mamba2_mixer_step

HIDDEN, HEADS, HEAD_DIM, STATE, WIDTH = 2560, 80, 64, 128, 4
INNER = HEADS * HEAD_DIM
CHANNELS = INNER + 2 * STATE
VALUES = INNER + CHANNELS + HEADS
PROJECTIONS = HIDDEN * (VALUES + INNER)
EPS = 1e-5


def rows(device: torch.device) -> Iterator[Row]:
    on_cpu = device.type == "cpu"
    for whole in [False] if on_cpu else [False, True]:
        for shape in [(1, 2048)] if on_cpu else [(8, 4096), (1, 2048)]:
            yield _sequence_row(device, *shape, whole, trains=False)
            yield _sequence_row(device, *shape, whole, trains=True)
        for batch in [1] if on_cpu else [1, 16, 128]:
            yield _step_row(device, batch, whole)


def _inputs(device: torch.device, tokens: tuple[int, ...], whole: bool) -> SimpleNamespace:
    random = partial(torch.randn, dtype=torch.bfloat16, device=device)
    return SimpleNamespace(
        tokens=random(*tokens, HIDDEN if whole else VALUES),
        conv_weight=random(CHANNELS, WIDTH) / 2,
        conv_bias=random(CHANNELS),
        dt_bias=torch.empty(HEADS, device=device).uniform_(-7, -2),
        A=torch.empty(HEADS, device=device).uniform_(-16, -1),
        D=torch.randn(HEADS, device=device),
        norm_weight=random(INNER),
        in_weight=random(VALUES, HIDDEN) / HIDDEN**0.5 if whole else None,
        out_weight=random(HIDDEN, INNER) / INNER**0.5 if whole else None,
    )


def _project(x: Tensor, weight: Tensor | None) -> Tensor:
    return x if weight is None else functional.linear(x, weight)


def _weights(layer: SimpleNamespace) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    return layer.conv_weight, layer.conv_bias, layer.dt_bias, layer.A, layer.D


def _combined(function: Callable[..., Any], layer: SimpleNamespace) -> Any:
    return function(
        _project(layer.tokens, layer.in_weight), *_weights(layer), 256, rmsnorm_weight=layer.norm_weight,
        rmsnorm_eps=EPS, outproj_weight=layer.out_weight, headdim=HEAD_DIM, norm_before_gate=False,
    )  # fmt: skip


def _ours(layer: SimpleNamespace, kernel: str | None = None) -> Any:
    """A whole layer goes through the stand-in, which saves no more than mamba_ssm does, and cannot force a kernel."""
    if layer.out_weight is not None and kernel is None:
        return _combined(mamba_split_conv1d_scan_combined, layer)
    zxbcdt = _project(layer.tokens, layer.in_weight)
    out = mamba2_mixer(zxbcdt, *_weights(layer), norm_weight=layer.norm_weight, eps=EPS, kernel=kernel)
    return _project(out, layer.out_weight)


def _upstream(device: torch.device, module: str) -> Any:
    """mamba_ssm's mixer needs causal-conv1d too."""
    has_convolution = device.type == "cuda" and import_peer("causal_conv1d")
    return import_peer(f"mamba_ssm.ops.triton.{module}") if has_convolution else None


def _sequence_row(device: torch.device, batch: int, length: int, whole: bool, trains: bool) -> Row:
    def train(forward: Callable[..., Tensor], layer: SimpleNamespace, dout: Tensor, **options: Any) -> object:
        leaves = {name: x.detach().requires_grad_() for name, x in vars(layer).items() if x is not None}
        with torch.enable_grad():
            out = forward(SimpleNamespace(**vars(layer) | leaves), **options)
        return torch.autograd.grad(out, list(leaves.values()), dout)

    def prepare(forward: Callable[..., Tensor], layer: SimpleNamespace) -> Call:
        if not trains:
            return partial(forward, layer)
        dout = torch.randn(batch, length, HIDDEN if whole else INNER, dtype=torch.bfloat16, device=device)
        return partial(train, forward, layer, dout)

    peers = {}
    if peer := _upstream(device, "ssd_combined"):
        peers["mamba_ssm"] = partial(prepare, partial(_combined, peer.mamba_split_conv1d_scan_combined))
    tokens = batch * length
    read, written = (
        (2 * (tokens * HIDDEN + PROJECTIONS), 2 * tokens * HIDDEN)
        if whole
        else (2 * tokens * VALUES, 2 * tokens * INNER)
    )
    flops = tokens * (4 * INNER * STATE + (2 * PROJECTIONS if whole else 0))
    work = Work(2 * read + written, written + read, 3 * flops) if trains else Work(read, written, flops)
    name = f"{'layer ' * whole}{'train' if trains else 'prefill'} {batch}x{length}"
    return Row(name, work, partial(_inputs, device, (batch, length), whole), partial(prepare, _ours), peers)


def _step_row(device: torch.device, batch: int, whole: bool) -> Row:
    def inputs() -> SimpleNamespace:
        layer = _inputs(device, (batch,), whole)
        layer.conv_state = torch.randn(batch, CHANNELS, WIDTH, dtype=torch.bfloat16, device=device)
        layer.state = torch.randn(batch, HEADS, HEAD_DIM, STATE, device=device)
        return layer

    def ours(layer: SimpleNamespace, **options: Any) -> Tensor:
        arguments = (layer.conv_state, layer.state, _project(layer.tokens, layer.in_weight), *_weights(layer))
        return _project(mamba2_mixer_step(*arguments, norm_weight=layer.norm_weight, **options), layer.out_weight)

    def theirs(layer: SimpleNamespace) -> Tensor:
        z, xBC, dt = _project(layer.tokens, layer.in_weight).split([INNER, CHANNELS, HEADS], -1)
        xBC = conv.causal_conv1d_update(xBC, layer.conv_state, layer.conv_weight, layer.conv_bias, "silu")
        x, B, C = xBC.split([INNER, STATE, STATE], -1)
        dt, D, dt_bias = (values[..., None].expand(*values.shape, HEAD_DIM) for values in (dt, layer.D, layer.dt_bias))
        A = layer.A[:, None, None].expand(-1, HEAD_DIM, STATE)
        y = step.selective_state_update(
            layer.state, x.unflatten(-1, (HEADS, -1)), dt, A, B[:, None], C[:, None], D, None, dt_bias, True
        )
        return _project(norm.rmsnorm_fn(y.flatten(1), layer.norm_weight, None, z, EPS, None, False), layer.out_weight)

    step, norm = (_upstream(device, module) for module in ("selective_state_update", "layernorm_gated"))
    conv: Any = step and import_peer("causal_conv1d")
    peers = {"mamba_ssm": lambda layer: partial(theirs, layer)} if step and norm else {}
    states = batch * (4 * INNER * STATE + 2 * CHANNELS * WIDTH)
    work = Work(states + 2 * (PROJECTIONS if whole else batch * VALUES), states + 2 * batch * INNER)
    return Row(f"{'layer ' * whole}step {batch}", work, inputs, lambda layer: partial(ours, layer), peers)
