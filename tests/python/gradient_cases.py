"""Inputs amid NaN, and comparisons of outputs and gradients with float64 autograd."""

import math

import torch

TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 5e-3}
DTYPES = list(TOLERANCE)


def amid_nan(backend, shape, dtype, layout="aligned"):
    """A random slice of a wider tensor that otherwise holds NaN."""
    if layout == "transposed":
        return amid_nan(backend, (*shape[:-2], shape[-1], shape[-2]), dtype).mT
    margin = {"aligned": 8, "even": 2, "odd": 3}[layout]
    wide = torch.full((*shape[:-1], shape[-1] + 2 * margin), math.nan, dtype=dtype, device=backend.device)
    return wide[..., margin:-margin].copy_(torch.randn(shape))


def assert_near(found, expected, name="", slack=1):
    assert found.shape == expected.shape, name
    error = (found.detach().cpu().double() - expected.detach().cpu()).norm()
    assert error <= slack * TOLERANCE[found.dtype] * expected.norm().item() + 1e-6, name


def in_float64(case):
    def copy(x):
        x = x.detach().cpu()
        return x.to(torch.float64, copy=True) if x.is_floating_point() else x

    return {name: copy(x) if isinstance(x, torch.Tensor) else x for name, x in case.items()}


def check_gradients(function, reference, case, names, slack=1):
    """Both functions return a tuple of outputs. A second run must give the same bits."""
    names = [name for name in names if case.get(name) is not None]
    exact = in_float64(case)
    inputs, exact_inputs = ([side[name].requires_grad_() for name in names] for side in (case, exact))
    outs, expected = function(**case), reference(**exact)
    for out, wanted in zip(outs, expected, strict=True):
        assert_near(out, wanted, "output")
    douts = [torch.randn_like(out) for out in outs]
    found = torch.autograd.grad(outs, inputs, douts, retain_graph=True)
    wanted = torch.autograd.grad(expected, exact_inputs, [d.cpu().double() for d in douts], materialize_grads=True)
    for name, a, b, again in zip(names, found, wanted, torch.autograd.grad(outs, inputs, douts), strict=True):
        assert_near(a, b, name, slack)
        assert torch.equal(a, again), name
