"""permute, transpose and convert, bit for bit, on every kernel that takes each case."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_tables import each_kernel
from layout_cases import DTYPES, Guarded, bits, decode, encode, limits

import tegula

BF16, F32, E4M3 = torch.bfloat16, torch.float32, torch.float8_e4m3fn
SIZE_PAIRS = [(BF16, BF16), (F32, F32), (E4M3, E4M3), (E4M3, BF16), (BF16, E4M3), (F32, E4M3), (torch.int8, F32)]


def random_bits(shape, dtype):
    return torch.randint(256, (int(np.prod(shape)) * dtype.itemsize,), dtype=torch.uint8).view(dtype).view(shape)


def check_permute(backend, x, dims, dtype, **placement):
    expected = bits(x).permute(dims) if dtype == x.dtype else encode(decode(x).transpose(dims), dtype)

    def run(kernel):
        out = Guarded(expected.shape, dtype, backend.device, **placement)
        assert tegula.permute(x, dims, out=out.tensor, kernel=kernel) is out.tensor
        out.check(expected, kernel)

    return list(each_kernel(backend, "permute", run))


def source(backend, shape, dtype, **placement):
    return Guarded(shape, dtype, backend.device, poison=0xFF, **placement).filled(random_bits(shape, dtype))


def every_code(dtype):
    """For float32: every bfloat16, and both sides of each tie between two values of a narrower format."""
    if dtype.itemsize < 4:
        return torch.arange(256**dtype.itemsize).to(bits(torch.empty(0, dtype=dtype)).dtype).view(dtype)
    upper = torch.arange(2**16, dtype=torch.int64) << 16
    lower = torch.tensor([0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    return (upper[:, None] + lower).flatten().to(torch.int32).view(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_code_converts_by_the_rule(backend, dtype):
    x = every_code(dtype)
    for target in DTYPES:
        expected = x if target == dtype else encode(decode(x), target)
        for kernel in backend.kernels("permute")[: 4 if backend.name == "cpu" else 1]:
            result = tegula.convert(x.to(backend.device), target, kernel=kernel)
            assert torch.equal(bits(result), bits(expected)), (target, kernel)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_codes_in_range_convert_as_in_pytorch(dtype):
    x = every_code(dtype)
    for target in DTYPES[:-1]:
        inside = x.float().abs() <= limits(target)[1]
        assert torch.equal(bits(tegula.convert(x, target))[inside], bits(x.float().to(target))[inside]), target


def test_overflow_and_nan(backend):
    x = torch.tensor([1e30, -torch.inf, torch.nan, -0.0, 2.5, 3.5], device=backend.device)
    assert bits(tegula.convert(x, E4M3)).tolist() == [0x7E, 0xFE, 0x7F, 0x80, 0x42, 0x46]
    assert bits(tegula.convert(x, torch.float8_e5m2)).tolist()[:4] == [0x7B, 0xFB, 0x7F, 0x80]
    assert bits(tegula.convert(x, torch.float8_e4m3fnuz)).tolist()[:4] == [0x7F, 0xFF, 0x80, 0]
    assert tegula.convert(x, torch.int8).tolist() == [127, -128, 0, 0, 2, 4]
    assert tegula.convert(x, torch.float16).tolist()[:2] == [torch.inf, -torch.inf]


@pytest.mark.parametrize(
    ("dtype", "target"), list(itertools.product([F32, torch.float16, E4M3], DTYPES[:5:2])), ids=str
)
def test_aligned_calls_take_the_tuned_kernels(backend, dtype, target):
    transposed = check_permute(backend, source(backend, (2, 246, 243), dtype, pad=13), (0, 2, 1), target, pad=10)
    rows = check_permute(backend, source(backend, (5, 3, 7, 144), dtype), (2, 0, 1, 3), target)
    if backend.name != "cpu":
        assert (transposed, rows) == (["transposed", "boxes"], ["rows", "boxes"])


@pytest.mark.parametrize(("dtype", "target"), SIZE_PAIRS, ids=str)
@pytest.mark.parametrize(
    ("shape", "dims"),
    [
        ((419, 203), (1, 0)),
        ((2, 3, 41, 53), (0, 2, 3, 1)),
        ((2, 41, 53, 3), (0, 3, 1, 2)),
        ((301, 5, 7), (0, 2, 1)),
        ((37, 45, 3), (1, 0, 2)),
        ((20011,), (0,)),
        ((2,) * 13, tuple(reversed(range(13)))),
    ],
    ids=str,
)
def test_odd_sizes_and_narrow_axes(backend, shape, dims, dtype, target):
    check_permute(backend, source(backend, shape, dtype, offset=1), dims, target, offset=3)


@pytest.mark.parametrize(("dtype", "target"), SIZE_PAIRS[:3], ids=str)
def test_many_boxes_for_each_multiprocessor(emulator, dtype, target):
    emulator.set_multiprocessors(1)
    x = random_bits((611, 333), dtype)
    assert torch.equal(bits(tegula.transpose(x)), bits(x).T)
    x = random_bits((656, 400), dtype)
    assert torch.equal(bits(tegula.transpose(x)), bits(x).T)


@st.composite
def layouts(draw):
    rank = draw(st.integers(1, 5))
    shape, room = [], 30_000
    for _ in range(rank):
        shape.append(min(room, draw(st.sampled_from([1, 2, 3, 5, 8, 16, 33, 64, 130, 257, 700]))))
        room //= shape[-1]
    placement = st.fixed_dictionaries(
        {"offset": st.sampled_from([0, 0, 1, 4, 7]), "pad": st.sampled_from([0, 0, 1, 16, 21])},
        optional={"order": st.permutations(range(rank))},
    )
    steps = draw(st.lists(st.sampled_from([1, 1, 1, 1, 0, 2, 19]), min_size=rank, max_size=rank))
    return draw(st.permutations(shape)), draw(st.permutations(range(rank))), steps, draw(placement), draw(placement)


@settings(max_examples=120)
@given(layout=layouts(), types=st.sampled_from([*SIZE_PAIRS, (torch.float64, torch.float64)]))
def test_any_layout(backend, layout, types):
    shape, dims, steps, x_placement, out_placement = layout
    x = source(backend, shape, types[0], **x_placement)
    x = x[tuple(slice(None, None, step) if step else slice(1) for step in steps)]
    x = x.expand([-1 if step else size for step, size in zip(steps, shape, strict=True)])
    check_permute(backend, x, dims, types[1], **out_placement)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16, torch.bool, torch.float8_e8m0fnu], ids=str)
def test_other_dtypes_move_unchanged(backend, dtype):
    check_permute(backend, source(backend, (9, 40, 6), dtype), (2, 0, 1), dtype)


@pytest.mark.parametrize("shape", [(3, 130, 70), (2, 128, 64), (40, 50, 3)], ids=str)
def test_negative_strides(emulator, shape):
    """PyTorch has none, so NumPy's arrays go straight to the library."""
    whole = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    for steps in itertools.product([1, -1], repeat=4):
        x = whole[:: steps[0], :: steps[1], :: steps[2]]
        out = np.zeros(x.transpose(0, 2, 1).shape, np.float32)[:, :: steps[3]]
        emulator.run_permute(x, (0, 2, 1), out, None)
        np.testing.assert_array_equal(out, x.transpose(0, 2, 1))


def test_results_are_new_and_contiguous(backend):
    x = torch.randn(3, 4, 5, device=backend.device)
    for result, expected in [
        (tegula.permute(x, (-1, 0, -2)), x.permute(2, 0, 1)),
        (tegula.transpose(x), x.mT),
        (tegula.transpose(x, 0, -1, BF16), x.transpose(0, 2).to(BF16)),
        (tegula.convert(x.mT, F32), x.mT),
        (tegula.permute(x[0, 0, 0], ()), x[0, 0, 0]),
        (tegula.permute(x[:, :0], (2, 1, 0), BF16), x.new_empty(5, 0, 3, dtype=BF16)),
    ]:
        torch.testing.assert_close(result, expected, rtol=0, atol=0)
        assert result.is_contiguous()
        assert result.data_ptr() != x.data_ptr()


@pytest.mark.parametrize("dtype", [F32, BF16, E4M3], ids=str)
def test_transposing_has_no_bank_conflicts(emulator, dtype):
    for target in (F32, BF16, E4M3):
        emulator.count_banks()
        tegula.transpose(random_bits((128, 128), dtype), dtype=target, kernel="transposed")
        passes, conflicts = emulator.bank_counts()
        assert passes > 0
        assert conflicts == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tegula.permute(x, (0, 0)), r"dims must name each of the 2 axes of x once, found \[0, 0\]"),
        (lambda x: tegula.permute(x, (0, 2)), "dims must name each"),
        (lambda x: tegula.permute(x, (-3, 1)), "dims must name each"),
        (lambda x: tegula.permute(x, (0,)), "dims must name each"),
        (lambda x: tegula.transpose(x, 0, 2), "dim1 must name one of the 2 axes of x, found 2"),
        (lambda x: tegula.transpose(x[0]), "dim0 must name one of the 1 axes"),
        (lambda x: tegula.transpose(x, out=torch.empty(4, 6)), r"out must have shape \[6, 4\].*found \[4, 6\]"),
        (lambda x: tegula.transpose(x, out=x.view(6, 4)), "out must not overlap x"),
        (lambda x: tegula.convert(x, out=torch.empty(6).expand(4, 6)), "must not share memory"),
        (lambda x: tegula.convert(x, BF16, out=torch.empty(4, 6)), "out must have dtype torch.bfloat16"),
        (lambda x: tegula.convert(x, torch.int32), "out must have dtype float32 or .* found int32"),
        (lambda x: tegula.convert(x.double(), F32), "x must have dtype float32 or .* found float64"),
        (lambda x: tegula.convert(x, kernel="other"), "kernel must be one of"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.zeros(4, 6))


def test_gradients_are_permuted_back():
    x, dout = torch.randn(2, 3, 4, requires_grad=True), torch.randn(4, 2, 3).bfloat16()
    out = torch.empty(4, 2, 3, dtype=torch.bfloat16)
    assert tegula.permute(x, (-1, 0, 1), out=out) is out
    assert torch.equal(torch.autograd.grad(out, x, dout)[0], dout.permute(1, 2, 0).float())
    for result, expected in ((tegula.transpose(x), 2 * x), (tegula.convert(x), 2 * x)):
        assert torch.equal(torch.autograd.grad(result.square().sum(), x)[0], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(66_000, 65_536), (66_001, 65_535)], ids=str)
def test_offsets_past_32_bits(shape):
    x = torch.randint(-128, 128, shape, dtype=torch.int8, device="cuda")
    assert torch.equal(tegula.transpose(x), x.T)
    assert torch.equal(tegula.convert(x), x)


@pytest.mark.gpu
def test_calls_in_a_graph_wait_for_each_other():
    x = torch.randn(1000, 1003, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x
        for _ in range(10):
            y = tegula.convert(tegula.transpose(y))
        codes, scale = tegula.quantize(y, block="tensor")
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert torch.equal(y, x)
        expected = tegula.quantize(x.cpu(), block="tensor")
        assert torch.equal(bits(codes), bits(expected[0]))
        assert scale.cpu() == expected[1]
