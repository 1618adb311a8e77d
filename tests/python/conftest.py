"""The back ends that tests run on."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import tvm_ffi
from hypothesis import HealthCheck, settings
from torch.utils._pytree import tree_leaves

import tegula

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@dataclass(frozen=True)
class Backend:
    name: str
    device: str
    """Where tensors go."""
    kernel_device: str
    """The kind of kernel that runs."""

    def kernels(self, operation):
        return [k.name for k in tegula.kernels() if k.operation == operation and k.device == self.kernel_device]


BACKENDS = {
    "cpu": Backend("cpu", "cpu", "cpu"),
    "emulated": Backend("emulated", "cpu", "gpu"),
    "cuda": Backend("cuda", "cuda", "gpu"),
}


class Emulator:
    """The library whose GPU kernels run on the host target, on CPU tensors. A call may touch only its own tensors."""

    def __init__(self, path):
        self._module = tvm_ffi.load_module(str(path))

    @staticmethod
    def extent(x):
        """Bytes from the first element to the end of the last."""
        return (
            1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        ) * x.element_size()

    def __getattr__(self, name):
        function = getattr(self._module, name)

        def call(*arguments):
            self._module.forget_memory()
            for x in tree_leaves(arguments):
                if isinstance(x, torch.Tensor) and x.numel() > 0:
                    self._module.allow_memory(x.data_ptr(), self.extent(x))
            return function(*arguments)

        return call


@pytest.fixture(scope="session")
def _emulated_library():
    path = Path(importlib.util.find_spec("tegula._native").origin).resolve().with_name("_emulated.so")
    if not path.exists():
        pytest.skip("needs the build target tegula_emulated")
    return Emulator(path)


@pytest.fixture
def emulator(_emulated_library, monkeypatch):
    """Sends tegula's calls to the host target. docs/tile-host.md lists what it offers."""
    monkeypatch.setattr(tegula._library, "native", _emulated_library)
    _emulated_library.reset_emulator()
    return _emulated_library


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    if request.param == "emulated":
        if request.node.get_closest_marker("gpu"):
            pytest.skip("too large for the host target")
        request.getfixturevalue("emulator")
    return BACKENDS[request.param]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (torch.cuda.is_available() and tegula.build_info().gpu):
        pytest.skip("needs a GPU")
