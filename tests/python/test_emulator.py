"""The fixture that runs the library's GPU kernels on the host target."""

import pytest
import torch

import tegula


def scan():
    x = torch.randn(1, 64, 2, 64, dtype=torch.bfloat16)
    B, C = torch.randn(2, 1, 64, 1, 128, dtype=torch.bfloat16)
    return tegula.ssd_scan(x, torch.rand(1, 64, 2), -torch.rand(2), B, C)


def test_gpu_kernels_take_cpu_tensors_and_count_banks(emulator):
    assert tegula.build_info().gpu == "the host target"
    emulator.count_banks()
    scan()
    passes, conflicts = emulator.bank_counts()
    assert 0 <= conflicts < passes


def test_the_real_library_is_back_afterwards():
    assert tegula.build_info().gpu != "the host target"


def test_memory_that_a_call_was_not_given_is_out_of_bounds(emulator, monkeypatch):
    monkeypatch.setattr(emulator, "extent", lambda x: x.element_size())
    with pytest.raises(RuntimeError, match=r"block \d+, thread \d+: out of bounds"):
        scan()
