"""Checks `tegula.distributed` against one device. A test starts it, with a backend and the number of ranks."""

import datetime
import itertools
import sys
import tempfile

import torch
import torch.distributed as dist

import tegula
from tegula import distributed
from tegula.reference import mla, ssd

LENGTH, HEADS = 90, 4


def assert_near(name, found, expected, tolerance):
    error = (found.double() - expected).norm() / expected.norm().clamp(min=1e-30)
    assert error <= tolerance, f"{name} is off by {error:.1e} on rank {dist.get_rank()}"


def check_scan(group, cuts, seq_idx=None):
    """Rank r has the tokens from cuts[r] to cuts[r + 1]."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    mine = slice(cuts[rank], cuts[rank + 1])
    shapes = {"x": (HEADS, 8), "dt": (HEADS,), "B": (2, 16), "C": (2, 16), "z": (HEADS, 8)}
    whole = {name: torch.randn(2, LENGTH, *shape) for name, shape in shapes.items()}
    # Slow decay, so that every piece reaches the end.
    whole |= {"A": -0.05 * torch.rand(HEADS), "D": torch.randn(HEADS), "dt_bias": torch.randn(HEADS) - 1}
    whole["initial_states"] = torch.randn(2, HEADS, 8, 16)
    dout, dfinal = torch.randn_like(whole["x"]), torch.randn_like(whole["initial_states"])
    options = {"dt_softplus": True, "dt_limit": (0.1, 1.0)}

    exact = {name: x.double().requires_grad_() for name, x in whole.items()}
    expected_final = torch.zeros_like(dfinal, dtype=torch.float64)
    expected = ssd.ssd_scan(**exact, **options, seq_idx=seq_idx, final_states=expected_final)
    ((expected * dout).sum() + (expected_final * dfinal).sum()).backward()

    ours = {name: (x[:, mine] if name in shapes else x).clone().requires_grad_() for name, x in whole.items()}
    final, indices = torch.zeros_like(dfinal), None if seq_idx is None else seq_idx[:, mine]
    out = distributed.ssd_scan(**ours, **options, seq_idx=indices, final_states=final, group=group)
    loss = (out * dout[:, mine]).sum()
    if rank == ranks - 1:
        assert_near("final_states", final, expected_final, 1e-4)
        loss = loss + (final * dfinal).sum()
    loss.backward()

    assert_near("out", out, expected[:, mine], 1e-4)
    for name, x in ours.items():
        gradient = torch.zeros_like(x) if x.grad is None else x.grad
        if name not in shapes:
            dist.all_reduce(gradient, group=group)
        assert_near(f"d{name}", gradient, exact[name].grad[:, mine] if name in shapes else exact[name].grad, 1e-4)


def check_decode(group, interleave, queries, **options):
    lengths = torch.tensor([0, 1, 3, 5, 64, 66, LENGTH]).int()
    q, rows = torch.randn(len(lengths), queries, HEADS, 80).bfloat16(), torch.randn(len(lengths), LENGTH, 1, 80)
    options["value_width"] = 64
    expected, expected_lse = mla.mla_decode(q, rows.bfloat16(), lengths, **options)

    sharding = {"interleave": interleave, "group": group}
    table = torch.randperm(len(lengths) * 12).view(-1, 12).int()
    cache = tegula.MlaCache(torch.full((table.numel(), 8, 1, 80), torch.nan).bfloat16())
    for request, length in enumerate(lengths.tolist()):
        owners, places = distributed.locate(torch.arange(length), **sharding)
        slots = (table[request, places // 8] * 8 + places % 8).where(owners == dist.get_rank(group), -1)
        cache.write(rows[request, :length], None, slots)
        assert (slots >= 0).sum() == distributed.shard_lengths(lengths, **sharding)[request]

    out, lse = distributed.mla_decode(q, cache, lengths, table, **sharding, **options)
    assert_near("out", out, expected, 5e-3)
    torch.testing.assert_close(lse.double(), expected_lse, rtol=0, atol=2e-3)


def check_group(group):
    ranks = dist.get_world_size(group)
    even = [LENGTH * rank // ranks for rank in range(ranks + 1)]
    check_scan(group, even)
    check_scan(group, [0, *[1, 1, 70][: ranks - 1], LENGTH])
    # Sequences that start on a cut, that start within a piece, and that span several pieces.
    starts = torch.tensor([[45, 50], [3, 89]])
    check_scan(group, even, (torch.arange(LENGTH)[:, None] >= starts[:, None]).sum(-1).int())

    for interleave, queries in itertools.product((1, 8, 64), (1, 4)):
        check_decode(group, interleave, queries, causal=True)
    check_decode(group, 2, 3, sinks=torch.randn(HEADS), scale=0.2)
    check_decode(group, 2, 5, mask=torch.rand(7, 5, 5) < 0.6, causal=True)


def run(rank, backend, ranks, folder):
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank)
        torch.set_default_device("cuda")
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, ranks, rank)
    torch.manual_seed(0)
    check_group(None)
    if ranks == 4:
        check_group([dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2])
    dist.destroy_process_group()


if __name__ == "__main__":
    backend, ranks = sys.argv[1], int(sys.argv[2])
    with tempfile.TemporaryDirectory() as folder:
        method = "fork" if backend == "gloo" else "spawn"  # A fork saves importing PyTorch again, but loses the GPU.
        torch.multiprocessing.start_processes(run, (backend, ranks, folder), ranks, start_method=method)
