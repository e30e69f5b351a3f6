"""What both directions of the Hopper engine ask of a problem, and tell their handlers."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax import Array

from jax_fattn._engines.hopper import terms
from jax_fattn._engines.hopper.masks import MASKS
from jax_fattn._engines.plan import Finding, Request
from jax_fattn._ffi.custom_call import Layout
from jax_fattn._ffi.layouts import Layouts, Shown, scale_and_band
from jax_fattn._problem import Cotangents, Gradients, Operands, Options, Remainders, Results, resize

SUPPORTED = {
    *("query", "key", "value", "q_lengths", "kv_lengths", "segment_ids", "spans", "window"),
    *("scale", "left", "right", "bottom_right", "soft_cap", "reproducible", "precision"),
    *MASKS,
    *terms.TERMS,
}
SUPPORTED_FORWARD = SUPPORTED | {"sinks", "return_max_logits"}

_OPEN_SIDE = 2**40  # kOpen in xla_ffi/kernels/attention/sequences.h.
_WIDEST, _WIDEST_FLOAT32 = 256, 128
_ALIGNMENT = 8  # Elements. The TMA's strides are multiples of 16 bytes.


def type_limits(request: Request, *more_dtypes: str) -> Iterator[Finding]:
    operands = request.operands
    if (dtype := operands.query.dtype).name not in ("bfloat16", "float16", *more_dtypes):
        yield Finding("dtype", f"it takes no {dtype}. Cast query, key and value to bfloat16.")
    if not operands.is_static:
        yield Finding("symbolic", "it takes no symbolic shapes.")


def limits(request: Request, uncounted_dims: int = 0) -> Iterator[Finding]:
    """Of the forward and the backward."""
    yield from type_limits(request, "float32")
    operands = request.operands
    has_matrices = operands.has_any_mask or operands.bias is not None
    if has_matrices and len(operands.batch) - uncounted_dims > 6:
        text = "with a mask or a bias, it takes up to 6 batch dimensions. Merge some."
        yield Finding("batch", text)
    sizes, dtype = (operands.query.shape[-1], operands.value.shape[-1]), operands.query.dtype
    widest = _WIDEST_FLOAT32 if dtype == np.float32 else _WIDEST
    if operands.is_static and max(sizes) > widest:
        text = f"it takes head sizes up to {widest} in {dtype}"
        yield Finding("head size", f"{text}, and these are {sizes[0]} and {sizes[1]}.")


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
    return (text,) * (sizes != aligned_sizes(operands)) + terms.rewrites(operands)


def attributes(operands: Operands, options: Options) -> dict[str, Any]:
    return scale_and_band(options, _OPEN_SIDE) | {
        "dtype": operands.query.dtype.name,
        "head_size": np.int64(operands.query.shape[-1]),
        "value_size": np.int64(operands.value.shape[-1]),
        "soft_cap": np.float64(options.soft_cap or 0),
    }


def saved_beside_residual(layouts: Layouts, cotangents: Cotangents) -> list[tuple[str, Shown]]:
    assert cotangents.remainders is not None
    next_bits, factor, remainder = cotangents.remainders
    scalars = {
        "dresidual": cotangents.dresidual,
        "out_factor": factor,
        "residual_remainder": remainder,
    }
    named = [(name, layouts.like_residual(x)) for name, x in scalars.items() if x is not None]
    if next_bits is not None:
        next_bits = resize(next_bits, -1, layouts.operands.value.shape[-1])
        named.append(("out_remainder", layouts.like_query(next_bits)))
    return named


def forward_attributes(request: Request) -> dict[str, Any]:
    return {
        "with_residual": request.with_residual,
        "finds_max": request.options.return_max_logits,
        "keeps_remainders": request.with_remainders,
    }


def forward_layouts(request: Request, layouts: Layouts, value_size: int) -> list[Layout]:
    """Of the leaves of `Results`."""
    out, scalars = layouts.like_results(value_size)
    wanted = [out, *[scalars] * (request.with_residual + request.options.return_max_logits)]
    next_bits = [dataclasses.replace(out, dtype=np.int8)] * (out.dtype.itemsize == 2)
    return wanted + [*next_bits, scalars, scalars] * request.with_remainders


def forward_results(request: Request, returned: list[Array]) -> Results:
    """From what a handler has returned, like the next."""
    given, rest = request.operands, iter(returned)

    def vectors() -> Array:
        return resize(next(rest).reshape(*given.query.shape[:-1], -1), -1, given.value.shape[-1])

    def scalars() -> Array:
        return next(rest).reshape(*given.batch, given.q_heads, given.q_len)

    out, residual = vectors(), scalars() if request.with_residual else None
    results = Results(out, residual, scalars() if request.options.return_max_logits else None)
    if not request.with_remainders:
        return results
    next_bits = vectors() if out.itemsize == 2 else None
    return results._replace(remainders=Remainders(next_bits, scalars(), scalars()))


def gradients(request: Request, *returned: Array) -> Gradients:
    pairs = zip(returned, request.operands[:3], strict=True)
    return Gradients(*(resize(dx.reshape(*x.shape[:-1], -1), -1, x.shape[-1]) for dx, x in pairs))
