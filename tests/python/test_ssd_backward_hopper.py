"""The Hopper backward pass, at the sizes where its schedule changes."""

import pytest
from ssd_cases import DTYPES, assert_close, gpu_only, same_bits, scan_inputs, starts
from ssd_gradient_cases import SUMS, assert_gradient, expectation, run, tolerance, with_gradients

emulated_only = pytest.mark.parametrize("backend", ["emulated"], indirect=True)


def check(case):
    gradients = run(case, "sm90")
    for name, expected in expectation(case).items():
        assert_gradient(case, name, gradients[name], expected)


@emulated_only
@pytest.mark.parametrize("state", [16, 72, 136])
@pytest.mark.parametrize("multiprocessors", [1, 32])
def test_any_number_of_multiprocessors(backend, emulator, multiprocessors, state):
    """With few, scans go in pairs; with many, their columns are cut and a group's heads are shared out."""
    emulator.set_multiprocessors(multiprocessors)
    check(with_gradients(scan_inputs(backend, length=270, heads=7, head_dim=8, state=state, groups=1), 1))


@emulated_only
@pytest.mark.parametrize(
    ("state", "sequences", "dtype"), [(8, 4, "bf16"), (72, None, "bf16"), (136, 4, "bf16"), (72, 4, "fp16")]
)
def test_rounds(backend, emulator, state, sequences, dtype):
    """A long row is taken in two rounds, which hand the state's gradient on."""
    emulator.set_multiprocessors(1)
    lengths = [500, 12, 900, 588]
    case = scan_inputs(backend, length=sum(lengths), heads=8, head_dim=8, state=state, groups=1, dtype=DTYPES[dtype])
    check(with_gradients(case, sequences) | {"cu_seqlens": starts(case, lengths)})


@emulated_only
@pytest.mark.parametrize("multiprocessors", [2, 5, 16])
@pytest.mark.parametrize("lengths", [[390], [130, 9, 3, 1, 20, 227]])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_groups_cut_between_blocks(backend, emulator, multiprocessors, lengths, dtype):
    """A frame of many sequences weighs so much that, of many blocks, some get nothing."""
    emulator.set_multiprocessors(multiprocessors)
    case = scan_inputs(backend, length=390, heads=5, head_dim=8, state=8, groups=1, dtype=DTYPES[dtype])
    case = with_gradients(case, len(lengths))
    check(case | {"cu_seqlens": starts(case, lengths)} if len(lengths) > 1 else case)


@pytest.mark.parametrize("backend", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize(("head_dim", "state"), [(24, 128), (80, 136), (96, 72), (104, 72), (144, 128)])
def test_a_narrow_last_slab(backend, head_dim, state):
    case = with_gradients(scan_inputs(backend, length=270, heads=5, head_dim=head_dim, state=state, groups=1), 2)
    check(case | {"cu_seqlens": starts(case, [150, 120])})


@gpu_only
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_rounds_on_a_full_gpu(backend, dtype):
    """Rows do not meet, so the last stands for all against float64."""
    case = scan_inputs(backend, batch=33, length=2000, heads=32, head_dim=8, state=72, groups=4, dtype=DTYPES[dtype])
    case = with_gradients(case, 33)
    gradients, again = run(case, "sm90"), run(case, "sm90")
    assert all(same_bits(gradients[name], again[name]) for name in gradients)
    last = case | {name: case[name][-1:] for name in (*gradients, "dout", "dfinal") if name not in SUMS}
    for name, expected in expectation(last).items():
        if name not in SUMS:
            assert_close(gradients[name][-1:], expected, tolerance(case, name), f"d{name}")
