"""The gated norm and its gradients, against float64."""

import pytest
import torch
from gradient_cases import DTYPES, amid_nan, assert_near, check_gradients

import tegula
from tegula.compat.mamba_ssm.ops.triton.layernorm_gated import RMSNorm
from tegula.reference import norm as reference


def check(backend, shape, dtype, gate="before", layout="aligned", bias=False, parameters=None, kernel=None, **options):
    case = {
        "x": amid_nan(backend, shape, dtype, layout),
        "weight": amid_nan(backend, shape[-1:], parameters or dtype),
        "bias": amid_nan(backend, shape[-1:], parameters or dtype) if bias else None,
        "z": amid_nan(backend, shape, dtype, layout) if gate else None,
        "norm_before_gate": gate == "after",
    }
    check_gradients(
        lambda **given: (tegula.rms_norm(**given, kernel=kernel),),
        lambda **given: (reference.rms_norm(**given),),
        case | options,
        ["x", "weight", "bias", "z"],
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gate", [None, "before", "after"])
@pytest.mark.parametrize("bias", [False, True])
def test_every_form(backend, dtype, gate, bias):
    for kernel in backend.kernels("rms_norm"):
        check(backend, (2, 9, 240), dtype, gate, bias=bias, group_size=80, eps=0.1, kernel=kernel)


@pytest.mark.parametrize(
    "shape", [(3, 5), (0, 16), (24,), (5, 1536), (3, 5120), (2, 8200), (2, 2051), (700, 64)], ids=str
)
@pytest.mark.parametrize("parameters", DTYPES)
def test_sizes_and_parameter_types(backend, shape, parameters):
    check(backend, shape, torch.bfloat16, bias=True, parameters=parameters)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", ["even", "odd", "transposed"])
@pytest.mark.parametrize("gate", ["before", "after"])
def test_strides(backend, dtype, layout, gate):
    check(backend, (11, 96), dtype, gate, layout, group_size=24)


@pytest.mark.parametrize(("gate", "bias"), [("before", False), ("after", False), ("before", True)])
@pytest.mark.parametrize("channels", [1536, 5120, 8200])
def test_a_team_takes_several_rows(backend, channels, gate, bias, request):
    if backend.name == "emulated":
        request.getfixturevalue("emulator").set_multiprocessors(1)
    check(backend, (1201 if backend.name == "cuda" else 19, channels), torch.bfloat16, gate, bias=bias)


def test_extreme_gates_and_zero_rows(backend):
    z = torch.tensor([-1e4, -90, 0, 90, 1e4, 1, -1, 20], device=backend.device).repeat(3, 1)
    check(backend, (3, 8), torch.float32, "after", z=z)
    check(backend, (3, 8), torch.float32, x=torch.zeros(3, 8, device=backend.device))


def test_a_second_derivative_is_refused(backend):
    x = torch.randn(3, 8, device=backend.device, requires_grad=True)
    (dx,) = torch.autograd.grad(tegula.rms_norm(x, torch.ones_like(x[0])).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="rms_norm_backward has no backward pass"):
        (dx.sum() + x.sum()).backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"group_size": 3}, "group_size must divide the 8 channels, found 3"),
        ({"group_size": 0}, "group_size must divide"),
        ({"eps": -1.0}, "eps must not be negative"),
        ({"weight": torch.ones(7)}, r"weight must have shape \[channels=8\], found \[7\]"),
        ({"z": torch.ones(8, 2)}, "z must have shape"),
        ({"z": torch.ones(2, 8).half()}, "z must have dtype float32"),
        ({"x": torch.ones(2, 8).double()}, "x must have dtype"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        tegula.rms_norm(**{"x": torch.ones(2, 8), "weight": torch.ones(8)} | change)


def test_the_stand_in_module_under_autocast(backend):
    module = RMSNorm(32, group_size=16, norm_before_gate=False, device=backend.device)
    x, z = amid_nan(backend, (2, 3, 32), torch.bfloat16), amid_nan(backend, (2, 3, 32), torch.float32)
    with torch.autocast(backend.device, torch.bfloat16):
        out = module(x, z)
    expected = reference.rms_norm(x, module.weight, z=z, eps=1e-5, group_size=16, norm_before_gate=False)
    assert out.dtype == x.dtype
    assert list(module.state_dict()) == ["weight"]
    assert_near(out, expected)
    assert_near(*(torch.autograd.grad(y.sum(), module.weight)[0] for y in (out, expected)))
