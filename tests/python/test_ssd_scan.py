"""The scan over whole rows: options, shapes, layouts and numerical range."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ssd_cases import (
    DTYPES,
    TOLERANCE,
    arrange,
    assert_close,
    check,
    expectation,
    gpu_only,
    poisoned_states,
    random_states,
    results,
    scaled,
    scan_inputs,
    with_states,
)

import tegula

each_dtype = pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES.keys())

# Heads, head_dim, state and groups.
MODELS = {
    "mamba2-130m": (24, 64, 128, 1),
    "mamba2-2.7b": (80, 64, 128, 1),
    "granite-350m": (48, 32, 128, 1),
    "nemotron-h-8b": (128, 64, 128, 8),
    "nemotron-h-56b": (256, 64, 256, 8),
    "nemotron-nano-v2": (128, 80, 128, 8),
    "falcon-h1": (32, 128, 256, 2),
    "zamba2": (80, 64, 64, 1),
    "state-96": (24, 64, 96, 1),
    "group-per-head": (12, 64, 128, 12),
    "one-rank": (3, 64, 128, 1),
}


def test_the_reference_follows_the_closed_form():
    x, B, C = torch.randn(3, 1, 9, 2, 5, dtype=torch.float64)
    dt, A = torch.rand(1, 9, 2, dtype=torch.float64), -torch.rand(2, dtype=torch.float64)
    logs = (dt * A).cumsum(1)[0].T
    decay = (logs[:, :, None] - logs[:, None, :]).exp().tril()
    closed = torch.einsum("bthn,bshn,hts,bsh,bshp->bthp", C, B, decay, dt, x)
    assert_close(expectation({"x": x, "dt": dt, "A": A, "B": B, "C": C})["out"], closed, 1e-13)


@each_dtype
def test_plain(backend, dtype):
    case = scan_inputs(backend, heads=2, head_dim=64, state=128, groups=1, dtype=dtype, layout="dense")
    check(backend, {name: case[name] for name in "xABC"} | {"dt": case["dt"].abs() / 4})


@each_dtype
def test_every_option_at_once(backend, dtype):
    case = with_states(scan_inputs(backend, batch=2, length=70, heads=2, dtype=dtype, gate=True))
    check(backend, case | {"D": torch.randn(2, 16, device=backend.device), "dt_limit": [0.1, 0.4]})


OPTIONS = {
    "no D": lambda case: {"D": None},
    "D per channel": lambda case: {"D": 3 * torch.randn_like(case["x"][0, 0])},
    "broadcast D": lambda case: {"D": case["D"][:, None].expand(-1, 16)},
    "no bias": lambda case: {"dt_bias": None},
    "no softplus": lambda case: {"dt_softplus": False, "dt_bias": None},
    "negative steps": lambda case: {
        "dt_softplus": False,
        "dt_limit": (-math.inf, math.inf),
        "A": case["A"] / 300,
    },
    "limits": lambda case: {"dt_limit": (0.2, 0.3)},
    "gate": lambda case: {"z": 3 * torch.randn_like(case["x"])},
    "no decay": lambda case: {"A": torch.zeros_like(case["A"])},
    "float32 dt": lambda case: {"dt": torch.randn(case["dt"].shape, device=case["x"].device)},
    "half parameters": lambda case: {
        "A": case["A"].bfloat16(),
        "D": case["D"].half(),
        "dt_bias": case["dt_bias"].bfloat16(),
        "dt": case["dt"].half(),
    },
    "spaced parameters": lambda case: {name: arrange([case[name]], "spaced")[0] for name in ("A", "D", "dt_bias")},
    "only an initial state": lambda case: {"final_states": None},
    "only a final state": lambda case: {"initial_states": None},
    "half states": lambda case: {
        "initial_states": random_states(case, 1, torch.bfloat16),
        "final_states": poisoned_states(case, 1, torch.float16),
    },
    "transposed states": lambda case: {
        name: case[name].mT.contiguous().mT for name in ("initial_states", "final_states")
    },
    "misaligned states": lambda case: {
        name: arrange([case[name]], 1)[0] for name in ("initial_states", "final_states")
    },
    "one initial state for all": lambda case: {"initial_states": case["initial_states"][:, :1].expand(-1, 4, -1, -1)},
    "C is B": lambda case: {"C": case["B"]},
    "broadcast B": lambda case: {"B": case["B"][:, :, :1].expand(-1, -1, 2, -1)},
}


@pytest.mark.parametrize("option", OPTIONS)
def test_option(backend, option):
    case = with_states(scan_inputs(backend, length=90))
    check(backend, case | OPTIONS[option](case))


@pytest.mark.parametrize("length", [0, 1, 2, 15, 63, 64, 65, 127, 128, 129, 257])
def test_length(backend, length):
    check(backend, with_states(scan_inputs(backend, batch=2, length=length, heads=2)))


@pytest.mark.parametrize("model", MODELS)
def test_real_shape(backend, model):
    heads, head_dim, state, groups = MODELS[model]
    if backend.name == "emulated":
        groups = min(groups, 2)
        heads = max(groups, min(heads // groups, 3))
        heads += -heads % groups
    case = scan_inputs(backend, scaled(backend, 1, 2), scaled(backend, 70, 600), heads, head_dim, state, groups)
    check(backend, with_states(case))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("state", [64, 96, 128, 256])
@pytest.mark.parametrize("head_dim", [32, 64, 80, 128])
def test_real_sizes_take_the_tuned_kernel(backend, head_dim, state, dtype):
    """Peers fall off a cliff at a head_dim of 80 and a state of 96."""
    length, heads = scaled(backend, (66, 1), (300, 6))
    case = scan_inputs(backend, 1, length, heads, head_dim, state, 1, dtype, gate=dtype == torch.float16)
    assert_all_took(backend, check(backend, with_states(case)))


def assert_all_took(backend, found):
    assert list(found) == backend.kernels("ssd_scan")


@pytest.mark.parametrize("alignment", [1, 2, 4])
def test_misaligned_rows_take_the_tuned_kernel(backend, alignment):
    """The rows of a projection with 3 heads have no alignment. Peers need strides that are multiples of 8."""
    case = scan_inputs(backend, 2, scaled(backend, 70, 700), 3, 64, 128, 1, layout=alignment, gate=True)
    assert_all_took(backend, check(backend, with_states(case)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
@pytest.mark.parametrize("layout", ["dense", "tokens", "heads", "spaced", 1, 4, 8])
def test_layout(backend, layout, dtype):
    case = scan_inputs(backend, batch=2, length=72, heads=2, dtype=dtype, layout=layout, gate=True)
    check(backend, case | {"out": arrange([torch.full_like(case["x"], math.nan)], layout)[0]})


@pytest.mark.parametrize("name", ["x", "B", "C", "dt", "z", "out"])
@pytest.mark.parametrize("layout", ["tokens", 1])
def test_one_tensor_in_its_own_layout(backend, name, layout):
    case = scan_inputs(backend, length=80, heads=2, gate=True)
    case["out"] = torch.full_like(case["x"], math.nan)
    check(backend, case | {name: arrange([case[name]], layout)[0]})


@pytest.mark.parametrize(
    ("head_dim", "state"), [(1, 1), (4, 16), (8, 8), (7, 13), (24, 40), (72, 200), (65, 65), (200, 24), (16, 600)]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
def test_unusual_sizes(backend, head_dim, state, dtype):
    check(backend, with_states(scan_inputs(backend, 1, 70, 2, head_dim, state, 1, dtype)))


@pytest.mark.parametrize(("heads", "groups"), [(6, 2), (6, 3), (5, 5), (7, 1)])
def test_neighbouring_heads_share_a_group(backend, heads, groups):
    check(backend, scan_inputs(backend, length=70, heads=heads, groups=groups))


@pytest.mark.parametrize("axis", ["batch", "heads", "head_dim"])
def test_nothing_to_do(backend, axis):
    case = with_states(scan_inputs(backend, layout="dense", **{axis: 0}))
    assert tegula.ssd_scan(**case).shape == case["x"].shape


@given(st.data())
def test_random_shapes(backend, data):
    groups = data.draw(st.integers(1, 2))
    sizes = st.one_of(st.integers(1, 40), st.sampled_from([8, 16, 32, 48]))
    case = scan_inputs(
        backend,
        batch=data.draw(st.integers(1, 2)),
        length=data.draw(st.integers(1, scaled(backend, 80, 600))),
        heads=groups * data.draw(st.integers(1, scaled(backend, 2, 9))),
        head_dim=data.draw(sizes),
        state=data.draw(sizes),
        groups=groups,
        dtype=data.draw(st.sampled_from(list(DTYPES.values()))),
        layout=data.draw(st.sampled_from([8, "dense", 1, "tokens"])),
        gate=data.draw(st.booleans()),
    )
    check(backend, with_states(case), slack=2)


@each_dtype
def test_very_slow_decay(backend, dtype):
    """With equal steps, a decay that was rounded is wrong the same way at every token."""
    length = {"cpu": 20000, "cuda": 20000}.get(backend.name, 1000)
    case = with_states(scan_inputs(backend, length=length, heads=3, groups=1, dtype=dtype))
    case["A"] = torch.tensor([-1e-6, -1.1e-4, -3e-3], device=backend.device)
    check(backend, case | {"dt": torch.full_like(case["dt"], 0.01), "dt_bias": None, "dt_softplus": False, "D": None})


@each_dtype
@pytest.mark.parametrize("harshness", [30.0, 1e4, 1e30])
def test_very_harsh_decay(backend, harshness, dtype):
    case = with_states(scan_inputs(backend, heads=2, dtype=dtype))
    case["initial_states"] *= 100
    check(backend, case | {"A": torch.full_like(case["A"], -harshness), "D": None})


@each_dtype
def test_harsh_tokens_among_gentle_ones(backend, dtype):
    """A running sum that holds the harsh tokens' decay must not swallow that of the gentle ones after them."""
    case = scan_inputs(backend, length=200, heads=2, dtype=dtype)
    harsh = torch.arange(200, device=backend.device) % 64 < 40
    case["dt"] = torch.where(harsh[:, None], 1e4, 0.1 * torch.rand_like(case["dt"]))
    case["x"][:, harsh] = 0
    check(backend, case | {"A": torch.full_like(case["A"], -1), "dt_bias": None, "dt_softplus": False, "D": None})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
@pytest.mark.parametrize("bias", [-60.0, -25.0, 100.0])
def test_softplus_far_from_zero(backend, bias, dtype):
    """Computed as log(1 + exp(x)), it would be 0 below -17 and infinite above 88."""
    case = scan_inputs(backend, length=70, heads=2, dtype=dtype)
    check(backend, case | {"dt_bias": torch.full_like(case["A"], bias), "D": None})


@pytest.mark.parametrize(
    "scales",
    [
        {"x": 1e-2, "dt": 1e-5, "B": 30, "C": 30},
        {"x": 1e3, "dt": 1, "B": 1e3, "C": 1e-4},
        {"x": 1e-3, "dt": 1, "B": 300, "C": 300},
        {"x": 1e3, "dt": 1e-3, "B": 1e-3, "C": 1e-3},
    ],
    ids=["weighted x vanishes", "state overflows", "mask overflows", "mask vanishes"],
)
def test_intermediates_outside_the_range_of_float16(backend, scales):
    """Inputs and output fit float16, but a product of two of them does not."""
    case = scan_inputs(backend, 1, 300, 2, 64, 128, 1, torch.float16)
    case |= {name: case[name] * scales[name] for name in ("x", "B", "C")}
    case |= {"dt": case["dt"].float().abs() * scales["dt"], "D": None, "dt_bias": None, "dt_softplus": False}
    check(backend, case | {"final_states": poisoned_states(case, 1)})


def test_a_gate_far_from_zero(backend):
    case = scan_inputs(backend, length=70, gate=True)
    check(backend, case | {"z": 200 * case["z"]})


def test_float32_is_not_tf32(backend):
    case = scan_inputs(backend, length=70, heads=1, head_dim=64, state=128, groups=1, dtype=torch.float32)
    expected = expectation(case)["out"]
    for kernel, written in results(backend, case).items():
        assert_close(written["out"], expected, 3e-6, kernel)


@pytest.mark.parametrize("axis", ["tokens", "channels", "state"])
def test_float32_values_of_very_different_sizes(backend, axis):
    """Each scale is undone by another, or in the output, so small values count as much as large ones."""
    case = scan_inputs(backend, length=100, heads=2, head_dim=32, state=64, groups=1, dtype=torch.float32) | {"D": None}
    expected = expectation(case)["out"]

    def scales(most, *shape):
        return 2.0 ** torch.randint(-most, most + 1, shape).to(backend.device)

    if axis == "tokens":
        source, unit = scales(40, 2, 100, 1, 1)
        case |= {"x": case["x"] / source, "B": case["B"] * source, "C": case["C"] * unit}
    elif axis == "channels":
        unit = scales(60, 32)
        case["x"] = case["x"] * unit
    else:
        unit, columns = 1, scales(40, 64)
        case |= {"B": case["B"] * columns, "C": case["C"] / columns}
    for kernel, written in results(backend, case).items():
        assert_close(written["out"] / unit, expected, 3e-6, kernel)


@pytest.mark.parametrize("axis", [0, 1], ids=["rows", "tokens"])
def test_offsets_past_32_bits(backend, axis):
    """Almost all of the memory is never touched."""
    case = with_states(scan_inputs(backend, batch=3, length=70, heads=2, head_dim=64, state=64, groups=1, gate=True))
    expected = expectation(case)
    case["out"] = torch.empty_like(case["x"])

    def spread(name, memory, strides, offset):
        inner = case[name][0, 0].contiguous().stride()
        case[name] = memory.as_strided(case[name].shape, (*strides, *inner), offset).copy_(case[name])

    strides = [(2**30 + 1024, 1024), (1024, 2**25)][axis]
    inputs, output = (torch.empty(70 * 2**25, dtype=torch.bfloat16, device=backend.device) for _ in range(2))
    for place, name in enumerate(["x", "z", "B", "C", "dt"]):
        spread(name, inputs, strides, 128 * place)
    spread("out", output, strides, 0)
    spread("final_states", torch.empty(2**31 + 2**16, dtype=torch.float16, device=backend.device), (2**30, 4096), 0)

    for kernel in backend.kernels("ssd_scan"):
        for name in expected:
            case[name].fill_(math.nan)
        tegula.ssd_scan(**case, kernel=kernel)
        for name in expected:
            assert_close(case[name], expected[name], TOLERANCE[torch.bfloat16], f"{name} of kernel '{kernel}'")


@gpu_only
@pytest.mark.parametrize("axis", ["batch", "heads"])
def test_more_than_65535_blocks(backend, axis):
    if axis == "heads":
        check(backend, with_states(scan_inputs(backend, length=3, heads=66000, head_dim=8, state=8)))
        return
    case = scan_inputs(backend, batch=100, length=3, heads=2, head_dim=8, state=8)
    expected = torch.cat([expectation(case)["out"]] * 660)
    case |= {name: torch.cat([case[name]] * 660) for name in ("x", "dt", "B", "C")}
    for kernel, written in results(backend, case).items():
        assert_close(written["out"], expected, TOLERANCE[torch.bfloat16], kernel)
