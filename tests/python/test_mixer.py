"""The whole mixer, its step, and its stand-in."""

import math
import re

import pytest
import torch
from gradient_cases import amid_nan, in_float64
from ssd_cases import DTYPES, assert_close, same_bits
from torch.nn import functional

import tegula
from tegula.compat.mamba_ssm.ops.triton.ssd_combined import mamba_split_conv1d_scan_combined
from tegula.reference import mixer as reference

HEADS, HEAD_DIM, STATE, GROUPS = 4, 8, 16, 2
INNER = HEADS * HEAD_DIM
CHANNELS = INNER + 2 * GROUPS * STATE

# Each stage rounds its output.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 1.5e-2}


def inputs(backend, batch=2, length=70, dtype=torch.float32, norm=True, layout="aligned"):
    def normal(*shape):
        return torch.randn(shape, device=backend.device)

    case = {
        "zxbcdt": amid_nan(backend, (batch, length, INNER + CHANNELS + HEADS), dtype, layout),
        "conv_weight": (normal(CHANNELS, 4) / 2).to(dtype),
        "conv_bias": normal(CHANNELS).to(dtype),
        "dt_bias": 0.3 * normal(HEADS) - 1.5,
        "A": -torch.logspace(-2, 0.5, HEADS, device=backend.device),
        "D": normal(HEADS),
        "groups": GROUPS,
    }
    return case | {"norm_weight": normal(INNER)} if norm else case


def states(case, count, prefix="initial_"):
    x = case["zxbcdt"]
    conv = torch.randn(count, CHANNELS, 3, device=x.device, dtype=x.dtype)
    return {
        f"{prefix}conv_states": conv,
        f"{prefix}states": torch.randn(count, HEADS, HEAD_DIM, STATE, device=x.device),
    }


def with_final_states(mixer):
    def run(**case):
        final = {
            f"final_{kind}": torch.full_like(case[f"initial_{kind}"], math.nan) for kind in ("conv_states", "states")
        }
        return mixer(**case, **final), *final.values()

    return run


def check(function, definition, case, tolerance=None):
    """Both return a tuple. Compares it, and the gradient of every tensor of floats."""
    tolerance = tolerance or TOLERANCE[case["zxbcdt"].dtype]
    names = [name for name, x in case.items() if torch.is_tensor(x) and x.is_floating_point()]
    exact = in_float64(case)
    leaves, exact_leaves = ([side[name].requires_grad_() for name in names] for side in (case, exact))
    outs, expected = function(**case), definition(**exact)
    douts = [torch.randn_like(out) for out in outs]
    found = torch.autograd.grad(outs, leaves, douts)
    wanted = torch.autograd.grad(expected, exact_leaves, [d.cpu().double() for d in douts])
    for name, a, b in zip(["out"] * len(outs) + names, outs + found, expected + wanted, strict=True):
        assert_close(a.detach().cpu(), b.detach(), tolerance * (3 if name in {"A", "D", "dt_bias"} else 1), name)
    return found


def check_with_states(case, count):
    return check(
        with_final_states(tegula.mamba2_mixer), with_final_states(reference.mamba2_mixer), case | states(case, count)
    )


@pytest.mark.parametrize("norm", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
def test_training(backend, dtype, norm):
    gradients = check_with_states(inputs(backend, dtype=DTYPES[dtype], norm=norm), 2)
    assert gradients[0].is_contiguous()


@pytest.mark.parametrize("layout", ["odd", "transposed"])
def test_options_and_layouts(backend, layout):
    case = inputs(backend, length=9, layout=layout) | {"conv_bias": None, "dt_bias": None, "silu": False}
    case |= {"D": torch.randn(HEADS, HEAD_DIM, device=backend.device), "dt_limit": (0.3, 1.0)}
    check_with_states(case | {"norm_before_gate": True, "norm_group_size": 4, "eps": 0.1}, 2)


def test_two_heads_put_the_packed_rows_out_of_line(backend):
    case = inputs(backend, length=20, dtype=torch.bfloat16)
    case |= {name: case[name][:2] for name in ("dt_bias", "A", "D")} | {"zxbcdt": case["zxbcdt"][..., :-2].contiguous()}
    check(lambda **c: (tegula.mamba2_mixer(**c),), lambda **c: (reference.mamba2_mixer(**c),), case)


def test_packed_sequences(backend):
    case = inputs(backend, batch=1, length=100)
    check_with_states(case | {"cu_seqlens": torch.tensor([0, 2, 2, 70, 100], device=backend.device)}, 4)
    check_with_states(case | {"seq_idx": torch.arange(100, device=backend.device)[None] // 33}, 1)


def test_packed_tokens_need_no_batch_axis(backend):
    case = inputs(backend, batch=1, length=20) | {"seq_idx": torch.arange(20, device=backend.device)[None] // 7}
    flat = case | {name: case[name][0] for name in ("zxbcdt", "seq_idx")}
    assert same_bits(tegula.mamba2_mixer(**flat), tegula.mamba2_mixer(**case)[0])


@pytest.mark.parametrize("shape", [(0, 5), (2, 0)])
def test_no_tokens(backend, shape):
    case = inputs(backend, *shape)
    weights = [case[name].requires_grad_() for name in ("conv_weight", "A", "D", "dt_bias", "norm_weight")]
    assert not any(gradient.any() for gradient in torch.autograd.grad(tegula.mamba2_mixer(**case).sum(), weights))


@pytest.mark.parametrize("options", [{}, {"norm_weight": None}, {"norm_before_gate": True}])
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_steps_go_on_from_a_prefill_in_a_pool(backend, dtype, options):
    case = inputs(backend, batch=3, length=14, dtype=DTYPES[dtype]) | options
    expected = reference.mamba2_mixer(**in_float64(case))
    expected[1] = 0
    pools = states(case, 5, "final_")
    before = [pool.clone() for pool in pools.values()]
    slots = torch.tensor([4, -1, 2], device=backend.device)
    prompt, one, two, last = case.pop("zxbcdt").split([10, 1, 2, 1], dim=1)
    tegula.mamba2_mixer(prompt, **case, **pools, final_slots=slots)
    if "norm_before_gate" not in options:
        one[1] = math.nan
    outs = [tegula.mamba2_mixer_step(*pools.values(), tokens, **case, slots=slots) for tokens in (one, two, last[:, 0])]
    assert_close(torch.cat([outs[0], outs[1], outs[2][:, None]], 1).cpu(), expected[:, 10:], TOLERANCE[DTYPES[dtype]])
    assert all(same_bits(pool[[0, 1, 3]], old[[0, 1, 3]]) for pool, old in zip(pools.values(), before, strict=True))


def saved_elements(call):
    storages = {}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: storages.setdefault(x.untyped_storage().data_ptr(), x), lambda x: x
    ):
        call()
    return sum(x.numel() for x in storages.values() if x.dim() == 3)


def upstream_names(case):
    names = {
        "conv_weight": "conv1d_weight",
        "conv_bias": "conv1d_bias",
        "norm_weight": "rmsnorm_weight",
        "groups": "ngroups",
    }
    return {names.get(name, name): x for name, x in case.items()} | {"chunk_size": 256, "headdim": HEAD_DIM}


def stand_in(**case):
    return mamba_split_conv1d_scan_combined(**upstream_names(case), return_final_states=True)


def stand_in_definition(zxbcdt, outproj_weight, outproj_bias, **case):
    pair = zxbcdt.shape[-1] - (INNER + CHANNELS + HEADS)
    final = torch.zeros_like(case["initial_states"])
    out = reference.mamba2_mixer(zxbcdt[..., pair:], **case, final_states=final, eps=1e-6, norm_before_gate=True)
    out = torch.cat([zxbcdt[..., : pair // 2] * functional.silu(zxbcdt[..., pair // 2 : pair]), out], -1)
    return functional.linear(out, outproj_weight, outproj_bias), final


def with_projection(case, mlp=0):
    x = case["zxbcdt"]
    projection = {
        "outproj_weight": torch.randn(6, mlp + INNER, device=x.device),
        "outproj_bias": torch.randn(6, device=x.device),
    }
    zxbcdt = torch.cat([torch.randn_like(x[..., : 2 * mlp]), x], -1)
    return case | projection | {"zxbcdt": zxbcdt, "initial_states": states(case, len(x))["initial_states"]}


@pytest.mark.parametrize(("norm", "mlp"), [(True, 0), (False, 0), (True, 8)])
def test_stand_in(backend, norm, mlp):
    check(stand_in, stand_in_definition, with_projection(inputs(backend, length=20, norm=norm), mlp))


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_stand_in_under_autocast(backend, dtype):
    def run(**case):
        with torch.autocast(backend.device, torch.bfloat16):
            out, final = stand_in(**case)
        assert (out.dtype, final.dtype) == (torch.bfloat16, torch.float32)
        return out, final

    check(run, stand_in_definition, with_projection(inputs(backend, dtype=DTYPES[dtype])), TOLERANCE[torch.bfloat16])


def test_only_the_input_and_the_scan_s_output_are_saved(backend):
    case = with_projection(inputs(backend, length=9))
    case["outproj_weight"].requires_grad_()
    x = case["zxbcdt"].requires_grad_()
    assert saved_elements(lambda: stand_in(**case)) == x.numel() + x[..., :INNER].numel()


def test_a_second_derivative_is_refused(backend):
    case = with_projection(inputs(backend, length=9))
    for name in ("zxbcdt", "outproj_weight"):
        leaf = case[name].requires_grad_()
        (gradient,) = torch.autograd.grad(stand_in(**case)[0].sum(), leaf, create_graph=True)
        with pytest.raises(NotImplementedError, match="mamba2_mixer_backward has no backward pass"):
            gradient.sum().backward()


BAD = {
    "zxbcdt must have dtype": lambda c: {"zxbcdt": c["zxbcdt"].double()},
    "zxbcdt must have heads * head_dim + 96 + heads values a token": lambda c: {"zxbcdt": c["zxbcdt"][..., 1:]},
    "zxbcdt, conv_weight and A must be tensors with axes": lambda c: {"A": -1.0},
    "groups must divide the 4 heads, found 3": lambda c: {"groups": 3},
    "conv_weight must have 36 + 2 * groups * state channels": lambda c: {
        "conv_weight": c["conv_weight"][2:],
        "zxbcdt": functional.pad(c["zxbcdt"], (0, 2)),
    },
    "conv_weight must have a width of 2 to 4, found 1": lambda c: {"conv_weight": c["conv_weight"][:, :1]},
    "conv_bias must have shape [channels=96]": lambda c: {"conv_bias": c["D"]},
    "D must have shape [heads=4]": lambda c: {"D": c["D"][1:]},
    "dt_limit must be a lower and an upper bound": lambda c: {"dt_limit": (1, 0)},
    "norm_weight must have shape [heads * head_dim=32]": lambda c: {"norm_weight": c["D"]},
    "norm_group_size must divide the 32 channels, found 5": lambda c: {"norm_group_size": 5},
    "eps must not be negative": lambda c: {"eps": -1.0},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_arguments_are_refused_before_any_state_is_written(backend, message):
    case = inputs(backend, length=2)
    pools = states(case, 2, "final_")
    before = [pool.clone() for pool in pools.values()]
    case |= BAD[message](case)
    with pytest.raises(ValueError, match=f"^mamba2_mixer: {re.escape(message)}"):
        tegula.mamba2_mixer(**case, **pools)
    with pytest.raises(ValueError, match=f"^mamba2_mixer_step: {re.escape(message)}"):
        tegula.mamba2_mixer_step(*pools.values(), **case)
    assert all(map(same_bits, pools.values(), before))


def test_a_bad_later_stage_is_refused_before_the_first_writes(backend):
    case = inputs(backend, length=2)
    conv, state = states(case, 2).values()
    before = conv.clone()
    with pytest.raises(
        ValueError, match=re.escape("final_states must have shape [batch=2, heads=4, head_dim=8, state=16]")
    ):
        tegula.mamba2_mixer(**case, final_conv_states=conv, final_states=state[..., 1:])
    with pytest.raises(ValueError, match="kernel must be one of"):
        tegula.mamba2_mixer(**case, final_conv_states=conv, kernel="fastest")
    with pytest.raises(ValueError, match=re.escape("state must have shape [batch=2, heads=4")):
        tegula.mamba2_mixer_step(conv, state[:1], **case)
    with pytest.raises(ValueError, match="kernel must be one of"):
        tegula.mamba2_mixer_step(conv, state, **case, kernel="fastest")
    assert same_bits(conv, before)
