"""Moving, converting and quantizing tensors.

Conversions round to nearest even. Past its range, float16 or bfloat16 becomes infinite, while the 8- and 4-bit formats
saturate. NaN stays NaN, or becomes 0 in a format that has none. Every device gives the same bits.
"""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from tegula._library import native_for
from tegula._operator import operator

Block = Literal["tensor", "row"] | Sequence[int]
"""What shares a scale: the whole tensor, each row, or each block of (rows, columns)."""

Format = torch.dtype | Literal["e2m1", "int4"]
"""What codes are. The two names mean 4-bit codes in a uint8 tensor: two in a byte, the first in the low half."""

# The numbers of tegula::Packing, and ScaleBlock::whole.
_PACKINGS: dict[Format | None, int] = {"e2m1": 1, torch.float4_e2m1fn_x2: 1, "int4": 2}
_WHOLE = 2**63 - 1


def _permute_backward(call: Any, dout: Tensor) -> dict[str, Tensor]:
    return {"x": dout.movedim(tuple(range(dout.dim())), tuple(call.dims))}


@operator(outputs=["out"], backward=_permute_backward, saves=[])
def permute(
    x: Tensor,
    dims: Sequence[int],
    dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
    kernel: str | None = None,
) -> Tensor:
    """Return `x.permute(dims)` as a new, contiguous tensor, converted in the same pass.

    Args:
        x: Any rank, size and strides. Without a conversion its bits are copied, whatever its real dtype.
        dims: For each axis of the result, the axis of `x` that it takes.
        dtype: The result's; by default that of `out`, or else of `x`. A conversion is between any two of float32,
            float16, bfloat16, float8_e4m3fn, float8_e5m2, their fnuz forms and int8.
        out: Where to write the result, with any strides. It must not overlap `x`.
        kernel: Forces a kernel of `tegula.kernels()`.
    """
    sizes = x.shape
    # Bad axes are left for the library to refuse.
    shape = [sizes[dim] for dim in dims] if _is_permutation(dims, len(sizes)) else []
    result = _output("permute", x, shape, dtype, out)
    native_for(x).run_permute(x, tuple(dims), result, kernel)
    return result


@operator(outputs=["out"], backward=lambda call, dout: {"x": dout.transpose(call.dim0, call.dim1)}, saves=[])
def transpose(
    x: Tensor,
    dim0: int = -2,
    dim1: int = -1,
    dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
    kernel: str | None = None,
) -> Tensor:
    """`permute` that exchanges two axes, by default the last two."""
    result = _output("transpose", x, _exchanged(x.shape, dim0, dim1), dtype, out)
    native_for(x).run_transpose(x, dim0, dim1, result, kernel)
    return result


@operator(outputs=["out"], backward=lambda _, dout: {"x": dout}, saves=[])
def convert(
    x: Tensor, dtype: torch.dtype | None = None, *, out: Tensor | None = None, kernel: str | None = None
) -> Tensor:
    """`permute` that keeps the order of the axes."""
    result = _output("convert", x, x.shape, dtype, out)
    native_for(x).run_convert(x, result, kernel)
    return result


def quantize(
    x: Tensor,
    format: Format = torch.float8_e4m3fn,
    *,
    block: Block = (1, 128),
    scale_dtype: torch.dtype | None = None,
    scales: Tensor | None = None,
    tensor_scale: Tensor | None = None,
    transpose: bool = False,
    out: Tensor | None = None,
    out_scales: Tensor | None = None,
    kernel: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `codes` and `scales`, such that `x` is close to `codes * (scales * tensor_scale)`.

    A scale takes its block's largest magnitude to the format's largest value. It is never 0, and it is NaN for a block
    that holds a NaN or an infinity.

    Args:
        x: [..., rows, columns] or [columns] in float32, float16 or bfloat16, with any strides.
        format: One of the four signed FP8 dtypes, or torch.int8. Or, with codes half as wide as `x`: "e2m1", "int4" or
            torch.float4_e2m1fn_x2.
        block: "tensor", "row" or (rows, columns). Scales have shape [], [..., rows, 1], or one entry for each block.
        scale_dtype: float32 (the default), float8_e8m0fnu (rounded up) or float8_e4m3fn (rounded to nearest).
        scales: Scales to use as they are, rather than choosing them.
        tensor_scale: One float32 that multiplies every scale, as in NVFP4.
        transpose: Quantizes `x.mT`, so that blocks and packed pairs run down the columns of `x`.
        out, out_scales: Where to write the codes, whose last axis is contiguous, and the scales, with any strides.
        kernel: Forces a kernel of `tegula.kernels()`.
    """
    rows, columns = _block_sizes("quantize", block)
    packing = _packing("quantize", format)
    code_dtype = torch.uint8 if isinstance(format, str) else format
    return _quantize(
        x, code_dtype, packing, rows, columns, scale_dtype, scales, tensor_scale, transpose, out, out_scales, kernel
    )


@operator(outputs=["out", "out_scales"])
def _quantize(
    x: Tensor,
    code_dtype: torch.dtype,
    packing: int,
    rows: int | None,
    columns: int | None,
    scale_dtype: torch.dtype | None = None,
    scales: Tensor | None = None,
    tensor_scale: Tensor | None = None,
    transpose: bool = False,
    out: Tensor | None = None,
    out_scales: Tensor | None = None,
    kernel: str | None = None,
) -> tuple[Tensor, Tensor]:
    if scales is not None and out_scales is not None:
        raise ValueError("quantize: out_scales must be None when scales are given, found a tensor")
    shape = _exchanged(x.shape, -2, -1) if transpose else list(x.shape)
    code_shape = [*shape[:-1], shape[-1] // 2] if packing and shape else shape
    codes = _output("quantize", x, code_shape, code_dtype, out)
    given = out_scales if scales is None else scales
    dtype = scale_dtype or (torch.float32 if given is None else None)
    factors = _output("quantize", x, _scale_shape(shape, rows, columns), dtype, given, name="scales")
    native_for(x).run_quantize(
        x, _as_bytes(codes), factors, rows, columns, packing, tensor_scale, transpose, scales is not None, kernel
    )
    if scales is None and x.numel() == 0:
        factors.fill_(1)
    return codes, factors


def dequantize(
    codes: Tensor,
    scales: Tensor,
    dtype: torch.dtype | None = None,
    *,
    block: Block = (1, 128),
    format: Format | None = None,
    tensor_scale: Tensor | None = None,
    transpose: bool = False,
    out: Tensor | None = None,
    kernel: str | None = None,
) -> Tensor:
    """Return `codes * (scales * tensor_scale)`, worked out in float32. With the same options, it undoes `quantize`.

    Args:
        codes, scales, block, tensor_scale: As in `quantize`.
        dtype: float32, float16 or bfloat16; by default that of `out`, or else bfloat16.
        format: "e2m1" or "int4" for uint8 codes. Any other dtype says what the codes are.
        transpose: Exchanges the last two axes of the result.
        out: Where to write the result, with any strides.
        kernel: Forces a kernel of `tegula.kernels()`.
    """
    rows, columns = _block_sizes("dequantize", block)
    packing = _packing("dequantize", format or codes.dtype)
    if codes.dtype != (torch.uint8 if isinstance(format, str) else format or codes.dtype):
        raise ValueError(f"dequantize: codes must have the dtype of format {format!r}, found {codes.dtype}")
    return _dequantize(codes, scales, packing, rows, columns, dtype, tensor_scale, transpose, out, kernel)


@operator(outputs=["out"])
def _dequantize(
    codes: Tensor,
    scales: Tensor,
    packing: int,
    rows: int | None,
    columns: int | None,
    dtype: torch.dtype | None = None,
    tensor_scale: Tensor | None = None,
    transpose: bool = False,
    out: Tensor | None = None,
    kernel: str | None = None,
) -> Tensor:
    shape = [*codes.shape[:-1], codes.shape[-1] * 2] if packing and codes.ndim else codes.shape
    shape = _exchanged(shape, -2, -1) if transpose else shape
    result = _output("dequantize", codes, shape, dtype or (torch.bfloat16 if out is None else None), out)
    native_for(codes).run_dequantize(
        result, _as_bytes(codes), scales, rows, columns, packing, tensor_scale, transpose, kernel
    )
    return result


def _output(
    operation: str, like: Tensor, shape: Sequence[int], dtype: torch.dtype | None, out: Tensor | None, name: str = "out"
) -> Tensor:
    if out is None:
        return like.new_empty(shape, dtype=dtype)
    if dtype is not None and out.dtype != dtype:
        raise ValueError(f"{operation}: {name} must have dtype {dtype}, found {out.dtype}")
    return out


def _is_permutation(dims: Sequence[int], rank: int) -> bool:
    return sorted(dim + rank if dim < 0 else dim for dim in dims) == list(range(rank))


def _exchanged(shape: Sequence[int], first: int, second: int) -> list[int]:
    sizes = list(shape)
    if -len(sizes) <= min(first, second) and max(first, second) < len(sizes):
        sizes[first], sizes[second] = sizes[second], sizes[first]
    return sizes


def _block_sizes(operation: str, block: Block) -> tuple[int, int] | tuple[None, None]:
    # PyTorch 2.10 cannot compile a match statement.
    if isinstance(block, tuple | list) and len(block) == 2 and all(isinstance(size, int) for size in block):
        return block[0], block[1]
    if block == "tensor":
        return None, None
    if block == "row":
        return 1, _WHOLE
    raise ValueError(f"{operation}: block must be 'tensor', 'row' or (rows, columns), found {block!r}")


def _packing(operation: str, format: Format) -> int:
    if format in _PACKINGS or (isinstance(format, torch.dtype) and format != torch.uint8):
        return _PACKINGS.get(format, 0)
    raise ValueError(f"{operation}: format must be 'e2m1' or 'int4' for uint8 codes, or a dtype, found {format!r}")


def _scale_shape(shape: list[int], rows: int | None, columns: int | None) -> list[int]:
    if rows is None or columns is None:
        return []
    last = [_blocks(size, length) for size, length in zip(shape[:-3:-1], (columns, rows), strict=False)]
    return shape[:-2] + last[::-1]


def _blocks(size: int, length: int) -> int:
    return min(size, 1) if length == _WHOLE else -(-size // max(length, 1))


def _as_bytes(codes: Tensor) -> Tensor:
    return codes.view(torch.uint8) if codes.dtype == torch.float4_e2m1fn_x2 else codes
