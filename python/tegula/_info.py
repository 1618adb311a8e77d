"""What this build holds, and the devices that it runs on."""

import platform
from typing import NamedTuple

import torch

from tegula import _library


class BuildInfo(NamedTuple):
    version: str
    compiler: str
    gpu: str
    """The GPU toolkit and architectures; empty in a CPU-only build."""


class KernelInfo(NamedTuple):
    operation: str
    name: str
    device: str
    """Either "cpu" or "gpu"."""


def build_info() -> BuildInfo:
    """Describe the compiled library."""
    return BuildInfo(*map(str, _library.native.describe_build()))


def kernels() -> list[KernelInfo]:
    """List every kernel, those of one operation in order of preference. Pass a name as `kernel=` to force it."""
    return [KernelInfo(*map(str, row)) for row in _library.native.list_kernels()]


def device_name(device: torch.device) -> str:
    """The model of a GPU; for the CPU, its architecture and the threads in use."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
