"""The stand-in for mamba_ssm."""

import inspect
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ssd_cases import (
    TOLERANCE,
    assert_close,
    expectation,
    indices,
    labels,
    poisoned_states,
    random_states,
    scan_inputs,
    starts,
    step_inputs,
    with_states,
)

import tegula
from tegula.compat.mamba_ssm.ops.triton.selective_state_update import selective_state_update
from tegula.compat.mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

BF16 = TOLERANCE[torch.bfloat16]
FP32 = TOLERANCE[torch.float32]


def parameters(function):
    found = inspect.signature(function).parameters.values()
    assert all(p.kind == p.POSITIONAL_OR_KEYWORD for p in found)
    return ", ".join(p.name if p.default is p.empty else f"{p.name}={p.default}" for p in found)


def test_signatures_are_upstream_s():
    assert parameters(mamba_chunk_scan_combined) == (
        "x, dt, A, B, C, chunk_size, D=None, z=None, dt_bias=None, initial_states=None, seq_idx=None, cu_seqlens=None, "
        "dt_softplus=False, dt_limit=(0.0, inf), return_final_states=False, return_varlen_states=False, "
        "state_dtype=None"
    )
    assert parameters(selective_state_update) == (
        "state, x, dt, A, B, C, D=None, z=None, dt_bias=None, dt_softplus=False, state_batch_indices=None"
    )


@pytest.mark.parametrize("layout", [8, "tokens"])
def test_scan(backend, layout):
    case = with_states(scan_inputs(backend, batch=2, layout=layout, gate=True)) | {"dt_limit": [0.1, 0.5]}
    expected = expectation(case)
    del case["final_states"]
    out, final = mamba_chunk_scan_combined(**case, chunk_size=256, return_final_states=True, state_dtype=torch.half)
    assert out.is_contiguous()
    assert (out.dtype, final.dtype) == (torch.bfloat16, torch.float32)
    assert_close(out, expected["out"], BF16)
    assert_close(final, expected["final_states"], BF16)
    assert_close(mamba_chunk_scan_combined(**case, chunk_size=7), expected["out"], BF16)


def test_scan_takes_mixed_types(backend):
    case = scan_inputs(backend, gate=True)
    out = mamba_chunk_scan_combined(**case | {name: case[name].float() for name in "BCz"}, chunk_size=64)
    assert_close(out, expectation(case)["out"], BF16)


@pytest.mark.parametrize("state_dtype", [None, torch.float32])
def test_varlen_states(backend, state_dtype):
    lengths = [0, 70, 1, 0, 79]
    case = scan_inputs(backend)
    expected = expectation(case | {"cu_seqlens": starts(case, lengths), "final_states": poisoned_states(case, 5)})
    case |= {"seq_idx": labels(case, lengths), "cu_seqlens": starts(case, lengths), "state_dtype": state_dtype}
    out, final, varlen = mamba_chunk_scan_combined(
        **case, chunk_size=64, return_final_states=True, return_varlen_states=True
    )
    assert varlen.dtype == (state_dtype or torch.bfloat16)
    assert_close(out, expected["out"], BF16)
    assert_close(varlen, expected["final_states"], BF16)
    assert_close(final, expected["final_states"][-1:], BF16)


def test_cu_seqlens_resets_nothing(backend):
    case = scan_inputs(backend)
    expected = expectation(case | {"save_positions": indices(case, [69, 149]), "saved_states": random_states(case, 2)})
    case |= {"cu_seqlens": starts(case, [70, 80]), "chunk_size": 64}
    out, varlen = mamba_chunk_scan_combined(**case, return_varlen_states=True)
    assert_close(out, expected["out"], BF16)
    assert_close(varlen, expected["saved_states"], BF16)
    assert_close(mamba_chunk_scan_combined(**case), expected["out"], BF16)
    with pytest.raises(ValueError, match="needs cu_seqlens"):
        mamba_chunk_scan_combined(**case | {"cu_seqlens": None}, return_varlen_states=True)


def test_a_gradient_of_the_varlen_states_raises(backend):
    case = scan_inputs(backend)
    case["A"].requires_grad_()
    _, varlen = mamba_chunk_scan_combined(
        **case, chunk_size=64, cu_seqlens=starts(case, [150]), return_varlen_states=True
    )
    with pytest.raises(NotImplementedError, match="no backward pass"):
        (varlen.sum() + case["A"].sum()).backward()


@pytest.mark.parametrize("groups_axis", [True, False])
def test_step_has_no_clamp_and_skips_negative_indices(backend, groups_axis):
    case = step_inputs(backend, batch=3, slots=4, groups=1) | {"dt_softplus": False}
    slots = indices(case, [3, -1, 0])
    expected = expectation(case | {"slots": slots, "dt_limit": (-math.inf, math.inf)}, "ssd_step")
    if not groups_axis:
        case |= {name: case[name][:, 0] for name in "BC"}
    out = selective_state_update(**case, state_batch_indices=slots)
    assert not out[1].any()
    assert_close(out, expected["out"], FP32)
    assert_close(case["state"], expected["state"], FP32)


def test_the_library_is_tied_to_no_release_of_pytorch_or_python():
    binary = Path(tegula.__file__).with_name("_native.so").read_bytes()
    assert not [name for name in (b"libtorch", b"libc10", b"libpython") if name in binary]


def test_transformers_models(device):
    """In a new process, since models look functions up once; and with no compiler in reach, since none is needed."""
    pytest.importorskip("transformers")
    script = Path(__file__).with_name("mamba_models.py")
    subprocess.run([sys.executable, script, device], check=True, env=os.environ | {"PATH": "", "HF_HUB_OFFLINE": "1"})
