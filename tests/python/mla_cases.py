"""Random MLA calls, with NaN in every unused cache row and junk in every unused table entry."""

import itertools
import math

import torch

import tegula
from tegula.reference import mla as reference

TOLERANCE = {torch.bfloat16: 4e-3, torch.float16: 6e-4}


def starts_of(counts, first=0):
    return torch.tensor(list(itertools.accumulate(counts, initial=first)), dtype=torch.int32)


def make_call(
    device,
    lengths,
    *,
    heads=16,
    queries=1,
    kv_heads=1,
    widths=(576, 512),
    page_size=64,
    dtype=torch.bfloat16,
    table="rows",
    prefixes=(),
    separate=(),
    tree=False,
    sinks=False,
    **options,
):
    """Keyword arguments for `mla_decode`.

    `queries` is a count, or a list of counts; ragged queries get one padding token in front and two behind.
    `table` is "rows", "flat" or None. `prefixes` holds (requests, tokens): those requests begin with the same pages.
    `separate` names which of "q" and "cache" have their RoPE part in a tensor of its own.
    """
    batch, (width, value_width) = len(lengths), widths
    page_size = page_size if table else max(lengths) + 5
    counts = [-(-length // page_size) for length in lengths] if table else [1] * batch
    pool = torch.randperm(sum(counts) + 1)[1:] if table else torch.arange(batch)
    pages = list(pool.split(counts))
    for members, tokens in prefixes:
        for member in members:
            pages[member][: tokens // page_size] = pages[members[0]][: tokens // page_size]

    used = torch.zeros(sum(counts) + bool(table), page_size, dtype=torch.bool)
    for own, length in zip(pages, lengths, strict=True):
        used[own] |= torch.arange(len(own) * page_size).view(-1, page_size) < length
    cache = torch.randn(*used.shape, kv_heads, width, dtype=dtype, device=device)
    cache.masked_fill_(~used.to(device)[..., None, None], math.nan)

    ragged = not isinstance(queries, int)
    rows = (sum(queries) + 3,) if ragged else (batch, queries)
    call = {"q": torch.randn(*rows, heads, width, dtype=dtype), "cache": cache, "value_width": value_width}
    call["lengths"] = torch.tensor(lengths, dtype=torch.int32)
    if ragged:
        call["query_starts"] = starts_of(queries, first=1)
    if table == "flat":
        call["page_table"], call["page_starts"] = torch.cat(pages).int(), starts_of(counts)
    elif table:
        call["page_table"] = torch.randint(-(2**31), 2**31 - 1, (batch, max(counts) + 1), dtype=torch.int32)
        for row, own in zip(call["page_table"], pages, strict=True):
            row[: len(own)] = own
    if tree:
        call["mask"] = torch.rand(*rows, max([1, *queries]) if ragged else queries) < 0.5
    if sinks:
        call["sinks"] = 3 * torch.randn(heads)
    for name in separate:
        call[name], call[f"{name}_rope"] = (
            x.contiguous() for x in call[name].split([value_width, width - value_width], -1)
        )
    return {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in call.items()} | options


def schedule_of(call):
    page_size = call["cache"].shape[1]
    return tegula.mla_schedule(call["lengths"], call["page_table"], page_size, page_starts=call.get("page_starts"))


def tuned_kernels(backend):
    """The Hopper kernel by name, so that a shape which it should take cannot fall back unnoticed."""
    if backend.name == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        return [None]
    return ["sm90"] if backend.kernel_device == "gpu" else backend.kernels("mla_decode")


def decode(call, **options):
    """Run into poisoned outputs."""
    q = call["q"]
    out = q.new_full((*q.shape[:-1], call["value_width"]), math.nan)
    lse = q.new_full(q.shape[:-1], math.nan, dtype=torch.float32)
    return tegula.mla_decode(**call, **options, out=out, lse=lse)


def assert_matches(found, expected, note=None):
    (out, lse), (expected_out, expected_lse) = found, expected
    # Each row is held to three times the bound of the whole, so that one bad row cannot hide among many.
    errors, sizes = (out.double() - expected_out).norm(dim=-1), expected_out.norm(dim=-1)
    tolerance, underflow = TOLERANCE[out.dtype], torch.finfo(out.dtype).tiny
    good = errors <= 3 * tolerance * sizes + underflow
    assert good.all(), f"{note}: {int((~good).sum())} bad rows, first {(~good).nonzero()[:4].tolist()}"
    assert errors.norm() <= tolerance * sizes.norm() + underflow, note
    torch.testing.assert_close(lse.double(), expected_lse, rtol=1e-5, atol=1e-4, msg=lambda text: f"{note}: {text}")


def check(call, kernels, **options):
    expected = reference.mla_decode(**call)
    for kernel in kernels:
        assert_matches(decode(call, kernel=kernel, **options), expected, kernel)
