"""The causal convolution, its gradients and its step, against float64."""

import itertools
import math

import pytest
import torch
from gradient_cases import DTYPES, amid_nan, assert_near, check_gradients, in_float64

import tegula
from tegula.compat.causal_conv1d import causal_conv1d_fn, causal_conv1d_update
from tegula.reference import conv as reference

LENGTHS = [1, 0, 2, 37, 3, 1, 1, 70, 4, 0, 9]
LAYOUTS = ["aligned", "odd", "transposed"]


def inputs(backend, shape, dtype=torch.float32, width=4, layout="aligned", states=0, parameters=None):
    case = {
        "x": amid_nan(backend, shape, dtype, layout),
        "weight": amid_nan(backend, (shape[-1], width), parameters or dtype, layout),
        "bias": amid_nan(backend, shape[-1:], parameters or dtype),
    }
    for name in ("initial_states", "final_states") if states else ():
        case[name] = amid_nan(backend, (states, shape[-1], width - 1), dtype, layout)
    return case


def indices(backend, values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=backend.device)


def packing(backend, name):
    if name == "cu_seqlens":
        return {name: indices(backend, [0, *itertools.accumulate(LENGTHS)])}
    return {name: indices(backend, [[i for i, n in enumerate(LENGTHS) for _ in range(n)]], torch.int64)}


def check(case, kernel=None):
    def outputs(function, **options):
        def run(**given):
            out = function(**given, **options)
            return (out, given["final_states"]) if "final_states" in given and "final_slots" not in given else (out,)

        return run

    names = ["x", "weight", "bias", *([] if "initial_slots" in case else ["initial_states"])]
    check_gradients(outputs(tegula.causal_conv, kernel=kernel), outputs(reference.causal_conv), case, names)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [2, 3, 4])
def test_every_form(backend, dtype, width):
    for kernel in backend.kernels("causal_conv"):
        check(inputs(backend, (2, 75, 40), dtype, width, states=2), kernel)
    check(inputs(backend, (3, 21, 24), dtype, width, parameters=torch.float32) | {"bias": None, "silu": False})


@pytest.mark.parametrize("shape", [(2, 0, 8), (3, 1, 8), (40, 2, 16), (1, 3, 5), (1, 17, 1100), (2, 700, 264)], ids=str)
def test_sizes(backend, shape):
    check(inputs(backend, shape, states=shape[0]))


@pytest.mark.gpu
def test_parts_of_many_tokens(backend):
    check(inputs(backend, (2, 3001, 1792), torch.bfloat16))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("cut", ["cu_seqlens", "seq_idx"])
@pytest.mark.parametrize("width", [2, 4])
def test_packed_sequences(backend, layout, cut, width):
    states = len(LENGTHS) if cut == "cu_seqlens" else 1
    check(inputs(backend, (1, sum(LENGTHS), 16), width=width, layout=layout, states=states) | packing(backend, cut))


@pytest.mark.parametrize("dtype", DTYPES)
def test_contiguous_tokens_in_aligned_rows(backend, dtype):
    def case(batch, length, **options):
        return inputs(backend, (batch, length, 19), dtype, layout="transposed", **options)

    check(case(2, 264))
    check(case(5, 8, width=3, states=5, parameters=torch.float32) | {"bias": None, "silu": False})
    cuts = [10, 24, 32, 50, 67, 96]
    check(case(1, 112) | {"seq_idx": indices(backend, [[sum(token >= cut for cut in cuts) for token in range(112)]])})
    padded = case(1, 112, states=5) | {"cu_seqlens": indices(backend, cuts)}
    padded["x"][0, :10] = padded["x"][0, 96:] = math.nan
    check(padded)


@pytest.mark.parametrize("length", [264, 267])
def test_a_warp_takes_several_channels_of_contiguous_tokens(backend, length, request):
    if backend.name == "emulated":
        request.getfixturevalue("emulator").set_multiprocessors(1)
    check(inputs(backend, (2, length, 5003 if backend.name == "cuda" else 35), torch.bfloat16, layout="transposed"))


@pytest.mark.parametrize("dtype", DTYPES)
def test_contiguous_tokens_of_any_length(backend, dtype):
    shapes = [(2, 33, 19), (2, 46, 5), *([(1, 8213, 3), (3, 2801, 2)] if backend.name != "emulated" else [])]
    for shape, kernel in itertools.product(shapes, backend.kernels("causal_conv")):
        check(inputs(backend, shape, dtype, layout="transposed", states=shape[0]), kernel)


@pytest.mark.parametrize("layout", ["even", "odd"])
def test_16_bit_rows_out_of_line(backend, layout):
    check(inputs(backend, (2, 37, 40), torch.bfloat16, layout=layout, states=2))


def test_labels_in_short_rows(backend):
    labels = indices(backend, [[0, 0], [0, 1], [5, 5]])
    check(inputs(backend, (3, 2, 8), states=3) | {"seq_idx": labels})


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("cut", ["cu_seqlens", "seq_idx"])
def test_one_pool_is_read_and_written(backend, layout, cut):
    case = inputs(backend, (1, sum(LENGTHS), 16), layout=layout, states=12) | packing(backend, cut)
    pool = case["final_states"] = case["initial_states"]
    pool[[0, 8]] = math.nan
    case["initial_slots"] = indices(backend, [3, 1, 0, 5, -1, 99, 7, 2, 4, 6, 9])
    case["final_slots"] = indices(backend, [3, 1, 8, 0, 10, -1, 11, 2, 4, 6, 9])
    exact = in_float64(case)
    assert_near(tegula.causal_conv(**case, pad_slot=0), reference.causal_conv(**exact, pad_slot=0))
    torch.testing.assert_close(pool.cpu().double(), exact["final_states"], rtol=0, atol=0, equal_nan=True)
    check(case | {"pad_slot": 0})


def test_padding_is_not_read_and_no_sequence_reaches_another(backend):
    case = inputs(backend, (1, 40, 8)) | {"cu_seqlens": indices(backend, [2, 11, 30])}
    case["x"][0, :2] = case["x"][0, 30:] = math.nan
    check(case)
    x = case["x"].detach()[0].clone()
    x[10] = math.inf
    assert tegula.causal_conv(**case | {"x": x})[11:].isfinite().all()


def test_starts_out_of_order_stay_inside_the_tensors(backend):
    case = inputs(backend, (1, 40, 8), states=4) | {"cu_seqlens": indices(backend, [30, -5, 1000, 7, 20])}
    assert tegula.causal_conv(**case).isfinite().all()


@pytest.mark.parametrize(("width", "size"), [(2, 1), (4, 3), (4, 4), (3, 7)])
@pytest.mark.parametrize("tokens", [1, 2, 9])
@pytest.mark.parametrize("ring", [False, True])
def test_step(backend, width, size, tokens, ring):
    case = inputs(backend, (4, tokens, 300), torch.bfloat16, width, LAYOUTS[size % 3])
    case["state"] = amid_nan(backend, (5, 300, size), torch.float32, LAYOUTS[tokens % 3])
    case |= {"slots": indices(backend, [4, -1, 0, 2]), "positions": indices(backend, [0, 1, 13, 6]) if ring else None}
    exact = in_float64(case)
    assert_near(tegula.causal_conv_step(**case), reference.causal_conv_step(**exact))
    assert torch.equal(case["state"].cpu().double(), exact["state"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("size", [3, 4])
@pytest.mark.parametrize("bias", [False, True])
def test_step_all_in_one_type(backend, dtype, size, bias):
    case = {name: tensor.to(dtype) for name, tensor in inputs(backend, (4, 1, 300), dtype).items()}
    case["state"] = amid_nan(backend, (5, 300, size), dtype, LAYOUTS[size % 3])
    case |= {"slots": indices(backend, [4, -1, 0, 2]), "bias": case["bias"] if bias else None}
    exact = in_float64(case)
    assert_near(tegula.causal_conv_step(**case), reference.causal_conv_step(**exact))
    assert torch.equal(case["state"].cpu().double(), exact["state"])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("size", "channels"), [(3, 64), (4, 64), (3, 1100)])
def test_step_on_states_whose_channels_are_contiguous(backend, dtype, size, channels):
    for kernel in backend.kernels("causal_conv_step"):
        case = inputs(backend, (3, 2, channels), dtype) | {"slots": indices(backend, [2, -1, 0])}
        case["state"] = amid_nan(backend, (3, channels, size), dtype, "transposed")
        exact = in_float64(case)
        assert_near(tegula.causal_conv_step(**case, kernel=kernel), reference.causal_conv_step(**exact))
        assert torch.equal(case["state"].cpu().double(), exact["state"])


def test_a_second_derivative_is_refused(backend):
    case = inputs(backend, (1, 5, 8))
    x = case["x"].requires_grad_()
    (dx,) = torch.autograd.grad(tegula.causal_conv(**case).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="causal_conv_backward has no backward pass"):
        (dx.sum() + x.sum()).backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.ones(8, 5)}, "weight must have a width of 2 to 4, found 5"),
        ({"bias": torch.ones(7)}, r"bias must have shape \[channels=8\], found \[7\]"),
        ({"cu_seqlens": torch.tensor([0, 5])}, "cu_seqlens needs a batch of 1, found 2"),
        ({"seq_idx": torch.ones(2, 5)}, "seq_idx must have dtype int32 or int64"),
        ({"initial_states": torch.ones(2, 8, 4)}, "initial_states must have shape"),
        ({"final_states": torch.ones(8, 3).expand(2, 8, 3)}, "final_states is written"),
        ({"initial_states": torch.ones(2, 8, 3).requires_grad_(), "initial_slots": torch.arange(2)}, "a gradient"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        tegula.causal_conv(**{"x": torch.ones(2, 5, 8), "weight": torch.ones(8, 4)} | change)


def test_a_short_state_is_refused():
    with pytest.raises(ValueError, match="state must hold at least 3 inputs a channel, found 2"):
        tegula.causal_conv_step(torch.ones(2, 8, 2), torch.ones(2, 8), torch.ones(8, 4))


@pytest.mark.parametrize("layout", ["aligned", "transposed"])
def test_the_stand_in_decodes_on_from_its_prefill(backend, layout):
    case = inputs(backend, (2, 12, 16), torch.bfloat16, layout=layout, parameters=torch.float32)
    x, weight, bias = case["x"].mT, case["weight"], case["bias"]
    with torch.autocast(backend.device, torch.bfloat16):
        out, state = causal_conv1d_fn(x[..., :8], weight, bias, return_final_states=True, activation="silu")
    assert out.stride(1 if layout == "aligned" else 2) == 1
    one = causal_conv1d_update(x[..., 8], state, weight, bias, "swish")
    rest = causal_conv1d_update(x[..., 9:], state, weight, bias, "silu")
    assert_near(torch.cat([out, one[..., None], rest], dim=2).mT, reference.causal_conv(**case))
    with pytest.raises(NotImplementedError, match="activation must be"):
        causal_conv1d_fn(x, weight, activation="relu")
