"""The stand-in for flash_mla."""

import math

import pytest
import torch
from mla_cases import assert_matches, bounds_of, make_call, make_sparse_call

from tegula.compat import flash_mla
from tegula.reference import mla as reference


def expected_of(call):
    out, lse = reference.mla_decode(**call)
    return out, lse.nan_to_num(neginf=math.inf)


def check(call, metadata):
    arguments = [call[name] for name in ("q", "cache", "page_table", "lengths", "value_width")]
    out, lse = flash_mla.flash_mla_with_kvcache(
        *arguments, *metadata, call.get("scale"), causal=call.get("causal", False), attn_sink=call.get("sinks")
    )
    assert lse.is_contiguous()
    assert_matches((out, lse.mT), expected_of(call))


def test_the_upstream_call(backend):
    call = make_call(backend.device, [100, 0, 1], heads=8, queries=2, causal=True, sinks=True, scale=0.07)
    check(call, flash_mla.get_mla_metadata(call["lengths"], 16, 1))


def test_reused_metadata_is_never_wrong(backend):
    metadata = flash_mla.get_mla_metadata()
    check(make_call(backend.device, [600, 520], widths=(320, 256), prefixes=[([0, 1], 512)]), metadata)
    assert metadata[0].tile_scheduler_metadata.any() == (backend.kernel_device == "gpu")
    for lengths in ([30, 650], [70, 0, 9]):
        check(make_call(backend.device, lengths, widths=(320, 256)), metadata)


@pytest.mark.parametrize("format", ["plain", "deepseek_v32", "deepseek_v4"])
def test_sparse_decode(backend, format):
    call = make_sparse_call(backend.device, (3, 2), 40, extra_topk=30, heads=4, format=format, cut=True, sinks=True)
    pools = [call[name].data for name in ("cache", "extra_cache")]
    if format != "plain":
        pools = [pool.view(torch.float8_e4m3fn) for pool in pools]
    out, lse = flash_mla.flash_mla_with_kvcache(
        call["q"], pools[0], None, None, 512, *flash_mla.get_mla_metadata(), None, False, format != "plain",
        call["indices"], call["sinks"], pools[1], call["extra_indices"], call["topk_length"], call["extra_topk_length"],
    )  # fmt: skip
    assert lse.is_contiguous()
    assert_matches((out, lse.mT), expected_of(call), **bounds_of(call))


def test_a_dense_call_with_an_fp8_cache(backend):
    call = make_call(backend.device, [70, 3], heads=4, format="deepseek_v32")
    out, lse = flash_mla.flash_mla_with_kvcache(
        call["q"], call["cache"].data, call["page_table"], call["lengths"], 512, None, is_fp8_kvcache=True
    )
    assert_matches((out, lse.mT), expected_of(call), **bounds_of(call))


def test_sparse_prefill(backend):
    call = make_sparse_call(backend.device, (5,), 70, heads=4, page_sizes=(1, 1), cut=True, sinks=True, scale=0.05)
    out, max_logits, lse = flash_mla.flash_mla_sparse_fwd(
        call["q"], call["cache"][:, 0], call["indices"][:, None], 0.05, 512, call["sinks"], call["topk_length"]
    )
    expected_max = torch.empty_like(lse)
    assert_matches((out, lse), expected_of(call | {"max_scores": expected_max}))
    torch.testing.assert_close(max_logits, expected_max, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("format", "fp8_q"), [("e4m3", True), ("e5m2", False)])
def test_the_forks_fp8_call(backend, format, fp8_q):
    call = make_call(backend.device, [70, 0, 3], heads=4, queries=2, format=format, fp8_q=fp8_q, causal=True)
    out, lse = flash_mla.flash_mla_with_kvcache_fp8(
        call["q"], call["cache"].data, call["page_table"], call["lengths"], 512,
        *flash_mla.get_mla_metadata_dense_fp8(call["lengths"], 8, 1), causal=True,
        descale_q=call.get("q_scale", torch.ones(1, device=backend.device)), descale_k=call["cache"].scale,
    )  # fmt: skip
    assert_matches((out, lse.mT), expected_of(call), **bounds_of(call))


def test_an_fp8_cache_of_no_known_format_is_refused():
    call = make_call("cpu", [5], widths=(320, 256), format="e4m3")
    with pytest.raises(ValueError, match="q must have width 576 or 512"):
        flash_mla.flash_mla_with_kvcache(call["q"], call["cache"].data, None, None, 256, None, is_fp8_kvcache=True)
