"""How the scan's gradients are held against float64 autograd."""

import math

import torch
from kernel_tables import each_kernel
from ssd_cases import TOKENS, Guarded, arrange, assert_close, random_states, same_bits

import tegula
from tegula.reference import ssd as reference

INPUTS = ("x", "dt", "A", "B", "C", "D", "z", "dt_bias", "initial_states")
SUMS = ("A", "D", "dt_bias")


def tolerance(case, name):
    """A gradient's own type may be coarser than x's."""
    if 2 in (case["x"].element_size(), case[name].element_size()):
        return 1e-2 if name in SUMS else 5e-3
    return 1e-4


def assert_gradient(case, name, found, expected, what="", slack=1):
    """A sum over a head's tokens may fall near 0 by chance, while its error follows the size that it usually has."""
    bound = slack * tolerance(case, name)
    if name in SUMS and (found - expected).norm() > bound * expected.norm():
        signs = [
            {key: case[key] * torch.randn_like(case[key]).sign() for key in {"dout", "dfinal"} & case.keys()}
            for _ in range(4)
        ]
        usual = torch.stack([expectation(case | flipped)[name] for flipped in signs]).norm() / math.sqrt(len(signs))
        bound *= max(1, usual / expected.norm())
    assert_close(found, expected, bound, f"d{name} {what}")


def with_gradients(case, sequences=None, layout="dense"):
    """Adds `dout`; and for a number of sequences, initial states and `dfinal`."""
    (dout,) = arrange([torch.randn_like(case["x"])], layout)
    if sequences is None:
        return case | {"dout": dout}
    return case | {
        "dout": dout,
        "initial_states": random_states(case, sequences),
        "dfinal": random_states(case, sequences),
    }


def differentiable(case):
    return [name for name in INPUTS if name in case and not (name == "initial_states" and "initial_slots" in case)]


def expectation(case):
    leaves = {name: case[name].detach().double().requires_grad_() for name in differentiable(case)}
    arguments = case | leaves
    dout, dfinal = arguments.pop("dout"), arguments.pop("dfinal", None)
    final = None if dfinal is None else torch.zeros_like(dfinal, dtype=torch.float64)
    loss = (reference.ssd_scan(**arguments, final_states=final) * dout).sum()
    if final is not None:
        loss = loss + (final * dfinal).sum()
    return dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True), strict=True))


def call(case, gradients, kernel=None):
    """The backward pass alone, into the tensors given."""
    inputs = [case.get(name) for name in (*INPUTS, "initial_slots", "cu_seqlens", "seq_idx", "dout", "dfinal")]
    options = (case.get("dt_softplus", False), *case.get("dt_limit", (0, math.inf)), case.get("pad_slot", -1), kernel)
    tegula._library.native.run_ssd_scan_backward(*inputs, *map(gradients.get, INPUTS), *options)


def poisoned_gradients(case, layout="dense"):
    """With a number for `layout`, those of the tokens in x's type are slices of one packed tensor."""
    gradients = {name: case[name].new_full(case[name].shape, math.nan) for name in differentiable(case)}
    names = [name for name in TOKENS if name in case and case[name].dtype == case["x"].dtype]
    return gradients | dict(zip(names, arrange([gradients[name] for name in names], layout), strict=True))


def run(case, kernel, layout="dense"):
    guarded = {name: Guarded(tensor) for name, tensor in poisoned_gradients(case, layout).items()}
    call(case, {name: guard.tensor for name, guard in guarded.items()}, kernel)
    return {name: guard.take() for name, guard in guarded.items()}


def results(backend, case, layout="dense"):
    """The gradients of each kernel of the back end that takes the case, by kernel."""
    return each_kernel(backend, "ssd_scan_backward", lambda kernel: run(case, kernel, layout))


def check(backend, case, layout="dense", slack=1, repeat=False):
    """Holds every kernel that takes the case against float64. With `repeat`, a second run must give the same bits."""
    found = results(backend, case, layout)
    expected = expectation(case)
    if math.prod(case["x"].shape[:-1]) < 256:  # Too few roundings to average out.
        slack *= 2
    for kernel, gradients in found.items():
        for name, gradient in gradients.items():
            assert_gradient(case, name, gradient, expected[name], f"of kernel '{kernel}'", slack)
        if repeat or backend.name == "cuda":
            again = run(case, kernel, layout)
            assert all(same_bits(gradients[name], again[name]) for name in gradients), kernel
    return found
