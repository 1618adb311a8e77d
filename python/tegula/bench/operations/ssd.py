"""Rows for the Mamba-2 scan and its decoding step, on slices of one projection as models pass them.

A training row is the forward and the backward pass.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tegula.bench import TYPE_NAMES, Call, Dice, Row, Training, Work, import_peer
from tegula.bench._row import PYTORCH_PEERS
from tegula.compat.mamba_ssm.ops.triton.selective_state_update import selective_state_update
from tegula.compat.mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined
from tegula.ssd import ssd_scan, ssd_step

Inputs = dict[str, Any]
UPSTREAM_OPTIONS: Inputs = {"chunk_size": 256, "return_final_states": True}


class Shape(NamedTuple):
    batch: int
    length: int
    heads: int
    head_dim: int = 64
    state: int = 128
    groups: int = 1
    dtype: torch.dtype = torch.bfloat16
    gate: bool = False
    margin: int = 0
    """The projection's other columns."""
    sequences: int = 0
    """How many are packed into each row, with `seq_idx`."""

    def state_values(self, count: int) -> int:
        return count * self.heads * self.head_dim * self.state

    def token_bytes(self) -> tuple[int, int]:
        """What x, z, B, C and dt take, and what the output takes."""
        width = self.heads * self.head_dim
        column = self.dtype.itemsize * self.batch * self.length
        return column * ((1 + self.gate) * width + 2 * self.groups * self.state + self.heads), column * width


# With mamba_ssm's recorded microseconds on an H100.
GPU_SCANS = [
    ("mamba2-2.7b", Shape(8, 4096, 80), 1635.3),
    ("mamba2-2.7b", Shape(1, 2048, 80), 107.6),
    ("mamba2-2.7b", Shape(1, 32768, 80), 1666.3),
    ("granite-small", Shape(1, 16384, 128), 1157.3),
    ("granite-small", Shape(1, 256, 128), 32.3),
    ("nemotron-h-8b", Shape(4, 8192, 128, groups=8), 2730.1),
    ("nemotron3-nano", Shape(1, 8192, 64, groups=8), 354.0),
    ("granite-small-tp8", Shape(1, 65536, 16), 961.2),
    ("nemotron-nano-v2", Shape(1, 8192, 128, 80, groups=8), 874.6),
    ("falcon-h1-3b", Shape(2, 8192, 32, 128, 256), 874.9),
    ("zamba2-2.7b", Shape(4, 4096, 80, state=64), 544.5),
]
# With its peak memory too, in MiB.
GPU_TRAINING = [
    ("mamba2-2.7b", Shape(8, 4096, 80), 6796.5, 1413),
    ("mamba2-2.7b", Shape(1, 2048, 80), 567.5, 150),
    ("mamba2-2.7b", Shape(1, 32768, 80), 6784.0, 1378),
    ("nemotron-h-8b", Shape(4, 8192, 128, groups=8), 11852.4, 2832),
    ("nemotron3-nano", Shape(1, 8192, 64, groups=8), 1744.7, 498),
    ("granite-small-tp8", Shape(1, 65536, 16), 3745.1, 701),
    ("nemotron-nano-v2", Shape(1, 8192, 128, 80, groups=8), 3944.5, 1216),
    ("falcon-h1-3b", Shape(2, 8192, 32, 128, 256), 3867.5, 1720),
    ("zamba2-2.7b", Shape(4, 4096, 80, state=64), 2582.2, 540),
]
GPU_STEPS = [
    (torch.float32, Shape(1, 1, 128, groups=8), 5.3),
    (torch.float32, Shape(16, 1, 128, groups=8), 52.5),
    (torch.float32, Shape(128, 1, 128, groups=8), 394.4),
    (torch.float16, Shape(128, 1, 128, groups=8), 293.0),
    (torch.float32, Shape(64, 1, 16), 26.4),
    (torch.float32, Shape(32, 1, 128, 80, groups=8), 125.7),
]
CPU_SMALL = ("mamba2-130m", Shape(1, 2048, 24))
CPU_STEP = Shape(1, 1, 80)

# Heads, head_dim, state and groups: Mamba-2, Granite 4, Nemotron, Falcon-H1 and Zamba2.
MODELS = [
    (24, 64, 128, 1), (48, 64, 128, 1), (80, 64, 128, 1), (128, 64, 128, 1), (48, 32, 128, 1), (128, 64, 128, 8),
    (256, 64, 256, 8), (128, 80, 128, 8), (64, 64, 128, 8), (32, 128, 256, 1), (32, 128, 256, 2), (80, 64, 64, 1),
]  # fmt: skip
# A state of 96, and a group for each head.
RARE_MODELS = [(128, 64, 96, 1), (32, 64, 128, 32)]

# Sixty-four sequences of 32,768 tokens in all, from a few tokens to several thousand.
PACKED_LENGTHS = [7, 100, 33, 950, 260, 18, 2600, 128] * 8


def rows(device: torch.device) -> Iterator[Row]:
    if device.type == "cpu":
        yield _scan_row(device, *CPU_SMALL)
        yield _scan_row(device, "mamba2-2.7b", Shape(1, 4096, 80))
        yield _training_row(device, *CPU_SMALL)
        yield _step_row(device, torch.float32, CPU_STEP)
        return
    yield from itertools.starmap(partial(_scan_row, device), GPU_SCANS)
    yield _scan_row(device, "three-heads", Shape(1, 65536, 3))
    yield _packed_row(device, Shape(1, sum(PACKED_LENGTHS), 80))
    yield from itertools.starmap(partial(_training_row, device), GPU_TRAINING)
    yield from itertools.starmap(partial(_step_row, device), GPU_STEPS)


def _inputs(device: torch.device, shape: Shape) -> Inputs:
    batch, length, heads, head_dim, state, groups, dtype, gate, margin, sequences = shape
    axes = {"z": (heads, head_dim)} if gate else {}
    axes |= {"x": (heads, head_dim), "B": (groups, state), "C": (groups, state)}
    widths = [count * size for count, size in axes.values()]
    projection = torch.randn(batch, length, sum(widths) + margin, dtype=dtype, device=device)
    slices = zip(axes, torch.split(projection, [*widths, margin], dim=-1), strict=False)
    made: Inputs = {name: part.unflatten(-1, axes[name]) for name, part in slices}
    if sequences:
        made["seq_idx"] = (torch.rand(batch, length, device=device) < sequences / length).cumsum(1, dtype=torch.int32)
    return made | {
        "dt": torch.randn(batch, length, heads, dtype=dtype, device=device),
        "A": torch.empty(heads, device=device).uniform_(-16, -1),
        "D": torch.randn(heads, device=device),
        "dt_bias": torch.empty(heads, device=device).uniform_(-7, -2),
        "dt_softplus": True,
    }


def _states(device: torch.device, shape: Shape, count: int) -> Tensor:
    return torch.randn(count, shape.heads, shape.head_dim, shape.state, device=device)


def _scan_work(shape: Shape, sequences: int) -> Work:
    read, written = shape.token_bytes()
    flops = 4 * shape.state_values(shape.batch * shape.length)
    return Work(read, written + 4 * shape.state_values(sequences), flops, shape.dtype)


def _upstream(device: torch.device, module: str, function: str, **options: Any) -> dict[str, Callable[[Inputs], Call]]:
    peer = import_peer(f"mamba_ssm.ops.triton.{module}") if device.type == "cuda" else None
    return {"mamba_ssm": lambda inputs: partial(getattr(peer, function), **inputs, **options)} if peer else {}


def _scan_row(device: torch.device, model: str, shape: Shape, peer_us: float | None = None) -> Row:
    peers = _upstream(device, "ssd_combined", "mamba_chunk_scan_combined", **UPSTREAM_OPTIONS)
    if device.type == "cpu" and shape.batch == shape.groups == 1:
        peers = {title: partial(_chunked_scan, dtype) for title, dtype in PYTORCH_PEERS.items()}
    return Row(
        f"{model} {shape.batch}x{shape.length}",
        _scan_work(shape, shape.batch),
        inputs=partial(_inputs, device, shape),
        prepare=lambda inputs: partial(ssd_scan, **inputs, final_states=_states(device, shape, shape.batch)),
        peers=peers,
        h100_peer_us=peer_us,
        stand_in=lambda inputs: partial(mamba_chunk_scan_combined, **inputs, **UPSTREAM_OPTIONS),
    )


def _training_row(
    device: torch.device, model: str, shape: Shape, peer_us: float | None = None, peer_mib: float | None = None
) -> Row:
    def inputs() -> tuple[Inputs, Tensor]:
        made = _inputs(device, shape)
        return made, torch.randn_like(made["x"])

    def training(scan: Callable[..., object], **options: Any) -> Callable[[tuple[Inputs, Tensor]], Call]:
        return lambda made: Training(scan, made[0] | options, made[1])

    def ours(**given: Any) -> Tensor:
        final_states = torch.empty(shape.batch, shape.heads, shape.head_dim, shape.state, device=device)
        return ssd_scan(**given, final_states=final_states)

    peers = {}
    if device.type == "cuda" and (peer := import_peer("mamba_ssm.ops.triton.ssd_combined")):
        peers["mamba_ssm"] = training(peer.mamba_chunk_scan_combined, **UPSTREAM_OPTIONS)
    read, written = shape.token_bytes()
    work = replace(_scan_work(shape, shape.batch), read=read, written=written).trained()
    name = f"train {model} {shape.batch}x{shape.length}"
    stand_in = training(mamba_chunk_scan_combined, **UPSTREAM_OPTIONS)
    return Row(name, work, inputs, training(ours), peers, peer_us, peer_mib, stand_in=stand_in)


def _packed_row(device: torch.device, shape: Shape) -> Row:
    def prepare(inputs: Inputs) -> Call:
        starts = torch.tensor([0, *itertools.accumulate(PACKED_LENGTHS)], dtype=torch.int32, device=device)
        return partial(ssd_scan, **inputs, cu_seqlens=starts, final_states=_states(device, shape, len(PACKED_LENGTHS)))

    name = f"mamba2-2.7b {shape.length} packed as {len(PACKED_LENGTHS)}"
    return Row(name, _scan_work(shape, len(PACKED_LENGTHS)), partial(_inputs, device, shape), prepare)


def _step_row(device: torch.device, dtype: torch.dtype, shape: Shape, peer_us: float | None = None) -> Row:
    def inputs() -> Inputs:
        made = _inputs(device, shape)
        made |= {name: made[name][:, 0] for name in ("x", "dt", "B", "C")}
        # mamba_ssm takes a head's values as broadcast views.
        made |= {
            name: made[name][..., None].expand(*made[name].shape, shape.head_dim) for name in ("dt", "D", "dt_bias")
        }
        made["A"] = made["A"][:, None, None].expand(-1, shape.head_dim, shape.state)
        return made | {"state": _states(device, shape, shape.batch).to(dtype)}

    read, written = shape.token_bytes()
    state_bytes = dtype.itemsize * shape.state_values(shape.batch)
    return Row(
        f"step fp{8 * dtype.itemsize} {shape.batch}x{shape.heads}x{shape.head_dim}",
        Work(read + state_bytes, written + state_bytes),
        inputs,
        prepare=lambda made: partial(ssd_step, **made),
        peers=_upstream(device, "selective_state_update", "selective_state_update"),
        h100_peer_us=peer_us,
        stand_in=lambda made: partial(selective_state_update, **made),
    )


def _chunked_scan(dtype: torch.dtype, inputs: Inputs) -> Call:
    """The usual plain PyTorch form, for one row and one group: batched products over chunks of 64 tokens."""
    x, dt, A, B, C, D, dt_bias = (inputs[name] for name in ("x", "dt", "A", "B", "C", "D", "dt_bias"))

    def call() -> Tensor:
        steps = functional.softplus(dt[0] + dt_bias).T
        state = torch.zeros(x.shape[2], B.shape[-1], x.shape[3])
        out = torch.empty_like(x)
        for start in range(0, x.shape[1], 64):
            chunk = slice(start, start + 64)
            values, b, c = x[0, chunk].transpose(0, 1).float(), B[0, chunk, 0].to(dtype), C[0, chunk, 0].to(dtype)
            logs = (steps[:, chunk] * A[:, None]).cumsum(1)[..., None]
            scaled = values * steps[:, chunk, None]
            mixer = (logs - logs.mT).clamp_(-80, 0).exp_().mul_((c @ b.T).tril_())
            y = torch.addcmul(D[:, None, None] * values, c @ state.to(dtype), logs.exp())
            out[0, chunk] = y.add_(mixer.to(dtype) @ scaled.to(dtype)).transpose(0, 1)
            state.mul_(logs[:, -1:].exp()).add_(b.T @ (scaled * (logs[:, -1:] - logs).exp()).to(dtype))
        return out

    return call


def _share(model: tuple[int, int, int, int], ranks: int, dtype: torch.dtype) -> Shape:
    """One token of a model, as one rank's share under tensor parallelism."""
    heads, head_dim, state, groups = model
    return Shape(1, 1, heads // ranks, head_dim, state, max(groups // ranks, 1), dtype)


def draw_model(dice: Dice) -> Shape:
    return _share(dice.choice(MODELS), dice.choice([1, 1, 2, 4, 8]), dice.dtype())


def describe(shape: Shape) -> str:
    return f"{TYPE_NAMES[shape.dtype]} h{shape.heads}x{shape.head_dim} state{shape.state} g{shape.groups}"


def _neighbours(device: torch.device, real: Shape) -> list[tuple[str, Shape]]:
    """On a GPU, a large tuned row of about the same state, and for bfloat16 a small one too."""
    if device.type == "cpu":
        return [CPU_SMALL]
    tuned = {(shape.batch, shape.length, shape.state): (name, shape) for name, shape, *_ in GPU_TRAINING}
    large = {64: tuned[4, 4096, 64], 256: tuned[2, 8192, 256]}.get(real.state, tuned[8, 4096, 128])
    return [large, tuned[1, 2048, 128]] if real.dtype == torch.bfloat16 else [large]


def shapes(device: torch.device) -> Iterator[tuple[Row, Row]]:
    """Each model, with as many tokens or states as give it the bytes of a tuned row."""
    step = CPU_STEP if device.type == "cpu" else GPU_STEPS[1][1]
    forms = [(1, torch.bfloat16), (8, torch.bfloat16), (1, torch.float16), (1, torch.float32)]
    for model, (ranks, dtype) in itertools.product(MODELS + RARE_MODELS, forms):
        real = _share(model, ranks, dtype)
        if dtype == torch.bfloat16:
            batch = max(round(step.state_values(step.batch) / real.state_values(1)), 1)
            row = _step_row(device, torch.float32, real._replace(batch=batch))
            yield replace(row, name=f"step {describe(real)} {batch}"), _step_row(device, torch.float32, step)
        for (name, shape), make in itertools.product(_neighbours(device, real), (_scan_row, _training_row)):
            length = sum(shape.token_bytes()) // (shape.batch * sum(real.token_bytes()))
            row = make(device, describe(real), real._replace(batch=shape.batch, length=length))
            yield row, make(device, name, shape)


def draw(device: torch.device, dice: Dice, most_bytes: int) -> Row:
    shape, kind = draw_model(dice), dice.choice(["scan", "scan", "train", "train", "step"])
    if kind == "step":
        batch = dice.size(min(most_bytes // (8 * shape.state_values(1)), 1024))
        return _step_row(device, dice.choice([torch.float32, torch.float16]), shape._replace(batch=batch))
    batch, length = dice.rows(most_bytes // (8 * shape.token_bytes()[1]))
    option = dice.choice(["", "", "", " gated", " packed", " sliced"])
    shape = shape._replace(
        batch=batch,
        length=length,
        gate=option == " gated",
        margin=shape.heads * (option == " sliced"),
        sequences=dice.size(length // 256) * (option == " packed"),
    )
    return (_scan_row if kind == "scan" else _training_row)(device, describe(shape) + option, shape)
