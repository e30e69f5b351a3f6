"""Emits the call of the Hopper backward."""

import math

import numpy as np

from jax_fattn._engines.plan import Request
from jax_fattn._engines.structure import capacities, with_spans_beside_ids
from jax_fattn._ffi import native
from jax_fattn._ffi.layouts import Layouts, scale_and_band
from jax_fattn._ffi.targets import HOPPER_BACKWARD
from jax_fattn._problem import Gradients, Operands, Options, resize

HEAD_SIZES = (64, 128)


def kernel_size(operands: Operands) -> int:
    widest = max(operands.query.shape[-1], operands.value.shape[-1])
    return next(size for size in HEAD_SIZES if size >= widest)


def workspace_bytes(operands: Operands, options: Options) -> int | None:
    """Of the whole call. None if the kernel cannot take it; if it can, it takes any shard too."""
    has_ids = operands.segment_ids is not None
    spans = 0 if operands.spans is None else operands.spans.shape[-2]
    if has_ids:
        spans = capacities(operands.q_len, options.max_segments)[-1]
    return native.hopper_workspace_bytes(
        math.prod(operands.batch),
        operands.q_len,
        operands.kv_len,
        operands.kv_heads,
        operands.q_heads // operands.kv_heads,
        kernel_size(operands),
        spans,
        operands.has_lengths and not has_ids,
        has_ids,
    )


def backward(request: Request) -> Gradients:
    operands, options, cotangents = request.operands, request.options, request.cotangents
    assert cotangents is not None
    query, key, value, out, dout = (
        resize(x, -1, kernel_size(operands))
        for x in (*operands[:3], cotangents.out, cotangents.dout)
    )
    padded = operands._replace(query=query, key=key, value=value)
    if operands.segment_ids is not None:
        padded = with_spans_beside_ids(padded, options)

    layouts = Layouts(padded, request.site)
    saved = (
        layouts.like_query(out),
        layouts.like_residual(cotangents.residual),
        layouts.like_query(dout),
    )
    named = layouts.row_values()
    if cotangents.dresidual is not None:
        named.append(("dresidual", layouts.like_residual(cotangents.dresidual)))
    configuration = {"dtype": query.dtype.name, "head_size": np.int64(query.shape[-1])}
    dquery, dkey, dvalue = layouts.call(
        HOPPER_BACKWARD,
        saved,
        named,
        layouts.like_gradients(),
        scale_and_band(options) | configuration,
        layouts.recordable_workspace(workspace_bytes(operands, options)),
    )
    pairs = zip((dquery.reshape(query.shape), dkey, dvalue), operands[:3], strict=True)
    return Gradients(*(resize(gradient, -1, x.shape[-1]) for gradient, x in pairs))
