"""Which GPUs a build takes, and the switch that forces the portable kernels."""

import ctypes

import pytest
import torch
import tvm_ffi

import tegula

CUDA, ROCM = 2, 10  # DLPack's device types.


def claimed_to_be_on(device_type, tensor, index=0):
    """A CPU tensor that says that it lies on a GPU. Every call here is refused before it is read."""
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    (ctypes.c_int32 * 2).from_address(address + 8)[:] = [device_type, index]
    return tvm_ffi.from_dlpack(capsule)


def convert_on(device_type, index=0):
    source, target = (claimed_to_be_on(device_type, torch.zeros(4), index) for _ in range(2))
    tegula._library.native.run_convert(source, target, None)


def test_the_other_vendors_tensors_say_how_to_build():
    uses_hip = tegula.build_info().gpu.startswith("HIP")
    with pytest.raises(ValueError, match=f"no code for; build with .*TEGULA_HIP={'OFF' if uses_hip else 'ON'}"):
        convert_on(CUDA if uses_hip else ROCM)


def test_the_own_vendors_tensors_reach_its_runtime():
    runtime = tegula.build_info().gpu.partition(" ")[0]
    if not runtime:
        pytest.skip("needs a build with GPU kernels")
    with pytest.raises(RuntimeError, match=f"{runtime} failed while querying the device"):
        convert_on(ROCM if runtime == "HIP" else CUDA, index=999)


def test_forcing_portable_kernels_shuts_out_hoppers(emulator):
    x, B = torch.randn(1, 8, 1, 64, dtype=torch.bfloat16), torch.randn(1, 8, 1, 256, dtype=torch.bfloat16)
    case = (x, torch.rand(1, 8, 1), -torch.rand(1), B, B)
    emulator.force_portable(64 * 1024)
    emulator.set_shared_bytes(64 * 1024)
    assert torch.equal(tegula.ssd_scan(*case), tegula.ssd_scan(*case, kernel="portable"))
    with pytest.raises(ValueError, match="'sm90'"):
        tegula.ssd_scan(*case, kernel="sm90")
