"""merge_attention."""

import math

import pytest
import torch
from mla_cases import assert_matches, decode, make_call

import tegula
from tegula.reference import mla as reference


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 2, 3, 4, 64), (3, 5, 2, 13), (32, 2, 1, 8)])
def test_against_the_definition(backend, shape, dtype):
    outs = torch.randn(shape, dtype=dtype, device=backend.device)
    lses = 1000 + 3 * torch.randn(shape[:-1], device=backend.device)
    out, lse = tegula.merge_attention(outs, lses)
    expected = (lses.double().softmax(0)[..., None] * outs).sum(0)
    torch.testing.assert_close(out.double(), expected, rtol=torch.finfo(dtype).eps, atol=5e-4)
    torch.testing.assert_close(lse, lses.logsumexp(0))


def test_empty_parts_are_ignored(backend):
    lses = torch.tensor([[-math.inf, 2.0, -math.inf], [1.0, math.inf, math.inf]], device=backend.device)[..., None]
    outs = torch.randn(2, 3, 1, 8, device=backend.device).masked_fill(lses.isinf()[..., None], math.nan)
    out, lse = tegula.merge_attention(list(outs), list(lses))
    torch.testing.assert_close(out, outs.nan_to_num().sum(0))
    torch.testing.assert_close(lse.flatten().cpu(), torch.tensor([1.0, 2.0, -math.inf]))


def test_decodes_of_two_halves_merge_into_the_whole(backend):
    call = make_call(backend.device, [200, 50], widths=(320, 256))
    head = call | {"lengths": call["lengths"].clamp(max=128)}
    tail = call | {"lengths": call["lengths"] - head["lengths"], "page_table": call["page_table"][:, 2:]}
    assert_matches(tegula.merge_attention(*zip(decode(head), decode(tail), strict=True)), reference.mla_decode(**call))


def test_bad_arguments_are_named():
    out, lse = torch.zeros(2, 3, 8), torch.zeros(2, 3)
    for outs, lses, message in [
        ([], [], "at least one tensor"),
        ([out] * 33, [lse] * 33, "from 1 to 32 parts, found 33"),
        ([out, out], [lse], "lses must have an entry for each of the 2 outs"),
        ([out, out[:1]], [lse, lse], r"out must have shape \[tokens=2"),
        ([out], [lse.double()], "lse must have dtype float32"),
    ]:
        with pytest.raises(ValueError, match=message):
            tegula.merge_attention(outs, lses)
    with pytest.raises(ValueError, match="out must not overlap"):
        tegula.merge_attention([out], [lse], out=out)
