"""The stand-in for flash_mla."""

import math

import pytest
import torch
from mla_cases import assert_matches, make_call

from tegula.compat import flash_mla
from tegula.reference import mla as reference


def check(call, metadata):
    arguments = [call[name] for name in ("q", "cache", "page_table", "lengths", "value_width")]
    out, lse = flash_mla.flash_mla_with_kvcache(
        *arguments, *metadata, call.get("scale"), causal=call.get("causal", False), attn_sink=call.get("sinks")
    )
    expected_out, expected_lse = reference.mla_decode(**call)
    assert lse.is_contiguous()
    assert_matches((out, lse.mT), (expected_out, expected_lse.nan_to_num(neginf=math.inf)))


def test_the_upstream_call(backend):
    call = make_call(backend.device, [100, 0, 1], heads=8, queries=2, causal=True, sinks=True, scale=0.07)
    check(call, flash_mla.get_mla_metadata(call["lengths"], 16, 1))


def test_reused_metadata_is_never_wrong(backend):
    metadata = flash_mla.get_mla_metadata()
    check(make_call(backend.device, [600, 520], widths=(320, 256), prefixes=[([0, 1], 512)]), metadata)
    assert metadata[0].tile_scheduler_metadata.any() == (backend.kernel_device == "gpu")
    for lengths in ([30, 650], [70, 0, 9]):
        check(make_call(backend.device, lengths, widths=(320, 256)), metadata)


@pytest.mark.parametrize("option", [{"is_fp8_kvcache": True}, {"indices": torch.zeros(1, 1, 4, dtype=torch.int32)}])
def test_missing_features_say_so(option):
    call = make_call("cpu", [5])
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        flash_mla.flash_mla_with_kvcache(call["q"], call["cache"], None, None, 512, None, **option)
