"""What the Hopper backward takes, where it is the fastest, and its call."""

import functools
import math
from collections.abc import Iterator

from jax_fattn._engines.hopper.common import attributes, limits
from jax_fattn._engines.hopper.masks import MASKS, mask_arguments
from jax_fattn._engines.plan import Answer, Finding, Plan, Refusal, Request
from jax_fattn._engines.structure import capacities, with_spans_beside_ids
from jax_fattn._ffi import native
from jax_fattn._ffi.layouts import Layouts
from jax_fattn._ffi.targets import HOPPER_BACKWARD
from jax_fattn._problem import Gradients, Operands, Options, resize
from jax_fattn._problem.visibility import with_band_in_window

_SUPPORTED = {
    *("query", "key", "value", "q_lengths", "kv_lengths", "segment_ids", "spans", "window"),
    *("scale", "left", "right", "bottom_right", "precision"),
    *MASKS,
}
_HEAD_SIZES = (64, 128)
_KEY_TILE = 128


def plan(request: Request) -> Answer:
    if findings := request.beyond(_SUPPORTED) or list(_own_limits(request)):
        return Refusal(tuple(Finding(name, f"for gradients, {text}") for name, text in findings))
    operands, run = request.operands, functools.partial(_run, request)
    sizes, padded = (operands.query.shape[-1], operands.value.shape[-1]), kernel_size(operands)
    if sizes == (padded, padded):
        return Plan("hopper", run, is_preferred=_is_faster(request))
    rewrite = f"for gradients, head sizes {sizes[0]} and {sizes[1]} are padded to {padded}"
    return Plan("hopper", run, (rewrite,), is_preferred=operands.is_a_bias_to_cudnn)


def _own_limits(request: Request) -> Iterator[Finding]:
    operands, options = request.operands, request.options
    yield from (shared := list(limits(request, widest=_HEAD_SIZES[-1])))
    if not shared and workspace_bytes(operands, options) is None:
        yield Finding(
            "size", "its queue has no room for so many sequences in one row. Split the call."
        )


def _is_faster(request: Request) -> bool:
    """Than cuDNN. Each multiprocessor needs a few items: tiles of keys, or parts of long ones."""
    operands = request.operands
    if operands.is_a_bias_to_cudnn:
        return True
    heads = math.prod(operands.batch) * operands.kv_heads / request.site.devices
    parts = min(max(operands.q_len // 1024, 1), operands.q_heads // operands.kv_heads)
    items = heads * operands.kv_len / _KEY_TILE * parts
    return operands.q_len == operands.kv_len >= _KEY_TILE and items >= 256


def kernel_size(operands: Operands) -> int:
    widest = max(operands.query.shape[-1], operands.value.shape[-1])
    return next(size for size in _HEAD_SIZES if size >= widest)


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
        kernel_size(operands),
        spans,
        operands.has_lengths and not has_ids,
        has_ids,
        operands.has_any_mask,
    )


def _run(request: Request) -> Gradients:
    operands, options = with_band_in_window(request.operands, request.options)
    cotangents = request.cotangents
    assert cotangents is not None
    query, key, value, out, dout = (
        resize(x, -1, kernel_size(operands))
        for x in (*operands[:3], cotangents.out, cotangents.dout)
    )
    padded = operands._replace(query=query, key=key, value=value)
    if operands.segment_ids is not None and not operands.has_any_mask:
        padded = with_spans_beside_ids(padded, options)

    layouts = Layouts(padded, request.site)
    saved = (
        layouts.like_query(out),
        layouts.like_residual(cotangents.residual),
        layouts.like_query(dout),
    )
    mask = mask_arguments(layouts, options, is_backward=True)
    named = layouts.row_values() + mask.named
    if cotangents.dresidual is not None:
        named.append(("dresidual", layouts.like_residual(cotangents.dresidual)))
    dquery, dkey, dvalue = layouts.call(
        HOPPER_BACKWARD,
        saved,
        named,
        layouts.like_gradients(),
        attributes(query, options) | mask.attributes,
        layouts.recordable_workspace(workspace_bytes(operands, options)),
    )
    pairs = zip((dquery.reshape(query.shape), dkey, dvalue), operands[:3], strict=True)
    return Gradients(*(resize(gradient, -1, x.shape[-1]) for gradient, x in pairs))
