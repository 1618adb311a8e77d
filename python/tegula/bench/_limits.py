"""The limits of a device, measured with PyTorch's own kernels."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from tegula.bench._row import Work
from tegula.bench._timing import time_calls


@dataclass(frozen=True)
class Limits:
    launch_us: float
    """The time of a call that does next to nothing."""
    read_bytes_per_us: float
    copy_bytes_per_us: float
    """Bytes read plus bytes written."""
    flops_per_us: float
    """In bfloat16."""
    other_flops_per_us: float
    """In float16 and float32."""

    def __str__(self) -> str:
        return (
            f"reads {self.read_bytes_per_us / 1e3:.0f} GB/s, copies {self.copy_bytes_per_us / 1e3:.0f} GB/s, "
            f"multiplies at {self.flops_per_us / 1e6:.3g} TFLOP/s"
        )

    def floor_us(self, work: Work) -> float:
        """The larger of the memory time and the arithmetic time."""
        copied = 2 * min(work.read, work.written)
        one_way = work.read + work.written - copied
        memory = copied / self.copy_bytes_per_us + one_way / self.read_bytes_per_us
        rate = self.flops_per_us if work.dtype == torch.bfloat16 else self.other_flops_per_us
        return max(self.launch_us + memory, work.flops / rate)


def limits(device: torch.device | str) -> Limits:
    """Measure a device, once in a process for each thread count."""
    return _measure(torch.device(device), torch.get_num_threads())


@functools.cache
def _measure(device: torch.device, _threads: int) -> Limits:
    on_gpu = device.type == "cuda"

    def best_us(*probes: Callable[[], object], repeats: int = 4 if on_gpu else 1) -> float:
        return min(time_calls([probe] * repeats, device) for probe in probes)

    def product_rate(dtype: torch.dtype, size: int) -> float:
        a, b, c = torch.randn(3, size, size, dtype=dtype, device=device)
        return 2 * size**3 / best_us(lambda: torch.mm(a, b.T, out=c), repeats=1)

    # Far larger than any cache. Which kernel streams fastest differs from device to device.
    source = torch.rand(2**29 if on_gpu else 2**26, device=device)
    first, second = source.chunk(2)
    one = source[:1]
    read_us = best_us(source.sum, lambda: source.view(-1, 2**14).sum(1), lambda: torch.dot(first, second))
    copy_us = best_us(lambda: second.copy_(first), lambda: torch.neg(first, out=second))

    if on_gpu:
        bf16_rate = other_rate = product_rate(torch.bfloat16, 8192)
    else:  # A CPU widens float16 to float32, and most widen bf16 too.
        other_rate = product_rate(torch.float32, 1024)
        bf16_rate = max(product_rate(torch.bfloat16, 1024), other_rate)
    return Limits(
        launch_us=best_us(one.neg_, repeats=64),
        read_bytes_per_us=source.nbytes / read_us,
        copy_bytes_per_us=source.nbytes / copy_us,
        flops_per_us=bf16_rate,
        other_flops_per_us=other_rate,
    )
