"""The back ends that tests run on."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import HealthCheck, settings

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


BACKENDS = {"cpu": Backend("cpu", "cpu", "cpu"), "cuda": Backend("cuda", "cuda", "gpu")}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    return BACKENDS[request.param]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (torch.cuda.is_available() and tegula.build_info().gpu):
        pytest.skip("needs a GPU")
