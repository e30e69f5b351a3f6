"""What both directions of the Hopper engine ask of a problem, and tell their handlers."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jax_fattn._engines.plan import Finding, Request
from jax_fattn._ffi.layouts import scale_and_band
from jax_fattn._problem import Operands, Options, resize

_OPEN_SIDE = 2**40  # kOpen in xla_ffi/kernels/common/sequences.h.
_WIDEST = 256
_ALIGNMENT = 8  # Elements. The TMA's strides are multiples of 16 bytes.


def type_limits(request: Request) -> Iterator[Finding]:
    operands = request.operands
    if (dtype := operands.query.dtype).name not in ("bfloat16", "float16"):
        yield Finding("dtype", f"it takes no {dtype}. Cast query, key and value to bfloat16.")
    if not operands.is_static:
        yield Finding("symbolic", "it takes no symbolic shapes.")


def limits(request: Request) -> Iterator[Finding]:
    """Of the forward and the backward."""
    yield from type_limits(request)
    operands = request.operands
    if operands.has_any_mask and len(operands.batch) > 6:
        yield Finding("batch", "with a mask, it takes up to 6 batch dimensions. Merge some.")
    sizes = operands.query.shape[-1], operands.value.shape[-1]
    if operands.is_static and max(sizes) > _WIDEST:
        text = f"it takes head sizes up to {_WIDEST}, and these are {sizes[0]} and {sizes[1]}."
        yield Finding("head size", text)


def aligned_sizes(operands: Operands) -> tuple[int, int]:
    size, value_size = operands.query.shape[-1], operands.value.shape[-1]
    return size + -size % _ALIGNMENT, value_size + -value_size % _ALIGNMENT


def aligned(operands: Operands) -> Operands:
    size, value_size = aligned_sizes(operands)
    query, key = (resize(x, -1, size) for x in operands[:2])
    return operands._replace(query=query, key=key, value=resize(operands.value, -1, value_size))


def rewrites(operands: Operands) -> tuple[str, ...]:
    sizes = operands.query.shape[-1], operands.value.shape[-1]
    text = f"head sizes {sizes[0]} and {sizes[1]} are padded to multiples of {_ALIGNMENT}"
    return () if sizes == aligned_sizes(operands) else (text,)


def attributes(operands: Operands, options: Options) -> dict[str, Any]:
    return scale_and_band(options, _OPEN_SIDE) | {
        "dtype": operands.query.dtype.name,
        "head_size": np.int64(operands.query.shape[-1]),
        "value_size": np.int64(operands.value.shape[-1]),
        "soft_cap": np.float64(options.soft_cap or 0),
    }
