"""quantize and dequantize, bit for bit, on every kernel that takes each case."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_tables import each_kernel
from layout_cases import FORMATS, WIDE, Guarded, bits, decode, encode, limits

import tegula

BF16, F32, E4M3, E8M0 = torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.float8_e8m0fnu


def single(values):
    """Rounds to float32. After one float64 product or quotient of float32 values, that is the float32 operation."""
    return np.asarray(values).astype(np.float32).astype(np.float64)


def block_lengths(block, shape):
    """For each of the last axes, as far as there are any."""
    lengths = (1, shape[-1]) if block == "row" else block
    return list(zip((-1, -2)[: len(shape)], reversed(lengths), strict=False))


def choose_scales(values, format, block, scale_dtype, tensor_scale):
    largest = np.abs(values)
    if block == "tensor":
        largest = largest.max()
    else:
        for axis, length in block_lengths(block, values.shape):
            largest = np.maximum.reduceat(largest, range(0, values.shape[axis], length), axis)
    wanted = np.maximum(single(single(largest / limits(format)[1]) / tensor_scale), 2.0**-126)
    finite = np.isfinite(wanted)
    if scale_dtype == E8M0:
        return torch.tensor(np.where(finite, np.ceil(np.log2(wanted)) + 127, 255)).to(torch.uint8).view(E8M0)
    return encode(np.where(finite, np.maximum(wanted, 2.0**-9 if scale_dtype == E4M3 else 0), np.nan), scale_dtype)


def spread(scales, block, shape, tensor_scale):
    """Each element's scale."""
    factors = single(decode(scales) * tensor_scale)
    for axis, length in [] if block == "tensor" else block_lengths(block, shape):
        factors = factors.take(np.arange(shape[axis]) // length, axis)
    return factors


def random_values(shape, dtype):
    return (torch.randn(shape) * torch.randn(shape).mul(1.5).exp() * torch.rand(*shape[:-1], 1)).to(dtype)


@np.errstate(all="ignore")
def check_both_ways(backend, x, format, block, scale_dtype=F32, outer=None, transpose=False, given=False, **placement):
    """Returns the kernels that quantized, and those that dequantized."""
    device = backend.device
    values = decode(x.mT if transpose else x)
    factor = 1.0 if outer is None else float(np.float32(outer))
    scales = choose_scales(values / (3 if given else 1), format, block, scale_dtype, factor)
    factors = spread(scales, block, values.shape, factor)
    codes = encode(single(values / factors), format)
    restored = encode(single(decode(codes, format) * factors), x.dtype)

    options = {"format": format, "block": block, "transpose": transpose}
    options["tensor_scale"] = None if outer is None else torch.tensor(outer, device=device)
    reverse = list(reversed(range(scales.ndim)))
    code_placement = {key: value for key, value in placement.items() if key != "order"}
    x_in = Guarded(x.shape, x.dtype, device, poison=0xFF, **placement).filled(x)
    codes_in = Guarded(codes.shape, codes.dtype, device, poison=0xFF, **code_placement).filled(codes)
    scales_in = Guarded(scales.shape, scale_dtype, device, poison=0xFF, order=reverse).filled(scales)

    def run_quantize(kernel):
        out = Guarded(codes.shape, codes.dtype, device, **code_placement)
        out_scales = Guarded(scales.shape, scale_dtype, device, pad=1, order=reverse)
        which = {"scales": scales_in} if given else {"out_scales": out_scales.tensor}
        tegula.quantize(x_in, out=out.tensor, kernel=kernel, **options, **which)
        if not given:
            out_scales.check(scales, f"scales of {kernel}")
        out.check(codes, f"codes of {kernel}")

    def run_dequantize(kernel):
        out = Guarded(x.shape, x.dtype, device, **placement)
        tegula.dequantize(codes_in, scales_in, out=out.tensor, kernel=kernel, **options)
        out.check(restored.mT if transpose else restored, f"values of {kernel}")

    return list(each_kernel(backend, "quantize", run_quantize)), list(
        each_kernel(backend, "dequantize", run_dequantize)
    )


RECIPES = {
    "deepseek activations": (E4M3, (1, 128)),
    "deepseek weights": (E4M3, (128, 128)),
    "deepseek ue8m0": (E4M3, (1, 128), E8M0),
    "mxfp8": (torch.float8_e5m2, (1, 32), E8M0),
    "mxfp4": ("e2m1", (1, 32), E8M0),
    "nvfp4": ("e2m1", (1, 16), E4M3, 0.03),
    "int4 groups": ("int4", (1, 64)),
    "int8 rows": (torch.int8, "row"),
    "fnuz rows": (torch.float8_e5m2fnuz, "row"),
    "fnuz tensor": (torch.float8_e4m3fnuz, "tensor"),
}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("transpose", [False, True], ids=["plain", "transposed"])
@pytest.mark.parametrize(("shape", "offset"), [((128, 384), 0), ((134, 262), 1)], ids=["aligned", "misaligned"])
def test_recipes(backend, recipe, transpose, shape, offset):
    block = RECIPES[recipe][1]
    if block == "tensor":  # Small enough to be staged twice in 64 KB.
        shape = (shape[0] - 96, shape[1])
    x = random_values(shape, BF16)
    ran = check_both_ways(backend, x, *RECIPES[recipe], transpose=transpose, offset=offset, pad=offset)
    if backend.name == "cpu":
        return
    if transpose or offset:
        assert ran == 2 * (["transposed", "rows"] if transpose else ["rows"],)
    else:
        assert (ran[0][0], ran[1][0]) == (
            {"row": "staged", "tensor": "staged", (128, 128): "rows"}.get(block, "groups"),
            "groups",
        )


@settings(max_examples=100)
@given(
    batch=st.sampled_from([(), (), (1,), (3,), (2, 1, 2)]),
    rows=st.sampled_from([1, 2, 17, 40, 131]),
    columns=st.sampled_from([1, 6, 16, 47, 64, 96, 128, 150, 192]),
    block=st.sampled_from(
        ["tensor", "row", (1, 2), (1, 16), (1, 48), (1, 50), (1, 128), (3, 32), (128, 128), (999, 6)]
    ),
    types=st.tuples(st.sampled_from(WIDE), st.sampled_from(FORMATS), st.sampled_from([F32, E8M0, E4M3])),
    outer=st.sampled_from([None, 0.3]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    offset=st.sampled_from([0, 0, 1, 2, 5]),
    pad=st.sampled_from([0, 0, 3, 16]),
)
def test_any_layout(backend, batch, rows, columns, block, types, outer, flags, offset, pad):
    dtype, format, scale_dtype = types
    transpose, given_scales, reversed_axes = flags
    columns += columns % 2 if isinstance(format, str) else 0
    x = random_values((*batch, columns, rows) if transpose else (*batch, rows, columns), dtype)
    order = list(range(x.ndim))[:: -1 if reversed_axes else 1]
    check_both_ways(
        backend, x, format, block, scale_dtype, outer, transpose, given_scales, offset=offset, pad=pad, order=order
    )


@pytest.mark.parametrize(
    ("shape", "block"),
    [
        ((5, 9001), "row"),
        ((67, 4112), "row"),
        ((2, 20_000), "row"),
        ((40_003,), "row"),
        ((1000,), (1, 128)),
        ((300, 260), (256, 256)),
        ((3, 8256), "row"),
        ((70, 576), (1, 128)),
        ((130, 832), (100, 192)),
    ],
    ids=str,
)
def test_long_rows_and_large_blocks(backend, shape, block):
    check_both_ways(backend, random_values(shape, BF16), E4M3, block)
    if len(shape) == 2:
        check_both_ways(backend, random_values(shape[::-1], F32), torch.int8, block, transpose=True)


@pytest.mark.parametrize("scale_dtype", [F32, E8M0, E4M3], ids=str)
@pytest.mark.parametrize("format", [E4M3, torch.int8, "e2m1"], ids=str)
def test_extreme_blocks_stay_apart(backend, format, scale_dtype):
    x = torch.randn(32, 64)
    x[0], x[1, 3], x[2, 40] = 0, torch.nan, -torch.inf
    x[3] *= 1e37
    x[4] *= 1e-25
    x[5] *= 1e-42
    check_both_ways(backend, x, format, (1, 32), scale_dtype)
    check_both_ways(backend, x.T.contiguous(), format, (1, 32), scale_dtype, transpose=True)

    options = {"format": format, "block": (1, 32)}
    result = tegula.dequantize(*tegula.quantize(x.to(backend.device), scale_dtype=scale_dtype, **options), **options)
    assert not result[0].any()
    assert result.isnan().view(64, 32).all(1).nonzero().flatten().tolist() == [2, 5]
    assert result.isnan().sum() == 64


@pytest.mark.parametrize("scale_dtype", [F32, E8M0, E4M3], ids=str)
@pytest.mark.parametrize("outer", [0.0, 1e-3])
def test_zeros_stay_zeros_under_any_tensor_scale(backend, outer, scale_dtype):
    tensor_scale = torch.tensor(outer, device=backend.device)
    x = torch.zeros(2, 128, device=backend.device)
    codes, scales = tegula.quantize(x, scale_dtype=scale_dtype, tensor_scale=tensor_scale)
    assert not bits(codes).any()
    assert not tegula.dequantize(codes, scales, tensor_scale=tensor_scale).any()


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_every_code_and_value_under_a_given_scale(backend, format):
    x = torch.arange(2**16).to(torch.int16).view(BF16)
    for scale in (1.0, 3.0):
        scales = torch.tensor(scale, device=backend.device)
        codes, _ = tegula.quantize(x.to(backend.device), format, block="tensor", scales=scales)
        assert torch.equal(bits(codes), bits(encode(single(decode(x) / scale), format)))
        every = torch.arange(256, device=backend.device).to(torch.uint8).view(codes.dtype)
        values = tegula.dequantize(every, scales, F32, format=format, block="tensor")
        assert torch.equal(bits(values), bits(encode(decode(every, format) * scale, F32)))


def test_byte_layout(backend):
    x = torch.tensor([[0.5, -1.0, 3.0, -12.0], [0.0, 7.0, -7.0, 2.0]], device=backend.device)
    codes, scales = tegula.quantize(x, torch.float4_e2m1fn_x2, block="row", scale_dtype=E8M0)
    assert (codes.dtype, scales.shape) == (torch.float4_e2m1fn_x2, (2, 1))
    assert (bits(codes).tolist(), bits(scales).tolist()) == ([[0x90, 0xF3], [0x60, 0x2E]], [[128], [128]])
    assert tegula.dequantize(codes, scales, block="row").tolist() == [[0, -1, 3, -12], [0, 8, -8, 2]]
    codes, scales = tegula.quantize(x[1], "int4", block="tensor")
    assert (codes.dtype, codes.tolist(), scales.tolist()) == (torch.uint8, [0x70, 0x29], 1)


def test_fp8_groups_equal_the_plain_expression(backend):
    x = torch.randn(64, 4, 128, dtype=BF16)
    expected_scales = x.float().abs().amax(-1, keepdim=True) / torch.tensor([448.0])
    codes, scales = tegula.quantize(x.flatten(1).to(backend.device))
    assert torch.equal(scales.cpu(), expected_scales.squeeze(-1))
    assert torch.equal(bits(codes), bits((x / expected_scales).to(E4M3).flatten(1)))


@pytest.mark.parametrize(("block", "shape"), [("tensor", ()), ("row", (3, 0, 1)), ((128, 128), (3, 0, 2))], ids=str)
def test_empty_tensors(backend, block, shape):
    codes, scales = tegula.quantize(torch.empty(3, 0, 200, device=backend.device), block=block)
    assert (codes.shape, scales.shape) == ((3, 0, 200), shape)
    assert (scales == 1).all()
    assert tegula.dequantize(codes, scales, block=block, transpose=True).shape == (3, 200, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, q, s: tegula.dequantize(q, s[:, :1]), r"scales must have shape \[4, 2\] .* found \[4, 1\]"),
        (lambda x, q, s: tegula.dequantize(q, s, block="tensor"), "scales must have one element"),
        (lambda x, q, s: tegula.dequantize(q, s.half()), "scales must have dtype float32 or"),
        (lambda x, q, s: tegula.dequantize(q.view(torch.uint8), s), "format must be 'e2m1' or 'int4' for uint8"),
        (lambda x, q, s: tegula.dequantize(q, s, format="int4"), "codes must have the dtype of format 'int4'"),
        (lambda x, q, s: tegula.dequantize(q, s, torch.int8), "out must have dtype float32 or"),
        (lambda x, q, s: tegula.dequantize(q[:, ::2], s[:, :1]), "codes must have stride 1"),
        (lambda x, q, s: tegula.dequantize(q, x[:, :2], out=x), "out must not overlap scales"),
        (lambda x, q, s: tegula.quantize(x, scales=s.T), "scales must have shape"),
        (lambda x, q, s: tegula.quantize(x, scales=s, out_scales=s), "out_scales must be None"),
        (lambda x, q, s: tegula.quantize(x, out=x.view(E4M3)[:, :256]), "codes must not overlap x"),
        (lambda x, q, s: tegula.quantize(x, out_scales=s[:1].expand(4, 2)), "must not share memory"),
        (lambda x, q, s: tegula.quantize(x, BF16), "codes must have dtype float8_e4m3fn or"),
        (lambda x, q, s: tegula.quantize(x, "fp4"), "format must be"),
        (lambda x, q, s: tegula.quantize(x, block=128), "block must be 'tensor', 'row' or"),
        (lambda x, q, s: tegula.quantize(x, block=(0, 128)), "block must have positive sizes, found 0 by 128"),
        (lambda x, q, s: tegula.quantize(x[:, :5], "int4"), "x must have an even number of columns"),
        (lambda x, q, s: tegula.quantize(x, "int4", block=(1, 3)), "block must have an even number of columns"),
        (lambda x, q, s: tegula.quantize(x, tensor_scale=s), "tensor_scale must have one element"),
        (lambda x, q, s: tegula.quantize(x[0], transpose=True), "x must have at least 2 axes"),
        (lambda x, q, s: tegula.quantize(x[0, 0]), "x must have at least 1 axis"),
        (lambda x, q, s: tegula.quantize(q), "x must have dtype float32 or"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    x = torch.ones(4, 256)
    with pytest.raises(ValueError, match=message):
        call(x, *tegula.quantize(x))


@pytest.mark.gpu
@pytest.mark.parametrize("transpose", [False, True], ids=["plain", "transposed"])
def test_offsets_past_32_bits(transpose):
    x = torch.randn(66_048, 65_536, dtype=BF16, device="cuda")
    codes, scales = tegula.quantize(x, transpose=transpose)
    corner = tegula.quantize(x[-256:, -256:].cpu(), transpose=transpose)
    assert torch.equal(bits(codes[-256:, -256:]), bits(corner[0]))
    restored = tegula.dequantize(codes, scales, transpose=transpose, out=x)
    assert torch.equal(restored[-256:, -256:].cpu(), tegula.dequantize(*corner, transpose=transpose))
