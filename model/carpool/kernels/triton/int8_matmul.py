"""A few rows times int8 weights, which are widened in registers and never in memory."""

# mypy: ignore-errors
# Triton takes annotations as instructions of its own.

import triton
import triton.language as tl
from torch import Tensor

from carpool.kernels.formats import GROUP

CONSTANTS = {"ROWS": 16, "COLUMNS": 64, "GROUP": GROUP}


@triton.jit(do_not_specialize=["rows"])
def int8_product(
    x, weights, scales, out, rows, inputs, outputs, groups,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]).to(tl.int64)
    within = tl.arange(0, GROUP)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for group in range(groups):
        k = group * GROUP + within
        left = tl.load(x + row * inputs + k[None, :], (row < rows) & (k[None, :] < inputs), 0.0)
        right = tl.load(weights + column * groups * GROUP + k[:, None], column < outputs, 0)
        scale = tl.load(scales + column * groups + group, column < outputs, 0.0)
        sums += tl.dot(left, right.to(left.dtype), input_precision="ieee") * scale
    tl.store(out + row * outputs + column, sums, (row < rows) & (column < outputs))


def multiply(hidden: Tensor, integers: Tensor, scales: Tensor) -> Tensor:
    inputs, (outputs, groups) = hidden.shape[-1], scales.shape
    rows = hidden.numel() // inputs
    out = hidden.new_empty(*hidden.shape[:-1], outputs)
    grid = triton.cdiv(rows, CONSTANTS["ROWS"]), triton.cdiv(outputs, CONSTANTS["COLUMNS"])
    kernel = int8_product[grid]
    kernel(hidden.contiguous(), integers, scales, out, rows, inputs, outputs, groups, **CONSTANTS)
    return out
