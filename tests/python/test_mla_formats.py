"""Dense attention to quantized caches, against float64 attention to the dequantized cache."""

import math

import pytest
import torch
from mla_cases import (
    QUANTIZED,
    SCALED,
    assert_matches,
    bounds_of,
    check,
    check_all,
    decode,
    kernels_for,
    make_call,
    schedule_of,
    widths_of,
)

import tegula
from tegula.reference import mla as reference
from tegula.reference.mla_cache import quantize


@pytest.mark.parametrize(("heads", "queries"), [(16, 1), (10, 3), (64, 2)])
@pytest.mark.parametrize("format", QUANTIZED)
def test_formats(backend, format, heads, queries):
    call = make_call(backend.device, [200, 0, 1, 65], heads=heads, queries=queries, format=format, causal=True)
    check_all(backend, call, tuned=True)


@pytest.mark.parametrize("format", QUANTIZED)
def test_float16_queries_and_odd_pages(backend, format):
    options = {"dtype": torch.float16, "page_size": 3, "table": "flat", "tree": True, "sinks": True}
    check_all(backend, make_call(backend.device, [100, 7], heads=4, queries=[3, 1], format=format, **options))


@pytest.mark.parametrize(("heads", "queries"), [(16, 1), (10, 3), (40, 1), (12, 7), (64, 1), (128, 2)])
def test_fp8_queries(backend, heads, queries):
    options = {"heads": heads, "queries": queries, "causal": True, "sinks": True}
    check_all(backend, make_call(backend.device, [200, 0, 65], format="e4m3", fp8_q=True, **options), tuned=True)


@pytest.mark.parametrize(("page_size", "separate"), [(1, []), (24, []), (33, ["cache"]), (64, ["q", "cache"])])
@pytest.mark.parametrize(("format", "fp8_q"), [("e4m3", True), ("e5m2", False), ("deepseek_v4", False)])
def test_boxes_and_scattered_rows(backend, format, fp8_q, page_size, separate):
    options = {"page_size": page_size, "separate": [] if format in SCALED else separate, "fp8_q": fp8_q}
    check_all(backend, make_call(backend.device, [400, 17], heads=8, format=format, **options), tuned=True)


@pytest.mark.parametrize("heads", [16, 32, 48, 64])
@pytest.mark.parametrize(
    ("format", "fp8_q", "widths"),
    [
        *(("e4m3", fp8_q, widths) for fp8_q in (False, True) for widths in [(576, 512), (288, 256)]),
        *((format, False, widths_of(format)) for format in ("plain", "deepseek_v4", "int4")),
    ],
)
def test_later_keys_outweigh_earlier_ones(backend, format, fp8_q, widths, heads):
    """There are enough requests for a block to take several tiles, and move its rows' bases on the way."""
    batch = 140 if backend.name == "cuda" else 3
    call = make_call(backend.device, [260] * batch, heads=heads, widths=widths, table=None)
    call["q"][..., 0] = 8 * torch.rand_like(call["q"][..., 0])
    call["cache"][..., 0] += 32 * (torch.arange(265, device=backend.device) // 64)[:, None]
    call["cache"] = quantize(call["cache"], format)
    bounds = bounds_of(call)
    if fp8_q:
        call["q"] = call["q"].to(torch.float8_e4m3fn)
        bounds = bounds_of(call) | {"lse_tolerance": 0.4}  # Scores reach 50, and the FP8 tensor cores cut their sums.
    expected = reference.mla_decode(**call)
    for kernel in kernels_for(backend, call):
        assert_matches(decode(call, kernel=kernel), expected, kernel, **bounds)


@pytest.mark.parametrize("fp8_q", [False, True])
@pytest.mark.parametrize(
    ("widths", "separate"), [((512, 512), []), ((320, 256), ["q"]), ((288, 256), ["cache"]), ((77, 50), [])]
)
def test_fp8_at_any_width(backend, widths, separate, fp8_q):
    options = {"widths": widths, "separate": separate, "fp8_q": fp8_q, "page_size": 16}
    check_all(backend, make_call(backend.device, [90, 20], heads=4, kv_heads=2, format="e4m3", **options))


@pytest.mark.parametrize("fp8_q", [False, True])
@pytest.mark.parametrize(
    ("widths", "heads", "invariant", "options"),
    [
        ((320, 256), 4, False, {"page_size": 3, "dtype": torch.float16}),
        ((288, 256), 32, False, {"page_size": 1}),
        ((288, 256), 40, True, {"separate": ["q", "cache"]}),
        ((320, 256), 128, True, {}),
        ((256, 256), 16, False, {}),
        ((528, 512), 16, False, {}),
    ],
)
def test_narrower_e4m3_rows_are_tuned_too(backend, widths, heads, invariant, options, fp8_q):
    call = make_call(backend.device, [400, 0, 65], heads=heads, widths=widths, format="e4m3", fp8_q=fp8_q, **options)
    check_all(backend, call, tuned=True, batch_invariant=invariant)


@pytest.mark.parametrize("format", ["deepseek_v32", "int4"])
def test_scaled_rows_of_several_kv_heads(backend, format):
    call = make_call(backend.device, [70, 20], heads=4, kv_heads=2, format=format, table=None, separate=["q"])
    check_all(backend, call)


def test_raw_bytes_without_a_scale(backend):
    call = make_call(backend.device, [70], heads=2, format="e5m2", scale=0.003)
    check_all(backend, call | {"cache": tegula.MlaCache(call["cache"].data.view(torch.uint8), "e5m2")})


@pytest.mark.parametrize("format", ["e4m3", "deepseek_v4", "int4"])
def test_shared_prefixes_and_batch_invariance(backend, format):
    call = make_call(backend.device, [600, 530], heads=4, format=format, prefixes=[([0, 1], 512)])
    check_all(backend, call, schedule=schedule_of(call))
    alone = call | {name: call[name][1:] for name in ("q", "lengths", "page_table")}
    assert torch.equal(decode(call, batch_invariant=True)[0][1:], decode(alone, batch_invariant=True)[0])


@pytest.mark.parametrize("heads", [16, 32])
@pytest.mark.parametrize(("format", "fp8_q"), [("plain", False), ("e4m3", True)])
def test_a_large_call_shares_prefixes_in_taller_blocks(backend, format, fp8_q, heads):
    """A kernel knows only the table's width, so that is what makes the call large."""
    options = {"heads": heads, "format": format, "fp8_q": fp8_q, "prefixes": [([0, 1, 2, 3, 4], 256)]}
    call = make_call(backend.device, [300, 270, 400, 256, 333, 50], **options)
    call["page_table"] = torch.nn.functional.pad(call["page_table"], (0, 2000), value=-1)
    check_all(backend, call, schedule=schedule_of(call))


@pytest.mark.parametrize("size", [1e-12, 1e12])
@pytest.mark.parametrize("format", SCALED)
def test_scales_far_from_one(backend, format, size):
    call = make_call(backend.device, [90], heads=4, widths=widths_of(format), scale=0.04 / size)
    check_all(backend, call | {"cache": quantize(call["cache"] * size, format)})


@pytest.mark.parametrize(("format", "fp8_q"), [("e4m3", True), *((format, False) for format in QUANTIZED)])
def test_an_infinite_token_or_a_bad_page_harms_only_its_request(backend, format, fp8_q):
    call = make_call(backend.device, [70, 70, 70], heads=2, widths=widths_of(format))
    if fp8_q:
        call["q"] = call["q"].to(torch.float8_e4m3fn)
    call["cache"][call["page_table"][0, 1], 3, 0, 200] = math.inf
    call["cache"] = quantize(call["cache"], format)
    expected = [x[2] for x in reference.mla_decode(**call)]
    if backend.name != "cpu":
        call["page_table"][1, 0] = -1
    for kernel in kernels_for(backend, call):
        out, lse = decode(call, kernel=kernel)
        assert out[: 1 if backend.name == "cpu" else 2].isnan().all(), kernel
        assert_matches((out[2], lse[2]), expected, kernel, **bounds_of(call))


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize(("format", "fp8_q"), [("e4m3", True), *((format, False) for format in QUANTIZED)])
def test_real_sizes(format, fp8_q, heads):
    check(make_call("cuda", [4641, 25118, 0, 1730], heads=heads, format=format, fp8_q=fp8_q), [None, "gpu"])


def as_format(call, format, change=lambda data: data):
    return {"cache": tegula.MlaCache(change(call["cache"].data), format)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: {"cache": c["cache"].data}, "cache must have dtype bfloat16, found uint8: .* its format named"),
        (lambda c: as_format(c, "int3"), "format must be one of plain, e4m3, .* found 'int3'"),
        (lambda c: as_format(c, "int4"), "cache must have 416 bytes a token for the format int4"),
        (lambda c: as_format(c, "e4m3"), "cache must have shape .*width=576"),
        (lambda c: as_format(c, "int8", lambda x: x.view(torch.float8_e5m2)), "dtype int8 or uint8 for the format"),
        (lambda c: as_format(c, "deepseek_v4", lambda x: x[..., :584]), "contiguous pages"),
        (lambda c: as_format(c, "int4", lambda x: x[..., 8:424]), "16-byte aligned"),
        (lambda c: {"value_width": 256}, "widths 576 and 512 for the format int8, found 576 and 256"),
        (lambda c: {"q": c["q"].to(torch.float8_e4m3fn)}, "q may be e4m3 only if the cache's format is too"),
        (lambda c: {"q_scale": torch.ones(2)}, "q_scale must have one element"),
        (lambda c: {"cache_rope": c["cache"].data}, "cache_rope must be left out"),
        (
            lambda c: {"cache": tegula.MlaCache(c["cache"].data, "int8", torch.ones(1))},
            "scale must come with the format",
        ),
    ],
)
def test_a_cache_that_does_not_fit_its_format_is_refused(change, message):
    call = make_call("cpu", [5], format="int8")
    with pytest.raises(ValueError, match=message):
        tegula.mla_decode(**call | change(call))
