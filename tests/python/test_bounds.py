"""Garbage in an index tensor reaches nothing outside the tensors, and sizes past a limit are refused.

The host target checks each load and store. Elsewhere, guard bytes show stray stores.
"""

import contextlib
from functools import partial

import pytest
import torch
from kernel_tables import each_kernel
from mla_cases import make_call, make_sparse_call, schedule_of
from random_cases import Draw, labels, seeds

import tegula

pytestmark = pytest.mark.usefixtures("guards")


def spoil(draw, x):
    """A third of the values become the type's extremes, or anything near the valid ones."""
    limits = torch.iinfo(x.dtype)
    far = [limits.min, limits.max, limits.max // 2 + 1, -1, 2**16, *([2**32 + 1] * (x.dtype == torch.int64))]
    near = range(-3, 2 * min(int(x.max()), 500) + 9)
    values = [draw.choice(draw.choice([far, near, near, *[[value]] * 6])) for value in x.flatten().tolist()]
    values[draw.randrange(len(values))] = draw.choice(far)
    return x.new_tensor(values).view(x.shape)


def check(draw, operation, function, case):
    """Spoils each index tensor in turn. Only a CPU can look at the values, and refuse them."""
    names = [name for name, x in case.items() if getattr(x, "dtype", None) in (torch.int32, torch.int64)]
    assert names
    for name in names:
        with contextlib.suppress(ValueError) if draw.backend.name == "cpu" else contextlib.nullcontext():
            spoiled = case | {name: spoil(draw, case[name])}
            each_kernel(draw.backend, operation, lambda kernel, spoiled=spoiled: function(**spoiled, kernel=kernel))


def with_gradient(function, *, x, **case):
    out = function(x.detach().requires_grad_(), **case)
    out.backward(torch.ones_like(out))


def pools(draw, states, length, by_labels):
    cuts = draw.cuts(length)
    packing = {"seq_idx": draw.indices([labels(cuts)])} if by_labels else {"cu_seqlens": draw.indices(cuts)}
    slots = {
        f"{end}_slots": draw.indices(draw.sample(range(len(states)), len(cuts) - 1)) for end in ("initial", "final")
    }
    return packing | slots | {"initial_states": states, "final_states": states.clone()}


@seeds(4)
def test_convolution(backend, seed):
    draw = Draw(backend, seed)
    case = draw.convolution(1, 43)
    states = draw.normal(4, len(case["weight"]), case["weight"].shape[1] - 1, dtype=case["x"].dtype).contiguous()
    if seed % 2:
        case["x"] = case["x"].mT.contiguous().mT
    check(draw, "causal_conv", partial(with_gradient, tegula.causal_conv), case | pools(draw, states, 43, seed < 2))
    step = case | {"x": case["x"][0, :3], "state": states, "slots": draw.indices([2, 0, 3])}
    ring = {"positions": draw.indices([5, 0, 7])} if seed % 2 else {}
    check(draw, "causal_conv_step", tegula.causal_conv_step, step | ring)


@pytest.mark.parametrize("by_labels", [False, True])
def test_the_scan_s_gradients(backend, by_labels):
    """The scan and the step have such tests beside their others."""
    draw = Draw(backend, 2 * by_labels)
    case = draw.recurrence(1, 140)
    case |= pools(draw, draw.states(case, 4), 140, by_labels)
    case["initial_states"] = case["initial_states"][: len(case["initial_slots"])]  # Hopper's kernel takes no more.
    check(draw, "ssd_scan_backward", partial(with_gradient, tegula.ssd_scan), case)


@pytest.mark.parametrize(("format", "heads"), [("plain", 4), ("int8", 64)])
@pytest.mark.parametrize("kind", ["shared prefixes", "ragged", "sparse"])
def test_attention(backend, kind, format, heads):
    options = {"format": format, "heads": heads}
    if kind == "shared prefixes":
        call = make_call(backend.device, [200, 140, 130], prefixes=[([0, 1, 2], 128)], **options)
        call["schedule"] = schedule_of(call)
    elif kind == "ragged":
        call = make_call(
            backend.device, [70, 9, 30], queries=[1, 0, 2], table="flat", page_size=8, causal=True, **options
        )
    else:
        call = make_sparse_call(backend.device, (3, 1), 70, extra_topk=9, cut=True, **options)
    check(Draw(backend, heads), "mla_decode", tegula.mla_decode, call)


@seeds(2)
def test_the_schedule_and_the_cache(backend, seed):
    draw = Draw(backend, seed)
    call = make_call(backend.device, [200, 140, 130], table=["rows", "flat"][seed], prefixes=[([0, 2], 128)])
    case = {name: call[name] for name in ("lengths", "page_table", "page_starts") if name in call}
    check(draw, "mla_schedule", lambda kernel, **given: tegula.mla_schedule(**given, page_size=64), case)
    cache = tegula.MlaCache.zeros(2, 5, ["plain", "int4"][seed], device=backend.device)
    slots = {"slots": draw.indices(range(8))}
    check(draw, "mla_write", partial(cache.write, torch.ones(8, 576, device=backend.device), None), slots)
    check(draw, "mla_gather", cache.gather, slots)


def huge(*shape, dtype=torch.bfloat16):
    return torch.zeros((), dtype=dtype).expand(shape)


def rows(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape[-1], dtype=dtype).expand(shape)


def decode(q, cache, **options):
    lengths = torch.zeros(1, dtype=torch.int32)
    tegula.mla_decode(q, cache, lengths, out=torch.zeros(1, 1, 1, 8, dtype=q.dtype), **options)


def convolve(x):
    tegula._library.native.run_causal_conv(x, huge(x.shape[2], 4), *[None] * 5, x, None, None, True, -1, None)


def normalize(x):
    tegula._library.native.run_rms_norm(x, huge(x.shape[1]), None, None, x, 0.0, x.shape[1], True, None)


TOO_LARGE = {
    "causal_conv: x must have at most 16777216 channels": lambda: convolve(huge(1, 1, 2**24 + 1)),
    "causal_conv: x must have at most 268435456 tokens a row": lambda: convolve(huge(2, 2**28 + 1, 1)),
    "rms_norm: x must have at most 16777216 channels": lambda: normalize(huge(1, 2**24 + 1)),
    "rms_norm: x must have at most 1073741824 rows": lambda: normalize(huge(2**30 + 1, 8)),
    "mla_decode: q must have at most 1073741824 rows": lambda: decode(rows(1, 2**15, 2**16, 8), rows(1, 1, 1, 8)),
    "mla_decode: cache must have at most 2147483647 pages": lambda: decode(
        rows(1, 1, 1, 8), rows(2**31, 1, 1, 8), page_table=torch.zeros(1, 1).int()
    ),
    "mla_gather: cache must have at most 2147483647 slots": lambda: tegula.MlaCache(rows(2**25, 64, 1, 8)).gather(
        torch.zeros(1, dtype=torch.int32)
    ),
}


@pytest.mark.parametrize("message", TOO_LARGE)
def test_sizes_past_a_limit_are_refused(message):
    with pytest.raises(ValueError, match=message):
        TOO_LARGE[message]()
