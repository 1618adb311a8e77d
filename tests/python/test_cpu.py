"""How the CPU kernels share work among threads. What they compute is tested with each operation."""

import pytest
import ssd_gradient_cases
import torch

import tegula
from tegula.reference import mla as mla_reference
from tegula.reference import ssd as ssd_reference

LEVELS = [k.name for k in tegula.kernels() if (k.operation, k.device) == ("ssd_scan", "cpu")]


def on_any_threads(compute):
    """The tensors that `compute` returns, once they have the same bits on several thread counts."""
    before = torch.get_num_threads()
    results = []
    try:
        for threads in (1, 2, 19):
            torch.set_num_threads(threads)
            results.append(compute())
    finally:
        torch.set_num_threads(before)
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)
    return results[0]


def error(found, expected):
    return ((found.double() - expected).norm() / expected.norm()).item()


def scan_inputs(length, heads, head_dim, state, dtype, rate=0.01):
    shapes = [(heads, head_dim), (heads,), (1, state), (1, state)]
    x, dt, B, C = (torch.randn(1, length, *shape).to(dtype) for shape in shapes)
    return x, dt.abs(), -rate * (0.5 + torch.rand(heads)), B, C


@pytest.mark.parametrize("kernel", LEVELS)
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 2e-5), (torch.bfloat16, 3e-3)])
@pytest.mark.parametrize(("heads", "head_dim"), [(1, 16), (3, 80)])
def test_windows_of_one_head_run_in_parallel(kernel, dtype, limit, heads, head_dim):
    # Sequences that span windows of 256 tokens, start on an edge, or are empty. All update their slots in place.
    inputs = scan_inputs(1500, heads, head_dim, 24, dtype)
    pool = torch.randn(5, heads, head_dim, 24)

    def scan(function, pool, **options):
        saved = torch.zeros_like(pool)
        out = function(
            *inputs,
            cu_seqlens=torch.tensor([0, 10, 768, 768, 800, 1500]),
            initial_states=pool,
            final_states=pool,
            save_positions=torch.tensor([255, 256, 600, 790, 1499]),
            saved_states=saved,
            **options,
        )
        return out, pool, saved

    out, *states = on_any_threads(lambda: scan(tegula.ssd_scan, pool.clone(), kernel=kernel))
    expected_out, *expected_states = scan(ssd_reference.ssd_scan, pool.double())
    assert error(out, expected_out) < limit
    assert error(torch.cat(states), torch.cat(expected_states)) < limit


@pytest.mark.parametrize("kernel", LEVELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_backward_pass_runs_in_rounds(kernel, dtype):
    # A round's length follows the thread count. Sequences span rounds, start on an edge, are empty, or share a cell.
    x, dt, A, B, C = scan_inputs(500, 12, 17, 33, dtype)
    case = {"x": x, "dt": dt, "A": A, "B": B, "C": C, "z": torch.randn_like(x), "D": torch.randn(12, 17)}
    case = ssd_gradient_cases.with_gradients(case, 6) | {"cu_seqlens": torch.tensor([0, 3, 10, 320, 320, 331, 500])}

    found = on_any_threads(lambda: ssd_gradient_cases.run(case, kernel))
    for name, expected in ssd_gradient_cases.expectation(case).items():
        assert error(found[name], expected) < ssd_gradient_cases.tolerance(case, name), name


def test_a_slow_decay_does_not_drift():
    # Rounded to float32, one token's decay is off by a third of its distance from 1, always the same way.
    x, dt, A, B, C = scan_inputs(2**18, 1, 1, 1, torch.float32)
    initial, final = torch.ones(2, 1, 1, 1, 1)
    tegula.ssd_scan(0 * x, dt.fill_(1), A.fill_(-9e-8), B, C, initial_states=initial, final_states=final)
    assert final.item() == pytest.approx((A.double() * 2**18).exp().item(), rel=2e-5)


@pytest.mark.parametrize("kernel", LEVELS)
def test_decode_runs_in_waves(kernel):
    # More pieces than one wave holds, a request with the most pieces, and rows that fill more than one block.
    lengths = torch.tensor([600, 33000, 0, *[300] * 20], dtype=torch.int32)
    table = torch.randint(50, (len(lengths), 330), dtype=torch.int32)
    q = torch.randn(len(lengths), 3, 45, 41, dtype=torch.bfloat16)
    cache = torch.randn(50, 100, 1, 41, dtype=torch.bfloat16)
    options = {"value_width": 33, "causal": True}

    out, lse = on_any_threads(lambda: tegula.mla_decode(q, cache, lengths, table, **options, kernel=kernel))
    expected_out, expected_lse = mla_reference.mla_decode(q, cache, lengths, table, **options)
    assert max(error(out[i], expected_out[i]) for i in (0, 1, 22)) < 4e-3
    torch.testing.assert_close(lse.double(), expected_lse, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "dims", "source", "target"),
    [
        ((1571, 2053), (1, 0), torch.float32, torch.float32),
        ((2048, 3200), (1, 0), torch.bfloat16, torch.bfloat16),
        ((3001, 2900), (1, 0), torch.int8, torch.float16),
        ((2100, 2101), (0, 1), torch.float32, torch.bfloat16),
        ((2, 3, 1100003), (0, 2, 1), torch.float16, torch.float16),
        ((2, 1100003, 3), (0, 2, 1), torch.float16, torch.float16),
        ((2, 6, 550003), (0, 2, 1), torch.float16, torch.float16),
        ((1100003, 7), (1, 0), torch.int8, torch.bfloat16),
        ((17001, 301), (1, 0), torch.float32, torch.int8),
        ((1025, 9001), (1, 0), torch.bfloat16, torch.float8_e4m3fn),
        ((8200, 1100), (1, 0), torch.float8_e4m3fn, torch.bfloat16),
        ((70, 40, 1501), (0, 2, 1), torch.float32, torch.bfloat16),
        ((1700, 30, 128), (1, 0, 2), torch.bfloat16, torch.bfloat16),
    ],
)
@pytest.mark.parametrize("offset", [3, 64])
def test_large_copies_go_past_the_caches(shape, dims, source, target, offset):
    # The output starts on or off a cache line, between elements that must stay as they are.
    x = torch.randint(-127, 127, shape, dtype=torch.int8).to(source)
    expected = x.permute(dims).to(target).contiguous()
    for kernel in LEVELS:
        memory = torch.full((offset + x.numel() + 64,), 120, dtype=target)
        out = tegula.permute(x, dims, out=memory[offset:-64].view(expected.shape), kernel=kernel)
        assert torch.equal(out.view(torch.uint8), expected.view(torch.uint8)), kernel
        assert (torch.cat([memory[:offset], memory[-64:]]).float() == 120).all(), kernel


@pytest.mark.parametrize(("rows", "columns"), [(1, 128), (128, 128)])
def test_large_quantized_tensors_go_past_the_caches(rows, columns):
    x = torch.randn(1024, 8320).bfloat16().view(-1, rows, 8320 // columns, columns)
    scales = x.float().abs().amax((1, 3), keepdim=True) / torch.tensor([448.0])
    codes = (x / scales).to(torch.float8_e4m3fn)
    restored = (codes.float() * scales).bfloat16()
    for kernel in LEVELS:
        options = {"block": (rows, columns), "kernel": kernel}
        result = tegula.quantize(x.view(1024, -1), **options)
        assert torch.equal(result[0].view(torch.uint8).flatten(), codes.view(torch.uint8).flatten()), kernel
        assert torch.equal(tegula.dequantize(*result, **options).view_as(x), restored), kernel


@pytest.mark.parametrize("kernel", LEVELS)
@pytest.mark.parametrize("operation", ["causal_conv", "rms_norm"])
def test_sums_over_tokens_have_one_order(kernel, operation):
    x = torch.randn(2, 700, 600, requires_grad=True)
    weight = torch.randn((600, 4) if operation == "causal_conv" else 600, requires_grad=True)
    bias = torch.randn(600, requires_grad=True)
    dout = torch.randn_like(x)

    def both_passes():
        out = getattr(tegula, operation)(x, weight, bias, kernel=kernel)
        return out, *torch.autograd.grad(out, (x, weight, bias), dout)

    on_any_threads(both_passes)


@pytest.mark.parametrize("kernel", LEVELS)
def test_steps_and_quantization_do_not_depend_on_threads(kernel):
    scan = scan_inputs(1, 40, 64, 128, torch.bfloat16)
    state, window = torch.randn(1, 40, 64, 128), torch.randn(16, 5000, 3)
    x, weight = torch.randn(16, 1, 5000), torch.randn(5000, 4)
    values = torch.randn(700, 640)

    def compute():
        states = state.clone(), window.clone()
        outs = (
            tegula.ssd_step(states[0], *scan, kernel=kernel),
            tegula.causal_conv_step(states[1], x, weight, kernel=kernel),
        )
        quantized = [
            tegula.quantize(values, torch.int8, block=block, kernel=kernel) for block in ("tensor", (128, 128))
        ]
        return states, outs, quantized

    on_any_threads(compute)


def test_the_callers_threads_keep_their_subnormals():
    tegula.ssd_scan(*scan_inputs(512, 8, 64, 64, torch.float32))
    assert (torch.full((2**17,), 1e-30) * 1e-10).view(torch.int32).ne(0).all()
