"""Trains a small Mamba-2 language model twice from the same start: on tegula's mixer, and on one in plain PyTorch.

The text is the source of Python's standard library, as bytes. The two losses are plotted together. It needs
matplotlib and tqdm.
"""

import argparse
import copy
import math
import sysconfig
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional
from tqdm import trange

import tegula

HEAD_DIM, STATE, CHUNK, EPS = 64, 64, 64, 1e-5

Mixer = Callable[..., Tensor]


def plain_scan(x: Tensor, steps: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
    """The chunked form, for one group. Axes: b row, c and k chunks, s and t tokens, h head, p channel, n state."""

    def decays(logs: Tensor) -> Tensor:
        """[..., t, s]: from after s through t, and 0 where s is the later."""
        sums = logs.cumsum(-1)
        is_later = logs.new_ones(logs.shape[-1], logs.shape[-1], dtype=torch.bool).triu(1)
        return (sums[..., None] - sums[..., None, :]).masked_fill(is_later, -math.inf).exp()

    x, B, C = (tensor.unflatten(1, (-1, CHUNK)) for tensor in (x * steps[..., None], B, C))
    logs = (steps * A).mT.unflatten(2, (-1, CHUNK))
    within = decays(logs)
    own = torch.einsum("bhcts,bcshp->bcthp", within * (C @ B.mT)[:, None], x)
    added = torch.einsum("bhcs,bcshp,bcsn->bchpn", within[..., -1, :], x, B)
    between = decays(functional.pad(logs.sum(-1), (1, 0)))[..., :-1, 1:]
    states = torch.einsum("bhck,bkhpn->bchpn", between, added)
    earlier = torch.einsum("bctn,bchpn,bhct->bcthp", C, states, logs.cumsum(-1).exp())
    return (own + earlier).flatten(1, 2)


def plain_mixer(
    zxbcdt: Tensor, conv_weight: Tensor, conv_bias: Tensor, dt_bias: Tensor, A: Tensor, D: Tensor, norm_weight: Tensor
) -> Tensor:
    """What `tegula.mamba2_mixer` computes, in float32."""
    inner, channels = len(norm_weight), len(conv_weight)
    with torch.autocast(zxbcdt.device.type, enabled=False):
        z, xBC, dt = zxbcdt.float().tensor_split([inner, inner + channels], -1)
        history = functional.pad(xBC.mT, (conv_weight.shape[1] - 1, 0))
        xBC = functional.silu(functional.conv1d(history, conv_weight[:, None], conv_bias, groups=channels)).mT
        x, B, C = xBC.tensor_split([inner, inner + STATE], -1)
        x = x.unflatten(-1, (-1, HEAD_DIM))
        y = plain_scan(x, functional.softplus(dt + dt_bias), A, B, C) + D[:, None] * x
        return functional.rms_norm(y.flatten(-2) * functional.silu(z), [inner], norm_weight, EPS)


class Layer(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        inner = 2 * hidden
        heads, channels = inner // HEAD_DIM, inner + 2 * STATE
        self.norm = nn.RMSNorm(hidden, EPS)
        self.in_proj = nn.Linear(hidden, inner + channels + heads, bias=False)
        self.conv_weight = nn.Parameter(torch.rand(channels, 4) - 0.5)
        self.conv_bias = nn.Parameter(torch.zeros(channels))
        self.dt_bias = nn.Parameter(torch.logspace(-3, -1, heads).expm1().log())
        self.A_log = nn.Parameter(torch.empty(heads).uniform_(1, 16).log())
        self.D = nn.Parameter(torch.ones(heads))
        self.norm_weight = nn.Parameter(torch.ones(inner))
        self.out_proj = nn.Linear(inner, hidden, bias=False)

    def forward(self, x: Tensor, mixer: Mixer) -> Tensor:
        weights = (self.conv_weight, self.conv_bias, self.dt_bias, -self.A_log.exp(), self.D)
        mixed: Tensor = self.out_proj(mixer(self.in_proj(self.norm(x)), *weights, norm_weight=self.norm_weight))
        return x + mixed


class Model(nn.Module):
    def __init__(self, hidden: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, hidden)
        self.layers = nn.ModuleList(Layer(hidden) for _ in range(layers))
        self.head = nn.Sequential(nn.RMSNorm(hidden, EPS), nn.Linear(hidden, 256, bias=False))

    def forward(self, tokens: Tensor, mixer: Mixer) -> Tensor:
        x = self.embedding(tokens[:, :-1])
        for layer in self.layers:
            x = layer(x, mixer)
        return functional.cross_entropy(self.head(x).flatten(0, 1), tokens[:, 1:].flatten())


def train(title: str, model: Model, mixer: Mixer, batches: Tensor) -> list[float]:
    """Return each step's loss. A GPU trains under bfloat16 autocast, and a CPU in float32."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    losses = []
    start = time.perf_counter()
    for step in (progress := trange(len(batches), desc=title)):
        with torch.autocast("cuda", torch.bfloat16, enabled=batches.is_cuda):
            loss = model(batches[step].long(), mixer)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    print(f"{title}: loss {losses[0]:.3f} to {losses[-1]:.3f} in {time.perf_counter() - start:.1f} s")
    return losses


def random_batches(steps: int, batch: int, length: int) -> Tensor:
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray().join(path.read_bytes() for path in sources), dtype=torch.uint8)
    windows = text.unfold(0, length + 1, 1)
    return windows[torch.randint(len(windows), (steps, batch))]


def plot(losses: dict[str, list[float]], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="loss, nats a byte")
    for (title, values), width in zip(losses.items(), (2.5, 1), strict=True):
        axes.plot(values, label=title, linewidth=width)
    axes.legend()
    figure.savefig(path, dpi=150)


def main(arguments: Sequence[str] | None = None) -> dict[str, list[float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--plot", type=Path, default=Path("loss.png"))
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error(f"--steps must be at least 1, found {options.steps}")

    torch.manual_seed(0)
    hidden, layers, batch, length = (64, 2, 4, 128) if options.device == "cpu" else (256, 4, 16, 512)
    model = Model(hidden, layers).to(options.device)
    batches = random_batches(options.steps, batch, length).to(options.device)
    mixers: dict[str, Mixer] = {"tegula": tegula.mamba2_mixer, "plain PyTorch": plain_mixer}
    losses = {title: train(title, copy.deepcopy(model), mixer, batches) for title, mixer in mixers.items()}

    gaps = [abs(ours - plain) for ours, plain in zip(*losses.values(), strict=True)]
    plot(losses, options.plot)
    print(f"The losses differ by {sum(gaps) / len(gaps):.4f} on average, and {max(gaps):.4f} at most: {options.plot}")
    return losses


if __name__ == "__main__":
    main()
