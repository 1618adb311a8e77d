"""Attention to lists of slots, against its float64 definition."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mla_cases import FORMATS, assert_matches, check, check_all, decode, kernels_for, make_call, make_sparse_call

import tegula
from tegula.reference import mla as reference

SMALL = (320, 256)


def test_the_reference_agrees_with_the_dense_one():
    call = make_call("cpu", [6], heads=2, widths=(24, 16), page_size=4)
    indices = (call["page_table"][:, :2, None] * 4 + torch.arange(4)).view(1, 1, 8)
    indices[..., 6:] = -1
    sparse = reference.mla_decode(call["q"], call["cache"], indices=indices.flip(-1), value_width=16)
    torch.testing.assert_close(sparse, reference.mla_decode(**call))


@pytest.mark.parametrize("heads", [8, 64])
@pytest.mark.parametrize("format", FORMATS)
def test_formats(backend, format, heads):
    call = make_sparse_call(backend.device, (2, 2), 100, extra_topk=70, heads=heads, format=format, sinks=True)
    check_all(backend, call, tuned=True)


@pytest.mark.parametrize(("heads", "topk"), [(1, 1), (20, 64), (40, 515), (128, 130), (200, 33)])
def test_any_heads_and_topk(backend, heads, topk):
    check_all(backend, make_sparse_call(backend.device, (2, 1), topk, heads=heads, format="deepseek_v32"), tuned=True)


@pytest.mark.parametrize("heads", [4, 64])
@pytest.mark.parametrize("rows", [(3, 2), (5,)])
def test_lengths_cut_the_lists(backend, rows, heads):
    call = make_sparse_call(backend.device, rows, 150, extra_topk=90, heads=heads, format="deepseek_v4", cut=True)
    call["extra_topk_length"][0] = -3
    check_all(backend, call, tuned=True)


@pytest.mark.parametrize("ignored", [0.98, 1])
def test_lists_that_are_mostly_ignored(backend, ignored):
    check_all(backend, make_sparse_call(backend.device, (3,), 300, widths=SMALL, ignored=ignored, sinks=True))


@pytest.mark.parametrize(("format", "fp8_q"), [("plain", False), ("e4m3", True), ("deepseek_v4", False)])
@pytest.mark.parametrize(("heads", "cut"), [(8, False), (8, True), (128, False)])
def test_blocks_that_take_whole_lists(backend, format, fp8_q, heads, cut):
    """Some gangs get fewer lists than others. Lists of their own lengths stay whole only if no gang gets two."""
    tokens = (130 if backend.name == "cuda" else 4) * (1 if cut else 2) - 1
    options = {"heads": heads, "format": format, "fp8_q": fp8_q, "cut": cut, "ignored": 0.002}
    check_all(backend, make_sparse_call(backend.device, (tokens,), 330, **options), tuned=True)


def test_nothing_to_attend_to(backend):
    call = make_sparse_call(backend.device, (2, 1), 5, widths=SMALL)
    for change in ({"indices": call["indices"][..., :0]}, {"cache": call["cache"][:0]}):
        out, lse = decode(call | change)
        assert not out.any()
        assert (lse == -math.inf).all()
    assert decode(call | {"q": call["q"][:, :0], "indices": call["indices"][:, :0]})[0].shape == (2, 0, 16, 256)


@pytest.mark.parametrize(("heads", "sparse"), [(8, True), (64, True), (8, False)])
def test_max_scores(backend, heads, sparse):
    if sparse:
        call = make_sparse_call(backend.device, (4,), 400, heads=heads, page_sizes=(512, 1), cut=True)
    else:
        call = make_call(backend.device, [400, 0, 1], heads=heads, queries=2, causal=True, widths=SMALL)
    expected_max, found_max = torch.empty(2, *call["q"].shape[:-1], device=backend.device)
    expected = reference.mla_decode(**call, max_scores=expected_max)
    for kernel in kernels_for(backend, call, max_scores=found_max):
        assert_matches(decode(call, kernel=kernel, max_scores=found_max.fill_(math.nan)), expected, kernel)
        torch.testing.assert_close(found_max, expected_max, rtol=1e-5, atol=1e-4)


def test_strided_lists(backend):
    call = make_sparse_call(backend.device, (3, 2), 70, widths=SMALL, heads=2)
    call["indices"] = call["indices"].transpose(0, 1).contiguous().transpose(0, 1)[..., 3:]
    check_all(backend, call)
    check_all(backend, call | {"indices": call["indices"][:, :1].expand(-1, 2, -1)})


def test_batch_invariance(backend):
    call = make_sparse_call(backend.device, (3,), 600, heads=4, format="int8", cut=True)
    alone = call | {name: call[name][2:] for name in ("q", "indices", "topk_length")}
    for kernel in kernels_for(backend, call, batch_invariant=True):
        options = {"kernel": kernel, "batch_invariant": True}
        assert torch.equal(decode(call, **options)[0][2:], decode(alone, **options)[0])


@settings(max_examples=12)
@given(st.data())
def test_any_mix_of_features(backend, data):
    format = data.draw(st.sampled_from(FORMATS))
    kv_heads = 1 if format == "deepseek_v4" else data.draw(st.sampled_from([1, 1, 2]))
    fp8_q = format == "e4m3" and data.draw(st.booleans())
    extra_topk = data.draw(st.none() | st.integers(0, 80))
    call = make_sparse_call(
        backend.device,
        tuple(data.draw(st.lists(st.integers(1, 3), min_size=1, max_size=2))),
        data.draw(st.integers(0, 200)),
        extra_topk=extra_topk,
        heads=kv_heads * data.draw(st.integers(1, 36)),
        kv_heads=kv_heads,
        format=format,
        fp8_q=fp8_q,
        page_sizes=data.draw(st.tuples(*[st.sampled_from([1, 2, 7, 64])] * 2)),
        slots=128,
        dtype=data.draw(st.sampled_from([torch.bfloat16, torch.float16])),
        separate=["q", "cache"] if format in ("plain", "e4m3") and extra_topk is None else [],
        **{flag: data.draw(st.booleans()) for flag in ("cut", "sinks")},
    )
    check_all(backend, call)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [8, 64, 128])
@pytest.mark.parametrize(
    ("format", "rows", "topk", "extra_topk"),
    [("deepseek_v32", (1, 1), 2048, None), ("deepseek_v4", (20, 2), 128, 1024), ("plain", (150,), 2051, None)],
)
def test_real_sizes(format, rows, topk, extra_topk, heads):
    options = {"extra_topk": extra_topk, "heads": heads, "format": format, "slots": 16384, "ignored": 0.01}
    check(make_sparse_call("cuda", rows, topk, cut=rows[0] > 1, **options), [None, "gpu"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: {"indices": c["indices"].long()}, "indices must have dtype int32"),
        (lambda c: {"indices": c["indices"][:1]}, r"indices must have shape \[batch=2, queries=1, topk\]"),
        (lambda c: {"topk_length": c["indices"][:1, 0, 0]}, r"topk_length must have shape \[batch=2\]"),
        (lambda c: {"causal": True}, "causal must be left out when indices list the keys"),
        (lambda c: {"lengths": c["indices"][:, 0, 0]}, "lengths must be left out"),
        (lambda c: {"indices": None, "lengths": c["indices"][:, 0, 0]}, "extra_cache must come with indices"),
        (lambda c: {"extra_indices": None}, "extra_cache must come with extra_indices"),
        (lambda c: {"extra_cache": None}, "extra_indices must come with extra_cache"),
        (lambda c: {"extra_cache": c["extra_cache"][..., :8]}, "extra_cache must have shape .*width=24"),
        (lambda c: {"extra_cache": tegula.MlaCache(c["extra_cache"], "int8")}, "must have cache's format plain"),
        (lambda c: {"max_scores": torch.empty(2, 16)}, "max_scores must have shape"),
    ],
)
def test_bad_arguments_are_named(change, message):
    call = make_sparse_call("cpu", (2, 1), 5, extra_topk=3, widths=(24, 16))
    with pytest.raises(ValueError, match=message):
        tegula.mla_decode(**call | change(call))
