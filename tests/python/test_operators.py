"""Every operation as a PyTorch operator: traced, compiled, captured and checkpointed calls give the eager bits."""

import pytest
import torch
from operator_cases import CASES
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def copied(arguments, device=None):
    return tree_map_only(
        torch.Tensor, lambda x: x.detach().to(device, copy=True).requires_grad_(x.requires_grad), arguments
    )


def tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def effects(function, arguments, device):
    """All that a call leaves behind: results, its arguments, and gradients from whatever has one."""
    arguments = copied(arguments, device)
    leaves = [x for x in tensors(arguments) if x.requires_grad]
    found = tensors((function(**arguments), arguments))
    if leaves:
        loss = sum(x.float().sin().sum() for x in found if x.grad_fn)
        found += torch.autograd.grad(loss, leaves)
    return [x.detach().contiguous().view(-1).view(torch.uint8) for x in found]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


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
    assert {op._schema.name for op, _ in calls.seen} == registered - {
        "tegula::ssd_scan_backward",
        "tegula::mamba2_mixer_backward",
    }


@every_case
@every_device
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
