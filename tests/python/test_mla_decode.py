"""MLA decode against its float64 definition."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mla_cases import assert_matches, check, decode, make_call, schedule_of, tuned_kernels

import tegula
from tegula.reference import mla as reference

REAL_WIDTHS = [(576, 512), (512, 512), (320, 256), (288, 256)]
SMALL = (320, 256)


def test_the_reference_agrees_with_pytorch():
    call = make_call("cpu", [40], heads=4, queries=3, kv_heads=2, widths=(24, 16), table=None, causal=True)
    keys = call["cache"][:, :40].double().transpose(1, 2)
    visible = torch.ones(3, 40, dtype=torch.bool).tril(37)
    expected = torch.nn.functional.scaled_dot_product_attention(
        call["q"].double().transpose(1, 2), keys, keys[..., :16], visible, enable_gqa=True
    )
    torch.testing.assert_close(reference.mla_decode(**call)[0], expected.transpose(1, 2))


@pytest.mark.parametrize(
    ("heads", "queries"), [(1, 1), (16, 1), (20, 1), (16, 2), (40, 1), (12, 7), (128, 1), (48, 3), (128, 2), (96, 4)]
)
def test_rows(backend, heads, queries):
    call = make_call(backend.device, [200, 0, 1, 65], heads=heads, queries=queries, causal=True)
    check(call, tuned_kernels(backend))


@pytest.mark.parametrize(("dtype", "page_size"), [(torch.bfloat16, 64), (torch.float16, 16), (torch.bfloat16, 24)])
def test_four_blocks_on_a_tile(backend, dtype, page_size):
    """Batch invariance forces blocks of 64 rows, whose bits do not depend on how many of them share a tile."""
    options = {"heads": 128, "queries": 2, "dtype": dtype, "page_size": page_size, "causal": True}
    call = make_call(backend.device, [400, 0, 65], **options)
    call["q"] *= 3
    check(call, tuned_kernels(backend), batch_invariant=True)
    if backend.hopper:
        few = decode(call | {"q": call["q"][:, :, :32]}, batch_invariant=True)[0]
        assert torch.equal(decode(call, batch_invariant=True)[0][:, :, :32], few)


@pytest.mark.parametrize("heads", [8, 32, 128])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("widths", REAL_WIDTHS)
def test_widths_and_types(backend, widths, dtype, heads):
    check(make_call(backend.device, [330, 20], heads=heads, widths=widths, dtype=dtype), tuned_kernels(backend))


@pytest.mark.parametrize("widths", [(1, 1), (13, 7), (192, 128), (640, 512), (700, 650)])
def test_other_widths(backend, widths):
    call = make_call(
        backend.device, [37, 0, 9], heads=2, queries=2, widths=widths, page_size=5, causal=True, sinks=True
    )
    call["q"] = call["q"].abs()  # Keeps narrow outputs from cancelling to nothing.
    call["cache"] = call["cache"].abs()
    check(call, [None])


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize(
    ("table", "page_size"), [("flat", 1), ("rows", 3), ("rows", 16), ("flat", 24), ("rows", 3072), (None, 0)]
)
def test_pages(backend, table, page_size, heads):
    call = make_call(backend.device, [150, 0, 64], heads=heads, widths=SMALL, table=table, page_size=page_size)
    check(call, tuned_kernels(backend))


@pytest.mark.parametrize("separate", [["q"], ["cache"], ["q", "cache"]])
def test_separate_rope(backend, separate):
    call = make_call(backend.device, [100, 30], heads=8, kv_heads=2, widths=(288, 256), separate=separate)
    check(call, backend.kernels("mla_decode"))


@pytest.mark.parametrize("heads", [2, 16])
@pytest.mark.parametrize("queries", [7, [3, 0, 9, 1]])
@pytest.mark.parametrize(("causal", "tree"), [(False, False), (True, False), (False, True), (True, True)])
def test_masks(backend, causal, tree, queries, heads):
    options = {"heads": heads, "queries": queries, "causal": causal, "tree": tree, "sinks": True, "scale": 0.1}
    call = make_call(backend.device, [131, 20, 4, 64], widths=SMALL, **options)
    check(call, backend.kernels("mla_decode") if heads == 2 else tuned_kernels(backend))


def test_a_long_query(backend):
    call = make_call(backend.device, [600], heads=1, queries=512, widths=SMALL, causal=True)
    check(call, tuned_kernels(backend))


@pytest.mark.parametrize("padding", [8, 3])
def test_strides(backend, padding):
    call = make_call(backend.device, [90, 70], heads=4, queries=2, kv_heads=2, widths=SMALL)
    for name in ("q", "cache"):
        wider = torch.nn.functional.pad(call[name].transpose(1, 2), (padding, 0), value=math.nan).contiguous()
        call[name] = wider.transpose(1, 2)[..., padding:]
    call["page_table"] = call["page_table"][:, :-1]
    whole = call["q"].new_zeros(4, 2, 2, 256 + padding)
    out = whole.permute(2, 1, 0, 3)[..., :256]
    assert_matches(tegula.mla_decode(**call, out=out), reference.mla_decode(**call))
    assert not whole[..., 256:].any()


@pytest.mark.parametrize(("heads", "invariant"), [(16, False), (64, False), (64, True)])
@pytest.mark.parametrize(("size", "scale"), [(1, 1.0), (1, -0.1), (1, 0.0), (1e20, 1e-21), (1e-20, 1e19)])
def test_extreme_scores_and_values(backend, size, scale, heads, invariant):
    call = make_call(backend.device, [700], heads=heads, widths=SMALL, table=None, scale=scale)
    call["cache"] *= (
        size * torch.linspace(0.2, 1, 705, device=backend.device)[:, None, None]
    )  # The maximum keeps rising.
    check(call, tuned_kernels(backend), batch_invariant=invariant)


def test_an_empty_row_gets_the_chosen_lse(backend):
    out, lse = decode(make_call(backend.device, [0, 1], queries=2, causal=True, sinks=True), empty_lse=math.inf)
    assert (lse == math.inf).all(-1).tolist() == [[True, True], [True, False]]
    assert not out[0].any()
    assert not out[1, 0].any()


@settings(max_examples=20)
@given(st.data())
def test_any_mix_of_features(backend, data):
    lengths = data.draw(st.lists(st.integers(0, 400), min_size=1, max_size=4))
    kv_heads = data.draw(st.sampled_from([1, 1, 2]))
    counts = st.lists(st.integers(0, 5), min_size=len(lengths), max_size=len(lengths))
    call = make_call(
        backend.device,
        lengths,
        heads=kv_heads * data.draw(st.integers(1, 40)),
        kv_heads=kv_heads,
        queries=data.draw(st.integers(1, 4) | counts),
        widths=data.draw(st.sampled_from(REAL_WIDTHS)),
        page_size=data.draw(st.sampled_from([1, 7, 16, 40, 64, 128])),
        table=data.draw(st.sampled_from(["rows", "flat", None])),
        **{flag: data.draw(st.booleans()) for flag in ("causal", "tree", "sinks")},
    )
    check(call, tuned_kernels(backend), batch_invariant=data.draw(st.booleans()))


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "queries"), [(16, 1), (16, 2), (16, 4), (128, 1), (128, 2)])
@pytest.mark.parametrize(
    "lengths", [[4096], [4641, 45118, 1730, 0, 1696], [37 * j % 1500 for j in range(149)] + [60000]], ids=len
)
def test_real_sizes(lengths, heads, queries):
    check(make_call("cuda", lengths, heads=heads, queries=queries, causal=True), [None])


@pytest.mark.gpu
def test_a_million_tokens_in_a_pool_past_4_gib():
    call = make_call("cuda", [1 << 20, 1001])
    expected = reference.mla_decode(**call)
    pool = call["cache"].new_empty(80_000, 64, 1, 576)
    first = len(pool) - len(call["cache"])
    pool[first:] = call["cache"]
    call |= {"cache": pool, "page_table": call["page_table"] + first}
    assert pool[:first].nbytes > 4 << 30
    for options in [{}, {"batch_invariant": True}, {"schedule": schedule_of(call)}, {"kernel": "gpu"}]:
        assert_matches(decode(call, **options), expected, options)
