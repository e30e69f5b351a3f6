"""What the Hopper backward takes, and its call."""

import functools
import math
from collections.abc import Iterator

from jax_fattn._engines.hopper.common import (
    SUPPORTED,
    aligned,
    aligned_sizes,
    attributes,
    gradients,
    limits,
    rewrites,
    saved_beside_residual,
)
from jax_fattn._engines.hopper.masks import mask_arguments
from jax_fattn._engines.hopper.portable import Passes
from jax_fattn._engines.hopper.terms import term_arguments
from jax_fattn._engines.plan import Answer, Finding, Plan, Refusal, Request
from jax_fattn._engines.structure import capacities, with_spans_beside_ids
from jax_fattn._ffi import native
from jax_fattn._ffi.layouts import Layouts
from jax_fattn._ffi.targets import HOPPER_BACKWARD
from jax_fattn._problem import Gradients, Operands, Options, resize
from jax_fattn._problem.visibility import with_band_in_window


def plan(request: Request) -> Answer:
    if findings := request.beyond(SUPPORTED) or list(_own_limits(request)):
        return Refusal(tuple(Finding(name, f"for gradients, {text}") for name, text in findings))
    run = functools.partial(_run, request)
    return Plan("hopper", run, rewrites(request.operands))


def _own_limits(request: Request) -> Iterator[Finding]:
    operands, options = request.operands, request.options
    yield from (shared := list(limits(request)))
    if not shared and workspace_bytes(operands, options) is None:
        yield Finding(
            "size", "its queue has no room for so many sequences in one row. Split the call."
        )


def workspace_bytes(operands: Operands, options: Options) -> int | None:
    """Of the whole call. None if the kernel cannot take it; if it can, it takes any shard too."""
    has_ids = operands.segment_ids is not None and not operands.has_any_mask
    spans = 0 if operands.spans is None else operands.spans.shape[-2]
    if has_ids:
        spans = capacities(operands.q_len, options.max_segments)[-1]
    return native.hopper_backward_bytes(
        math.prod(operands.batch),
        operands.q_len,
        operands.kv_len,
        operands.kv_heads,
        operands.q_heads // operands.kv_heads,
        *aligned_sizes(operands),
        spans,
        operands.has_lengths and not has_ids,
        has_ids,
        operands.has_any_mask,
        options.reproducible,
        options.dropout_rate > 0,
    )


def _run(request: Request) -> Gradients:
    operands, options = with_band_in_window(request.operands, request.options)
    cotangents = request.cotangents
    assert cotangents is not None
    padded = aligned(operands)
    out, dout = (resize(x, -1, padded.value.shape[-1]) for x in (cotangents.out, cotangents.dout))
    if operands.segment_ids is not None and not operands.has_any_mask:
        padded = with_spans_beside_ids(padded, options)

    layouts = Layouts(padded, request.site)
    saved = (
        layouts.like_query(out),
        layouts.like_residual(cotangents.residual),
        layouts.like_query(dout),
    )
    key_tile = native.hopper_key_tile(*aligned_sizes(operands))
    mask = mask_arguments(layouts, options, key_tile)
    terms, for_scalars = term_arguments(layouts, options), layouts.like_row_scalars()
    logits = (*operands.batch, operands.q_heads, operands.q_len, operands.kv_len)
    bias = operands.bias if request.with_dbias else None
    # The kernel has the gradient of the dot products in the inputs' dtype, which is the bias's
    # unless there is a cap.
    is_like_logits = bias is not None and (bias.shape, bias.dtype) == (logits, dout.dtype)
    stores_dbias = is_like_logits and options.soft_cap is None
    last = layouts.like_all_pairs() if stores_dbias else for_scalars
    configuration = {
        "stores_dbias": stores_dbias,
        "reproducible": options.reproducible,
        **mask.attributes,
        **terms.attributes,
    }
    returned = layouts.call(
        HOPPER_BACKWARD,
        saved,
        layouts.row_values()
        + mask.named
        + terms.named
        + saved_beside_residual(layouts, cotangents),
        layouts.like_gradients() + [last] * request.with_dbias,
        attributes(padded, options) | configuration,
        layouts.recordable_workspace(workspace_bytes(operands, options)),
    )
    grads = gradients(request, *returned[:3])
    for_dbias = None
    if request.with_dslopes or (bias is not None and operands.has_wide_key_bias):
        # Both take a sum along each row, for which the main kernel has no registers.
        _, dslopes, for_dbias = Passes(request).query_gradient()
        grads = grads._replace(slopes=dslopes)
    if bias is None:
        return grads
    if stores_dbias:
        return grads._replace(bias=resize(returned[3], -1, operands.kv_len).reshape(logits))
    for_dbias = for_dbias or [("dout", saved[2]), ("scalars", (returned[3], for_scalars.order))]
    return grads._replace(bias=Passes(request).bias_gradient(for_dbias))
