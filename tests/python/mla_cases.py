"""Random MLA calls, with NaN in every unused cache row and junk in every unused table entry."""

import itertools
import math

import torch
from kernel_tables import each_kernel

import tegula
from tegula.reference import mla as reference
from tegula.reference.mla_cache import quantize

TOLERANCE = {torch.bfloat16: 4e-3, torch.float16: 6e-4}
SCALED = ["deepseek_v32", "deepseek_v4", "int8", "int4"]
QUANTIZED = ["e4m3", "e5m2", *SCALED]
FORMATS = ["plain", *QUANTIZED]


def starts_of(counts, first=0):
    return torch.tensor(list(itertools.accumulate(counts, initial=first)), dtype=torch.int32)


def widths_of(format):
    return (512, 512) if format == "deepseek_v4" else (576, 512)


def random_pool(used, kv_heads, width, dtype, device, format):
    """Rows for the [page, token] that are `used`. In a scaled format, neighbouring scales differ."""
    pool = torch.randn(*used.shape, kv_heads, width, dtype=dtype, device=device)
    if format in SCALED:
        pool.unflatten(-1, (-1, 32)).mul_(0.1 + 1.3 * torch.rand(*pool.shape[:-1], width // 32, 1, device=device))
    return pool.masked_fill_(~used.to(device)[..., None, None], math.nan)


def finish_call(call, device, *, format, fp8_q, separate, sinks):
    """Adds sinks, quantizes, splits off RoPE parts and moves everything to the device."""
    if sinks:
        call["sinks"] = 3 * torch.randn(call["q"].shape[-2])
    if fp8_q:
        call["q"], call["q_scale"] = (call["q"] / 0.03).to(torch.float8_e4m3fn), torch.tensor([0.03])
    for name in separate:
        parts = call[name].tensor_split([call["value_width"]], -1)
        call[name], call[f"{name}_rope"] = (x.contiguous() for x in parts)
    if format != "plain":
        scale = None if format in SCALED else torch.tensor([0.07], device=device)
        for name in {"cache", "extra_cache", "cache_rope"} & call.keys():
            pool = quantize(call[name], format, scale)
            call[name] = pool.data if name == "cache_rope" else pool
    return {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in call.items()}


def make_call(
    device,
    lengths,
    *,
    heads=16,
    queries=1,
    kv_heads=1,
    widths=None,
    format="plain",
    fp8_q=False,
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
    batch, (width, value_width) = len(lengths), widths or widths_of(format)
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
    cache = random_pool(used, kv_heads, width, dtype, device, format)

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
    return finish_call(call, device, format=format, fp8_q=fp8_q, separate=separate, sinks=sinks) | options


def make_sparse_call(
    device,
    rows,
    topk,
    *,
    extra_topk=None,
    heads=16,
    kv_heads=1,
    widths=None,
    format="plain",
    fp8_q=False,
    page_sizes=(64, 2),
    slots=512,
    dtype=torch.bfloat16,
    ignored=0.2,
    cut=False,
    separate=(),
    sinks=False,
    **options,
):
    """Keyword arguments for a sparse `mla_decode`. Slot 0 and every other slot that no list names hold NaN.

    `rows` is (batch, queries) or (tokens,). `ignored` is the share of indices outside the pool. With `cut`, lists have
    random lengths, of which the first is 0, and name slot 0 past them.
    """
    width, value_width = widths or widths_of(format)
    call = {"q": torch.randn(*rows, heads, width, dtype=dtype), "value_width": value_width}
    for prefix, count, page_size in zip(("", "extra_"), (topk, extra_topk), page_sizes, strict=True):
        if count is None:
            continue
        size = -(-slots // page_size) * page_size
        indices = torch.randint(1, size, (*rows, count), dtype=torch.int32)
        used = torch.zeros(size, dtype=torch.bool).index_fill_(0, indices.flatten().long(), True)
        outside = torch.tensor([-1, -1, size, -(2**31), 2**31 - 1], dtype=torch.int32)[torch.randint(5, indices.shape)]
        indices = torch.where(torch.rand(indices.shape) < ignored, outside, indices)
        if cut:
            lengths = torch.randint(count + 1, rows[:1], dtype=torch.int32) * (torch.arange(rows[0]) > 0)
            indices.masked_fill_(torch.arange(count) >= lengths.view(-1, *[1] * len(rows)), 0)
            call[f"{prefix}topk_length"] = lengths
        call[f"{prefix}indices"] = indices
        call[f"{prefix}cache"] = random_pool(used.view(-1, page_size), kv_heads, width, dtype, device, format)
    return finish_call(call, device, format=format, fp8_q=fp8_q, separate=separate, sinks=sinks) | options


def schedule_of(call):
    page_size = call["cache"].data.shape[1]
    return tegula.mla_schedule(call["lengths"], call["page_table"], page_size, page_starts=call.get("page_starts"))


def tuned_kernels(backend):
    """Every kernel by name, so that a shape which the Hopper kernel should take cannot fall back unnoticed."""
    return backend.kernels("mla_decode")


def decode(call, **options):
    """Run into poisoned outputs."""
    q = call["q"]
    dtype = torch.bfloat16 if q.element_size() == 1 else q.dtype
    out = q.new_full((*q.shape[:-1], call["value_width"]), math.nan, dtype=dtype)
    lse = q.new_full(q.shape[:-1], math.nan, dtype=torch.float32)
    return tegula.mla_decode(**call, **options, out=out, lse=lse)


def bounds_of(call):
    """Keyword arguments for `assert_matches`: dequantized keys may be rounded, and FP8 weights are coarse."""
    if call["q"].element_size() == 1:
        return {"tolerance": 3e-2, "lse_tolerance": 1e-2}
    if getattr(call["cache"], "format", None) in SCALED:
        return {"tolerance": 1.25 * TOLERANCE[call["q"].dtype], "lse_tolerance": 2 * TOLERANCE[call["q"].dtype]}
    return {}


def assert_matches(found, expected, note=None, tolerance=None, lse_tolerance=1e-4):
    (out, lse), (expected_out, expected_lse) = found, expected
    # Each row is held to three times the bound of the whole, so that one bad row cannot hide among many.
    errors, sizes = (out.double() - expected_out).norm(dim=-1), expected_out.norm(dim=-1)
    tolerance, underflow = tolerance or TOLERANCE[out.dtype], torch.finfo(out.dtype).tiny
    good = errors <= 3 * tolerance * sizes + underflow
    assert good.all(), f"{note}: {int((~good).sum())} bad rows, first {(~good).nonzero()[:4].tolist()}"
    assert errors.norm() <= tolerance * sizes.norm() + underflow, note
    torch.testing.assert_close(
        lse.double(), expected_lse, rtol=1e-5, atol=lse_tolerance, msg=lambda text: f"{note}: {text}"
    )


def check(call, kernels, **options):
    expected = reference.mla_decode(**call)
    for kernel in kernels:
        assert_matches(decode(call, kernel=kernel, **options), expected, kernel, **bounds_of(call))


def kernels_for(backend, call, tuned=False, **options):
    """Every kernel that takes the call. With `tuned`, the tuned ones must be among them."""
    sizes = each_kernel(backend, "mla_decode", lambda name: tegula.mla_decode_workspace(**call, **options, kernel=name))
    found = list(sizes)
    if tuned:
        assert set(tuned_kernels(backend)) <= {*found, None}
    return found


def check_all(backend, call, tuned=False, **options):
    check(call, kernels_for(backend, call, tuned, **options), **options)
