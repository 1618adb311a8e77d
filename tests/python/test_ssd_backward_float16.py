"""float16's narrow range in the scan's backward pass: wherever inputs and gradients fit it, all between may not."""

import math

import pytest
import torch
from ssd_cases import TOKENS, same_bits, scan_inputs, starts
from ssd_gradient_cases import assert_gradient, expectation, results, tolerance, with_gradients


def inputs(backend, sequences=1, **sizes):
    sizes = {"length": 270, "heads": 3, "groups": 1, "dtype": torch.float16, "layout": "dense"} | sizes
    case = with_gradients(scan_inputs(backend, **sizes), sequences)
    return case | {"dt": case["dt"].float()}


def times(case, **factors):
    return case | {name: (case[name].float() * factor).to(case[name].dtype) for name, factor in factors.items()}


def check(backend, case, parts=lambda name, gradient: [gradient]):
    """To a fifth of the usual error, unless a gradient is so small that its own type cannot hold it well."""
    expected = expectation(case)
    for kernel, gradients in results(backend, case).items():
        for name, gradient in gradients.items():
            for found, exact in zip(parts(name, gradient), parts(name, expected[name]), strict=True):
                rounding = (exact.to(found.dtype) - exact).norm() / exact.norm()
                assert rounding.isfinite(), f"d{name} does not fit its type"
                slack = 1 / 5 + 2 * rounding / tolerance(case, name)
                assert_gradient(case, name, found, exact, kernel, slack)


@pytest.mark.parametrize(("head_dim", "state"), [(64, 64), (24, 128), (80, 72), (128, 136)])
def test_gradients_have_float16_s_precision(backend, head_dim, state):
    case = inputs(backend, 3, head_dim=head_dim, state=state, gate=state == 72)
    check(backend, case | {"cu_seqlens": starts(case, [150, 1, 119])})


@pytest.mark.parametrize(
    "powers",
    [
        (12, 0, 0, -12),
        (-12, 0, 0, 8),
        (0, 12, -12, -6),
        (0, -12, 12, -6),
        (-10, 10, 10, -13),
        (12, -12, -12, 6),
        (10, 10, -13, -13),
        (-13, -13, 10, 10),
        (0, 0, 0, -16),
    ],
)
def test_inputs_of_any_size(backend, powers):
    x, B, C, dout = (2.0**power for power in powers)
    case = times(inputs(backend), x=x, B=B, C=C, dout=dout, initial_states=x * B, dfinal=dout * C)
    check(backend, times(case, D=B * C))


@pytest.mark.parametrize("step", [1e-9, 3000])
def test_steps_of_any_size(backend, step):
    case = inputs(backend) | {"dt_softplus": False}
    case |= {"dt": torch.rand_like(case["dt"]), "dt_bias": torch.zeros_like(case["dt_bias"])}
    small = min(1, 1 / step)
    check(backend, times(case, dt=step, A=1 / step, dout=small, dfinal=small, initial_states=step))


def test_a_small_head_beside_a_large_one(backend):
    case = inputs(backend)
    sizes = torch.tensor([[2.0**-12], [1], [2.0**4]], device=backend.device)
    case = times(case, x=sizes, dout=sizes, initial_states=sizes[..., None], dfinal=sizes[..., None])
    check(backend, case, lambda name, gradient: gradient.unbind(2) if name in ("x", "dt") else [gradient])


def test_small_tokens_beside_large_ones(backend):
    case = inputs(backend)
    case["A"].fill_(-8)
    case["dout"][:, 64::128] *= 1000
    case["x"][:, 70::128] *= 30
    check(backend, case, lambda name, gradient: gradient.split(16, 1) if name in TOKENS else [gradient])


def test_zeros(backend):
    """A frame with nothing in it has no size to scale by."""
    case = inputs(backend, length=400)
    for name, tokens in {"x": slice(128, 256), "dout": slice(256, 400), "B": slice(0, 128)}.items():
        case[name][:, tokens] = 0
    check(backend, case)


@pytest.mark.parametrize("value", [6e4, math.inf, math.nan])
@pytest.mark.parametrize("name", ["x", "B", "dout"])
def test_no_sequence_s_size_reaches_another(backend, name, value):
    case = inputs(backend, 3, length=150, heads=2)
    case["cu_seqlens"] = starts(case, [30, 20, 100])
    clean = results(backend, case)
    case[name][:, 30:50] = value
    for kernel, gradients in results(backend, case).items():
        for other in TOKENS & gradients.keys():
            for tokens in (slice(30), slice(50, None)):
                assert same_bits(gradients[other][:, tokens], clean[kernel][other][:, tokens]), (kernel, other)


@pytest.mark.parametrize("name", ["x", "B", "C", "dout", "dfinal"])
def test_infinity_leaves_nothing_finite_and_wrong(backend, name):
    """Loss scaling finds an overflow by looking for it."""
    case = inputs(backend, heads=2)
    expected = expectation(case)
    case[name][0, 1 if name == "dfinal" else 140, 0, 3] = math.inf
    for kernel, gradients in results(backend, case).items():
        assert not gradients["dt"].isfinite().all(), kernel
        for other in TOKENS & gradients.keys():
            finite = gradients[other].isfinite()
            error = (gradients[other] - expected[other])[finite].norm()
            assert error <= 1e-3 * expected[other].norm(), (kernel, other)
