"""What the scan and the step refuse, and how they meet autograd."""

import math
import re

import pytest
import torch
from ssd_cases import gpu_only, indices, poisoned_states, random_states, same_bits, scan_inputs, step_inputs

import tegula


def wide(case, name, axis, size):
    shape = list(case[name].shape)
    shape[axis] = size
    return {name: case[name].narrow(axis, 0, 1).expand(shape)}


def one_row(case):
    return {name: case[name][:1] for name in ("x", "dt", "B", "C", "out", "final_states")}


# By the start of the message.
BAD_SCANS = {
    "x must have dtype float32 or float16 or bfloat16, found float64": lambda c: {"x": c["x"].double()},
    "x must have shape [batch, length, heads, head_dim], found [4, 16]": lambda c: {"x": c["x"][0, 0]},
    "x must have at most 1073741824 tokens a row": lambda c: wide(c, "x", 1, 2**30 + 1),
    "x must have at most 16777216 channels a token": lambda c: wide(c, "x", 3, 2**23),
    "dt must have shape [batch=2, length=9, heads=4], found [2, 8, 4]": lambda c: {"dt": c["dt"][:, 1:]},
    "dt must have dtype": lambda c: {"dt": c["dt"].int()},
    "A must be a tensor, found float": lambda c: {"A": -1.0},
    "A must have shape [heads=4], found [4, 1]": lambda c: {"A": c["A"][:, None]},
    "B must have dtype bfloat16, found float32": lambda c: {"B": c["B"].float()},
    "B must have shape [length=9, groups, state]": lambda c: {"x": c["x"][0]},
    "B must have a number of groups that divides the 4 heads, found 3": lambda c: wide(c, "B", 2, 3),
    "B must have a state of at least 1": lambda c: wide(c, "B", 3, 0),
    "B must have at most 2048 state values": lambda c: wide(c, "B", 3, 2049),
    "C must have shape [batch=2, length=9, groups=2, state=16]": lambda c: {"C": c["C"][..., :8]},
    "D must have shape [heads=4, head_dim=16], found [4, 1]": lambda c: {"D": c["D"][:, None]},
    "z must have shape": lambda c: {"z": c["x"][:1]},
    "dt_bias must have shape [heads=4], found [3]": lambda c: {"dt_bias": c["dt_bias"][1:]},
    "dt_limit must be a lower and an upper bound, found 2 and 1": lambda c: {"dt_limit": (2, 1)},
    "dt_limit must be a lower and an upper bound, found 0 and nan": lambda c: {"dt_limit": (0, math.nan)},
    "out must have dtype bfloat16": lambda c: {"out": c["out"].float()},
    "out is written, so its elements must not share memory": lambda c: wide(c, "out", 1, 9),
    "out must not overlap x": lambda c: {"x": c["out"]},
    "cu_seqlens needs a batch of 1, found 2": lambda c: {"cu_seqlens": indices(c, [0, 9])},
    "cu_seqlens must have dtype int32 or int64": lambda c: {"cu_seqlens": c["A"]},
    "cu_seqlens must have at least 1 entry": lambda c: {"cu_seqlens": indices(c, [])},
    "cu_seqlens must not be given together with seq_idx": lambda c: (
        one_row(c) | {"cu_seqlens": indices(c, [0, 9]), "seq_idx": indices(c, [[0] * 9])}
    ),
    "seq_idx must have shape [batch=2, length=9]": lambda c: {"seq_idx": indices(c, [0] * 9)},
    "initial_states must have shape [batch=2, heads=4, head_dim=16, state=16]": lambda c: {
        "initial_states": random_states(c, 3)
    },
    "initial_states must be a tensor, found None": lambda c: {"initial_slots": indices(c, [0, 1])},
    "final_states must have shape [sequences=2,": lambda c: one_row(c) | {"cu_seqlens": indices(c, [0, 4, 9])},
    "final_states is written": lambda c: wide(c, "final_states", 0, 2),
    "final_slots must have shape [batch=2], found [3]": lambda c: {"final_slots": indices(c, [0, 1, 2])},
    "save_positions and saved_states must be given together": lambda c: {"save_positions": indices(c, [0])},
    "saved_states must have shape [saves=1,": lambda c: {
        "save_positions": indices(c, [0]),
        "saved_states": random_states(c, 2),
    },
    "kernel must be one of": lambda c: {"kernel": "fastest"},
}

BAD_STEPS = {
    "state must have dtype": lambda c: {"state": c["state"].double()},
    "state must have shape [slots, heads, head_dim, state], found [16, 16]": lambda c: {"state": c["state"][0, 0]},
    "state must have a slot for each of the 2 rows unless slots are given": lambda c: {"state": random_states(c, 3)},
    "state is written": lambda c: wide(c, "state", 0, 2),
    "x must have shape [batch, heads=4, head_dim=16], found [2, 64]": lambda c: {"x": c["x"].flatten(1)},
    "x must have at most 256 tokens a row": lambda c: {"x": c["x"][:, None].expand(-1, 257, -1, -1)},
    "x must have at least 1 token a row": lambda c: {"x": c["x"][:, None][:, :0]},
    "dt must have shape [batch=2, heads=4], found [1, 4]": lambda c: {"dt": c["dt"][:1]},
    "A must have shape [heads=4, head_dim=16, state=16], found [4, 16]": lambda c: {"A": c["x"][0]},
    "B must have shape [batch=2, groups, state=16]": lambda c: {"B": c["B"][..., :8]},
    "B must have a number of groups that divides": lambda c: wide(c, "B", 1, 3),
    "C must have shape [batch=2, groups=2, state=16]": lambda c: {"C": c["C"][:, :1]},
    "D must have shape [heads=4]": lambda c: {"D": c["D"][1:]},
    "out must not overlap x": lambda c: {"x": c["out"]},
    "out must not overlap state": lambda c: {"out": c["state"][..., 0]},
    "slots must have shape [batch=2], found [1]": lambda c: {"slots": indices(c, [0])},
    "slots must have dtype int32 or int64": lambda c: {"slots": c["A"][:2]},
    "write_slots must have shape [batch=2, tokens=1]": lambda c: {"write_slots": indices(c, [[0, 1], [1, 0]])},
}


def assert_refused(operation, case, changes, message):
    tensors = {name: value for name, value in case.items() if torch.is_tensor(value)}
    before = {name: tensor.clone() for name, tensor in tensors.items()}
    with pytest.raises(ValueError, match=f"^{operation}: {re.escape(message)}"):
        getattr(tegula, operation)(**case | changes)
    assert all(same_bits(tensors[name].contiguous(), before[name].contiguous()) for name in before)


@pytest.mark.parametrize("message", BAD_SCANS)
def test_a_bad_scan_is_refused_before_anything_is_written(backend, message):
    case = scan_inputs(backend, batch=2, length=9)
    case |= {"out": torch.zeros_like(case["x"]), "final_states": poisoned_states(case, 2)}
    assert_refused("ssd_scan", case, BAD_SCANS[message](case), message)


@pytest.mark.parametrize("message", BAD_STEPS)
def test_a_bad_step_is_refused_before_anything_is_written(backend, message):
    case = step_inputs(backend)
    case["out"] = torch.zeros_like(case["x"])
    assert_refused("ssd_step", case, BAD_STEPS[message](case), message)


@gpu_only
def test_all_tensors_are_on_one_device(backend):
    case = scan_inputs(backend)
    assert_refused("ssd_scan", case, {"cu_seqlens": torch.tensor([0, 150])}, "cu_seqlens must be on cuda:0 like x")
    case = step_inputs(backend)
    assert_refused("ssd_step", case, {"A": case["A"].cpu()}, "A must be on cuda:0 like state, found cpu")


@pytest.mark.parametrize("with_out", [False, True])
def test_a_backward_pass_through_the_step_raises(backend, with_out):
    case = step_inputs(backend)
    case["A"].requires_grad_()
    out = tegula.ssd_step(**case, out=torch.empty_like(case["x"]) if with_out else None)
    with pytest.raises(NotImplementedError, match="ssd_step has no backward pass"):
        out.sum().backward()
