"""The decoding step."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ssd_cases import (
    DTYPES,
    TOKENS,
    TOLERANCE,
    arrange,
    assert_close,
    check,
    expectation,
    gpu_only,
    indices,
    poisoned_states,
    results,
    run,
    same_bits,
    scaled,
    scan_inputs,
    step_inputs,
)

import tegula

each_state_type = pytest.mark.parametrize("state_type", DTYPES.values(), ids=DTYPES.keys())


def check_step(backend, case):
    return check(backend, case, "ssd_step")


def per_element(case):
    """A step size for each channel, and a decay for each value of the state."""
    channels = case["state"][0, ..., 0].float()
    A = -5 * torch.rand_like(case["state"][0].float())
    return case | {"A": A, "dt": torch.randn_like(case["x"]), "D": channels.clone(), "dt_bias": -channels.abs()}


def mamba1(case):
    case = per_element(case)
    lines = {name: case[name].squeeze(-2) for name in (*TOKENS, "D", "dt_bias")}
    return case | lines | {"state": case["state"][:, 0], "A": case["A"][0]}


@each_state_type
@pytest.mark.parametrize(
    ("head_dim", "state"), [(64, 128), (80, 96), (128, 256), (32, 64), (4, 16), (7, 13), (3, 600), (9, 2048)]
)
def test_sizes(backend, head_dim, state, state_type):
    heads = scaled(backend, 2, 24)
    check_step(backend, step_inputs(backend, state_type=state_type, heads=heads, head_dim=head_dim, state=state))


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES.keys())
def test_slices_of_a_projection(backend, dtype):
    check_step(backend, step_inputs(backend, heads=6, groups=2, dtype=dtype, layout=1))


OPTIONS = {
    "bare": lambda case: {"D": None, "z": None, "dt_bias": None, "dt_softplus": False},
    "limits": lambda case: {"dt_limit": (0.2, 0.3)},
    "negative steps": lambda case: {"dt_softplus": False, "dt_limit": (-math.inf, math.inf)},
    "per element": per_element,
    "dt per channel": lambda case: {"dt": torch.randn_like(case["x"])},
    "bias per channel": lambda case: {"dt_bias": torch.randn_like(case["x"][0])},
    "A per channel": lambda case: {"A": -torch.rand_like(case["x"][0])[..., None].expand(-1, -1, 16)},
    "broadcast views": lambda case: {
        "A": case["A"][:, None, None].expand(-1, 16, 16),
        "dt": case["dt"][..., None].expand(-1, -1, 16),
        "D": case["D"][:, None].expand(-1, 16),
        "dt_bias": case["dt_bias"][:, None].expand(-1, 16),
    },
    "mixed types": lambda case: {"A": case["A"].half(), "B": case["B"].bfloat16(), "z": case["z"].half()},
    "spaced tensors": lambda case: {name: arrange([case[name]], "spaced")[0] for name in (*TOKENS, "A", "state")},
    "spaced output": lambda case: {"out": arrange([case["x"]], "spaced")[0]},
    "transposed state": lambda case: {"state": case["state"].mT.contiguous().mT},
    "misaligned state": lambda case: {"state": arrange([case["state"].half()], 1)[0]},
    "gaps between heads": lambda case: {"state": arrange([case["state"]], 8)[0]},
    "very harsh decay": lambda case: {"A": case["A"] * 1e30, "state": case["state"] * 1e6},
    "softplus far below zero": lambda case: {"dt_bias": case["dt_bias"] - 40, "state": case["state"] * 0, "D": None},
}


@pytest.mark.parametrize("option", OPTIONS)
def test_option(backend, option):
    case = step_inputs(backend)
    check_step(backend, case | OPTIONS[option](case))


@each_state_type
@pytest.mark.parametrize("tokens", [None, 3])
def test_mamba1(backend, tokens, state_type):
    case = step_inputs(backend, tokens=tokens, state_type=state_type, heads=1, groups=1, head_dim=150)
    check_step(backend, mamba1(case))


@pytest.mark.parametrize("pad_slot", [-1, 0])
@pytest.mark.parametrize("tokens", [None, 2])
def test_padding_rows_give_zeros(backend, tokens, pad_slot):
    case = step_inputs(backend, batch=4, tokens=tokens, slots=6)
    case["state"][[0, 1, 3]] = case["x"][1] = case["z"][3] = math.nan
    case |= {"slots": indices(case, [5, pad_slot, 2, pad_slot]), "pad_slot": pad_slot}
    for written in check_step(backend, case).values():
        assert not written["out"][1::2].any()


@pytest.mark.parametrize("tokens", [None, 3])
def test_separate_slots_to_read_and_write(backend, tokens):
    """Two rows fork one state, one starts afresh, and one only looks."""
    case = step_inputs(backend, batch=4, tokens=tokens, slots=6)
    case["state"][:3] = math.nan
    slots = {"slots": indices(case, [4, 4, -1, 5]), "write_slots": indices(case, [0, 2, 1, -1], torch.int64)}
    check_step(backend, case | slots)


@each_state_type
@pytest.mark.parametrize("state", [16, 288])
def test_a_state_after_each_token(backend, state, state_type):
    case = step_inputs(backend, batch=3, tokens=3, slots=9, state_type=state_type, heads=2, state=state)
    write_slots = indices(case, [[8, 0, 1], [2, -1, 3], [-1, 5, -1]])
    check_step(backend, case | {"slots": indices(case, [8, 3, -1]), "write_slots": write_slots})


def test_steps_go_on_from_a_scan(backend):
    case = scan_inputs(backend, batch=2, length=74, heads=2, dtype=torch.float32, gate=True)
    expected = expectation(case)["out"]

    def part(tokens):
        return case | {name: case[name][:, tokens] for name in TOKENS}

    state = poisoned_states(case, 2)
    outs = [tegula.ssd_scan(**part(slice(70)), final_states=state), tegula.ssd_step(state, **part(70))[:, None]]
    outs.append(tegula.ssd_step(state, **part(slice(71, 74))))
    assert_close(torch.cat(outs, dim=1), expected, TOLERANCE[torch.float32])


@pytest.mark.parametrize("form", [dict, mamba1])
def test_very_slow_decay_does_not_drift(backend, form):
    """A decay of 1 - 3e-8, once rounded, is wrong by all of its distance from 1."""
    case = form(step_inputs(backend, batch=1, tokens=256, heads=1, groups=1, head_dim=4))
    case |= {"A": torch.full_like(case["A"], -3e-8), "dt": torch.ones_like(case["dt"]), "dt_bias": None}
    case |= {"x": case["x"] / 100, "dt_softplus": False}
    expected = expectation(case, "ssd_step")["state"]
    for kernel, written in results(backend, case, "ssd_step").items():
        assert_close(written["state"], expected, 1.5e-6, kernel)


def test_nan_stays_in_its_row_and_channel(backend):
    case = step_inputs(backend, batch=3, head_dim=5, state=24)
    case["B"][0] = case["x"][1, 2, 3] = case["state"][2, 1, 4, 23] = math.nan
    check_step(backend, case)


@given(st.lists(st.sampled_from([0, 1, 2, 3, 4, -1, -(2**63), 2**31, 2**32, 2**63 - 1]), min_size=6, max_size=6))
def test_garbage_slots_stay_inside_the_pool(backend, values):
    case = step_inputs(backend, tokens=2, slots=3, heads=2)
    slots = indices(case, values, torch.int64).view(2, 3)
    for written in results(backend, case | {"slots": slots[:, 0], "write_slots": slots[:, 1:]}, "ssd_step").values():
        assert written["out"].abs().max() < 1000


def test_offsets_past_32_bits(backend):
    """Almost all of the memory is never touched."""
    case = step_inputs(backend, batch=3, state_type=torch.float16)
    expected = expectation(case, "ssd_step")
    pool = case["state"].new_empty(2**21 + 8, 4, 16, 16)
    slots = indices(case, [len(pool) - 1, 0, 2**21])
    pool[slots] = case.pop("state")
    assert_close(tegula.ssd_step(pool, **case, slots=slots), expected["out"], TOLERANCE[torch.float32])
    assert_close(pool[slots], expected["state"], TOLERANCE[torch.float16])


@gpu_only
def test_more_than_65535_blocks(backend):
    check_step(backend, step_inputs(backend, batch=70, heads=1000, head_dim=4))


@gpu_only
def test_a_chain_of_steps_replays_in_a_graph(backend):
    """Each launch may begin before the one ahead has ended, and must still see its state and its output."""
    case = step_inputs(backend, batch=4, heads=32, head_dim=64, state=128)
    case["C"] /= 30
    expected = dict(case)
    for _ in range(2 * 8):
        written = run(expected, None, "ssd_step")
        expected |= {"state": written["state"], "x": written["out"]}

    graph = torch.cuda.CUDAGraph()
    buffers = [case["x"].contiguous(), torch.empty_like(expected["x"])]
    with torch.cuda.graph(graph):
        for turn in range(8):
            tegula.ssd_step(**case | {"x": buffers[turn % 2]}, out=buffers[1 - turn % 2])
    graph.replay()
    graph.replay()
    assert same_bits(buffers[0], expected["x"])
    assert same_bits(case["state"], expected["state"])
