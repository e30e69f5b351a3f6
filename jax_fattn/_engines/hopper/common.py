"""What both directions of the Hopper engine ask of a problem, and tell their handlers."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jax import Array

from jax_fattn._engines.plan import Finding, Request
from jax_fattn._ffi.layouts import scale_and_band
from jax_fattn._problem import Options

_OPEN_SIDE = 2**40  # kOpen in xla_ffi/kernels/common/sequences.h.


def limits(request: Request, widest: int) -> Iterator[Finding]:
    operands = request.operands
    if (dtype := operands.query.dtype).name not in ("bfloat16", "float16"):
        yield Finding("dtype", f"it takes no {dtype}. Cast query, key and value to bfloat16.")
    if operands.has_any_mask and len(operands.batch) > 6:
        yield Finding("batch", "with a mask, it takes up to 6 batch dimensions. Merge some.")
    sizes = operands.query.shape[-1], operands.value.shape[-1]
    if not operands.is_static:
        yield Finding("symbolic", "it takes no symbolic shapes.")
    elif max(sizes) > widest:
        text = f"it takes head sizes up to {widest}, and these are {sizes[0]} and {sizes[1]}."
        yield Finding("head size", text)


def attributes(query: Array, options: Options) -> dict[str, Any]:
    configuration = {"dtype": query.dtype.name, "head_size": np.int64(query.shape[-1])}
    return scale_and_band(options, _OPEN_SIDE) | configuration
