"""Every operation as a PyTorch operator: traced, compiled, captured and checkpointed calls give the eager bits."""

import pytest
import torch
from operator_cases import CASES, ssd_scan, ssd_scan_without_states, ssd_step
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tegula
from tegula.compat import causal_conv1d, flash_mla
from tegula.compat.mamba_ssm.ops.triton import ssd_combined

every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)


def copied(arguments, device=None):
    return tree_map_only(
        torch.Tensor, lambda x: x.detach().to(device, copy=True).requires_grad_(x.requires_grad), arguments
    )


def tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def bits(tree):
    return [x.detach().contiguous().view(-1).view(torch.uint8) for x in tensors(tree)]


def effects(function, arguments, device):
    """All that a call leaves behind: results, its arguments, and gradients from whatever has one."""
    arguments = copied(arguments, device)
    leaves = [x for x in tensors(arguments) if x.requires_grad]
    found = tensors((function(**arguments), arguments))
    if leaves:
        loss = sum(x.float().sin().sum() for x in found if x.grad_fn)
        found += torch.autograd.grad(loss, leaves)
    return [x.detach() for x in found]


def assert_same(found, expected):
    torch.testing.assert_close(bits(found), bits(expected), rtol=0, atol=0)


class Calls(TorchDispatchMode):
    """Lists the calls that reach tegula's operators."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "tegula":
            self.seen.append((op, copied(args)))
        return op(*args, **(kwargs or {}))


def test_every_operator_has_a_case():
    with Calls() as calls:
        for case in CASES:
            effects(*case(5), "cpu")
    registered = {name.split(".")[0] for name in torch._C._dispatch_get_all_op_names() if name.startswith("tegula::")}
    assert {op._schema.name for op, _ in calls.seen} == registered


@every_case
def test_opcheck(case, device):
    function, arguments = case(5)
    with Calls() as calls:
        found = effects(function, arguments, device)
    assert_same(found, effects(function, arguments, device))
    for number, (op, args) in enumerate(calls.seen):
        # A backward pass has none of its own.
        torch.library.opcheck(op, args if number == 0 else tree_map_only(torch.Tensor, torch.Tensor.detach, args))


@every_case
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_compiled_graph_serves_every_size(case):
    torch.compiler.reset()
    compiled = torch.compile(case(5)[0], fullgraph=True, dynamic=True, backend="aot_eager")
    for size in (7, 11):
        function, arguments = case(size)
        assert_same(effects(compiled, arguments, "cpu"), effects(function, arguments, "cpu"))


@every_case
def test_meta_tensors_give_the_shapes(case):
    function, arguments = case(5)
    found, expected = (tensors(function(**copied(arguments, device))) for device in ("meta", "cpu"))
    assert [(x.shape, x.stride(), x.dtype) for x in found] == [(x.shape, x.stride(), x.dtype) for x in expected]


def test_inductor_compiles_them_all_in_one_graph():
    functions, arguments = zip(*(case(5) for case in CASES), strict=True)

    def everything(calls):
        return [function(**call) for function, call in zip(functions, calls, strict=True)]

    found = effects(torch.compile(everything, fullgraph=True), {"calls": arguments}, "cpu")
    assert_same(found, effects(everything, {"calls": arguments}, "cpu"))


@every_case
def test_export_keeps_the_operator(case):
    function, arguments = case(5)
    arguments = tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)
    given = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}

    class Call(torch.nn.Module):
        def forward(self, given):
            return function(**arguments | given)

    program = torch.export.export(Call(), (), {"given": copied(given)})
    assert "torch.ops.tegula." in program.graph_module.code
    assert_same(effects(program.module(), {"given": given}, "cpu"), effects(Call(), {"given": given}, "cpu"))


@pytest.mark.gpu
@every_case
@torch.no_grad()
def test_a_cuda_graph_on_a_side_stream_follows_its_inputs(case):
    function, arguments = case(5)
    static, expected = copied(arguments, "cuda"), copied(arguments, "cuda")
    graph = torch.cuda.CUDAGraph()
    for x in tensors(static):
        x.zero_()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        result = function(**static)
    for x, source in zip(tensors(static), tensors(expected), strict=True):
        x.copy_(source)
    graph.replay()
    assert_same((result, static), (function(**expected), expected))


def block(x, weight, conv_weight, gain):
    """A layer in which autocast leaves B, C and the norm's gate in float32."""
    z, u, dt = torch.nn.functional.linear(x, weight).split([16, 48, 2], dim=-1)
    u, B, C = tegula.causal_conv(u, conv_weight).split(16, dim=-1)
    B, C = (t.float()[:, :, None] for t in (B, C))
    final = x.new_empty(len(x), 2, 8, 16)
    y = tegula.ssd_scan(u.unflatten(-1, (2, 8)), dt, -gain[:2].abs(), B, C, dt_softplus=True, final_states=final)
    return tegula.rms_norm(y.flatten(2), gain, z=z.float()), final


def block_inputs():
    shapes = {"x": (2, 20, 8), "weight": (66, 8), "conv_weight": (48, 4), "gain": (16,)}
    return {name: torch.randn(shape, requires_grad=True) for name, shape in shapes.items()}


def _keep_the_norm():
    return create_selective_checkpoint_contexts([torch.ops.tegula.rms_norm.default])


WRAPPERS = {
    "reentrant": lambda **inputs: checkpoint(block, *inputs.values(), use_reentrant=True),
    "non-reentrant": lambda **inputs: checkpoint(block, **inputs, use_reentrant=False),
    "selective": lambda **inputs: checkpoint(block, **inputs, use_reentrant=False, context_fn=_keep_the_norm),
    "compiled": torch.compile(
        lambda **inputs: checkpoint(block, **inputs, use_reentrant=False), fullgraph=True, backend="aot_eager"
    ),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_checkpoints_under_autocast(wrapper, device):
    def run(function, inputs):
        with torch.autocast(device, torch.bfloat16):
            y, final = function(**inputs)
        assert y.dtype == torch.bfloat16
        (y.float().sin().sum() + final.sin().sum()).backward()
        return y, final, [x.grad for x in inputs.values()]

    inputs = block_inputs()
    assert_same(run(WRAPPERS[wrapper], copied(inputs, device)), run(block, copied(inputs, device)))


def test_mixed_types_are_refused_without_autocast():
    with pytest.raises(ValueError, match="z must have"):
        tegula.rms_norm(torch.ones(2, 8).bfloat16(), torch.ones(8), z=torch.ones(2, 8))


@pytest.mark.gpu
def test_training_on_a_side_stream_and_in_compiled_cuda_graphs():
    inputs = block_inputs()
    expected = effects(block, inputs, "cuda")
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**7)  # A kernel on any other stream would run before its inputs exist.
        found = effects(lambda x, **weights: block(x * 1, **weights), inputs, "cuda")
    stream.synchronize()
    assert_same(found, expected)

    compiled = torch.compile(block, fullgraph=True, backend="cudagraphs")
    for _ in range(3):
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(effects(compiled, inputs, "cuda"), expected)


@pytest.mark.gpu
def test_decoding_in_compiled_cuda_graphs():
    q, cache = (torch.randn(2, size, heads, 576, device="cuda").bfloat16() for size, heads in ((1, 16), (3000, 1)))
    arguments = {"q": q, "cache": cache, "lengths": torch.tensor([3000, 70], device="cuda").int(), "value_width": 512}
    compiled = torch.compile(tegula.mla_decode, fullgraph=True, backend="cudagraphs")
    for _ in range(3):
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(compiled(**arguments), tegula.mla_decode(**arguments))


@pytest.mark.parametrize("trains", [False, True])
def test_a_wrong_call_gets_pythons_own_error(trains):
    x = torch.ones(2, 8, requires_grad=trains)
    for args, kwargs in (((x,), {}), ((x, x[0]), {"gate": x}), ((x, x[0], None, x), {}), ((x, x[0]), {"x": x})):
        with pytest.raises(TypeError, match="rms_norm"):
            tegula.rms_norm(*args, **kwargs)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ({"x": [1.0]}, "x must be a tensor, found list"),
        ({"kernel": 3}, "kernel must be a string, found int"),
        ({"pad_slot": 0.5}, "pad_slot must be an integer, found float"),
        ({"dt_limit": 0.5}, "dt_limit must be a pair of numbers, found 0.5"),
        ({"final_states": torch.zeros(3, 2, 8, 16).requires_grad_(), "final_slots": torch.arange(3)}, "final_states"),
        (
            {"saved_states": torch.zeros(1, 2, 8, 16).requires_grad_(), "save_positions": torch.arange(1)},
            "saved_states",
        ),
    ],
)
@pytest.mark.parametrize("case", [ssd_scan, ssd_scan_without_states])
def test_a_wrong_argument_is_named(case, argument, message):
    function, arguments = case(5)
    with pytest.raises(ValueError, match=f"ssd_scan: {message}"):
        function(**arguments | argument)


@every_case
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_autograd_learns_of_each_tensor_that_a_call_writes(case, mode):
    function, arguments = case(5)
    before = copied(arguments)
    versions = [x._version for x in tensors(arguments)]
    with mode():
        function(**arguments)
    changed = [not torch.equal(a, b) for a, b in zip(bits(arguments), bits(before), strict=True)]
    assert [x._version > version for x, version in zip(tensors(arguments), versions, strict=True)] == changed


def test_a_backward_pass_refuses_states_that_a_step_has_since_changed():
    function, arguments = ssd_scan_without_states(5)
    state = torch.randn(3, 2, 8, 16)
    out = function(**arguments, initial_states=state)
    tegula.ssd_step(**ssd_step(3)[1] | {"state": state})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_lazily_negated_view_keeps_its_sign():
    x = torch.randn(4, 8, dtype=torch.complex64).conj().imag
    assert torch.equal(tegula.transpose(x), x.T)


def test_a_tangent_is_refused_rather_than_dropped():
    x = torch.randn(2, 8)
    with forward_ad.dual_level():
        assert torch.equal(tegula.convert(x), x)
        with pytest.raises(NotImplementedError, match="rms_norm has no forward-mode gradient"):
            tegula.rms_norm(x, forward_ad.make_dual(x[0], x[1]))


@pytest.mark.gpu
def test_a_workspace_that_does_not_fit_raises_pytorchs_own_error():
    q, cache = (torch.ones(1, size, heads, 576, device="cuda").bfloat16() for size, heads in ((1, 16), (9000, 1)))
    lengths = torch.tensor([9000], device="cuda").int()
    out, lse = tegula.mla_decode(q, cache, lengths, value_width=512)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        # Nothing is cached for a stream of this priority.
        with torch.cuda.stream(torch.cuda.Stream(priority=-1)), pytest.raises(torch.OutOfMemoryError):
            tegula.mla_decode(q, cache, lengths, out=out, lse=lse)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def _flash_mla(q, cache, table, lengths):
    return flash_mla.flash_mla_with_kvcache(q, cache, table, lengths, 64, *flash_mla.get_mla_metadata(), causal=True)


def _mamba_ssm(zxbcdt, conv_weight, A, gain, projection):
    x, B = zxbcdt[..., :16].unflatten(-1, (2, 8)), zxbcdt[:, :, None, 16:32]
    scanned = ssd_combined.mamba_chunk_scan_combined(x, zxbcdt[..., -2:], A, B, B, 64, return_final_states=True)
    options = {"rmsnorm_weight": gain, "outproj_weight": projection, "headdim": 8}
    mixed = ssd_combined.mamba_split_conv1d_scan_combined(zxbcdt, conv_weight, None, A, A, A, 64, **options)
    return scanned, mixed, causal_conv1d.causal_conv1d_fn(zxbcdt[..., :48].mT, conv_weight, activation="silu")


def test_the_stand_ins_compile_whole():
    paged = {"q": torch.randn(2, 1, 4, 80).bfloat16(), "cache": torch.randn(2, 16, 1, 80).bfloat16()}
    paged |= {"table": torch.tensor([[1], [0]]).int(), "lengths": torch.tensor([9, 16]).int()}
    shapes = {"zxbcdt": (2, 9, 66), "conv_weight": (48, 4), "A": (2,), "gain": (16,), "projection": (4, 16)}
    layer = {name: (-torch.rand(shape)).requires_grad_() for name, shape in shapes.items()}
    for function, arguments in ((_flash_mla, paged), (_mamba_ssm, layer)):
        compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
        found, expected = (effects(f, arguments, "cpu") for f in (compiled, function))
        torch.testing.assert_close(found, expected)
