"""The scan's gradients."""

import math
import re

import pytest
import torch
from ssd_cases import (
    DTYPES,
    TOKENS,
    assert_close,
    gpu_only,
    indices,
    labels,
    poisoned_states,
    random_states,
    same_bits,
    scaled,
    scan_inputs,
    starts,
)
from ssd_gradient_cases import (
    call,
    check,
    differentiable,
    expectation,
    poisoned_gradients,
    results,
    tolerance,
    with_gradients,
)

import tegula
from tegula.compat.mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

LENGTHS = [0, 70, 1, 0, 64, 3, 41, 0]


@pytest.mark.parametrize("gate", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_types(backend, dtype, gate):
    check(backend, with_gradients(scan_inputs(backend, dtype=DTYPES[dtype], gate=gate), 1), repeat=gate)


@pytest.mark.parametrize("length", [0, 1, 63, 64, 65, 129, 300])
def test_lengths(backend, length):
    check(backend, with_gradients(scan_inputs(backend, batch=2, length=length, heads=2, groups=1), 2))


@pytest.mark.parametrize(
    ("heads", "head_dim", "state", "groups"),
    [
        (3, 64, 128, 1),
        (2, 80, 96, 2),
        (1, 128, 256, 1),
        (4, 64, 64, 2),
        (5, 32, 128, 1),
        (6, 4, 16, 3),
        (2, 7, 5, 1),
        (1, 130, 1, 1),
        (1, 8, 300, 1),
    ],
)
def test_shapes(backend, heads, head_dim, state, groups):
    length = scaled(backend, 70, 333)
    case = scan_inputs(
        backend, length=length, heads=heads, head_dim=head_dim, state=state, groups=groups, gate=heads == 2
    )
    check(backend, with_gradients(case, 1))


def test_float16_with_a_narrow_last_slab(backend):
    case = scan_inputs(backend, length=140, heads=2, head_dim=80, state=72, groups=1, dtype=torch.float16)
    check(backend, with_gradients(case, 1))


def test_float32_in_several_tiles(backend):
    case = scan_inputs(backend, length=70, heads=2, head_dim=70, state=67, groups=1, dtype=torch.float32, gate=True)
    check(backend, with_gradients(case, 1))


@pytest.mark.parametrize("layout", [8, 2, 1, "tokens", "heads", "spaced"])
def test_layouts(backend, layout):
    case = scan_inputs(backend, batch=2, length=70, heads=2, layout=layout, gate=True)
    check(backend, with_gradients(case, layout=layout), layout)


@pytest.mark.parametrize(("head_dim", "layout"), [(36, 4), (96, 4), (33, 1), (32, "tokens")])
def test_float32_is_read_in_place_or_copied(backend, head_dim, layout):
    case = scan_inputs(backend, 1, 70, 2, head_dim, 12, 1, torch.float32, layout)
    check(backend, with_gradients(case, layout=layout), layout)


@pytest.mark.parametrize(("head_dim", "dtype"), [(24, "bf16"), (80, "fp32")])
def test_heads_of_an_odd_number_of_half_slabs(backend, head_dim, dtype, request):
    """A block of the scans then lies in two heads, and the last in half of one."""
    if backend.name == "emulated":
        request.getfixturevalue("emulator").set_multiprocessors(1)
    case = scan_inputs(backend, scaled(backend, 1, 70), 140, 3, head_dim, 8, 1, DTYPES[dtype])
    check(backend, with_gradients(case, len(case["x"])))


def test_few_tokens_of_many_heads(backend, request):
    """Each head gets blocks of its own, which leaves many sums of dB and dC."""
    if backend.name == "emulated":
        request.getfixturevalue("emulator").set_multiprocessors(132)
    case = scan_inputs(backend, batch=2, length=70, heads=20, head_dim=8, state=8, dtype=torch.float32)
    check(backend, with_gradients(case))


def test_a_broadcast_gradient(backend):
    case = scan_inputs(backend, length=70)
    check(backend, case | {"dout": case["x"].new_ones(()).expand_as(case["x"])})


def test_options(backend):
    case = with_gradients(scan_inputs(backend, length=70))
    bare = {name: case[name] for name in ("x", "A", "B", "C", "dout")}
    check(backend, bare | {"dt": torch.rand_like(case["dt"], dtype=torch.float32)})
    check(
        backend,
        case | {"D": torch.randn_like(case["x"][0, 0]), "A": case["A"].half(), "dt_bias": case["dt_bias"].bfloat16()},
    )


def test_a_clamped_step_has_no_gradient(backend):
    case = with_gradients(scan_inputs(backend, length=70)) | {"dt_limit": (0.1, 0.4)}
    steps = torch.nn.functional.softplus(case["dt"].double() + case["dt_bias"])
    for gradients in check(backend, case).values():
        assert not gradients["dt"][(steps < 0.1) | (steps > 0.4)].any()


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize("kind", ["none", "fast", "mixed", "tiny steps"])
def test_extreme_decay(backend, kind, dtype):
    case = with_gradients(scan_inputs(backend, heads=4, dtype=DTYPES[dtype]), 1)
    if kind == "none":
        case["A"].fill_(-1e-8)
    elif kind == "fast":
        case["A"].uniform_(-16, -8)
        case["dt_bias"].fill_(1.0)
    elif kind == "mixed":
        case["A"].uniform_(-16, -4)
        case["dt"] = case["dt"] - 3
        case["dt"][:, 5::37] = 50
    else:
        case["dt_bias"].fill_(-20)
    check(backend, case)


def test_a_decay_that_underflows_gives_finite_gradients(backend):
    case = with_gradients(scan_inputs(backend, length=70), 1)
    case["A"].fill_(-1e6)
    expected = expectation(case)
    for gradients in results(backend, case).values():
        assert all(gradient.isfinite().all() for gradient in gradients.values())
        for name in TOKENS & gradients.keys():
            assert_close(gradients[name], expected[name], tolerance(case, name), name)


@pytest.mark.parametrize("scale", [1e-3, 300])
def test_float16_keeps_its_range(backend, scale):
    """Losses are scaled, and states and their gradients need not fit float16 for the results to."""
    case = with_gradients(scan_inputs(backend, length=150, heads=2, dtype=torch.float16), 1)
    case |= {
        "x": case["x"] * scale,
        "B": case["B"] * scale,
        "C": case["C"] / scale,
        "dout": case["dout"] / (16 * scale),
    }
    case |= {"initial_states": case["initial_states"] * scale**2, "dfinal": case["dfinal"] / (16 * scale**2)}
    check(backend, case)


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_cu_seqlens(backend, dtype):
    case = scan_inputs(backend, length=sum(LENGTHS), heads=2, dtype=DTYPES[dtype])
    check(backend, with_gradients(case, len(LENGTHS)) | {"cu_seqlens": starts(case, LENGTHS)})


def test_tokens_outside_cu_seqlens(backend):
    case = with_gradients(scan_inputs(backend, length=100, heads=2), 2)
    check(backend, case | {"cu_seqlens": indices(case, [5, 20, 90], torch.int64)})


def test_seq_idx(backend):
    case = scan_inputs(backend, batch=2, length=sum(LENGTHS), heads=2, gate=True)
    check(backend, with_gradients(case, 2) | {"seq_idx": torch.cat([labels(case, LENGTHS), labels(case, [128, 51])])})


def test_many_short_sequences(backend):
    lengths = [1, 2, 1, 5, 3] * scaled(backend, 3, 40)
    case = with_gradients(scan_inputs(backend, length=sum(lengths), heads=2, groups=1))
    check(backend, case | {"seq_idx": labels(case, lengths)})
    check(backend, case | {"cu_seqlens": starts(case, lengths)})


def test_initial_states_from_a_pool(backend):
    case = with_gradients(scan_inputs(backend, length=100, heads=2))
    pool = random_states(case, 4, torch.bfloat16)
    pool[0] = math.nan
    slots = indices(case, [3, 0, 3])
    check(
        backend,
        case | {"cu_seqlens": starts(case, [30, 5, 65]), "initial_states": pool, "initial_slots": slots, "pad_slot": 0},
    )


@pytest.mark.parametrize("name", ["x", "dt", "B", "C", "dout"])
def test_one_sequence_s_nan_stays_in_it(backend, name):
    case = with_gradients(scan_inputs(backend, length=120, heads=2, groups=1), 3)
    case["cu_seqlens"] = starts(case, [30, 20, 70])
    clean = results(backend, case)
    case[name][:, 30:50] = math.nan
    for kernel, gradients in results(backend, case).items():
        for other in TOKENS & gradients.keys():
            for tokens in (slice(30), slice(50, None)):
                assert same_bits(gradients[other][:, tokens], clean[kernel][other][:, tokens]), (kernel, other)


def test_garbage_boundaries_touch_nothing_outside(backend):
    case = with_gradients(scan_inputs(backend, length=100, heads=2), 4)
    for gradients in results(backend, case | {"cu_seqlens": indices(case, [70, -5, 2**30, 3, 50])}).values():
        assert gradients["x"].isfinite().all()


def test_a_few_long_heads(backend):
    """Too few heads to fill a GPU, so the row is cut."""
    case = scan_inputs(backend, length=scaled(backend, 900, 2100), heads=1, groups=1)
    case["A"].fill_(-3e-3)
    check(backend, with_gradients(case, 1))
    check(backend, with_gradients(case, 3) | {"cu_seqlens": starts(case, [130, 1, case["x"].shape[1] - 131])})


def test_roundings_average_out_under_slow_decay(backend):
    """If each weighted token were rounded once for all later chunks, dA's error would be 2.3e-3."""
    case = with_gradients(scan_inputs(backend, length=1536, heads=12, head_dim=8, state=8, groups=1, layout="dense"))
    case["A"].fill_(-1e-3)
    expected = expectation(case)["A"]
    for kernel, gradients in results(backend, case).items():
        assert_close(gradients["A"], expected, 1.3e-3, kernel)


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_states_and_their_gradients_cross_windows(backend, dtype, request):
    if backend.name == "emulated":
        request.getfixturevalue("emulator").set_multiprocessors(12)
    case = scan_inputs(backend, length=1100, heads=3, head_dim=8, state=16, groups=1, dtype=DTYPES[dtype])
    case["A"].fill_(-3e-3)
    check(backend, with_gradients(case, 1))
    case = with_gradients(case, 3) | {"cu_seqlens": starts(case, [320, 400, 380])}
    clean = check(backend, case)
    for name in ("x", "dout"):
        case[name][:, 320:720] = math.nan
    for kernel, gradients in results(backend, case).items():
        for tokens in (slice(320), slice(720, None)):
            assert same_bits(gradients["dt"][:, tokens], clean[kernel]["dt"][:, tokens]), kernel


@gpu_only
@pytest.mark.parametrize(("batch", "length", "heads", "groups"), [(4, 300, 80, 1), (1, 700, 64, 8)])
def test_a_model_s_sizes(backend, batch, length, heads, groups):
    case = scan_inputs(backend, batch, length, heads, head_dim=64, state=128, groups=groups)
    check(backend, with_gradients(case, batch), layout=8)


def test_no_rows(backend):
    case = with_gradients(scan_inputs(backend, batch=0, layout="dense"))
    gradients = poisoned_gradients(case)
    call(case, gradients)
    assert not any(gradients[name].any() for name in ("A", "D", "dt_bias"))


def through_autograd(case, scan):
    leaves = {name: case[name].detach().requires_grad_() for name in differentiable(case)}
    arguments = case | leaves
    douts = [arguments.pop("dout"), arguments.pop("dfinal")]
    return dict(zip(leaves, torch.autograd.grad(scan(arguments), list(leaves.values()), douts), strict=True))


def into_new_states(case):
    final = poisoned_states(case, len(case["initial_states"]))
    return tegula.ssd_scan(**case, final_states=final), final


def into_given_tensors(case):
    states, out = case["initial_states"].clone(), case["x"].new_empty(2, *case["x"].shape)[1]
    tegula.ssd_scan(**case | {"initial_states": states}, final_states=states, out=out)
    return out, states


def as_mamba_ssm(case):
    return mamba_chunk_scan_combined(**case, chunk_size=64, return_final_states=True)


@pytest.mark.parametrize("scan", [into_new_states, into_given_tensors, as_mamba_ssm])
def test_autograd(backend, scan):
    case = with_gradients(scan_inputs(backend, length=70, gate=True), 1)
    expected = expectation(case)
    for name, gradient in through_autograd(case, scan).items():
        assert_close(gradient, expected[name], tolerance(case, name), name)


def test_the_name_of_any_forward_kernel_forces_a_backward_pass_too(backend):
    case = with_gradients(scan_inputs(backend, length=20, heads=2, head_dim=64, state=64), 1)
    expected = expectation(case)
    for kernel in backend.kernels("ssd_scan"):
        gradients = through_autograd(case | {"kernel": kernel}, into_new_states)
        assert_close(gradients["x"], expected["x"], tolerance(case, "x"), kernel)


def test_autograd_on_packed_tokens_from_the_final_states_alone(backend):
    case = with_gradients(scan_inputs(backend, length=70), 2)
    case |= {name: case[name][0] for name in (*TOKENS, "dout") if name in case} | {"cu_seqlens": starts(case, [9, 61])}
    expected = expectation(case | {"dout": torch.zeros_like(case.pop("dout"))})
    dfinal = case.pop("dfinal")
    (dx,) = torch.autograd.grad(into_new_states(case | {"x": case["x"].requires_grad_()})[1], case["x"], dfinal)
    assert_close(dx, expected["x"], tolerance(case, "x"))


def test_a_second_derivative_is_refused(backend):
    case = scan_inputs(backend, length=9)
    case["A"].requires_grad_()
    (gradient,) = torch.autograd.grad(tegula.ssd_scan(**case).sum(), case["A"], create_graph=True)
    with pytest.raises(NotImplementedError, match="ssd_scan_backward has no backward pass"):
        gradient.sum().backward()


def test_a_pool_with_slots_has_no_gradient(backend):
    case = scan_inputs(backend, length=9)
    with pytest.raises(ValueError, match="initial_states must not require a gradient if initial_slots is given"):
        tegula.ssd_scan(
            **case, initial_states=random_states(case, 2).requires_grad_(), initial_slots=indices(case, [1])
        )


def shifted(tensor):
    return tensor.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() + 1)


# By the start of the message: changes to the case, and to its gradients.
BAD = {
    "dout must have shape [batch=1, length=9,": lambda c, g: ({"dout": c["dout"][:, 1:]}, {}),
    "dout must have dtype bfloat16": lambda c, g: ({"dout": c["dout"].float()}, {}),
    "dfinal must have shape [batch=1,": lambda c, g: ({"dfinal": random_states(c, 2)}, {}),
    "dA must have dtype float32": lambda c, g: ({}, {"A": g["A"].half()}),
    "dD must be given together with its tensor": lambda c, g: ({}, {"D": None}),
    "dx must not overlap dout": lambda c, g: ({}, {"x": c["dout"]}),
    "dC must not overlap dB": lambda c, g: ({}, {"B": shifted(g["B"])}),
    "dC must not overlap B": lambda c, g: ({}, {"C": c["B"]}),
    "dinitial needs initial_states without initial_slots": lambda c, g: ({"initial_slots": indices(c, [0])}, {}),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_gradients_are_refused_before_anything_is_written(backend, message):
    case = with_gradients(scan_inputs(backend, length=9), 1)
    gradients = poisoned_gradients(case, 8)
    changes, gradient_changes = BAD[message](case, gradients)
    with pytest.raises(ValueError, match=f"^ssd_scan_backward: {re.escape(message)}"):
        call(case | changes, gradients | gradient_changes)
    assert all(gradient.isnan().all() for gradient in gradients.values())
