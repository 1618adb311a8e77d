"""Definitions of the layout operations in NumPy and ml_dtypes, and what their tests share."""

import ml_dtypes
import numpy as np
import torch

NUMPY_TYPES = {
    torch.float32: np.float32,
    torch.float16: np.float16,
    torch.bfloat16: ml_dtypes.bfloat16,
    torch.float8_e4m3fn: ml_dtypes.float8_e4m3fn,
    torch.float8_e5m2: ml_dtypes.float8_e5m2,
    torch.float8_e4m3fnuz: ml_dtypes.float8_e4m3fnuz,
    torch.float8_e5m2fnuz: ml_dtypes.float8_e5m2fnuz,
    torch.int8: np.int8,
    torch.float8_e8m0fnu: ml_dtypes.float8_e8m0fnu,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "int4": ml_dtypes.int4,
}
DTYPES = list(NUMPY_TYPES)[:8]
WIDE = DTYPES[:3]
FORMATS = [*DTYPES[3:], "e2m1", "int4"]
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
POISON = 0x5A


def bits(x):
    return x.view(INTEGERS[x.element_size()]).cpu()


def limits(format):
    info = (ml_dtypes.iinfo if format in (torch.int8, "int4") else ml_dtypes.finfo)(NUMPY_TYPES[format])
    return float(info.min), float(info.max)


def decode(x, format=None):
    """A tensor's values in float64. The 4-bit formats are unpacked."""
    codes = bits(x).numpy()
    if isinstance(format, str):
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], 2 * codes.shape[-1])
    with np.errstate(invalid="ignore"):
        return codes.view(NUMPY_TYPES[format or x.dtype]).astype(np.float32).astype(np.float64)


def encode(values, format):
    """The documented conversion of values that float32 holds exactly. The 4-bit formats are packed."""
    values = np.asarray(values)
    with np.errstate(invalid="ignore", over="ignore"):
        rounded = np.rint(values) if format in (torch.int8, "int4") else values
        saturated = rounded if format in WIDE else np.clip(rounded, *limits(format))
        codes = np.array(saturated, np.float32).astype(NUMPY_TYPES[format])
    codes = codes.view({1: np.uint8, 2: np.int16, 4: np.int32}[codes.itemsize])
    if format in (torch.int8, "int4", "e2m1"):
        codes[np.isnan(values)] = 0
    else:
        codes[np.isnan(values)] = 0x80 if "fnuz" in str(format) else 2 ** (8 * codes.itemsize - 1) - 1
    if isinstance(format, str):
        return torch.from_numpy(codes[..., ::2] & 15 | codes[..., 1::2] << 4)
    return torch.from_numpy(codes).view(format)


class Guarded:
    """A view of poisoned memory, whose rows are `pad` elements apart and which starts `offset` elements in."""

    def __init__(self, shape, dtype, device, offset=0, pad=0, order=None, poison=POISON):
        order = range(len(shape)) if order is None else order
        strides, span = [0] * len(shape), 1
        for depth, axis in enumerate(reversed(order)):
            strides[axis] = span
            span = span * max(shape[axis], 1) + (pad if depth == 0 else 0)
        self._bytes = torch.full(((offset + span + 32) * dtype.itemsize,), poison, dtype=torch.uint8, device=device)
        self._poison = poison
        self.tensor = self._bytes.view(dtype).as_strided(shape, strides, offset)

    def filled(self, x):
        self.tensor.view(bits(x).dtype).copy_(bits(x))
        return self.tensor

    def check(self, expected, label):
        """The view has the bits of `expected`, and nothing around it was written."""
        wanted = torch.full_like(self._bytes, self._poison, device="cpu")
        view = self.tensor
        assert view.shape == expected.shape
        wanted.view(bits(view).dtype).as_strided(view.shape, view.stride(), view.storage_offset()).copy_(bits(expected))
        if not torch.equal(self._bytes.cpu(), wanted):
            wrong = (bits(view) != bits(expected)).nonzero()
            raise AssertionError(f"{label}: {len(wrong)} wrong elements, first {wrong[:3].tolist()}; or a stray store")
