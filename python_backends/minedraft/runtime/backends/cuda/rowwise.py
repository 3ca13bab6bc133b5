"""Triton kernels that work row by row: RMS norm with an optional residual connection, and SiLU times up."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_PROGRAM_ELEMENTS = 1024  # 8 for each thread of 4 warps, which is one 16-byte access


@triton.jit(do_not_specialize=["num_rows"])
def rms_norm_kernel(
    x, residual, weight, out, new_residual, num_rows, epsilon, offset,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    cells, mask = rows * WIDTH + columns, (rows < num_rows) & (columns < WIDTH)
    values = tl.load(x + cells, mask, 0.0).to(tl.float32)
    scale = 1.0 if weight is None else tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32) + offset
    if residual is not None:
        total = (values + tl.load(residual + cells, mask, 0.0).to(tl.float32)).to(new_residual.dtype.element_ty)
        tl.store(new_residual + cells, total, mask)
        values = total.to(tl.float32)
    inverse = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + epsilon)
    tl.store(out + cells, values * inverse[:, None] * scale, mask)


@triton.jit
def silu_and_mul_kernel(gate_up, out, width, COLUMNS: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    gate = tl.load(gate_up + 2 * row * width + columns, columns < width, 0.0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * width + columns, columns < width, 0.0).to(tl.float32)
    tl.store(out + row * width + columns, gate * tl.sigmoid(gate) * up, columns < width)


def aligned(x: Tensor) -> Tensor:
    """Returns `x` contiguous and 16-byte aligned. Triton divides a sum between threads by its operand's alignment."""
    return x.contiguous() if x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


def _launch_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, epsilon: float, offset: float
) -> tuple[Tensor, Tensor]:
    x, width = aligned(x), x.shape[-1]
    out, new_residual = torch.empty_like(x), x if residual is None else torch.empty_like(x)
    columns = triton.next_power_of_2(width)
    rows, num_rows = max(1, _PROGRAM_ELEMENTS // columns), x.numel() // width
    if num_rows:
        rms_norm_kernel[(triton.cdiv(num_rows, rows),)](
            *(x, None if residual is None else aligned(residual), weight, out, new_residual, num_rows, epsilon, offset),
            *(width, rows, columns),
            num_warps=4 if columns <= 2048 else 8,
            enable_fp_fusion=False,  # so that every row of a program has the same roundings
        )
    return out, new_residual


@torch.library.custom_op("minedraft::rms_norm", mutates_args=())
def rms_norm(x: Tensor, weight: Tensor | None, epsilon: float, offset: float) -> Tensor:
    return _launch_norm(x, None, weight, epsilon, offset)[0]


@torch.library.custom_op("minedraft::add_rms_norm", mutates_args=())
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    return _launch_norm(x, residual, weight, epsilon, 0.0)


def _half_as_wide(gate_up: Tensor) -> Tensor:
    return gate_up.new_empty((len(gate_up), gate_up.shape[1] // 2))


@torch.library.custom_op("minedraft::silu_and_mul", mutates_args=())
def silu_and_mul(gate_up: Tensor) -> Tensor:
    out = _half_as_wide(gate_up)
    grid = len(out), triton.cdiv(out.shape[1], _PROGRAM_ELEMENTS)
    silu_and_mul_kernel[grid](gate_up.contiguous(), out, out.shape[1], _PROGRAM_ELEMENTS)
    return out


rms_norm.register_fake(lambda x, *_: x.new_empty(x.shape))
add_rms_norm.register_fake(lambda x, *_: (x.new_empty(x.shape), x.new_empty(x.shape)))
silu_and_mul.register_fake(_half_as_wide)
