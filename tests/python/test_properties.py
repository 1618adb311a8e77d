"""Every kernel of every table against float64, on random calls, with guard bytes around every tensor.

The layout operations have such tests of their own, since their results are exact.
"""

import math
from functools import partial

import pytest
import ssd_cases
import ssd_gradient_cases
import torch
from gradient_cases import DTYPES, assert_near, check_gradients, in_float64
from mla_cases import FORMATS, assert_matches, bounds_of, kernels_for, widths_of
from random_cases import Draw, seeds

import tegula
from tegula.reference import conv, mla, mla_cache, norm

pytestmark = pytest.mark.usefixtures("guards")


def test_the_guards_see_a_stray_store(guards):
    class Stray:
        @staticmethod
        def store(x, offset):
            x.as_strided((), (), x.storage_offset() + offset).fill_(1)

    library, x = guards(Stray()), torch.zeros(3, 4)[:, :3]
    library.store(x, 4)
    assert x.nonzero().tolist() == [[1, 0]]
    for offset in (-1, 3, 12):
        with pytest.raises(AssertionError, match="store wrote outside its tensors"):
            library.store(x, offset)


@seeds(16)
def test_convolution(backend, seed):
    draw = Draw(backend, seed)
    batch, length = draw.randint(1, 2), draw.randint(1, 70)
    packing, count = draw.packing(batch, length)
    case = draw.convolution(batch, length) | packing
    if seed % 4 == 1:
        case["x"] = draw.placed(case["x"].mT, whole_rows=True).mT
    if draw.flag():
        case["initial_states"] = draw.normal(count, len(case["weight"]), case["weight"].shape[1] - 1)

    def outputs(function, **given):
        final = given["x"].new_full((count, len(given["weight"]), given["weight"].shape[1] - 1), math.nan)
        return function(**given, final_states=final), final

    for kernel in backend.kernels("causal_conv_backward"):
        ours = partial(outputs, partial(tegula.causal_conv, kernel=kernel))
        check_gradients(ours, partial(outputs, conv.causal_conv), case, ["x", "weight", "bias", "initial_states"], 2)


@pytest.mark.parametrize("slotted", [[], ["initial_slots"], ["final_slots"], ["initial_slots", "final_slots"]], ids=str)
def test_rows_without_tokens_under_seq_idx(backend, slotted):
    draw = Draw(backend, 0)
    packing = {"seq_idx": draw.indices([[], []])} | dict.fromkeys(slotted, draw.indices([1, 0]))
    case = draw.recurrence(2, 0) | packing
    ssd_cases.check(backend, case | {"initial_states": draw.states(case, 2), "final_states": draw.states(case, 2)})

    case = draw.convolution(2, 0) | packing
    shape = (2, len(case["weight"]), case["weight"].shape[1] - 1)
    case |= {name: draw.normal(*shape, dtype=torch.float32) for name in ("initial_states", "final_states")}
    exact = in_float64(case)
    tegula.causal_conv(**case), conv.causal_conv(**exact)
    assert torch.equal(case["final_states"].cpu(), exact["final_states"].float())


@seeds(16)
def test_convolution_step(backend, seed):
    draw = Draw(backend, seed)
    case = draw.convolution(3, draw.randint(1, 5)) | {"slots": draw.indices(draw.sample(range(-1, 5), 3))}
    channels, width = case["weight"].shape
    state = draw.normal(5, channels, width - 1 + draw.randint(0, 1), dtype=case["x"].dtype if draw.is_orderly else None)
    if draw.is_orderly:
        state = state.contiguous() if draw.flag() else state.mT.contiguous().mT
    elif draw.flag():
        case["positions"] = draw.indices(draw.choices(range(20), k=3))
    exact = in_float64(case | {"state": state})
    expected = conv.causal_conv_step(**exact)
    for kernel in backend.kernels("causal_conv_step"):
        own = state.clone() if draw.is_orderly else draw.placed(state)
        assert_near(tegula.causal_conv_step(own, **case, kernel=kernel), expected, kernel)
        assert torch.equal(own.cpu(), exact["state"].to(own.dtype)), kernel


@seeds(16)
def test_norm(backend, seed):
    draw = Draw(backend, seed)
    size, dtype = draw.size(draw.choice([64, 1200])) + 8, draw.choice(DTYPES)
    shape = (draw.randint(1, 9), size * draw.randint(1, 3))
    case = {"x": draw.normal(*shape, dtype=dtype), "z": draw.normal(*shape, dtype=dtype) if seed % 3 else None}
    for name in ("weight", "bias")[: draw.randint(1, 2)]:
        case[name] = draw.normal(shape[1]).clone() if draw.flag() else draw.normal(shape[1], dtype=dtype).clone()
    case |= {"group_size": size, "norm_before_gate": draw.flag()}
    for kernel in backend.kernels("rms_norm_backward"):
        check_gradients(
            lambda kernel=kernel, **given: (tegula.rms_norm(**given, kernel=kernel),),
            lambda **given: (norm.rms_norm(**given),),
            case,
            ["x", "weight", "bias", "z"],
        )


@seeds(8)
def test_scan_and_its_gradients(backend, seed):
    draw = Draw(backend, seed)
    batch, length = draw.randint(1, 2), draw.randint(20, 150)
    packing, count = draw.packing(batch, length)
    case = draw.recurrence(batch, length) | packing
    if draw.flag():
        case["initial_states"] = draw.states(case, count)
    out = draw.placed(torch.full_like(case["x"], math.nan))
    ssd_cases.check(backend, case | {"out": out, "final_states": draw.states(case, count).fill_(math.nan)})
    case |= {"dout": draw.normal(*out.shape, dtype=out.dtype), "dfinal": draw.states(case, count)}
    ssd_gradient_cases.check(backend, case, draw.choice([8, "heads"] if draw.is_orderly else [1, 2, "tokens"]))


@seeds(10)
def test_step(backend, seed):
    draw = Draw(backend, seed)
    case = draw.recurrence(3, draw.randint(1, 3))
    case |= {"state": draw.states(case, 7, draw.choice(DTYPES)), "slots": draw.indices(draw.sample(range(-1, 4), 3))}
    if draw.flag():
        case["write_slots"] = draw.indices(draw.sample([-1, 4, 5, 6], 3))
    ssd_cases.check(backend, case | {"out": draw.placed(torch.full_like(case["x"], math.nan))}, "ssd_step")


@seeds(10)
def test_attention(backend, seed):
    draw = Draw(backend, seed)
    call = draw.attention(sparse=seed % 3 == 0, sinks=draw.flag())
    for name in ("q", "cache"):
        if torch.is_tensor(call[name]):
            call[name] = draw.placed(call[name], whole_rows=True)
    expected = mla.mla_decode(**call)
    out, lse = draw.placed(expected[0].to(call["q"].dtype), whole_rows=True), draw.placed(expected[1].float())
    for kernel in kernels_for(backend, call, out=out, lse=lse):
        tegula.mla_decode(**call, out=out.fill_(math.nan), lse=lse.fill_(math.nan), kernel=kernel)
        assert_matches((out, lse), expected, kernel, **bounds_of(call))


@seeds(len(FORMATS))
def test_writing_and_gathering(backend, seed):
    draw = Draw(backend, seed)
    format, pages, page_size, dtype = FORMATS[seed], draw.randint(1, 4), draw.randint(1, 9), draw.choice(DTYPES)
    width, scale = widths_of(format)[0], 0.1 if format in ("e4m3", "e5m2") else None
    values = torch.randn(pages * page_size, 1, width, device=backend.device).bfloat16().to(dtype)
    slots = draw.indices(draw.sample(range(len(values)), len(values)))
    parts = [draw.placed(part, whole_rows=True) for part in values[slots].split([width - 64, 64], -1)]
    for kernel in backend.kernels("mla_write"):
        cache = tegula.MlaCache.zeros(
            pages, page_size, format, width=width, dtype=torch.float16, scale=scale, device=backend.device
        )
        cache.write(*parts, slots, kernel=kernel)
        rows = values.half() if format == "plain" else values
        expected = mla_cache.quantize(rows.unflatten(0, (pages, -1)), format, cache.scale)
        assert torch.equal(cache.data.view(torch.uint8), expected.data.view(torch.uint8))
        out = cache.gather(slots, out=draw.placed(torch.full_like(values, math.nan), whole_rows=True), kernel=kernel)
        assert torch.equal(out, mla_cache.dequantize(expected, slots // page_size, slots % page_size).float().to(dtype))


@seeds(6)
def test_merging(backend, seed):
    draw = Draw(backend, seed)
    parts, shape, dtype = (
        draw.randint(1, 5),
        (draw.randint(1, 5), draw.randint(1, 5), draw.size(600)),
        draw.choice(DTYPES),
    )
    outs = [draw.placed(draw.normal(*shape, dtype=dtype), whole_rows=True) for _ in range(parts + 1)]
    lses = [draw.normal(*shape[:2], dtype=torch.float32) for _ in range(parts + 1)]
    out, lse = tegula.merge_attention(outs[1:], lses[1:], out=outs[0].fill_(math.nan), lse=lses[0].fill_(math.nan))
    stacked = torch.stack(lses[1:]).double()
    assert_near(out, (stacked.softmax(0)[..., None] * torch.stack(outs[1:])).sum(0))
    assert_near(lse, stacked.logsumexp(0))
