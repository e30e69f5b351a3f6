"""The XLA engine's answer to a request."""

import functools

from jax import Array

from jax_fattn._engines.plan import Answer, Plan, Refusal, Request
from jax_fattn._engines.xla.backward import backward
from jax_fattn._engines.xla.forward import forward
from jax_fattn._problem import Operands, Options
from jax_fattn._problem.fp8 import through_bfloat16
from jax_fattn._problem.plain_pages import PlainPages

_SUPPORTED = {
    *("query", "key", "value", "bias", "mask", "q_lengths", "kv_lengths", "segment_ids", "spans"),
    *("seeds", "descale", "page_table", "scale", "left", "right", "bottom_right", "soft_cap"),
    *("dropout_rate", "shared_dropout", "reproducible", "precision"),
    *("mask_bits", "key_ranges", "block_mask", "block_size", "kv_segment_ids", "window"),
    *("cache_factors", "new_token_mask", "slopes", "counts_from_end", "position_offsets"),
}


def plan(request: Request) -> Answer:
    if findings := request.beyond(_SUPPORTED):
        return Refusal(tuple(findings))
    # Structure only pays where a fused engine can use it.
    wants_structure = bool(request.hardware) and request.operands.page_table is None
    return Plan("xla", functools.partial(_run, request), wants_structure=wants_structure)


def _run(request: Request) -> object:
    operands, options = request.operands, request.options
    if request.cotangents is not None:
        return backward(
            operands, request.cotangents, options, request.with_dbias, bool(request.hardware)
        )
    out, residual = plain_forward(operands, options, request.with_residual)
    return out, residual if request.with_residual else None


def plain_forward(
    operands: Operands, options: Options, with_residual: bool = True
) -> tuple[Array, Array]:
    """Also what `implementation="xla"` runs outside our primitives, for JAX to differentiate."""
    if operands.descale is not None:
        return through_bfloat16(lambda wide: forward(wide, options), operands)
    if operands.page_table is not None:
        pages = PlainPages(operands, options)
        return pages.attend(lambda plain: forward(plain, pages.options, with_residual))
    return forward(operands, options, with_residual)
