"""The XLA engine's answer to a request."""

import functools

import jax.numpy as jnp
from jax import Array

from jax_fattn._engines.padding import with_zero_padding
from jax_fattn._engines.plain_pages import PlainPages
from jax_fattn._engines.plan import Answer, Plan, Refusal, Request
from jax_fattn._engines.xla.backward import backward
from jax_fattn._engines.xla.forward import forward, forward_with_remainders, key_weights
from jax_fattn._problem import Cotangents, Gradients, Operands, Options
from jax_fattn._problem.fp8 import through_bfloat16
from jax_fattn._problem.precision import TF32, precision_names
from jax_fattn._problem.remainders import rounded

SUPPORTED = {
    *("query", "key", "value", "bias", "mask", "q_lengths", "kv_lengths", "segment_ids", "spans"),
    *("seeds", "scales", "page_table", "scale", "left", "right", "bottom_right", "score"),
    *("dropout_rate", "shared_dropout", "reproducible", "precision"),
    *("mask_bits", "key_ranges", "block_mask", "block_size", "kv_segment_ids", "window"),
    *("cache_factors", "new_token_mask", "slopes", "counts_from_end", "position_offsets"),
    *("score_mod", "mask_mod", "key_indices", "key_block_size"),
}


def plan(request: Request) -> Answer:
    if findings := request.beyond(SUPPORTED):
        return Refusal(tuple(findings))
    # Structure only pays where a fused engine can use it.
    operands = request.operands
    is_dense = operands.page_table is None and operands.key_indices is None
    wants_structure = bool(request.hardware) and is_dense
    return Plan("xla", functools.partial(_run, request), wants_structure=wants_structure)


def _run(request: Request) -> object:
    operands, options, cotangents = request.operands, request.options, request.cotangents
    if not request.is_trained:
        out, residual = plain_forward(operands, options, request.with_residual)
        return out, residual if request.with_residual else None

    if cotangents is None:
        rounded_value = operands._replace(value=as_multiplied(request, operands.value))
        return forward_with_remainders(rounded_value, options, multiplied_dtype(request))
    return gradients(request, operands, cotangents)


def gradients(
    request: Request, operands: Operands, cotangents: Cotangents, delta: Array | None = None
) -> Gradients:
    operands, padded = with_zero_padding(
        operands._replace(value=as_multiplied(request, operands.value)),
        cotangents._replace(dout=as_multiplied(request, cotangents.dout)),
    )
    assert padded is not None
    wanted = request.with_dbias, request.with_dslopes, request.trained_terms
    return backward(operands, padded, request.options, *wanted, bool(request.hardware), delta)


def as_multiplied(request: Request, x: Array) -> Array:
    """XLA rounds a factor as it likes. Delta must come from the same numbers as dprobs does."""
    return x if (multiplied := multiplied_dtype(request)) == x.dtype else rounded(x, multiplied)


def multiplied_dtype(request: Request) -> jnp.dtype:
    """It has as many digits as the factors of a product keep. Those of TF32 are float16's."""
    is_reduced = precision_names(request.options.precision) <= TF32
    has_tf32 = request.hardware and request.is_wide and is_reduced
    return jnp.dtype(jnp.float16 if has_tf32 else request.operands.query.dtype)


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


def plain_key_weights(operands: Operands, options: Options) -> Array:
    """The operands have the sinks, for each row."""
    if operands.page_table is None:
        return key_weights(operands, options)
    pages = PlainPages(operands, options)
    return pages.attend(lambda plain: (key_weights(plain, pages.options), None))[0]
